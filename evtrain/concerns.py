"""Plain data that packs declare, so that they can work together without knowing each other.

A pack returns these from `declarations()`. Any other reads one with `trainer.declared(kind)`, or
takes it over with `trainer.claim(kind, self)`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class Dtypes:
    """Parameters are held in `parameters`; operations run in `autocast`, if it is given."""

    parameters: torch.dtype = torch.float32
    autocast: torch.dtype | None = None

    def __str__(self) -> str:
        names = {torch.float32: "32", torch.float16: "16", torch.bfloat16: "bf16"}
        return f"{names[self.autocast or self.parameters]}-{'mixed' if self.autocast else 'true'}"


@dataclass
class LossScale:
    """Dynamic loss scaling: halved on an overflow, doubled after `growth_interval` updates."""

    initial: float = 65536.0
    floor: float = 1.0
    growth_interval: int = 2000
    by_phase: dict[str | None, float] = field(default_factory=dict, repr=False)

    def value(self, phase: str | None = None) -> float:
        """The scale now. Each phase has its own."""
        return self.by_phase.get(phase, self.initial)


@dataclass(frozen=True)
class Clipping:
    """Gradients are clipped to `max`, as a whole by their norm, or each entry by its value."""

    by: Literal["norm", "value"]
    max: float | Mapping[str, float]
    norm_type: float = 2.0

    def limit(self, phase: str | None) -> float | None:
        """With a `max` for each phase, those that it does not name are not clipped."""
        return self.max if isinstance(self.max, int | float) else self.max.get(phase or "")


@dataclass(frozen=True)
class Sharding:
    """The named pack keeps the ranks' weights equal. A job with several ranks needs one."""

    backend: str


@dataclass(frozen=True)
class ModelParallel:
    """Each run of `size` ranks shares one copy of the model, and gets the same batches.

    `divide(modules, devices)` is called as modules get their weights. It may turn their parameters
    into DTensors on that DeviceMesh of the `size` ranks.
    """

    size: int
    divide: Callable[[list[Any], Any], None] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Resumable:
    """The run may be resumed at any step, so a stream's random draws must be repeatable."""


@dataclass(frozen=True)
class BatchReading:
    """`reader(loader)` gives a quicker function from indices to the same batch, or None."""

    reader: Callable[[Any], Callable[[Any], Any] | None] = field(repr=False)


@dataclass(frozen=True)
class UpdateKernel:
    """`obstacle(optimizer)` says why its update cannot be skipped on the device, or is None.

    With `queue_on_cpu`, a CPU takes the same order as an accelerator.
    """

    obstacle: Callable[[Any], str | None] = field(repr=False)
    queue_on_cpu: bool = False


@dataclass(frozen=True)
class Replays:
    """`run(name, work, tensors, settings, *numbers)` gives `work(*numbers)`, perhaps from a graph.

    `work` must depend on nothing but the `tensors`' memory, the `settings` and the `numbers`. It
    may get those as tensors on the device. `check()` raises if a replay was out of date.
    """

    run: Callable[..., Any] = field(repr=False)
    check: Callable[[], None] = field(repr=False)
