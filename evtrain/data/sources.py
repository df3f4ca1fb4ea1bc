"""One pass over the user's data, as this rank sees it."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from evtrain.ranks import World


class Source:
    """Any iterable. If it is `shared`, every rank reads all of it and keeps its own batches."""

    def __init__(self, data: Iterable[Any], world: World, shared: bool) -> None:
        self.data = data
        self.world = world
        self.shared = shared and world.size > 1
        self.one_shot = isinstance(data, Iterator)

    def open(self, skip: int) -> Iterator[Any]:
        """This rank's batches, after the first `skip` of the data."""
        batches = iter(self.data)
        discard(batches, skip)
        return islice(batches, self.world.rank, None, self.world.size) if self.shared else batches

    def expect(self, position: int, count: int) -> None:
        """Every rank is about to take `count` batches, with `position` of the data behind it."""

    def length(self) -> int | None:
        """How many batches the data says it has."""
        try:
            return len(self.data)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def set_epoch(self, epoch: int) -> None:
        for part in parts(self.data):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)

    def generators(self) -> list[torch.Generator]:
        """The data's own generators, which decide its order together with the global ones."""
        found = (getattr(part, "generator", None) for part in parts(self.data))
        return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())


def discard(items: Iterator[Any], count: int) -> None:
    deque(islice(items, count), maxlen=0)


def samplers(loader: DataLoader[Any]) -> list[Any]:
    """A loader's samplers, from the one that it iterates inwards."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    return chain


def parts(data: Any) -> list[Any]:
    """The data, with its samplers and dataset if it is a loader."""
    return [data, *samplers(data), data.dataset] if isinstance(data, DataLoader) else [data]
