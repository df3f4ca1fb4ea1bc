"""A DataLoader over an indexable dataset: batches are divided and skipped as indices, unread."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Self

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from evtrain.data.contents import create_lazy_generators
from evtrain.data.holding import copy_indices, iterates_plainly
from evtrain.data.order import SharedOrder
from evtrain.data.sources import Source, SourceState, fingerprint, samplers
from evtrain.data.workers import Journal, JournalingInit, started
from evtrain.distributed import randomness
from evtrain.distributed.mesh import Mesh
from evtrain.torch_internals import forget_persistent_workers

# Room in the workers' journal for a subclass that prefetches on its own.
_SPARE_BATCHES = 16
# The entries of a state that describe the whole pass, and so last through a reopening.
_REPLAYED = {"opened", "made", "began", "first"}
# Samplers whose whole order is settled by the time of their first index.
_SETTLED = (
    *(BatchSampler, SequentialSampler, DistributedSampler),
    *(RandomSampler, SubsetRandomSampler, WeightedRandomSampler),
)


class _Order:
    """The sampler of the loader's copy."""

    def __init__(self, indices: Callable[[], Iterator[Any]], sampler: Any) -> None:
        self._indices, self._sampler = indices, sampler

    def __iter__(self) -> Iterator[Any]:
        return self._indices()

    def __len__(self) -> int:
        return len(self._sampler)


class _Counted:
    """An iterator that knows how many items it has given, and whether it has ended."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items, self.count, self.has_ended = iter(items), 0, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._items, self.has_ended = iter(()), True
            raise
        self.count += 1
        return item


class IndexedSource(Source):
    """It iterates a copy of the loader, which draws on the generators just as the loader would."""

    data: DataLoader[Any]

    def __init__(
        self,
        loader: DataLoader[Any],
        mesh: Mesh,
        shared: bool,
        *,
        marked: bool,
        limit: int | None,
    ) -> None:
        """`limit` is how many of the sampler's indices are real; the rest are padding."""
        super().__init__(loader, mesh, shared)
        self._limit = limit
        self._sampler = samplers(loader)[0]
        self._shared_order = SharedOrder(loader, mesh, trusted=marked) if self.agreed else None
        self._copy: Any = None
        self._replayed: Iterator[Any] | None = None
        self._replay: SourceState = {}
        self._pulled, self._drained = 0, False
        # Workers: the states to start them from, and which of the first run's each stands for.
        self._worker_states: list[Any] | None = None
        self._journal: Journal | None = None
        self._turn = 0
        self._earlier: list[int] = []
        # A subclass's own `__iter__` may drop or repeat batches. So the batches of indices that it
        # is given are counted, and those that it delivers.
        self._is_plain = iterates_plainly(loader)
        self._given, self._delivered = _Counted(), _Counted()
        # This rank's batches from before the last opening: skipped as indices, or read again.
        self._skipped = self._read_twice = 0

    def open(self, ahead: int) -> Iterator[Any]:
        self._ahead, self._replayed, self._replay = ahead, None, {}
        self._skipped = self._read_twice = 0
        is_running = self._copy is not None and self.data.persistent_workers
        if not self._is_plain:
            workers = self._read_workers(self._given.count) if is_running else self._worker_states
            self._replay["opened"] = {**self.random_state(), "workers": workers}
        if is_running:
            if not self._turn:
                self._earlier = self._batches_by_worker(self._given.count)
                return self._counted(iter(self._copy))
            # An epoch's first batch goes to the first worker, so they must change places.
            self._worker_states = self._read_workers(self._given.count)
        if self._worker_states is not None:
            self._replayed = self._draw_order()
        return self._start(0, draws=self._worker_states is None)

    def reopen(self, position: int, state: SourceState, ahead: int) -> Iterator[Any]:
        self._ahead, self._read_twice = ahead, 0
        self._skipped = len(range(self.first, position, self.stride))
        if not self._is_plain and (rounds := self._rounds_to_read_again(state)):
            return self._read_again(rounds, state)
        with randomness.random_state_kept():
            self.rewind(state["made"])
            order = iter(self._sampler)
            self.rewind(state["began"])
            order = self._pull(order)
            deque(islice(order, position), maxlen=0)
            # As far ahead as it had been read, since reading it may draw on the generators.
            beyond = max(0, state["pulled"] + state["drained"] - position)
            early = list(map(copy_indices, islice(order, beyond)))
        self._check_order(state)
        self._replay = {key: state[key] for key in state.keys() & _REPLAYED}
        self._restore_generators(state)
        self._replayed = self._own_part(chain(early, order), position)
        self._adopt_workers(state)
        return self._start(state.get("turn", 0) if self._worker_states else 0, draws=False)

    def state_dict(self, taken: int, settled: bool) -> SourceState:
        state = {**self._replay, "pulled": self._pulled, "drained": self._drained}
        state["now"] = self.generators.capture()
        if not self._is_plain:
            taken, is_one_to_one = self._read_twice + taken, self._is_one_to_one()
            # Finding the end is a read too, since it may load batches and drop them.
            at_end = self._delivered.has_ended and taken >= self._delivered.count
            state["read"] = self._skipped + taken + at_end, self.stride, is_one_to_one
            taken = taken if is_one_to_one else self._given.count  # which the journal counts
        if self._journal is not None:
            state["workers"] = self._read_workers(taken)
            state["turn"] = (self._turn + taken) % self.data.num_workers
        elif self._worker_states is not None:
            state["workers"] = self._worker_states
        return state

    def resume_between_passes(self, state: SourceState) -> None:
        self._restore_generators(state)
        self.abandon()
        if self.data.persistent_workers:
            self._adopt_workers(state)

    def expect(self, position: int, count: int) -> None:
        if self._shared_order is not None:
            self._shared_order.top_up(position, count)

    def can_read_ahead(self, count: int) -> bool:
        # Workers read ahead anyway. In this process, a dataset would meet other random numbers,
        # and miss what handlers change. Taking a batch also asks the sampler for one more.
        if not self.data.num_workers:
            return False
        if self._shared_order is not None:  # which reads the sampler at its own times
            return True
        if not self._is_settled():
            return False
        inner = samplers(self.data)[-1]
        if type(inner) is not RandomSampler or inner.generator is None:
            return True
        # It draws as it goes with replacement, and else at its end. Others may use that generator.
        draws_late = inner.replacement or inner.num_samples != len(inner.data_source)
        return not draws_late and (self._drained or self._pulled + count < len(self._sampler))

    def is_moved_by_reading(self) -> bool:
        # Workers keep a journal, and a TensorDataset, which needs no copy, draws nothing.
        return not self.has_workers and self._copy is not None

    def assume_used(self) -> None:
        # Persistent workers were running then, so starting them must cost no random number now.
        if self._copy is None and self.data.persistent_workers:
            self._worker_states = [None] * self.data.num_workers

    def abandon(self) -> None:
        self._copy = self._journal = self._worker_states = None
        self._delivered = _Counted()  # it holds the iterator, and so the workers

    def _is_one_to_one(self) -> bool:
        """Whether the loader has taken just as many batches of indices as a plain one would."""
        prefetched = self.data.num_workers * (self.data.prefetch_factor or 0)
        return self._given.count == self._delivered.count + prefetched and not self._given.has_ended

    def _rounds_to_read_again(self, state: SourceState) -> int:
        """The most batches that any rank has had, or 0 if indices can be skipped in their place."""
        read, stride, is_one_to_one = state.get("read", (0, None, True))
        own = read, stride == self.stride and not is_one_to_one and "opened" in state
        ranks = self.mesh.world.distinct("finding the data position", own) if self.agreed else [own]
        return max(read for read, _ in ranks) if any(is_needed for _, is_needed in ranks) else 0

    def _read_again(self, rounds: int, state: SourceState) -> Iterator[Any]:
        self.abandon()
        self._adopt_workers(state["opened"])
        with randomness.random_state_kept():
            self.rewind(state["opened"])
            batches, read = self.open(self._ahead), state["read"][0]
            for turn in range(rounds):
                self.expect(turn * self.stride, 1)
                if turn < read:
                    next(batches, None)
        self._read_twice = read
        self._check_order(state)
        self._restore_generators(state)
        return batches

    def _check_order(self, state: SourceState) -> None:
        self.order_changed = state["first"] not in (None, self._replay["first"])
        if self.agreed:  # on rank 0's order
            self.order_changed = self.mesh.world.broadcast(self.order_changed)

    def _is_settled(self) -> bool:
        return all(type(sampler) in _SETTLED for sampler in samplers(self.data))

    def _restore_generators(self, state: SourceState) -> None:
        if not self.has_workers and self.generators.lacks(state["now"]):
            create_lazy_generators(
                self.data.dataset, self.data.collate_fn, self.data.batch_sampler is not None
            )
        self.generators.restore(state["now"])

    def _adopt_workers(self, state: SourceState) -> None:
        states = state.get("workers")
        self._worker_states = states if states and len(states) == self.data.num_workers else None

    def _start(self, turn: int, draws: bool) -> Iterator[Any]:
        """Iterate a new copy of the loader. Unless it `draws`, its seed uses no random number."""
        loader, states = self.data, self._worker_states
        if read := self.reading and self.reading.reader(loader):
            indices = self._indices()
            if draws:  # the seed that the loader would draw for its workers
                torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
            return map(read, indices)
        self._copy, self._worker_states, self._turn = copy.copy(loader), None, turn
        # DataLoader refuses to have its sampler assigned, and a subclass may not be rebuildable.
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._copy)[slot] = _Order(self._counted_indices, self._sampler)
        forget_persistent_workers(self._copy)
        if not draws:
            seed = fingerprint([torch.get_rng_state(), self._pulled])
            self._copy.generator = torch.Generator().manual_seed(seed)
        if not (workers := loader.num_workers):
            return self._counted(iter(self._copy))
        depth = (loader.prefetch_factor or 0) + self._ahead // workers + _SPARE_BATCHES
        self._journal, self._earlier = Journal(workers, depth, len(self.generators)), [0] * workers
        states = states and states[turn:] + states[:turn]
        start = JournalingInit(loader, self.mesh.data_rank, self._journal, states)
        self._copy.worker_init_fn, self._copy.collate_fn = start, start.collate
        # A position counts batches, so they must come in order. The user has allowed any order.
        self._copy.in_order = True
        return self._counted(started(self._copy))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._is_plain:
            return batches
        self._delivered = _Counted(batches)
        return self._delivered

    def _counted_indices(self) -> Iterator[Any]:
        self._given = _Counted(self._indices())
        return self._given

    def _indices(self) -> Iterator[Any]:
        # With workers, a loader asks twice, and uses the second answer.
        return self._draw_order() if self._replayed is None else self._replayed

    def _draw_order(self) -> Iterator[Any]:
        """A sampler may draw when it is asked for an iterator, or for its first batch."""
        self._replay["made"] = self.random_state()
        order = iter(self._sampler)

        def lazily() -> Iterator[Any]:
            self._replay["began"] = self.random_state()
            yield from self._own_part(self._pull(order), 0)

        return lazily()

    def _pull(self, order: Iterator[Any]) -> Iterator[Any]:
        self._pulled, self._drained, self._replay["first"] = 0, False, None
        if self._limit is not None:
            order = _without_padding(order, self._limit, self.data.batch_sampler is not None)
        if self.resumable and not self._is_settled():
            order = _drawn_apart(order, self.stride)
        for indices in order:
            if not self._pulled:
                self._replay["first"] = fingerprint(indices)
            self._pulled += 1
            yield indices
        self._drained = True

    def _own_part(self, order: Iterator[Any], position: int) -> Iterator[Any]:
        return (
            order
            if self._shared_order is None
            else self._shared_order.own_part(order, position, self._ahead)
        )

    def _batches_by_worker(self, taken: int) -> list[int]:
        workers = len(self._earlier)
        return [before + len(range(i, taken, workers)) for i, before in enumerate(self._earlier)]

    def _read_workers(self, taken: int) -> list[Any]:
        """Their states after `taken` batches of this pass, in their original order."""
        assert self._journal is not None
        states = [self._journal.read(*each) for each in enumerate(self._batches_by_worker(taken))]
        return states[-self._turn :] + states[: -self._turn]


def _drawn_apart(order: Iterator[Any], count: int) -> Iterator[Any]:
    """After its first batch, the sampler draws from a fork, for `count` batches at a time.

    Drawn again for a resume, it would not meet the draws that dropout has made between its batches.
    """
    first, fork = list(islice(order, 1)), randomness.Fork()
    yield from first
    while True:
        with fork.in_use():
            some = list(map(copy_indices, islice(order, count)))
        yield from some
        if len(some) < count:
            fork.rejoin()
            return


def _without_padding(order: Iterable[Any], real: int, batched: bool) -> Iterator[Any]:
    for indices in order:
        if real <= 0:
            return
        several = batched or isinstance(indices, list)
        yield indices[:real] if several else indices
        real -= len(indices) if several else 1
