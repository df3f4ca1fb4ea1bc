"""When each learning-rate scheduler is stepped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.errors import ConfigError, unfit_signature, unknown
from evtrain.loop.phases import Phase
from evtrain.torch_internals import inner_schedulers

_GROUP_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}
# Where the schedulers of torch and timm keep rates, besides the lists whose names end in "_lrs".
_RATE_LISTS = {"_last_lr", "base_values", "warmup_steps"}
_RATES = {"eta_min", "lr_min", "warmup_lr_init", "lr_final"}


@dataclass
class Schedule:
    """A scheduler with its cadence."""

    scheduler: Any
    cadence: Literal["update", "epoch", "metric"]
    metric: str = "val/loss"
    # For a scheduler like timm's, which is told the time: updates, and epochs or validations.
    counts: list[int] = field(default_factory=lambda: [0, 0])

    @property
    def is_told_the_time(self) -> bool:
        """Such a scheduler hears of both updates and epochs, and knows which it goes by."""
        return hasattr(self.scheduler, "step_update")

    def step(self, *metric: float) -> None:
        if self.is_told_the_time:
            self.counts[1] += 1
            self.scheduler.step(self.counts[1], *metric)
        else:
            self.scheduler.step(*metric)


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
        _require_steppable(schedule)
        self.all.append(schedule)

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {
                "class": type(each.scheduler).__name__,
                "state": getattr(each.scheduler, "state_dict", dict)(),
                "counts": each.counts,
            }
            for each in self.all
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for schedule, stored in zip(self.all, state, strict=True):
            schedule.counts = stored.get("counts", [0, 0])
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
        for schedule in self.all:
            scheduler = schedule.scheduler
            # One that names no optimizer goes with the first.
            if getattr(scheduler, "optimizer", self._optimizers[0]) not in phase.optimizers:
                continue
            if schedule.is_told_the_time:
                schedule.counts[0] += 1
                scheduler.step_update(schedule.counts[0])
            elif schedule.cadence == "update":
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
                    if key.endswith("_lrs") or (key in _RATE_LISTS and isinstance(value, list)):
                        setattr(scheduler, key, [rate * factor for rate in value])
                    elif key in _RATES:
                        setattr(scheduler, key, value * factor)

    def after_epoch(self) -> None:
        for schedule in self.all:
            cadence = schedule.cadence
            if cadence == "epoch" or (cadence == "update" and schedule.is_told_the_time):
                schedule.step()

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        for schedule in self.all:
            if schedule.cadence == "metric":
                if schedule.metric not in metrics:
                    raise unknown("metric", schedule.metric, metrics, "A scheduler steps on it.")
                schedule.step(metrics[schedule.metric])


def _require_steppable(schedule: Schedule) -> None:
    scheduler, has_metric = schedule.scheduler, schedule.cadence == "metric"
    name = type(scheduler).__name__
    waits = any(
        isinstance(part, ReduceLROnPlateau) for part in getattr(scheduler, "__dict__", {}).values()
    )
    if waits and schedule.is_told_the_time and not has_metric:
        raise ConfigError(
            f'{name} steps on a metric. Pass evtrain.on_metric(scheduler, "val/...").'
        )
    arguments = ["epoch"] * schedule.is_told_the_time + ["metric"] * has_metric
    if (signature := unfit_signature(scheduler.step, *arguments)) is not None:
        raise ConfigError(
            f"{name}.step takes {signature}, and would be given ({', '.join(arguments)}). Use "
            "evtrain.on_metric for one that takes a metric, or step it from a listener."
        )
