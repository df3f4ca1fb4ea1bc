"""One pass over the user's data, as this rank sees it, and how to save a position in it."""

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from evtrain.concerns import BatchReading
from evtrain.data.batches import map_tensors
from evtrain.data.contents import OwnGenerators, contents
from evtrain.data.holding import may_refill, snapshot, unshared
from evtrain.distributed import randomness
from evtrain.distributed.mesh import Mesh

_SAMPLED_ENTRIES = 8192
SourceState = dict[str, Any]


class Source:
    """If the data is `shared`, it is one sequence of batches, of which each rank gets its part."""

    def __init__(self, data: Iterable[Any], mesh: Mesh, shared: bool) -> None:
        self.data = data
        self.mesh = mesh
        self.shared = shared
        # This rank takes batches `first`, `first + stride`, and so on.
        self.first, self.stride = (mesh.data_rank, mesh.data_size) if shared else (0, 1)
        # Whether the ranks must agree on one sequence, as those that share a model must too.
        self.agreed = shared and mesh.world.size > 1
        self.one_shot = isinstance(data, Iterator)
        self.resumable = False
        self.reading: BatchReading | None = None
        self.parts = _parts(data)
        self.contents = contents(self.parts)
        # The data's own generators, which decide its order together with the global ones.
        self.generators = OwnGenerators(self.contents)
        self.has_workers = bool(getattr(data, "num_workers", 0))
        self.refills = may_refill(data)
        # Whether the last `reopen` met another order than the one that was saved.
        self.order_changed = False

    def open(self, ahead: int) -> Iterator[Any]:
        """This rank's batches of a new pass, of which it looks at `ahead` at a time."""
        raise NotImplementedError

    def reopen(self, position: int, state: SourceState, ahead: int) -> Iterator[Any]:
        """The rest of a pass, from the `state` that was saved after `position` batches."""
        raise NotImplementedError

    def state_dict(self, taken: int, settled: bool) -> SourceState:
        """The position after this rank has `taken` so many batches since the last opening.

        The pass is `settled` if no batch has been read beyond those.
        """
        raise NotImplementedError

    def resume_between_passes(self, state: SourceState) -> None:
        """Take up a `state` that was saved with no pass under way."""
        raise NotImplementedError

    def expect(self, position: int, count: int) -> None:
        """Every rank is about to take `count` batches, with `position` of the data behind it."""

    def can_read_ahead(self, count: int) -> bool:
        """Whether reading so many more batches early would change nothing, then or later."""
        return False

    def is_moved_by_reading(self) -> bool:
        """Whether reading batches changes state that is needed to read them again."""
        raise NotImplementedError

    def hold(self, batch: Any, held: int) -> Any:
        """The batch, or a copy that is safe to keep while more are read. `held` are kept in all."""
        if self.refills:
            return snapshot(batch)
        return unshared(batch, held) if self.has_workers else batch

    def assume_used(self) -> None:
        """An earlier process of this run has been through this data already."""

    def abandon(self) -> None:
        """The pass will not be finished, and its workers may be dead."""

    def length(self) -> int | None:
        """How many batches the data says it has."""
        try:
            return len(self.data)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers and datasets, those inside a wrapper too, unless it tells them."""
        parts = set(map(id, self.parts))
        told: list[str] = []
        for path, value in self.contents.items():
            is_inner = _is_data(value) and not path.startswith((*told,))
            if (id(value) in parts or is_inner) and callable(getattr(value, "set_epoch", None)):
                told.append(f"{path}.")
                value.set_epoch(epoch)

    def random_state(self) -> SourceState:
        """All the random state that a pass may draw on."""
        return {"global": randomness.capture(), "own": self.generators.capture()}

    def rewind(self, random_state: SourceState) -> None:
        randomness.restore(random_state["global"])
        self.generators.restore(random_state["own"])


def fingerprint(value: Any) -> int:
    """A checksum of the tensors, numbers and texts in a batch. It never reads a device."""
    parts: list[bytes] = []

    def add_tensor(tensor: torch.Tensor) -> None:
        parts.append(repr(tensor.shape).encode())
        if tensor.is_cpu and tensor.layout == torch.strided:
            sample = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED_ENTRIES]
            parts.append(sample.clone().view(torch.uint8).numpy().tobytes())

    def add_other(leaf: Any) -> None:
        if isinstance(leaf, int | float | str | os.PathLike) or hasattr(leaf, "tolist"):
            parts.append(repr(leaf).encode())

    map_tensors(add_tensor, value, add_other)
    return zlib.crc32(b"".join(parts))


def samplers(loader: DataLoader[Any]) -> list[Any]:
    """A loader's samplers, from the one that it iterates inwards."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    return chain


def _is_data(value: Any) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")


def _parts(data: Any) -> list[Any]:
    """The data, with a loader's samplers and datasets, those inside a Subset included."""
    if not isinstance(data, DataLoader):
        return [data]
    found = [data, *samplers(data)]
    datasets = [data.dataset]
    while datasets:
        found.append(dataset := datasets.pop())
        if isinstance(dataset, torch.utils.data.Subset):
            datasets.append(dataset.dataset)
        elif isinstance(dataset, torch.utils.data.ConcatDataset):
            datasets += dataset.datasets
    return list({id(part): part for part in found}.values())
