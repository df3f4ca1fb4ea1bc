"""The hot path: two lines for each span, and where the loop is right now."""

import json
import threading
import traceback
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any

from torch.profiler import record_function

from evtrain.bus.subscription import Handler
from evtrain.loop.job import State
from evtrain.torch_internals import profiler_enabled
from evtrain.trace.sink import Sink, clipped
from evtrain.trace.spans import Site

_MOST_PENDING = 1024


class Recorder:
    """Makes recording stand-ins. It holds no trainer, so that a watchdog can hold it.

    The loop's position is followed outside the chosen steps too, for the report of a hang.
    """

    def __init__(self, sink: Sink, state: State, steps: range, *, unbuffered: bool) -> None:
        self.sink = sink
        self.origin = perf_counter_ns()
        self.thread = get_ident()  # the loop's
        self.stack: list[Site] = []
        self.step = 0
        self.moved = 0  # when a span last began or ended
        self.stages = 0  # those entered since the last wait, to tell which rank is behind
        self.resting = False  # between a fit's end and the trainer's next call
        self._state = state
        self._first, self._stop = steps.start, steps.stop
        self._most_pending = 0 if unbuffered else _MOST_PENDING
        self._numbers: dict[Site, int] = {}
        self._numbering = threading.Lock()
        self._waits: dict[tuple[str, bool], Handler] = {}

    def now(self) -> int:
        """Nanoseconds since the trace began."""
        return perf_counter_ns() - self.origin

    def records(self, step: int) -> bool:
        """Whether what this thread does at `step` belongs in the loop's record."""
        chosen = self._first <= step < self._stop
        return chosen and not self.sink.full and get_ident() == self.thread

    def number_of(self, site: Site) -> int:
        """What stands for a site in the file. It is described there once."""
        with self._numbering:
            if site not in self._numbers:
                described = {key: value for key, value in site._asdict().items() if value}
                self.sink.note(site=len(self._numbers), **described)
                self._numbers[site] = len(self._numbers)
            return self._numbers[site]

    def span(self, site: Site, call: Handler, *, silent: bool = False) -> Handler:
        """`call(event, ...)`, recorded. Everything that can be is worked out beforehand."""
        number, sink, stack, origin = self.number_of(site), self.sink, self.stack, self.origin
        opening, closing = f'{{"in":{number},"step":', f'{{"out":{number},"t":'
        first, stop, most_pending = self._first, 0 if silent else self._stop, self._most_pending
        pending, is_stage = sink.pending, site.kind == "stage"
        is_point = not site.is_handler
        label = site.label if is_point else f"{site.point}: {site.name}"

        def recorded(event: Any, *rest: Any) -> Any:
            if get_ident() != self.thread:
                return self._in_background(number, call, event, *rest)
            self.step = step = event.step
            wanted, depth = first <= step < stop and not sink.full, len(stack)
            try:
                stack.append(site)
                self.stages += is_stage
                self.moved = now = perf_counter_ns() - origin
                if wanted:
                    marked = is_point and (
                        getattr(event, "phase", None) or getattr(event, "filler", None)
                    )
                    pending.append(
                        f'{opening}{step},"t":{now}{_marks(event) if marked else ""}}}\n'
                    )
                    if len(pending) > most_pending:
                        sink.flush()
                if profiler_enabled():
                    with record_function(label):
                        result = call(event, *rest)
                else:
                    result = call(event, *rest) if rest else call(event)
                self.moved = now = perf_counter_ns() - origin
                if wanted:
                    pending.append(f"{closing}{now}}}\n")
            except BaseException as error:
                self.moved = self.now()
                if wanted:
                    sink.note(out=number, t=self.moved, error=summarise(error))
                raise
            finally:
                del stack[depth:]
            return result

        return recorded

    def on_exchange(self, purpose: str, exchange: Callable[[], Any]) -> Any:
        """The world's observer: an exchange with the other ranks is a span too."""
        # At rest, the exchange may be another trainer's. It can hang, but it is not recorded.
        key = (purpose, self.resting and not self.stack)
        if key not in self._waits:
            site = Site("wait", clipped(purpose))
            self._waits[key] = self.span(site, lambda event: event.exchange(), silent=key[1])
        self.stages = 0
        step = self.step if self.stack else self._state.step
        return self._waits[key](SimpleNamespace(step=step, exchange=exchange))

    def _in_background(self, number: int, call: Handler, event: Any, *rest: Any) -> Any:
        """Another thread's span does not nest in the loop's, so it is one line, at its end."""
        start, failure = self.now(), {}
        try:
            return call(event, *rest)
        except BaseException as error:
            failure["error"] = summarise(error)
            raise
        finally:
            if self._first <= event.step < self._stop:
                thread = clipped(threading.current_thread().name)
                times = {"t": start, "ns": self.now() - start}
                self.sink.note(
                    background=number, step=event.step, thread=thread, **times, **failure
                )


def summarise(error: BaseException) -> str:
    """An error's type and message, even if its `__str__` fails."""
    return clipped(traceback.format_exception_only(error)[0].strip())


def _marks(event: Any) -> str:
    phase = getattr(event, "phase", None)
    text = f',"phase":{json.dumps(clipped(str(phase)))}' if phase else ""
    return text + (',"filler":true' if getattr(event, "filler", None) else "")
