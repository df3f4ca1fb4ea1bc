"""Loads this rank's batches, and saves and restores the data position."""

import copy
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from evtrain.data.indexed import IndexedSource
from evtrain.data.marks import Marked
from evtrain.data.selection import Selection
from evtrain.data.sources import Source, SourceState, samplers
from evtrain.data.streams import Stream
from evtrain.distributed import randomness
from evtrain.distributed.mesh import Mesh
from evtrain.errors import ConfigError, RunMismatchError

_END = object()
# If a stream's state takes longer to copy, bookmarks leave it out, and the stream is read again.
_CHEAP_SECONDS = 0.005
ANOTHER_ORDER = (
    "The data came in another order when it was read again, so its position cannot be found. Draw "
    "the order from a seed and set_epoch, from torch's, NumPy's or Python's global generator, or "
    "from one that the sampler or dataset holds."
)


@dataclass
class _Failure:
    error: Exception


class Feed:
    """Batches are looked at with `peek`, and used up only by `advance`, so an error loses none."""

    def __init__(self, data: Iterable[Any], mesh: Mesh, *, evaluating: bool = False) -> None:
        self.given = data
        self.source = _source(data, mesh, evaluating)
        parts = [part for part in self.source.parts if not isinstance(part, DataLoader)]
        self.selection = Selection({} if evaluating else self.source.contents, parts)
        self.in_epoch = False
        self.finished = False
        self.passes = 0
        # Batches of this epoch that are used up: all ranks' if the data is shared, else our own.
        self.position = 0
        self._taken = 0  # our own, since the source was last opened
        self._reopen_at: SourceState | None = None  # where to reopen it
        self._batches: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        # What `look_ahead` has met, until `peek` asks for it: a batch, the end, or an error.
        self._early: list[Any] = []
        self._drained = False
        self._reading = False
        self._state_is_cheap = True
        self._left: int | None = None
        # Left to the cycle collector, a loader's iterator waits five seconds for each worker.
        self._open_iterator: list[Any] = []
        weakref.finalize(self, _shut_down, self._open_iterator, self.source)

    def reads(self, data: Iterable[Any]) -> bool:
        """Whether `data` is what this feed was made from, perhaps marked anew."""
        if isinstance(data, Marked) and isinstance(self.given, Marked):
            return data.data is self.given.data and data.sharing == self.given.sharing
        return data is self.given

    def resembles(self, other: "Feed") -> bool:
        """Whether both are loaders over the very same dataset, in as many batches."""
        ours, theirs = self.source, other.source
        return (
            isinstance(ours, IndexedSource)
            and isinstance(theirs, IndexedSource)
            and ours.data.dataset is theirs.data.dataset
            and (ours.shared, ours.length()) == (theirs.shared, theirs.length())
        )

    def begin(self, epoch: int | None) -> None:
        """Start a pass. In evaluation there is no epoch to announce."""
        if epoch is not None:
            self.source.set_epoch(epoch)
        self.end()
        self.in_epoch = True
        self.passes += 1

    def peek(self, count: int) -> list[Any]:
        """The next `count` batches, or fewer at the end."""
        self._reading = True
        source = self.source
        if self._batches is None and not self._open(count):
            self.end()
            raise RunMismatchError(f"{ANOTHER_ORDER} Call fit() again to begin the epoch again.")
        assert self._batches is not None
        source.expect(self.position, count)
        ahead = self._ahead
        # At the stated length, ask once more: the end is then known without another window.
        while not self._drained and (len(ahead) < count or self._left == 0):
            if ahead:
                ahead[-1] = source.hold(ahead[-1], len(ahead))
            batch = self._early.pop() if self._early else next(self._batches, _END)
            if type(batch) is _Failure:
                raise batch.error
            if batch is _END:
                self._drained = True
            else:
                ahead.append(batch)
                if self._left is not None:
                    self._left -= 1
        self._reading = False
        return ahead[:count]

    def find_position(self, count: int) -> bool:
        """Go to a loaded position now. Returns whether the data still leads there."""
        return self._reopen_at is None or self._open(count)

    def look_ahead(self, count: int) -> Any:
        """After `peek(count)`, the batch that follows, if reading it now cannot change it.

        That takes workers, whose batches no handler can reach. Otherwise it is None.
        The feed behaves as if it had not looked.
        """
        source = self.source
        if self._batches is None or self._drained or len(self._ahead) != count:
            return None
        if (
            not self._early
            and source.has_workers
            and not source.refills
            and source.can_read_ahead(1)
        ):
            self._reading = True
            try:
                self._early.append(next(self._batches, _END))
            except Exception as error:  # it belongs to the next window
                self._early.append(_Failure(error))
            self._reading = False
        return next((b for b in self._early if b is not _END and type(b) is not _Failure), None)

    def can_take_back(self, count: int) -> bool:
        """Whether a `peek` of so many more batches could be left, as if it had not happened."""
        source = self.source
        in_process = isinstance(source, IndexedSource) and not source.data.num_workers
        return in_process or source.can_read_ahead(count)

    def bookmark(self) -> Callable[[], None] | None:
        """Before a `peek`: returns a function that undoes it, or None if none is needed."""
        source, is_new = self.source, self._batches is None and self._reopen_at is None
        if self._batches is not None and not source.is_moved_by_reading():
            return None
        generators, began = randomness.capture(), time.perf_counter()
        state = self._reopen_at or source.state_dict(
            self._taken, self._state_is_cheap and not self._ahead
        )
        if state.get("state") is not None:  # a stream's own, which it may go on to change
            state = {**state, "state": copy.deepcopy(state["state"])}
            self._state_is_cheap &= time.perf_counter() - began < _CHEAP_SECONDS

        def take_back() -> None:
            randomness.restore(generators)
            source.abandon()
            self._close()
            if is_new:
                source.resume_between_passes(state)
            else:
                self._reopen_at = state

        return take_back

    def ends_within(self, count: int) -> bool:
        return self._drained and len(self._ahead) <= count

    def advance(self, count: int, everyones: int, last: bool) -> None:
        """Use up what `peek(count)` gave here, and `everyones` batches over all ranks."""
        own = min(count, len(self._ahead))
        del self._ahead[:own]
        self._taken += own
        self.position += everyones if self.source.shared else own
        self.finished = last

    def end(self) -> None:
        if self._batches is not None and not self._drained:
            self.source.abandon()
        self._close()
        self.position, self.in_epoch, self.finished, self._reopen_at = 0, False, False, None

    def interrupt(self, error: BaseException) -> None:
        """If the error may have killed the iterator or its workers, the next `peek` reopens it."""
        source = self.source
        # A terminal's Ctrl-C reaches the workers too.
        hit_workers = source.has_workers and isinstance(error, KeyboardInterrupt)
        if (self._reading or hit_workers) and not source.one_shot:
            if self._batches is not None and self.position and not self.finished:
                self._reopen_at = source.state_dict(self._taken, settled=False)
            source.abandon()
            self._close()
        self._reading = False

    def state_dict(self) -> dict[str, Any]:
        """The data position, as plain data."""
        source = self.source
        return {
            "kind": type(source).__name__,
            "shared": source.shared,
            "length": source.length(),
            "batch_size": getattr(source.data, "batch_size", None),
            "selection": self.selection.checksums,
            "in_epoch": self.in_epoch,
            "finished": self.finished,
            "position": self.position,
            "place": self._reopen_at or source.state_dict(self._taken, settled=not self._ahead),
        }

    def load_state_dict(self, state: Mapping[str, Any], epoch: int) -> None:
        midway = state["in_epoch"] and not state["finished"] and state["position"]
        position = self.translate(state)
        self.end()
        self.source.abandon()
        if state["in_epoch"]:
            self.begin(epoch)
            self.position, self.finished = position, state["finished"]
        if midway:
            self._reopen_at = dict(state["place"])
            if position != state["position"]:
                self._reopen_at.update(pulled=0, drained=False, first=None, workers=None)
        elif state["kind"] == type(self.source).__name__:
            self.source.resume_between_passes(state["place"])

    def translate(self, state: Mapping[str, Any]) -> int:
        """The stored position, in this data's batches."""
        if not state["in_epoch"] or state["finished"] or not state["position"]:
            return 0
        source, position = self.source, int(state["position"])
        before, now = state["batch_size"], getattr(source.data, "batch_size", None)
        if state["kind"] == type(source).__name__:
            if (before, state["length"]) == (now, source.length()):
                return position
            resized = isinstance(source, IndexedSource) and before and now and before != now
            if resized and position * before % now == 0:
                return int(position * before // now)
        raise RunMismatchError(
            f"The checkpoint is {position} batches into data of {state['length']} batches of size "
            f"{before}, and this data has {source.length()} of size {now}. Pass the same data, or "
            "restart_data=True to begin the epoch again."
        )

    def empty_error(self, role: str) -> ConfigError:
        if self.passes > 1:
            return one_shot_error(role)
        return ConfigError(
            f"The {role} is empty. Check the dataset, that an iterator was not used up earlier, "
            "and that drop_last=True does not drop the only batch."
        )

    def _close(self) -> None:
        self._open_iterator.clear()
        self._batches, self._ahead, self._early, self._drained = None, [], [], False

    def _open(self, count: int) -> bool:
        """Returns False if the data was to be reopened, and came in another order."""
        source, state = self.source, self._reopen_at
        length = source.length()
        left = range(self.position + source.first, length or 0, source.stride)
        self._left, self._taken = None if length is None else len(left), 0
        batches = (
            source.open(count) if state is None else source.reopen(self.position, state, count)
        )
        self._batches, self._open_iterator[:], self._reopen_at = batches, [batches], None
        return state is None or not source.order_changed


def _shut_down(open_iterator: list[Any], source: Source) -> None:
    open_iterator.clear()
    source.abandon()


def one_shot_error(role: str) -> ConfigError:
    return ConfigError(
        f"The {role} is a one-shot iterator, so it cannot give a second pass. Pass something that "
        "can be iterated again, such as a DataLoader or a list."
    )


def _source(given: Iterable[Any], mesh: Mesh, evaluating: bool) -> Source:
    data, sharing = (given.data, given.sharing) if isinstance(given, Marked) else (given, None)
    _require_batches(data)
    if _follows_its_sampler(data):
        distributed = next((s for s in samplers(data) if hasattr(s, "num_replicas")), None)
        if distributed is None:
            shared = sharing != "per_rank"
            return IndexedSource(data, mesh, shared, marked=sharing is not None, limit=None)
        if sharing == "split" or (sharing is None and distributed.num_replicas != mesh.data_size):
            raise ConfigError(
                f"The loader's sampler already divides the data among {distributed.num_replicas} "
                f"ranks, of the job's {mesh.data_size}, and it cannot be divided again. Remove the "
                "sampler, or pass evtrain.per_rank(loader) to take it as it is."
            )
        limit = _unpadded_length(distributed) if evaluating else None
        return IndexedSource(data, mesh, False, marked=True, limit=limit)
    if sharing is None and mesh.data_size > 1:
        raise ConfigError(
            f"With {mesh.data_size} ranks, it is not clear how to share a {type(data).__name__}. "
            "Pass evtrain.split(data) if every rank has the same batches, or "
            "evtrain.per_rank(data) if each has its own."
        )
    return Stream(data, mesh, sharing != "per_rank")


def _follows_its_sampler(data: Any) -> TypeGuard[DataLoader[Any]]:
    """A subclass that cuts epochs out of an endless sampler, as timm's may, is a stream."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    return type(data).__len__ is DataLoader.__len__ or isinstance(samplers(data)[0], Sized)


def _unpadded_length(sampler: Any) -> int | None:
    """A DistributedSampler repeats samples at the end, to give all ranks equally many."""
    if not hasattr(sampler, "total_size") or not hasattr(sampler, "dataset"):
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def _require_batches(data: object) -> None:
    holds_samples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if holds_samples or isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
        raise ConfigError(
            f"The data is a {type(data).__name__}, not an iterable of batches. Put a dataset in a "
            "DataLoader, or a single batch in a list."
        )
