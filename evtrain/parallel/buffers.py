"""The model's buffers: put back after a dropped window, and kept equal across ranks."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdRef

from evtrain.distributed.mesh import Mesh
from evtrain.torch_internals import foreach_copy_, is_persistent, own_buffers, version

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
    """Whether it can be copied into. Sparse and expanded buffers are taken to be constants."""
    if is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_inference():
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
        """Copy the buffers as they are now."""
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
        """Put back what `take` copied."""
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
        self._saved, self._source = False, 0
        self._shared: list[Slot] = []  # persistent, and alike on all ranks
        self._caches: set[str] = set()  # each rank's own
        self._agreed: dict[tuple[nn.Module, str], object] = {}
        self._tables: list[dict[str, Tensor | None]] = []
        self._slots: list[Slot] = []
        self._snapshots = Snapshot([]), Snapshot([])

    def find(self) -> None:
        """Look for the buffers anew. Those that known modules register are noticed without it."""
        self._tables = list(map(own_buffers, self._model.modules()))
        if not self._saved and (slots := buffer_slots(self._model)) != self._slots:
            self._slots = slots
            # A filler adds nothing to shared statistics, which the other ranks' batches do move.
            own = [slot for slot in slots if not isinstance(slot[0], nn.SyncBatchNorm)]
            self._snapshots = Snapshot(slots), Snapshot(own)

    def save(self) -> None:
        """Copy the buffers, before a window that may be dropped."""
        if self._slots or any(self._tables):
            self._follow()
            self._snapshots[0].take()
            self._saved = True

    def undo(self) -> None:
        """Put the saved buffers back, after a dropped window."""
        if self._saved:
            self._saved = False
            self._snapshots[0].restore()

    def keep(self, mesh: Mesh, source: int) -> None:
        """After an update, give all ranks the buffers of the data-parallel rank `source`."""
        self._saved, self._source = False, source
        if self._shared:
            _broadcast(self._shared, mesh, source)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the code inside does to the buffers, other than SyncBatchNorm's."""
        self._snapshots[1].take()
        yield
        self._snapshots[1].restore()

    def unagreed(self) -> bool:
        """Whether `agree` is due, since this rank has a new, resized or rebuilt buffer."""
        self._follow()
        return not self._tables or self._stamps() != self._agreed

    def agree(self, mesh: Mesh) -> None:
        """On all ranks: compare the buffers, and make those equal that are no rank's own cache."""
        if mesh.data_size == 1:
            return
        self.find()
        names = {module: name for name, module in self._model.named_modules()}
        stamps, slots, outlines, changed = self._stamps(), {}, {}, set()
        for slot in self._slots:
            module, name, persistent = slot
            if (buffer := own_buffers(module).get(name)) is not None and writable(buffer):
                slots[path := f"{names[module]}.{name}"] = slot
                before = self._agreed.get((module, name))
                # A cache may keep its shape, while its module notes what it was built for.
                notes = None if persistent or before is None else _noted_sizes(module)
                outlines[path] = buffer.shape, buffer.dtype, persistent, notes
                if stamps[module, name] != before:
                    changed.add(path)
        ranks = mesh.exchange("comparing buffers", (outlines, changed))
        common = sorted(set(outlines).intersection(*(theirs for theirs, _ in ranks)))
        alike = [p for p in common if all(theirs[p] == outlines[p] for theirs, _ in ranks)]
        self._caches.update(set(common).difference(alike))
        changed.update(*(theirs for _, theirs in ranks))
        due = [p for p in alike if p in changed and (slots[p][2] or p not in self._caches)]
        _broadcast([slots[path] for path in due], mesh, self._source)
        self._shared = [slots[path] for path in alike if slots[path][2]]
        self._agreed = self._stamps()

    def _follow(self) -> None:
        if sum(map(len, self._tables)) != len(self._slots):
            self.find()

    def _stamps(self) -> dict[tuple[nn.Module, str], object]:
        stamps: dict[tuple[nn.Module, str], object] = {}
        for module, name, persistent in self._slots:
            if (buffer := own_buffers(module).get(name)) is not None and not is_lazy(buffer):
                # A reference, since an id could be reused by the next tensor under this name.
                stamp = buffer.shape if persistent else (WeakIdRef(buffer), version(buffer))
                stamps[module, name] = stamp
        return stamps


def _noted_sizes(module: nn.Module) -> list[object]:
    return [
        value.item() if isinstance(value, Tensor) else value
        for value in vars(module).values()
        if type(value) in (int, torch.Size)
        or (type(value) is tuple and all(type(size) is int for size in value))
        or (type(value) is Tensor and not value.ndim and not value.is_floating_point())
    ]


@contextmanager
def out_of_shared_statistics(model: nn.Module) -> Iterator[None]:
    """Inside, each SyncBatchNorm joins its collectives with no rows, as torch allows."""
    inputs: list[Tensor] = []

    def withhold(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs.append(arguments[0])
        return arguments[0][:0], *arguments[1:]

    def stand_in(module: nn.Module, arguments: tuple[Any, ...], empty: Tensor) -> Tensor:
        # Any finite values will do. The sum keeps the layer, and its collective, in the graph.
        rows = inputs.pop()
        return (F.layer_norm(rows, rows.shape[1:]) + empty.sum()).to(empty.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm) and module.training:
                hooks.enter_context(module.register_forward_pre_hook(withhold))
                hooks.enter_context(module.register_forward_hook(stand_in, prepend=True))
        yield


@torch.no_grad()
def _broadcast(slots: list[Slot], mesh: Mesh, source: int) -> None:
    """Give the data-parallel group these buffers of its rank `source`."""
    by_device = defaultdict(list)
    for module, name, _ in slots:
        if (buffer := own_buffers(module).get(name)) is not None and writable(buffer):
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
