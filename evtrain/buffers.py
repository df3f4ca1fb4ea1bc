"""The model's buffers: put back after a dropped window, and kept equal across ranks."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain.ranks import World

Slot = tuple[nn.Module, str, bool]


def buffer_slots(model: nn.Module) -> list[Slot]:
    """Where each buffer is registered, and whether it is part of the state dict.

    A forward pass may assign a new tensor to a buffer, so the tensors themselves will not do.
    """
    return [
        (module, name, name not in module._non_persistent_buffers_set)
        for module in model.modules()
        for name in module._buffers
    ]


def writable(buffer: Tensor) -> bool:
    """Sparse and expanded buffers, such as a graph or a row of positions, are constants."""
    if is_lazy(buffer) or buffer.layout != torch.strided:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


class Snapshot:
    """Copies of the buffers, in memory that is reused from one window to the next."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._held: list[Tensor | None] = []
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._outline: list[object] = []

    def take(self) -> None:
        self._held = [module._buffers[name] for module, name, _ in self._slots]
        self._lazy = [
            m
            for (m, _, _), b in zip(self._slots, self._held, strict=True)
            if b is not None and is_lazy(b)
        ]
        self._originals = [b for b in self._held if b is not None and writable(b)]
        outline: list[object] = [(b.shape, b.dtype, b.device) for b in self._originals]
        with torch.no_grad():
            if outline != self._outline:
                self._outline, self._copies = outline, [b.clone() for b in self._originals]
            elif outline:
                torch._foreach_copy_(self._copies, self._originals)

    def restore(self) -> None:
        for (module, name, persistent), held in zip(self._slots, self._held, strict=True):
            # A cache that was rebuilt stays, because the module has noted its new size elsewhere.
            if persistent:
                module._buffers[name] = held
        with torch.no_grad():
            for original, saved in zip(self._originals, self._copies, strict=True):
                if original.shape != saved.shape:
                    original.resize_(saved.shape)
                original.copy_(saved)
        for module in self._lazy:
            # It took shape in this window, so its first values are those to go back to.
            if not any(map(is_lazy, module.buffers())):
                getattr(module, "reset_running_stats", lambda: None)()


@torch.no_grad()
def share_buffers(slots: list[Slot], world: World, source: int) -> None:
    """Give every rank the `source` rank's persistent buffers, in one broadcast per device."""
    by_device = defaultdict(list)
    for module, name, persistent in slots:
        if persistent and (buffer := module._buffers[name]) is not None and writable(buffer):
            by_device[buffer.device].append(buffer)
    for buffers in by_device.values():
        # Widest first, so that every piece of the bytes is aligned for its dtype.
        buffers.sort(key=lambda buffer: -buffer.element_size())
        data = torch.cat([b.contiguous().view(-1).view(torch.uint8) for b in buffers])
        dist.broadcast(data, source, world.group_for(data))
        if world.rank != source:
            pieces = data.split([buffer.nbytes for buffer in buffers])
            for buffer, piece in zip(buffers, pieces, strict=True):
                buffer.copy_(piece.view(buffer.dtype).view(buffer.shape))
