"""When each learning-rate scheduler is stepped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.errors import ConfigError, unknown


@dataclass(frozen=True)
class Schedule:
    """A scheduler with its cadence."""

    scheduler: Any
    cadence: Literal["update", "epoch", "metric"]
    metric: str = "val/loss"


def per_epoch(scheduler: Any) -> Schedule:
    """Step this scheduler after each epoch, not after each update."""
    return Schedule(scheduler, "metric" if isinstance(scheduler, ReduceLROnPlateau) else "epoch")


def on_metric(scheduler: Any, metric: str) -> Schedule:
    """After each validation, step this scheduler with a metric, such as "val/accuracy"."""
    return Schedule(scheduler, "metric", metric)


class Schedules:
    """The schedulers. A bare one steps per update, or on "val/loss" if it needs a metric."""

    def __init__(self, given: Any, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.all: list[Schedule] = []
        self.per_update: list[Any] = []
        for scheduler in given if isinstance(given, list | tuple) else [given]:
            if scheduler is not None:
                self.add(scheduler)

    def add(self, given: Any) -> None:
        cadence: Any = "metric" if isinstance(given, ReduceLROnPlateau) else "update"
        schedule = given if isinstance(given, Schedule) else Schedule(given, cadence)
        scheduler = schedule.scheduler
        if not callable(getattr(scheduler, "step", None)) or isinstance(scheduler, Optimizer):
            raise ConfigError(f"A {type(scheduler).__name__} is no scheduler. Pass one of torch's.")
        if hasattr(scheduler, "optimizer") and scheduler.optimizer not in self._optimizers:
            raise ConfigError(
                f"The {type(scheduler).__name__} drives an optimizer that the trainer does not "
                "have. Build it on the optimizer that you pass."
            )
        self.all.append(schedule)
        if schedule.cadence == "update":
            self.per_update.append(scheduler)

    def require_no_metric(self) -> None:
        for schedule in self.all:
            if schedule.cadence == "metric":
                raise ConfigError(
                    f"The {type(schedule.scheduler).__name__} steps on {schedule.metric!r} after "
                    "each validation, and there is none. Pass validation data to fit()."
                )

    def after_epoch(self) -> None:
        for schedule in self.all:
            if schedule.cadence == "epoch":
                schedule.scheduler.step()

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        for schedule in self.all:
            if schedule.cadence == "metric":
                if schedule.metric not in metrics:
                    raise unknown("metric", schedule.metric, metrics, "A scheduler steps on it.")
                schedule.scheduler.step(metrics[schedule.metric])
