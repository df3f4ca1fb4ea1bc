"""Dividing one order of index batches among the ranks."""

import zlib
from collections import deque
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, Subset, WeightedRandomSampler

from evtrain.data.contents import contents
from evtrain.data.holding import copy_indices
from evtrain.data.selection import Selection
from evtrain.data.sources import fingerprint, samplers
from evtrain.distributed.mesh import Mesh
from evtrain.errors import ConfigError

# Rounds of indices that a rank keeps ready. A sampler may be endless, so never a whole epoch.
_ROUNDS = 128


class SharedOrder:
    """All ranks follow rank 0's order, however each of them was seeded."""

    def __init__(self, loader: DataLoader[Any], mesh: Mesh, trusted: bool) -> None:
        self._loader, self._trusted = loader, trusted
        self._mesh, self._world = mesh, mesh.world
        self._rest: Iterator[Any] | None = None
        self._own: deque[Any] = deque()
        self._divided = 0
        self._margin = _ROUNDS + self._compare_datasets()

    def own_part(self, order: Iterator[Any], position: int, ahead: int) -> Iterator[Any]:
        """This rank's part of an order from which `position` batches are gone."""
        self._rest, self._divided, self._own = order, position, deque()
        self.top_up(position, ahead)
        return self._take(self._own)

    def top_up(self, position: int, count: int) -> None:
        """A collective, made between windows because a loader asks for indices at its own pace."""
        rank, size = self._mesh.data_rank, self._mesh.data_size
        if self._rest is None or self._divided >= position + (count + self._margin) * size:
            return
        wanted = (count + 2 * self._margin) * size
        # Every rank draws its own order too, so that their generators stay level.
        own = list(map(copy_indices, islice(self._rest, wanted)))
        order = self._world.broadcast(own)
        if not self._trusted:
            self._refuse_rank_aware_sampler(own, order)
        self._own.extend(order[rank::size])
        self._divided += len(order)
        if len(order) < wanted:
            self._rest = None

    def _take(self, own: deque[Any]) -> Iterator[Any]:
        while own:
            yield own.popleft()
        if self._rest is not None:
            raise ConfigError(
                f"The loader reads over {self._margin} batches ahead, which cannot be divided. "
                "Lower its prefetching, or give it a DistributedSampler."
            )

    def _compare_datasets(self) -> int:
        """Returns how many batches any rank's workers prefetch."""
        loader, dataset = self._loader, self._loader.dataset
        subset = None
        if isinstance(dataset, Subset):
            subset = zlib.crc32(torch.as_tensor(dataset.indices).cpu().numpy().tobytes())
        size = len(dataset) if isinstance(dataset, Sized) else None
        prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        selection = Selection(contents([dataset]), [dataset])
        first = self._world.broadcast(selection.checksums if self._world.rank == 0 else {})
        redrawn = self._world.rank > 0 and selection.is_redrawn(first)
        ranks = self._world.exchange("comparing datasets", (size, subset, prefetched, redrawn))
        for rank, theirs in enumerate(ranks):
            if theirs[:2] != ranks[0][:2] or theirs[3]:
                raise ConfigError(
                    f"Ranks 0 and {rank} hold different datasets, of {ranks[0][0]} and {theirs[0]} "
                    "items. If each rank has its own part, pass evtrain.per_rank(loader). "
                    "Otherwise build the same dataset, from the same seed, on every rank."
                )
        return max(theirs[2] for theirs in ranks)

    def _refuse_rank_aware_sampler(self, own: list[Any], order: list[Any]) -> None:
        """Following rank 0 would lose data if the sampler gives each rank a part of its own."""
        self._trusted = True
        innermost = samplers(self._loader)[-1]
        suspect = (
            type(innermost) not in (RandomSampler, WeightedRandomSampler)
            and not self._covers_dataset(own)
            and fingerprint(own) != fingerprint(order)
        )
        if self._world.any(suspect):
            raise ConfigError(
                f"The sampler, a {type(innermost).__name__}, gives each rank a different part of "
                "the dataset. If that is meant, pass evtrain.per_rank(loader). To follow rank 0's "
                "order, pass evtrain.split(loader)."
            )

    def _covers_dataset(self, order: list[Any]) -> bool:
        sampler, dataset = samplers(self._loader)[0], self._loader.dataset
        try:
            length, size = len(sampler), len(dataset)  # type: ignore[arg-type]
        except TypeError:
            return False
        items = sum(len(indices) if isinstance(indices, Sized) else 1 for indices in order)
        # One rank's part is at most half; three quarters leaves room for uneven batches.
        return bool(order) and length * items / len(order) > 0.75 * size
