"""Numbers that are read late, so that recording them does not hold a device up."""

import functools
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from evtrain.bus.subscription import Handler
from evtrain.trace.recorder import Recorder
from evtrain.trace.sink import number
from evtrain.trace.spans import Site

_READ_AFTER_NS = 10**9
_MOST_STEPS = 100
_MOST_EVENTS = 4096


class Curves:
    """Each step's loss and gradient norm on this rank, from what the loop has logged anyway."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.unread: deque[tuple[int, int, Mapping[str, float]]] = deque()

    def add(self, metrics: Mapping[str, float]) -> None:
        """Keep a step's lazy means, and read them all once the oldest has waited long enough."""
        now = self._recorder.moved
        self.unread.append((self._recorder.step, now, metrics))
        if now - self.unread[0][1] > _READ_AFTER_NS or len(self.unread) == _MOST_STEPS:
            self.drain()

    def drain(self) -> None:
        """Read and record all that are kept."""
        while self.unread:
            step, time, metrics = self.unread.popleft()
            values = {name: number(metrics[name]) for name in metrics if _is_plotted(name)}
            self._recorder.sink.note(metrics=values, step=step, t=time)


class DeviceTimes:
    """The time between two events on the device's current stream, around each span."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        self._recorder = recorder
        self._device = device
        self.unread: deque[tuple[int, int, Any, Any]] = deque()

    def timed(self, site: Site, call: Handler) -> Handler:
        """`call` between two events. It must run first thing inside the site's span."""
        recorder, site_number = self._recorder, self._recorder.number_of(site)

        def timed(event: Any, *rest: Any) -> Any:
            if not recorder.is_recording():
                return call(event, *rest)
            start, began = recorder.moved, self._mark()
            result = call(event, *rest)
            self.unread.append((site_number, start, began, self._mark()))
            self.drain(leave=_MOST_EVENTS)
            return result

        return timed

    def drain(self, leave: int = 0) -> None:
        """Record the spans that the device has finished, and wait for all but `leave`."""
        unread = self.unread
        while unread and (len(unread) > leave or unread[0][-1].query()):
            site_number, start, began, ended = unread.popleft()
            ended.synchronize()
            nanoseconds = round(began.elapsed_time(ended) * 1e6)
            self._recorder.sink.note(device=site_number, t=start, ns=nanoseconds)

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


@functools.lru_cache
def _is_plotted(name: str) -> bool:
    """With phases, a name has its phase's before or after it."""
    return not {"loss", "grad_norm"}.isdisjoint(name.split("/"))
