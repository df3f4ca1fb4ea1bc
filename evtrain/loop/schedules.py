"""When each learning-rate scheduler is stepped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.errors import ConfigError, check_function, unfit_signature, unknown
from evtrain.loop.phases import Phase
from evtrain.loop.planned import Factory, Planned
from evtrain.loop.rates import rescale


@dataclass
class Schedule:
    """A scheduler with its cadence."""

    scheduler: Any
    cadence: Literal["update", "epoch", "metric"]
    metric: str = "val/loss"
    # For a scheduler that `takes_step_count`: the updates, and the epochs or validations, so far.
    counts: list[int] = field(default_factory=lambda: [0, 0])

    @property
    def takes_step_count(self) -> bool:
        """timm's schedulers are given the counts of both updates and epochs, and use one."""
        return hasattr(self.scheduler, "step_update")

    def step(self, *metric: float) -> None:
        if self.takes_step_count:
            self.counts[1] += 1
            self.scheduler.step(self.counts[1], *metric)
        else:
            self.scheduler.step(*metric)


def per_epoch(scheduler: Any) -> Schedule:
    """Wrap a scheduler for `scheduler=`, so that it steps after each epoch, not each update."""
    return Schedule(scheduler, "metric" if isinstance(scheduler, ReduceLROnPlateau) else "epoch")


def on_metric(scheduler: Any, metric: str) -> Schedule:
    """After each validation, step this scheduler with a metric, such as "val/accuracy"."""
    return Schedule(scheduler, "metric", metric)


class Schedules:
    """The schedulers. A bare one steps per update, or on "val/loss" if it needs a metric."""

    def __init__(
        self, given: Any, optimizers: Sequence[Optimizer], phases: Sequence[Phase]
    ) -> None:
        self._optimizers, self._phases = optimizers, phases
        self.all: list[Schedule] = []
        self.planned: list[Planned] = []
        self.add(given)

    def add(self, given: Any, key: object = None) -> None:
        """One scheduler, a list, or a mapping by phase. Each goes with its optimizer's phase."""
        if isinstance(given, Mapping):
            for name, each in given.items():
                self.add(each, name)
            return
        if given is None or isinstance(given, list | tuple):
            for each in given or ():
                self.add(each, key)
            return
        if callable(given) and not hasattr(given, "step"):
            self._add_factory(given, key)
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

    def _add_factory(self, factory: Factory, key: object) -> None:
        check_function("A scheduler's factory", factory, "optimizer", "steps")
        names = [phase.name for phase in self._phases if phase.name]
        if names and key is not None and key not in names:
            raise unknown("phase", key, names, "It is named in scheduler=.")
        phases = [phase for phase in self._phases if not names or key in (None, phase.name)]
        chosen = [any(each in p.optimizers for p in phases) for each in self._optimizers]
        # Where there is none yet, a pack is about to build the optimizer.
        for index in [index for index, is_chosen in enumerate(chosen) if is_chosen] or [0]:
            self.planned.append(Planned(factory, self._optimizers, index, self._phases))
            self.all.append(Schedule(self.planned[-1], "update"))

    def plan(self, step: int, last_step: int | None = None) -> None:
        """Training goes on from `step`: have the factories make their schedulers."""
        for planned in self.planned:
            planned.plan(step, last_step)

    def plan_again(self, step: int) -> None:
        """A running fit has loaded a checkpoint, which may have been planned for another limit."""
        for planned in self.planned:
            if planned.last is not None:
                planned.plan(step, planned.last)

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
            if schedule.takes_step_count:
                schedule.counts[0] += 1
                scheduler.step_update(schedule.counts[0])
            elif schedule.cadence == "update":
                scheduler.step()

    def rescale(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        """Multiply these optimizers' rates, and every rate that their schedulers work from."""
        schedulers = [schedule.scheduler for schedule in self.all]
        for planned in self.planned:
            if planned.optimizer in optimizers:
                schedulers += planned.to_rescale(factor)
        rescale(optimizers, schedulers, factor)

    def after_epoch(self) -> None:
        for schedule in self.all:
            cadence = schedule.cadence
            if cadence == "epoch" or (cadence == "update" and schedule.takes_step_count):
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
    if waits and schedule.takes_step_count and not has_metric:
        raise ConfigError(
            f'{name} steps on a metric. Pass evtrain.on_metric(scheduler, "val/...").'
        )
    arguments = ["epoch"] * schedule.takes_step_count + ["metric"] * has_metric
    if (signature := unfit_signature(scheduler.step, *arguments)) is not None:
        raise ConfigError(
            f"{name}.step takes {signature}, and would be given ({', '.join(arguments)}). Use "
            "evtrain.on_metric for one that takes a metric, or step it from a listener."
        )
