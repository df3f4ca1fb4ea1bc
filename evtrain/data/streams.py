"""Any iterable. A position in it is its own `state_dict`, or is found by reading it again."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from evtrain.data.sources import Source, SourceState, fingerprint
from evtrain.data.workers import WorkerInit, starting_with
from evtrain.distributed import randomness
from evtrain.errors import ConfigError
from evtrain.torch_internals import forget_persistent_workers


class Stream(Source):
    """When several ranks share it, each reads all of it, under rank 0's random state."""

    _began: SourceState | None = None
    _first: int | None = None
    # The global random state that a shared or resumable stream sees, which dropout must not move.
    _private: randomness.RandomState | None = None
    # A state that was loaded between two passes, until the next has begun.
    _loaded: Any = None

    def open(self, ahead: int) -> Iterator[Any]:
        if not self.agreed:
            self._private = None
        elif self._private is None:
            self._private = self.mesh.world.broadcast(randomness.capture())
        with self._own_random_state():
            self._began = self.random_state()
            batches = self._iterate()
            if self._loaded is not None:
                # To some streams, that state means "go on at the end", with nothing left.
                head, self._loaded = list(islice(batches, 1)), None
                batches = chain(head, batches) if head else self._iterate()
        if self.agreed:
            return self._own_part(batches, True)
        first = list(islice(batches, 1))
        self._first = fingerprint(first[0] if first else None)
        # Read again, it would not meet the draws that dropout has made between its batches.
        if self.resumable and not isinstance(self.data, list | tuple) and not self._has_workers():
            self._private = randomness.capture()
        return chain(first, self._rest(batches))

    def reopen(self, position: int, state: SourceState, ahead: int) -> Iterator[Any]:
        self._began, self._first, self._loaded = state["began"], state["first"], None
        with randomness.random_state_kept():
            if state.get("state") is not None and self._is_stateful():
                self.data.load_state_dict(state["state"])  # type: ignore[attr-defined]
                batches = self._iterate()
                randomness.restore_own(self.generators(), state["now"])
            else:
                self.rewind(state["began"])
                batches = self._iterate()
                self.check_replay(fingerprint(next(batches, None)), state)
                deque(islice(batches, position - 1), maxlen=0)
            self._private = state["private"]
            if self.agreed:
                self._private = self.mesh.world.broadcast(self._private or randomness.capture())
        return self._rest(batches)

    def state_dict(self, taken: int, settled: bool) -> SourceState:
        state = self._loaded
        if taken and settled and self._is_stateful():
            state = self.data.state_dict()  # type: ignore[attr-defined]
        now = randomness.capture_own(self.generators())
        return {
            "began": self._began,
            "first": self._first,
            "state": state,
            "classes": self._classes(),
            "now": now,
            "private": self._private,
        }

    def resume_between_passes(self, state: SourceState) -> None:
        if state["state"] is not None and state.get("classes") == self._classes():
            self._loaded = state["state"]
            self.data.load_state_dict(self._loaded)  # type: ignore[attr-defined]
        super().resume_between_passes(state)
        self._private = state.get("private") if self.agreed else None

    def can_read_ahead(self, count: int) -> bool:
        return type(self.data) in (list, tuple)

    def _is_stateful(self) -> bool:
        """A loader that must count its way through a dataset without state may lose the count."""
        parts = [self.data, *([self.data.dataset] if isinstance(self.data, DataLoader) else [])]
        methods = ("state_dict", "load_state_dict")
        return all(callable(getattr(part, name, None)) for part in parts for name in methods)

    def _classes(self) -> list[str]:
        """Between passes a run may move on to other data, which must not be given this state."""
        return [type(part).__name__ for part in self.parts]

    def _has_workers(self) -> bool:
        return bool(getattr(self.data, "num_workers", 0))

    def _iterate(self) -> Iterator[Any]:
        if self.resumable and getattr(self.data, "persistent_workers", False):
            # Their random state would depend on all earlier epochs, which are not read again.
            forget_persistent_workers(self.data)
        with starting_with(self.data, WorkerInit()):
            return iter(self.data)

    def _rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches if self._private is None else self._own_part(batches, False)

    def _own_part(self, batches: Iterator[Any], is_new: bool) -> Iterator[Any]:
        """Whole rounds are read, so that the stream is at the same position on every rank."""
        while True:
            with self._own_random_state():
                round_ = list(islice(batches, self.stride))
            if is_new:
                is_new, self._first = False, fingerprint(round_[0] if round_ else None)
                if len(set(self.mesh.world.exchange("comparing streams", self._first))) > 1:
                    raise ConfigError(
                        "evtrain.split needs the same batches on every rank, and the first one "
                        "differs. Seed the stream alike everywhere, or use evtrain.per_rank."
                    )
            own = self.first
            if len(round_) <= own:
                return
            yield round_[own]

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        if self._private is None:
            yield
            return
        with randomness.random_state_kept():
            randomness.restore(self._private)
            yield
            self._private = randomness.capture()
