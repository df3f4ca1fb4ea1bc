"""When each learning-rate scheduler is stepped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.errors import ConfigError, unknown
from evtrain.loop.phases import Phase
from evtrain.torch_internals import inner_schedulers

_GROUP_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}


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
        self._per_update: list[Any] = []
        self.add(given)

    def add(self, given: Any) -> None:
        """One scheduler, a list, or a mapping by phase. Each goes with its optimizer's phase."""
        if given is None or isinstance(given, list | tuple | Mapping):
            for each in given.values() if isinstance(given, Mapping) else given or ():
                self.add(each)
            return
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
            self._per_update.append(scheduler)

    def state_dict(self) -> list[dict[str, Any]]:
        schedulers = [schedule.scheduler for schedule in self.all]
        return [
            {"class": type(each).__name__, "state": getattr(each, "state_dict", dict)()}
            for each in schedulers
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for schedule, stored in zip(self.all, state, strict=True):
            if hasattr(schedule.scheduler, "load_state_dict"):
                schedule.scheduler.load_state_dict(stored["state"])

    def require_no_metric(self) -> None:
        for schedule in self.all:
            if schedule.cadence == "metric":
                raise ConfigError(
                    f"The {type(schedule.scheduler).__name__} steps on {schedule.metric!r} after "
                    "each validation, and there is none. Pass validation data to fit()."
                )

    def after_update(self, phase: Phase) -> None:
        for scheduler in self._per_update:
            # One that names no optimizer goes with the first.
            if getattr(scheduler, "optimizer", self._optimizers[0]) in phase.optimizers:
                scheduler.step()

    def rescale(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        """Multiply these optimizers' rates, and every rate that their schedulers work from."""
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            for key in group.keys() & _GROUP_RATES:
                # A tensor is changed in place, since compiled code may hold it.
                group[key] *= factor
        schedulers = [schedule.scheduler for schedule in self.all]
        while schedulers:
            scheduler = schedulers.pop()
            schedulers += inner_schedulers(scheduler)
            is_scaled = getattr(scheduler, "optimizer", None) in optimizers
            # A plateau scheduler works from the current rate, and its floor is the user's.
            if is_scaled and not isinstance(scheduler, ReduceLROnPlateau):
                for key, value in list(vars(scheduler).items()):
                    if key.endswith("_lrs") or key == "_last_lr":
                        setattr(scheduler, key, [rate * factor for rate in value])
                    elif key == "eta_min":
                        scheduler.eta_min = value * factor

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
