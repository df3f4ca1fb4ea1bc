"""Any iterable. A place in it is its own `state_dict`, or is found by reading it again."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from evtrain import randomness
from evtrain.data.sources import Place, Source, fingerprint
from evtrain.data.workers import Start, starting_with
from evtrain.errors import ConfigError


class Stream(Source):
    """When several ranks share it, each reads all of it, under rank 0's random state."""

    _began: Place | None = None
    _first: int | None = None
    # The global random state that a shared or resumable stream sees, which dropout must not move.
    _private: randomness.RandomState | None = None
    # A state that was loaded between two passes, until the next has begun.
    _loaded: Any = None

    def open(self, ahead: int) -> Iterator[Any]:
        if self.stride == 1:
            self._private = None
        elif self._private is None:
            self._private = self.world.broadcast(randomness.capture())
        with self._own_chance():
            self._began = self.chance()
            batches = self._iterate()
            if self._loaded is not None:
                # To some streams, that state means "go on at the end", with nothing left.
                head, self._loaded = list(islice(batches, 1)), None
                batches = chain(head, batches) if head else self._iterate()
        if self.stride > 1:
            return self._dealt(batches, True)
        first = list(islice(batches, 1))
        self._first = fingerprint(first[0] if first else None)
        # Read again, it would not meet the draws that dropout has made between its batches.
        if self.resumable and not isinstance(self.data, list | tuple) and not self._has_workers():
            self._private = randomness.capture()
        return chain(first, self._rest(batches))

    def reopen(self, position: int, place: Place, ahead: int) -> Iterator[Any]:
        self._began, self._first, self._loaded = place["began"], place["first"], None
        with randomness.random_state_kept():
            if place.get("state") is not None and self._is_stateful():
                self.data.load_state_dict(place["state"])  # type: ignore[attr-defined]
                batches = self._iterate()
                randomness.restore_own(self.generators(), place["now"])
            else:
                self.rewind(place["began"])
                batches = self._iterate()
                self.check_replay(fingerprint(next(batches, None)), place)
                deque(islice(batches, position - 1), maxlen=0)
            self._private = place["private"]
            if self.stride > 1:
                self._private = self.world.broadcast(self._private or randomness.capture())
        return self._rest(batches)

    def place(self, taken: int, settled: bool) -> Place:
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

    def resume_between_passes(self, place: Place) -> None:
        if place["state"] is not None and place.get("classes") == self._classes():
            self._loaded = place["state"]
            self.data.load_state_dict(self._loaded)  # type: ignore[attr-defined]
        super().resume_between_passes(place)
        self._private = place.get("private") if self.stride > 1 else None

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
            self.data._iterator = None  # type: ignore[attr-defined]
        with starting_with(self.data, Start()):
            return iter(self.data)

    def _rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches if self._private is None else self._dealt(batches, False)

    def _dealt(self, batches: Iterator[Any], is_new: bool) -> Iterator[Any]:
        """Whole rounds are read, so that the stream is at the same place on every rank."""
        while True:
            with self._own_chance():
                cards = list(islice(batches, self.stride))
            if is_new:
                is_new, self._first = False, fingerprint(cards[0] if cards else None)
                if len(set(self.world.exchange("comparing streams", self._first))) > 1:
                    raise ConfigError(
                        "evtrain.split needs the same batches on every rank, and the first one "
                        "differs. Seed the stream alike everywhere, or use evtrain.per_rank."
                    )
            seat = self.world.rank % self.stride
            if len(cards) <= seat:
                return
            yield cards[seat]

    @contextmanager
    def _own_chance(self) -> Iterator[None]:
        if self._private is None:
            yield
            return
        with randomness.random_state_kept():
            randomness.restore(self._private)
            yield
            self._private = randomness.capture()
