"""Replaying the norm and the optimizer's kernels, while the gradients stay in the same memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evtrain import Trainer
from evtrain.concerns import UpdateKernel
from evtrain_plugins.capture.buffers import Buffer, counted_as_own
from evtrain_plugins.capture.recording import Graphs
from evtrain_plugins.capture.tape import Unreplayable

# Work whose memory or settings have changed so often runs eagerly from then on.
_MOST_RECORDINGS = 16


@dataclass
class _Work:
    """The `slots` hold, on the device, the numbers that may change between replays."""

    slots: list[Tensor]
    last_key: list[Any] | None = None
    # The graph outlasts a step whose gradients are elsewhere, as when a new shape warms up.
    recorded_key: list[Any] | None = None
    recorded: Any = None
    recordings: int = 0


class Updates:
    """Records each piece of work once it has run twice on the same memory.

    A CPU gains nothing by it, and does it only under `Fused(queue_on_cpu=True)`, for tests.
    """

    def __init__(self, trainer: Trainer, graphs: Graphs, buffers: dict[Tensor, Buffer]) -> None:
        kernel = trainer.declared(UpdateKernel)
        self.wanted = trainer.device.type != "cpu" or bool(kernel and kernel.queue_on_cpu)
        self._device, self._graphs, self._buffers = trainer.device, graphs, buffers
        self._works: dict[Hashable, _Work] = {}
        # Whether the last pass was a replay. Otherwise the gradients are in passing memory.
        self.is_steady = False
        self.replays = 0

    def run(
        self,
        name: Hashable,
        work: Callable[..., Any],
        tensors: list[Tensor],
        settings: list[Any],
        *numbers: Tensor | float | None,
    ) -> Any:
        """`work(*numbers)`, which uses these tensors and settings. See `concerns.Replays`."""
        if not self.wanted or not tensors or tensors[0].device != self._device:
            return work(*numbers)
        if (own := self._works.get(name)) is None:
            own = self._works[name] = _Work([self._new_slot() for _ in numbers])
        # Eager steps take the numbers from the device too, so that they round alike.
        slots = list(map(_filled, own.slots, numbers))
        # A GPU's allocator may give a freed address to a tensor of another size.
        key = [*settings, *map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]
        key += (each is None for each in numbers)
        if key != own.recorded_key and key == own.last_key and self.is_steady:
            self._record(own, key, partial(work, *slots))
        own.last_key = key
        if key != own.recorded_key:
            return work(*slots)
        result, replay = own.recorded
        replay()
        self.replays += 1
        return result if result is None else result.clone()

    def _new_slot(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=self._device)

    def _record(self, own: _Work, key: list[Any], work: Callable[[], Any]) -> None:
        if own.recordings == _MOST_RECORDINGS:
            return
        own.recordings += 1
        try:
            with counted_as_own(self._buffers.values()):
                own.recorded, own.recorded_key = self._graphs.record(work, shares_pool=False), key
        except (RuntimeError, Unreplayable):  # nothing has run, so the eager step can
            own.recordings = _MOST_RECORDINGS


def _filled(slot: Tensor, number: Tensor | float | None) -> Tensor | None:
    if number is None:
        return None
    return slot.copy_(number) if isinstance(number, Tensor) else slot.fill_(number)
