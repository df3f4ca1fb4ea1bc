"""A DataLoader over an indexable dataset: batches are dealt and skipped as indices, unread."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from evtrain import randomness
from evtrain.data.dealing import Dealer
from evtrain.data.sources import Place, Source, fingerprint, samplers
from evtrain.data.workers import Journal, Noted, Start, starting_with
from evtrain.ranks import World

# Room in the workers' journal for a subclass that prefetches on its own.
_SPARE_BATCHES = 16


class _Order:
    """The sampler of the loader's copy."""

    def __init__(self, indices: Callable[[], Iterator[Any]], sampler: Any) -> None:
        self._indices, self._sampler = indices, sampler

    def __iter__(self) -> Iterator[Any]:
        return self._indices()

    def __len__(self) -> int:
        return len(self._sampler)


class IndexedSource(Source):
    """It iterates a copy of the loader, which draws on the generators just as the loader would."""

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
        self._sampler = samplers(loader)[0]
        self._dealer = Dealer(loader, world, trusted=marked) if self.stride > 1 else None
        self._copy: Any = None
        self._replayed: Iterator[Any] | None = None
        self._noted: Place = {}
        self._pulled, self._drained = 0, False
        # Workers: the states to start them from, and which of the first run's each stands for.
        self._worker_states: list[Any] | None = None
        self._journal: Journal | None = None
        self._turn = 0
        self._earlier: list[int] = []

    def open(self, ahead: int) -> Iterator[Any]:
        self._ahead, self._replayed, self._noted = ahead, None, {}
        if self._copy is not None and self.data.persistent_workers:
            if not self._turn:
                self._earlier = self._batches_by_worker(self._handed)
                return self._counted(iter(self._copy))
            # An epoch's first batch goes to the first worker, so they must change places.
            self._worker_states = self._read_workers(self._handed)
        if self._worker_states is not None:
            self._replayed = self._draw_order()
        return self._start(0, draws=self._worker_states is None)

    def reopen(self, position: int, place: Place, ahead: int) -> Iterator[Any]:
        self._ahead = ahead
        with randomness.random_state_kept():
            self.rewind(place["made"])
            order = iter(self._sampler)
            self.rewind(place["began"])
            order = self._pull(order)
            deque(islice(order, position), maxlen=0)
            # As far ahead as it had been read, since reading it may draw on the generators.
            early = list(islice(order, max(0, place["pulled"] + place["drained"] - position)))
        if self.world.rank == 0 or not self.shared:
            self.check_replay(self._noted["first"], place)
        self._noted = {key: place[key] for key in ("made", "began", "first")}
        randomness.restore_own(self.generators(), place["now"])
        self._replayed = self._deal(chain(early, order), position)
        self._adopt_workers(place)
        return self._start(place.get("turn", 0) if self._worker_states else 0, draws=False)

    def place(self, taken: int, settled: bool) -> Place:
        place = {**self._noted, "pulled": self._pulled, "drained": self._drained}
        place["now"] = randomness.capture_own(self.generators())
        if self._journal is not None:
            place["workers"] = self._read_workers(taken)
            place["turn"] = (self._turn + taken) % self.data.num_workers
        elif self._worker_states is not None:
            place["workers"] = self._worker_states
        return place

    def resume_between_passes(self, place: Place) -> None:
        super().resume_between_passes(place)
        self.abandon()
        if self.data.persistent_workers:
            self._adopt_workers(place)

    def expect(self, position: int, count: int) -> None:
        if self._dealer is not None:
            self._dealer.top_up(position, count)

    def assume_used(self) -> None:
        # Persistent workers were running then, so starting them must cost no random number now.
        if self._copy is None and self.data.persistent_workers:
            self._worker_states = [None] * self.data.num_workers

    def abandon(self) -> None:
        self._copy = self._journal = self._worker_states = None

    def _adopt_workers(self, place: Place) -> None:
        states = place.get("workers")
        self._worker_states = states if states and len(states) == self.data.num_workers else None

    def _start(self, turn: int, draws: bool) -> Iterator[Any]:
        """A new copy with new workers. Unless it `draws`, their seed costs no random number."""
        loader, states = self.data, self._worker_states
        if read := self.reading and self.reading.reader(loader):
            indices = self._indices()
            if draws:  # the seed that the loader would draw for its workers
                torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
            return map(read, indices)
        self._copy, self._worker_states, self._turn = copy.copy(loader), None, turn
        # DataLoader refuses to have its sampler assigned, and a subclass may not be rebuildable.
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._copy).update({slot: _Order(self._indices, self._sampler), "_iterator": None})
        if not draws:
            seed = fingerprint([torch.get_rng_state(), self._pulled])
            self._copy.generator = torch.Generator().manual_seed(seed)
        if loader.num_workers:
            depth = (loader.prefetch_factor or 0) + self._ahead + _SPARE_BATCHES
            self._journal = Journal(loader.num_workers, depth)
            self._copy.collate_fn = Noted(loader.collate_fn, self._journal)
            self._earlier = [0] * loader.num_workers
        start = Start(self.world.rank, self._journal, states and states[turn:] + states[:turn])
        with starting_with(self._copy, start):
            return self._counted(iter(self._copy))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._handed = 0
        if not self.data.persistent_workers:
            return batches

        def count(batch: Any) -> Any:
            self._handed += 1
            return batch

        return map(count, batches)

    def _indices(self) -> Iterator[Any]:
        # With workers, a loader asks twice, and uses the second answer.
        return self._draw_order() if self._replayed is None else self._replayed

    def _draw_order(self) -> Iterator[Any]:
        """A sampler may draw when it is asked for an iterator, or for its first batch."""
        self._noted["made"] = self.chance()
        order = iter(self._sampler)

        def lazily() -> Iterator[Any]:
            self._noted["began"] = self.chance()
            yield from self._deal(self._pull(order), 0)

        return lazily()

    def _pull(self, order: Iterator[Any]) -> Iterator[Any]:
        self._pulled, self._drained, self._noted["first"] = 0, False, None
        if self._limit is not None:
            order = _without_padding(order, self._limit, self.data.batch_sampler is not None)
        for indices in order:
            if not self._pulled:
                self._noted["first"] = fingerprint(indices)
            self._pulled += 1
            yield indices
        self._drained = True

    def _deal(self, order: Iterator[Any], position: int) -> Iterator[Any]:
        return order if self._dealer is None else self._dealer.hand(order, position, self._ahead)

    def _batches_by_worker(self, taken: int) -> list[int]:
        workers = len(self._earlier)
        return [before + len(range(i, taken, workers)) for i, before in enumerate(self._earlier)]

    def _read_workers(self, taken: int) -> list[Any]:
        """Their states after `taken` batches of this pass, in their original order."""
        assert self._journal is not None
        states = [self._journal.read(*each) for each in enumerate(self._batches_by_worker(taken))]
        return states[-self._turn :] + states[: -self._turn]


def _without_padding(order: Iterable[Any], real: int, batched: bool) -> Iterator[Any]:
    for indices in order:
        if real <= 0:
            return
        several = batched or isinstance(indices, list)
        yield indices[:real] if several else indices
        real -= len(indices) if several else 1
