"""Plain data that packs declare, so that they can work together without knowing each other.

A pack returns these from `declarations()`. Any other reads one with `trainer.declared(kind)`, or
takes it over with `trainer.claim(kind, self)`.
"""

from dataclasses import dataclass
from typing import Literal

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

    value: float = 65536.0
    floor: float = 1.0
    growth_interval: int = 2000


@dataclass(frozen=True)
class Clipping:
    """Gradients are clipped to `max`, as a whole by their norm, or each entry by its value."""

    by: Literal["norm", "value"]
    max: float
    norm_type: float = 2.0


@dataclass(frozen=True)
class Sharding:
    """The named pack keeps the ranks' weights equal. A job with several ranks needs one."""

    backend: str
