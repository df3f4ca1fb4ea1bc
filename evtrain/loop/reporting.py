"""When metrics are read, and what `on_metrics` listeners get."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from evtrain import signals
from evtrain.events import MetricsEvent
from evtrain.loop.job import Job, event_fields
from evtrain.loop.metrics import Meter, Samples, means


class Reporter:
    """Holds the latest values of each name until a listener is due."""

    def __init__(self, trainer: Job) -> None:
        self._trainer = trainer
        self.meter = Meter()
        self._latest: dict[str, tuple[int, Samples]] = {}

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

    def after_window(self, samples: dict[str, Samples], span: int) -> None:
        """Keep a window's values. Listeners that are due look `span` steps back, at most."""
        trainer = self._trainer
        step = trainer.state.step
        for name, entries in samples.items():
            self._latest[name] = (step, entries)
        if not span:
            return
        recent = {name: latest for name, latest in self._latest.items() if latest[0] > step - span}
        ages: dict[str, int] = {}
        own_ages = {name: step - logged for name, (logged, _) in recent.items()}
        for rank in trainer.mesh.exchange("reducing metrics", own_ages):
            ages.update({name: min(age, ages.get(name, age)) for name, age in rank.items()})
        # Where ranks last logged a name at different steps, the later step's values stand.
        current = {name: recent[name][1] for name, age in own_ages.items() if age == ages[name]}
        self._emit(means(current, trainer.mesh), ages)

    def forget(self) -> None:
        """After a load, the values that are kept may be from steps that have been undone."""
        self._latest = {}

    def publish(self, metrics: dict[str, float]) -> None:
        """Hand every listener values that belong to no window, such as a validation's."""
        if metrics:
            self._emit(metrics, None)

    def flush(self) -> dict[str, float]:
        """The means of what was logged outside a window."""
        return means(self.take(), self._trainer.mesh)

    def _emit(self, metrics: dict[str, float], ages: dict[str, int] | None) -> None:
        trainer = self._trainer
        event = MetricsEvent(**event_fields(trainer), metrics=metrics, _ages=ages)
        trainer.bus.plan.emit[signals.on_metrics](event)
