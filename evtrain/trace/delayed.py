"""Numbers that are read late, so that recording them does not hold a device up."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from evtrain.bus.subscription import Handler
from evtrain.trace.recorder import Recorder
from evtrain.trace.sink import Sink, number
from evtrain.trace.spans import Site

_PLOTTED = ("loss", "grad_norm")
_STEPS_PER_READ = 50
_MOST_EVENTS = 4096


class Curves:
    """Each step's loss and gradient norm on this rank, from what the loop has logged anyway."""

    def __init__(self, sink: Sink, device: torch.device) -> None:
        self._sink = sink
        self._most_unread = 1 if device.type == "cpu" else _STEPS_PER_READ
        self._unread: deque[tuple[int, Mapping[str, float]]] = deque()

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Keep a step's lazy means."""
        self._unread.append((step, metrics))
        if len(self._unread) >= self._most_unread:
            self.drain()

    def drain(self) -> None:
        """Read and record all that are kept."""
        while self._unread:
            step, metrics = self._unread.popleft()
            # With phases, a name has the phase's before or after it.
            names = [name for name in metrics if not set(name.split("/")).isdisjoint(_PLOTTED)]
            self._sink.note(metrics={name: number(metrics[name]) for name in names}, step=step)


class DeviceTimes:
    """The time between two events on the device's current stream, around each span."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        self._recorder = recorder
        self._device = device
        self._unread: deque[tuple[int, int, Any, Any]] = deque()

    def timed(self, site: Site, call: Handler) -> Handler:
        """`call` between two events. It must run first thing inside the site's span."""
        recorder, site_number = self._recorder, self._recorder.number_of(site)

        def timed(event: Any, *rest: Any) -> Any:
            if not recorder.records(event.step):
                return call(event, *rest)
            start, began = recorder.moved, self._mark()
            result = call(event, *rest)
            self._unread.append((site_number, start, began, self._mark()))
            self.drain(leave=_MOST_EVENTS)
            return result

        return timed

    def drain(self, leave: int = 0) -> None:
        """Record the spans that the device has finished, and wait for all but `leave`."""
        unread = self._unread
        while unread and (len(unread) > leave or unread[0][-1].query()):
            site_number, start, began, ended = unread.popleft()
            ended.synchronize()
            nanoseconds = round(began.elapsed_time(ended) * 1e6)
            self._recorder.sink.note(device=site_number, t=start, ns=nanoseconds)

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
