"""A DataLoader over an indexable dataset: batches are dealt and skipped as indices, unread."""

import copy
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, Subset, WeightedRandomSampler

from evtrain.data.sources import Source, discard, samplers
from evtrain.errors import ConfigError
from evtrain.ranks import World

# Rounds of indices dealt at a time. A sampler may be endless, so never a whole epoch.
_ROUNDS = 256
_REMEDY = (
    "If each rank has its own part, pass evtrain.per_rank(loader). Otherwise build the same "
    "loader, from the same seed, on every rank."
)


class _Order:
    """The sampler of the loader's copy: whatever indices the source has lined up."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class IndexedSource(Source):
    """When `shared`, all ranks follow rank 0's order, however each of them was seeded."""

    data: DataLoader[Any]

    def __init__(
        self,
        loader: DataLoader[Any],
        world: World,
        shared: bool,
        *,
        marked: bool,
        limit: int | None,
    ) -> None:
        """`limit` is how many of the sampler's indices are real; the rest are padding."""
        super().__init__(loader, world, shared)
        self._limit = limit
        self._trusted = marked
        self._sampler = samplers(loader)[0]
        self._order = _Order()
        self._workers_started = False
        self._copy = copy.copy(loader)
        # DataLoader refuses to have its sampler assigned, and a subclass may not be rebuildable.
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._copy).update({slot: self._order, "_iterator": None})
        if self.shared:
            self._compare_datasets()

    def open(self, skip: int) -> Iterator[Any]:
        if not (self.shared or skip or self._limit is not None):
            return iter(self.data)
        self._seed_workers()
        indices = iter(self._sampler)
        if self._limit is not None:
            indices = _without_padding(indices, self._limit, self.data.batch_sampler is not None)
        discard(indices, skip)
        if self.shared:
            self._undealt: Iterator[Any] | None = indices
            self._dealt = skip
            self._hand: deque[Any] = deque()
            self.expect(skip, 0)
            indices = _drain(self._hand)
        self._order.indices = indices
        return iter(self._copy)

    def expect(self, position: int, count: int) -> None:
        if not self.shared or self._undealt is None:
            return
        rank, size = self.world.rank, self.world.size
        rounds = count + self._prefetched + 1
        if self._dealt >= position + rounds * size:
            return
        wanted = (rounds + _ROUNDS) * size
        # Every rank draws its own order too, so that their generators stay level.
        own = list(islice(self._undealt, wanted))
        order = self.world.broadcast(own)
        if not self._trusted:
            self._refuse_rank_aware_sampler(own, order)
        self._hand.extend(order[rank::size])
        self._dealt += len(order)
        if len(order) < wanted:
            self._undealt = None

    def _seed_workers(self) -> None:
        """Draw what the loader itself would draw, and give each rank's workers other seeds."""
        if self._workers_started:
            return
        self._workers_started = self.data.persistent_workers
        draw = torch.empty((), dtype=torch.int64, device="cpu")
        seed = int(draw.random_(generator=self.data.generator))
        self._copy.generator = torch.Generator().manual_seed(seed + self.world.rank)

    def _compare_datasets(self) -> None:
        loader, dataset = self.data, self.data.dataset
        subset = (
            zlib.crc32(torch.as_tensor(dataset.indices).numpy().tobytes())
            if isinstance(dataset, Subset)
            else None
        )
        size = len(dataset) if isinstance(dataset, Sized) else None
        prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        ranks = self.world.exchange("comparing datasets", ((size, subset), prefetched))
        self._prefetched = max(prefetched for _, prefetched in ranks)
        for rank, (identity, _) in enumerate(ranks):
            if identity != ranks[0][0]:
                raise ConfigError(
                    f"Ranks 0 and {rank} hold different datasets, of {ranks[0][0][0]} and "
                    f"{identity[0]} items. {_REMEDY}"
                )

    def _refuse_rank_aware_sampler(self, own: list[Any], order: list[Any]) -> None:
        """Following rank 0 would lose data if the sampler gives each rank a part of its own."""
        self._trusted = True
        innermost = samplers(self.data)[-1]
        suspect = (
            type(innermost) not in (RandomSampler, WeightedRandomSampler)
            and _plain(own) != _plain(order)
            and not self._covers_dataset(own)
        )
        if self.world.any(suspect):
            raise ConfigError(
                f"The sampler, a {type(innermost).__name__}, gives each rank a different part of "
                "the dataset. If that is meant, pass evtrain.per_rank(loader). To follow rank 0's "
                "order, pass evtrain.split(loader)."
            )

    def _covers_dataset(self, order: list[Any]) -> bool:
        length, dataset = self.length(), self.data.dataset
        if not order or length is None or not isinstance(dataset, Sized):
            return False
        items = sum(len(indices) if isinstance(indices, Sized) else 1 for indices in order)
        # One rank's part is at most half; three quarters leaves room for uneven batches.
        return length * items / len(order) > 0.75 * len(dataset)


def _plain(indices: Any) -> Any:
    if hasattr(indices, "tolist"):
        return indices.tolist()
    return [_plain(index) for index in indices] if isinstance(indices, list) else indices


def _drain(hand: deque[Any]) -> Iterator[Any]:
    while hand:
        yield hand.popleft()


def _without_padding(order: Iterable[Any], real: int, batched: bool) -> Iterator[Any]:
    for indices in order:
        if real <= 0:
            return
        several = batched or isinstance(indices, list)
        yield indices[:real] if several else indices
        real -= len(indices) if several else 1
