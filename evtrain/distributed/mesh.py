"""The ranks as a grid: those that divide the data, and those that divide one copy of the model."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from evtrain.distributed.world import World
from evtrain.errors import ConfigError

T = TypeVar("T")
# In a DeviceMesh, the name of the last dimension if its ranks share a model.
MODEL_DIMENSION = "model"


class Mesh:
    """Each run of `model_size` ranks works on the same batches, and so counts as one.

    Batches, window weights, loss shares, seeds, buffers and metrics follow `data_rank` and
    `data_size`. Verdicts and stops concern the whole `world`.
    """

    def __init__(
        self, world: World, model_size: int = 1, divide: Callable[..., None] | None = None
    ) -> None:
        if world.size % model_size:
            raise ConfigError(
                f"The job's {world.size} ranks do not divide into groups of {model_size} that "
                "share a model. Choose a size that divides them."
            )
        self.world, self.model_size, self.data_size = world, model_size, world.size // model_size
        self.data_rank, self.model_rank = divmod(world.rank, model_size)
        self.divide = divide

    def world_rank(self, data_rank: int) -> int:
        """The rank at that place in this rank's data-parallel group."""
        return data_rank * self.model_size + self.model_rank

    def data_peers(self, by_rank: list[T]) -> list[T]:
        """Of a value for every rank, those of this rank's data-parallel group."""
        return by_rank[self.model_rank :: self.model_size]

    def exchange(self, purpose: str, value: T) -> list[T]:
        """The data-parallel group's values. Like the world's exchange, it needs every rank."""
        return self.data_peers(self.world.exchange(purpose, value))

    def fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T:
        """The data-parallel group's values, merged as by the world's fold. It needs every rank."""

        def by_group(lower: dict[int, T], higher: dict[int, T]) -> dict[int, T]:
            return lower | higher | {k: merge(lower[k], higher[k]) for k in lower.keys() & higher}

        return self.world.fold(purpose, {self.model_rank: value}, by_group)[self.model_rank]

    def from_first(self, value: T) -> T:
        """The picklable value of the first of the ranks that share this one's model."""
        box = [value]
        dist.broadcast_object_list(box, group=self.model_group(torch.device("cpu")), group_src=0)
        return box[0] if self.model_rank else value

    def data_group(self, device: torch.device) -> Any:
        """The process group of the ranks that hold the same part of the model.

        It is never torch's default group, so its traffic cannot get mixed up with a collective
        inside the model. All ranks must ask for it together.
        """
        return _data_group(self.world, self.model_size, device.type)

    def model_group(self, device: torch.device) -> Any:
        """The process group of the ranks that work on the same batches."""
        return _model_group(self.world, self.model_size, device.type)


@functools.cache
def _data_group(world: World, model_size: int, device_type: str) -> Any:
    groups = [range(first, world.size, model_size) for first in range(model_size)]
    return _own_group(world, groups, device_type)


@functools.cache
def _model_group(world: World, model_size: int, device_type: str) -> Any:
    groups = [range(first, first + model_size) for first in range(0, world.size, model_size)]
    return _own_group(world, groups, device_type)


def _own_group(world: World, groups: list[range], device_type: str) -> Any:
    backend = "gloo" if device_type == "cpu" else None
    return dist.new_subgroups_by_enumeration(list(map(list, groups)), world.timeout, backend)[0]
