"""This rank's place in the data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from evtrain.data.indexed import IndexedSource
from evtrain.data.marks import Marked
from evtrain.data.sources import Source, samplers
from evtrain.errors import ConfigError
from evtrain.randomness import RandomState, random_state_kept
from evtrain.ranks import World

_END = object()


class Feed:
    """Batches are looked at with `peek`, and used up only by `advance`, so a stop loses none."""

    def __init__(self, data: Iterable[Any], world: World, *, evaluating: bool = False) -> None:
        self.given = data
        self.source = _source(data, world, evaluating)
        self.in_epoch = False
        self.finished = False
        self.passes = 0
        # Batches of this epoch that are used up: all ranks' if the data is shared, else our own.
        self.position = 0
        self._batches: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._drained = False
        self._left: int | None = None

    def reads(self, data: Iterable[Any]) -> bool:
        """Whether `data` is what this feed was made from, perhaps marked anew."""
        if isinstance(data, Marked) and isinstance(self.given, Marked):
            return data.data is self.given.data and data.sharing == self.given.sharing
        return data is self.given

    def begin(self, epoch: int | None) -> None:
        """Start a pass. In evaluation there is no epoch to announce."""
        if epoch is not None:
            self.source.set_epoch(epoch)
        self._close()
        self.position, self.in_epoch, self.finished = 0, True, False
        self.passes += 1

    def peek(self, count: int) -> list[Any]:
        """The next `count` batches, or fewer at the end."""
        if self._batches is None:
            self._batches = self._open()
        self.source.expect(self.position, count)
        ahead = self._ahead
        # At the stated length, ask once more: the end is then known without another window.
        while not self._drained and (len(ahead) < count or self._left == 0):
            batch = next(self._batches, _END)
            if batch is _END:
                self._drained = True
            else:
                ahead.append(batch)
                if self._left is not None:
                    self._left -= 1
        return ahead[:count]

    def ends_within(self, count: int) -> bool:
        return self._drained and len(self._ahead) <= count

    def advance(self, count: int, everyones: int, last: bool) -> None:
        """Use up what `peek(count)` gave here, and `everyones` batches over all ranks."""
        own = min(count, len(self._ahead))
        del self._ahead[:own]
        self.position += everyones if self.source.shared else own
        self.finished = last

    def end(self) -> None:
        self._close()
        self.position, self.in_epoch, self.finished = 0, False, False

    def interrupt(self) -> None:
        """An error may have killed the iterator or its workers, so the next `peek` reopens it."""
        if not self.source.one_shot:
            self._close()

    def empty_error(self, role: str) -> ConfigError:
        if self.passes > 1:
            return one_shot_error(role)
        return ConfigError(
            f"The {role} is empty. Check the dataset, that an iterator was not used up earlier, "
            "and that drop_last=True does not drop the only batch."
        )

    def _close(self) -> None:
        self._batches, self._ahead, self._drained = None, [], False

    def _open(self) -> Iterator[Any]:
        source, world = self.source, self.source.world
        length = source.length()
        first, stride = (world.rank, world.size) if source.shared else (0, 1)
        self._left = None if length is None else len(range(self.position + first, length, stride))
        generators = source.generators()
        if self.position == 0:
            self._random = RandomState.capture()
            self._generator_states = [generator.get_state() for generator in generators]
            return source.open(0)
        # The same order comes from the same random state as at the start of the epoch.
        with random_state_kept():
            self._random.restore()
            for generator, state in zip(generators, self._generator_states, strict=True):
                generator.set_state(state)
            return source.open(self.position)


def one_shot_error(role: str) -> ConfigError:
    return ConfigError(
        f"The {role} is a one-shot iterator, so it cannot give a second pass. Pass something that "
        "can be iterated again, such as a DataLoader or a list."
    )


def _source(given: Iterable[Any], world: World, evaluating: bool) -> Source:
    data, sharing = (given.data, given.sharing) if isinstance(given, Marked) else (given, None)
    _require_batches(data)
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        distributed = next((s for s in samplers(data) if hasattr(s, "num_replicas")), None)
        if distributed is None:
            shared = sharing != "per_rank"
            return IndexedSource(data, world, shared, marked=sharing is not None, limit=None)
        if sharing == "split" or (sharing is None and distributed.num_replicas != world.size):
            raise ConfigError(
                f"The loader's sampler already divides the data among {distributed.num_replicas} "
                f"ranks, of the job's {world.size}, and it cannot be divided again. Remove the "
                "sampler, or pass evtrain.per_rank(loader) to take it as it is."
            )
        limit = _unpadded_length(distributed) if evaluating else None
        return IndexedSource(data, world, False, marked=True, limit=limit)
    if sharing is None and world.size > 1:
        raise ConfigError(
            f"With {world.size} ranks, it is not clear how to share a {type(data).__name__}. Pass "
            "evtrain.split(data) if every rank has the same batches, or evtrain.per_rank(data) "
            "if each has its own."
        )
    return Source(data, world, sharing == "split")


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
