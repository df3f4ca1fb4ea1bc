"""Any iterable. A position in it is its own `state_dict`, or is found by reading it again."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from evtrain.data.holding import is_stateful_loader
from evtrain.data.sources import Source, SourceState, fingerprint
from evtrain.data.workers import SnapshottingInit, WorkerInit, started, starting_with
from evtrain.distributed import randomness
from evtrain.errors import ConfigError
from evtrain.torch_internals import forget_persistent_workers, is_shuffle_buffer


class Stream(Source):
    """When several ranks share it, each reads all of it, under rank 0's random state."""

    _began: SourceState | None = None
    _first: int | None = None
    # The global random state that a shared or resumable stream sees, which dropout must not move.
    _private: randomness.Fork | None = None
    # A state that was loaded between two passes, until the next has begun.
    _loaded: Any = None
    # With torchdata's workers: the state before the last batch, and that batch's fingerprint.
    _trial: tuple[Any, int] | None = None

    def open(self, ahead: int) -> Iterator[Any]:
        if not self.agreed:
            self._private = None
        elif self._private is None:
            self._private = randomness.Fork(self.mesh.world.broadcast(randomness.capture()))
        with self._own_random_state():
            self._began = self.random_state()
            batches = self._iterate()
            if self._loaded is not None:
                # To some streams, that state means "go on at the end", with nothing left.
                head, self._loaded = list(islice(batches, 1)), None
                batches = _after(head, batches) if head else self._iterate()
        if self.agreed:
            return self._own_part(batches, True)
        first = list(islice(batches, 1))
        self._first = fingerprint(first[0] if first else None)
        # Read again, it would not meet the draws that dropout has made between its batches.
        if self.resumable and not isinstance(self.data, list | tuple) and not self.has_workers:
            self._private = randomness.Fork()
        return _after(first, self._rest(batches))

    def reopen(self, position: int, state: SourceState, ahead: int) -> Iterator[Any]:
        self._began, self._first, self._loaded = state["began"], state["first"], None
        with randomness.random_state_kept():
            batches = self._find(position, state)
            private = state["private"]
            if self.agreed:
                self.order_changed = self.mesh.world.any(self.order_changed)
                private = self.mesh.world.broadcast(private or randomness.capture())
        origin = None if self.agreed else state.get("origin")
        self._private = private and randomness.Fork(private, origin)
        return self._rest(batches)

    def state_dict(self, taken: int, settled: bool) -> SourceState:
        state = self._loaded
        if taken and settled and self._is_stateful():
            state = self.data.state_dict()  # type: ignore[attr-defined]
        return {
            "began": self._began,
            "first": self._first,
            "state": state,
            "classes": self._classes(),
            "now": self.generators.capture(),
            "trial": self._trial if settled else None,
            "private": self._private and self._private.state,
            "origin": self._private and self._private.origin,
        }

    def resume_between_passes(self, state: SourceState) -> None:
        if state["state"] is not None and state.get("classes") == self._classes():
            self._loaded = state["state"]
            self.data.load_state_dict(self._loaded)  # type: ignore[attr-defined]
        self.generators.restore(state["now"])
        private = state.get("private")
        self._private = randomness.Fork(private) if private and self.agreed else None

    def can_read_ahead(self, count: int) -> bool:
        return type(self.data) in (list, tuple)

    def is_moved_by_reading(self) -> bool:
        return not self.can_read_ahead(1)

    def _find(self, position: int, state: SourceState) -> Iterator[Any]:
        """The batches after `position`: by the stream's state if that works, else by reading."""
        self.order_changed = False
        usable = state.get("state") is not None and self._is_stateful()
        usable = usable and not any(map(is_shuffle_buffer, self.contents.values()))
        if usable and not state.get("trial"):
            return self._load(state["state"], state)
        # A worker that draws as it goes needs its generators as they were left. One that draws an
        # order as it starts needs them as they were seeded. Only a known batch tells which it is,
        # and not a worker's first, for which the two are the same.
        if usable and position > getattr(self.data, "num_workers", 0):
            before, expected = state["trial"]
            for restoring in (True, False):
                batches = self._load(before, state, restoring)
                if fingerprint(next(batches, None)) == expected:
                    return batches
        if self.has_workers and isinstance(self.data, DataLoader):
            forget_persistent_workers(self.data)
        self.rewind(state["began"])
        batches = self._iterate()
        if state["first"] in (None, fingerprint(next(batches, None))):
            deque(islice(batches, position - 1), maxlen=0)
        elif usable:  # no seed repeats its batches, so its state is all that there is
            return self._load(state["state"], state, restoring=False)
        else:
            self.order_changed = True
        return batches

    def _load(self, own: Any, state: SourceState, restoring: bool = True) -> Iterator[Any]:
        self.data.load_state_dict(own)  # type: ignore[attr-defined]
        batches = self._iterate(restoring)
        self.generators.restore(state["now"])
        return batches

    def _is_stateful(self) -> bool:
        """A loader that must count its way through a dataset without state may lose the count."""
        parts = [self.data, *([self.data.dataset] if isinstance(self.data, DataLoader) else [])]
        methods = ("state_dict", "load_state_dict")
        return all(callable(getattr(part, name, None)) for part in parts for name in methods)

    def _classes(self) -> list[str]:
        """Between passes a run may move on to other data, which must not be given this state."""
        return [type(part).__name__ for part in self.parts]

    def _iterate(self, restoring: bool = True) -> Iterator[Any]:
        data, self._trial = self.data, None
        if not isinstance(data, DataLoader) or not data.num_workers:
            return iter(data)
        if self.resumable and data.persistent_workers:
            # Their random state would depend on all earlier epochs, which are not read again.
            forget_persistent_workers(data)
        snapshots = is_stateful_loader(data) and self._is_stateful()
        start = SnapshottingInit(data, restoring) if snapshots else WorkerInit(data)
        with starting_with(data, start):
            return self._with_trials(data, started(data)) if snapshots else started(data)

    def _with_trials(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        before = loader.state_dict()  # it has that ready
        for batch in batches:
            self._trial, before = (before, fingerprint(batch)), loader.state_dict()
            yield batch

    def _rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches if self._private is None else self._own_part(batches, False)

    def _own_part(self, batches: Iterator[Any], is_new: bool) -> Iterator[Any]:
        """Whole rounds are read, so that the stream is at the same position on every rank."""
        while True:
            own, first = [], None
            with self._own_random_state():
                for turn, batch in enumerate(islice(batches, self.stride)):
                    if is_new and not turn:
                        first = fingerprint(batch)
                    if turn == self.first:
                        own.append(batch if turn == self.stride - 1 else self.hold(batch, 1))
                    del batch
            if is_new:
                is_new, self._first = False, first
                if len(self.mesh.world.distinct("comparing streams", first)) > 1:
                    raise ConfigError(
                        "evtrain.split needs the same batches on every rank, and the first one "
                        "differs. Seed the stream alike everywhere, or use evtrain.per_rank."
                    )
            if not own:
                if self._private is not None:
                    self._private.rejoin()
                return
            yield own.pop()

    def _own_random_state(self) -> AbstractContextManager[None]:
        return nullcontext() if self._private is None else self._private.in_use()


def _after(head: list[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """The batch in `head`, if any, and then the rest. `chain` alone would keep it to the end."""
    return chain((head.pop() for _ in range(len(head))), batches)
