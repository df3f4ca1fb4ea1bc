"""Snapshots of the random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy
import torch


@dataclass
class RandomState:
    """The global generators of Python, NumPy and torch, and that of one device."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    device: torch.Tensor | None

    @classmethod
    def capture(cls, device: torch.device | None = None) -> Self:
        on_device = None
        if device is not None and device.type != "cpu":
            on_device = torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_device)

    def restore(self, device: torch.device | None = None) -> None:
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.device is not None and device is not None and device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self.device, device)


@contextmanager
def random_state_kept(device: torch.device | None = None) -> Iterator[None]:
    """Whatever is drawn inside leaves the generators as they were."""
    before = RandomState.capture(device)
    try:
        yield
    finally:
        before.restore(device)
