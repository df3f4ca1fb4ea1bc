"""Replaying the norm and the optimizer's kernels, while the gradients stay in the same memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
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
    key: list[Any] = field(default_factory=list)
    numbers: list[Tensor | None] = field(default_factory=list)
    recorded: tuple[Any, Callable[[], None]] | None = None
    recordings: int = 0


class Updates:
    """A CPU gains nothing by it, and does it only if `queue_on_cpu` asks for a GPU's ways."""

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
        own = self._works.setdefault(name, _Work())
        key = [*settings, *map(Tensor.data_ptr, tensors), *(each is None for each in numbers)]
        is_repeated, own.key = key == own.key, key
        if not is_repeated:
            own.recorded, own.numbers = None, list(map(self._slot, numbers))
        # Eager steps take the numbers from the device too, so that they round alike.
        for slot, number in zip(own.numbers, numbers, strict=True):
            if slot is not None and number is not None:
                slot.copy_(number) if isinstance(number, Tensor) else slot.fill_(number)
        if (
            not own.recorded
            and is_repeated
            and self.is_steady
            and own.recordings < _MOST_RECORDINGS
        ):
            self._record(own, work)
        if own.recorded is None:
            return work(*own.numbers)
        result, replay = own.recorded
        replay()
        self.replays += 1
        return result if result is None else result.clone()

    def _slot(self, number: object) -> Tensor | None:
        return None if number is None else torch.zeros((), dtype=torch.float32, device=self._device)

    def _record(self, own: _Work, work: Callable[..., Any]) -> None:
        own.recordings += 1
        self._graphs.start_again()
        try:
            with counted_as_own(self._buffers.values()):
                own.recorded = self._graphs.record(lambda: work(*own.numbers))
        except (RuntimeError, Unreplayable):  # nothing has run, so the eager step can
            own.recordings = _MOST_RECORDINGS
