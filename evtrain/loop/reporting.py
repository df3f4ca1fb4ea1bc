"""When metrics are read, and what `on_metrics` listeners and the history get."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from evtrain import signals
from evtrain.events import MetricsEvent
from evtrain.loop.agenda import agenda_of
from evtrain.loop.history import Recorder
from evtrain.loop.job import Job, event_fields
from evtrain.loop.metrics import NO_BATCH, Meter, Samples, means, sums

# Values wait on their device for a listener to be due, but for no more steps than this.
READ_EVERY = 250


@dataclass
class _Row:
    """What a listener is given next: the sums of the steps up to `end`."""

    end: int = 0
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    averaged: set[str] = field(default_factory=set)

    def add(self, name: str, total: float, weight: float, of_batches: bool, dropped: bool) -> None:
        """Average the values of batches, leaving out dropped windows. Keep the latest of others."""
        if name not in self.averaged:
            self.sums[name] = total, weight
            if of_batches and not dropped:
                self.averaged.add(name)
        elif not dropped:
            before, weight_before = self.sums[name]
            self.sums[name] = before + total, weight_before + weight


class Reporter:
    """Holds what windows have logged until someone needs it."""

    def __init__(self, trainer: Job) -> None:
        self._trainer = trainer
        self.meter, self.recorder = Meter(), Recorder()
        self.silent = False
        # For each window: its step, whether it was dropped, and its values.
        self._unread: list[tuple[int, bool, dict[str, Samples]]] = []
        self._rows: dict[int, _Row] = {}  # by the listeners' `every`

    def take(self) -> dict[str, Samples]:
        """All that was logged since the last call."""
        samples, self.meter.samples = self.meter.samples, {}
        return samples

    def discard(self) -> None:
        """Forget what has been logged since the last window."""
        self.meter = Meter()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """What is logged inside goes to a meter of its own."""
        outside, self.meter = self.meter, Meter()
        try:
            yield
        finally:
            self.meter = outside

    def mean_loss(self, prefix: str) -> Tensor:
        """The mean over the window so far, and over all ranks."""
        samples = self.meter.samples.get(f"{prefix}loss")
        mean = means({"loss": samples} if samples else {}, self._trainer.mesh)["loss"]
        return torch.tensor(mean, dtype=torch.float64)

    def keep(self, dropped: bool) -> None:
        """A window has ended. Its `post_step` listeners may still add to its values, or save."""
        self._unread.append((self._trainer.state.step, dropped, self.meter.samples))

    def after_window(self, logged: dict[str, Samples], dropped: bool, due: bool) -> None:
        """If a listener on any rank is `due`, all ranks read their values."""
        if self.meter.samples is not logged:  # a save has read those, and more may have followed
            self.keep(dropped)
        self.meter.samples, step = {}, self._trainer.state.step
        if due or not step % READ_EVERY:
            self.catch_up()
        if due:
            rows = {
                every: {name: total / weight for name, (total, weight) in row.sums.items()}
                for every, row in self._rows.items()
                if row.end == step
            }
            self._emit(rows[min(rows)] if rows else {}, rows)

    def catch_up(self) -> None:
        """Add the waiting values to the rows and the history. Call it on all ranks together."""
        unread, self._unread = self._unread, []
        if unread and unread[-1][2] is self.meter.samples:
            self.meter.samples = {}
        waiting = {
            (step, name, entries[0][1] is not NO_BATCH, dropped): entries
            for step, dropped, samples in unread
            for name, entries in samples.items()
        }
        found = sums(waiting, self._trainer.mesh)
        intervals = agenda_of(self._trainer.bus).intervals
        rows = self._rows = {every: self._rows.get(every) or _Row() for every in intervals}
        # Step by step, so that the sums do not depend on when they were read.
        for key in sorted(found, key=itemgetter(0)):
            (step, name, of_batches, dropped), (total, weight) = key, found[key]
            if not dropped:
                self.recorder.add_window(step, name, total, weight)
            for every in intervals:
                if step > rows[every].end:
                    rows[every] = _Row(end=step + -step % every)
                rows[every].add(name, total, weight, of_batches, dropped)

    def state_dict(self) -> dict[int, Any]:
        """The rows that this rank's listeners have yet to get. Call `catch_up` first."""
        return {every: vars(row) for every, row in self._rows.items()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._unread, self._rows = [], {every: _Row(**row) for every, row in state.items()}

    def publish(self, metrics: dict[str, float], of_fit: bool = True) -> None:
        """Hand every listener values that belong to no window, such as a validation's."""
        if of_fit:
            self.recorder.add(self._trainer.state.step, metrics)
        if metrics:
            self._emit(metrics, None)

    def flush(self) -> dict[str, float]:
        """The means of what was logged outside a window."""
        return means(self.take(), self._trainer.mesh)

    def _emit(self, metrics: dict[str, float], rows: dict[int, dict[str, float]] | None) -> None:
        if not self.silent:
            event = MetricsEvent(**event_fields(self._trainer), metrics=metrics, _rows=rows)
            self._trainer.bus.plan.emit[signals.on_metrics](event)
