"""The counters, and what the loop's parts may know of the trainer."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from evtrain.loop.phases import Phase
from evtrain.loop.schedules import Schedules
from evtrain.parallel.layout import Layout, LossFunction, ModelOwner

T = TypeVar("T")


@dataclass(slots=True)
class State:
    """The counters: windows finished, updates applied, and epochs finished.

    `micro_steps` counts the batches in those windows, and `items` their weights, over all ranks.
    With phases, `updates` is the sum of `phase_updates`.
    """

    step: int = 0
    updates: int = 0
    epoch: int = 0
    phase_updates: dict[str, int] = field(default_factory=dict)
    micro_steps: int = 0
    items: float = 0
    epoch_began: int = 0  # the step at which this epoch began
    validated: int = 0  # the step after which `fit` last validated

    @property
    def moment(self) -> tuple[int, int]:
        return self.step, self.epoch

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


class Job(ModelOwner, Protocol):
    """The trainer's settings. No part of the loop can be reached through it."""

    state: State
    phases: list[Phase]
    schedules: Schedules
    loss: LossFunction
    weight: Callable[[Any], float]
    accumulate: int
    packs: list[Any]
    declarations: dict[type, object]
    prepared: bool

    @property
    def layout(self) -> Layout: ...

    def declared(self, kind: type[T]) -> T | None: ...


def event_fields(trainer: Job) -> dict[str, Any]:
    """What every event has."""
    return {"trainer": trainer, "step": trainer.state.step, "epoch": trainer.state.epoch}
