"""The model's buffers: put back after a dropped window, and kept equal across ranks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain.distributed.mesh import Mesh
from evtrain.torch_internals import foreach_copy_, is_persistent, own_buffers

Slot = tuple[nn.Module, str, bool]


def buffer_slots(model: nn.Module) -> list[Slot]:
    """Where each buffer is registered, and whether it is part of the state dict.

    A forward pass may assign a new tensor to a buffer, so the tensors themselves will not do.
    """
    return [
        (module, name, is_persistent(module, name))
        for module in model.modules()
        for name in own_buffers(module)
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
        self._held = [own_buffers(module)[name] for module, name, _ in self._slots]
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
                foreach_copy_(self._copies, self._originals)

    def restore(self) -> None:
        for (module, name, persistent), held in zip(self._slots, self._held, strict=True):
            # A cache that was rebuilt stays, because the module has noted its new size elsewhere.
            if persistent:
                own_buffers(module)[name] = held
        with torch.no_grad():
            for original, saved in zip(self._originals, self._copies, strict=True):
                if original.shape != saved.shape:
                    original.resize_(saved.shape)
                original.copy_(saved)
        for module in self._lazy:
            # It took shape in this window, so its first values are those to go back to.
            if not any(map(is_lazy, module.buffers())):
                getattr(module, "reset_running_stats", lambda: None)()


class WindowBuffers:
    """The buffers through one window: put back if it is dropped, and else made equal."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved = False

    @cached_property
    def _slots(self) -> list[Slot]:
        return buffer_slots(self._model)

    @cached_property
    def _snapshots(self) -> tuple[Snapshot, Snapshot]:
        return Snapshot(self._slots), Snapshot(self._slots)

    def save(self) -> None:
        if self._slots:
            self._snapshots[0].take()
            self._saved = True

    def undo(self) -> None:
        if self._saved:
            self._saved = False
            self._snapshots[0].restore()

    def keep(self, mesh: Mesh, source: int) -> None:
        self._saved = False
        if mesh.data_size > 1 and self._slots:
            broadcast_buffers(self._slots, mesh, source)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """What runs inside leaves them as they were."""
        self._snapshots[1].take()
        yield
        self._snapshots[1].restore()


@torch.no_grad()
def broadcast_buffers(slots: list[Slot], mesh: Mesh, source: int) -> None:
    """Give the data-parallel group the persistent buffers of its rank `source`."""
    by_device = defaultdict(list)
    for module, name, persistent in slots:
        if persistent and (buffer := own_buffers(module)[name]) is not None and writable(buffer):
            by_device[buffer.device].append(buffer)
    for buffers in by_device.values():
        # Widest first, so that every piece of the bytes is aligned for its dtype.
        buffers.sort(key=lambda buffer: -buffer.element_size())
        data = torch.cat([b.contiguous().view(-1).view(torch.uint8) for b in buffers])
        dist.broadcast(data, mesh.world_rank(source), mesh.data_group(data.device))
        if mesh.data_rank != source:
            pieces = data.split([buffer.nbytes for buffer in buffers])
            for buffer, piece in zip(buffers, pieces, strict=True):
                buffer.copy_(piece.view(buffer.dtype).view(buffer.shape))
