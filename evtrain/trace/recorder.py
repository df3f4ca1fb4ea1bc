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
from evtrain.trace.spans import Site, path_of
from evtrain.trace.steps import number_at

_MOST_PENDING = 1024


class Recorder:
    """Wraps calls so that they record spans. It must not refer to the trainer: threads hold it.

    It follows the loop outside the chosen steps too, so that a hang can be reported anywhere.
    """

    def __init__(
        self, sink: Sink, state: State, steps: range, timeout: float, *, unbuffered: bool
    ) -> None:
        self.sink, self.timeout = sink, timeout
        self.origin = perf_counter_ns()
        self.thread = get_ident()  # the loop's
        self.stack: list[Site] = []
        self.step = 0  # that of the outermost span that is open, or was last
        self.moved = 0  # when a span last began or ended
        self.stages = 0  # those entered since the last wait, to tell which rank is behind
        self.idle = False  # between a fit's end and the trainer's next call
        self._state = state
        self._first, self._stop = steps.start, steps.stop
        self._most_pending = 0 if unbuffered else _MOST_PENDING
        self._numbers: dict[Site, int] = {}
        self._numbering = threading.Lock()
        self._waits: dict[tuple[str, bool], Handler] = {}

    def now(self) -> int:
        """Nanoseconds since the trace began."""
        return perf_counter_ns() - self.origin

    def is_recording(self) -> bool:
        """Whether this is the loop's thread, at a chosen step, with room left in the trace."""
        chosen = self._first <= self.step < self._stop
        return chosen and not self.sink.full and get_ident() == self.thread

    def path(self) -> str:
        """The open spans, on one line."""
        return clipped(path_of(self.stack[:]))

    def position(self) -> str:
        """For the watchdog: the step and the open spans, or "" outside the trainer."""
        return f"step {self.step}, in {path}" if (path := self.path()) else ""

    def note_verdict(self, missing: list[int], verdict: str) -> None:
        """For the watchdog: record which ranks the job is waiting for."""
        self.sink.note_now(missing=missing, verdict=verdict)

    def number_of(self, site: Site) -> int:
        """The number that stands for a site in the file, where it is described once."""
        with self._numbering:
            if site not in self._numbers:
                described = {key: value for key, value in site._asdict().items() if value}
                self.sink.note(site=len(self._numbers), **described)
                self._numbers[site] = len(self._numbers)
            return self._numbers[site]

    def span(self, site: Site, call: Handler, *, silent: bool = False) -> Handler:
        """Wrap `call(event, ...)`. As little as possible is left to do at each call."""
        number, sink, stack, origin = self.number_of(site), self.sink, self.stack, self.origin
        opening, closing = f'{{"in":{number},"step":', f'{{"out":{number},"t":'
        first, stop, most_pending = self._first, 0 if silent else self._stop, self._most_pending
        pending, is_stage = sink.pending, site.kind == "stage"
        is_point = not site.is_handler
        label = site.label if is_point else f"{site.point}: {site.name}"

        def recorded(event: Any, *rest: Any) -> Any:
            if get_ident() != self.thread:
                return self._in_background(number, call, event, *rest)
            if not (depth := len(stack)):
                self.step = number_at(site, event.step, self.step)
            step = self.step
            wanted = first <= step < stop and not sink.full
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
        # When idle, the exchange may be another trainer's. It can hang, but it is not recorded.
        key = (purpose, self.idle and not self.stack)
        if key not in self._waits:
            site = Site("wait", clipped(purpose))
            self._waits[key] = self.span(site, lambda event: event.exchange(), silent=key[1])
        self.stages = 0
        return self._waits[key](SimpleNamespace(step=self._state.step, exchange=exchange))

    def _in_background(self, number: int, call: Handler, event: Any, *rest: Any) -> Any:
        """Another thread's span does not nest in the loop's, so it is one line, at its end."""
        step, start, failure = self.step, self.now(), {}
        try:
            return call(event, *rest)
        except BaseException as error:
            failure["error"] = summarise(error)
            raise
        finally:
            if self._first <= step < self._stop:
                thread = clipped(threading.current_thread().name)
                times = {"t": start, "ns": self.now() - start}
                self.sink.note(background=number, step=step, thread=thread, **times, **failure)


def summarise(error: BaseException) -> str:
    """An error's type and message, even if its `__str__` fails."""
    return clipped(traceback.format_exception_only(error)[0].strip())


def _marks(event: Any) -> str:
    phase = getattr(event, "phase", None)
    text = f',"phase":{json.dumps(clipped(str(phase)))}' if phase else ""
    return text + (',"filler":true' if getattr(event, "filler", None) else "")
