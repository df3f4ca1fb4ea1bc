"""The ranks as a grid: those that divide the data, and those that divide one copy of the model."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.distributed import collectives
from evtrain.distributed.collectives import Reduction
from evtrain.distributed.rendezvous import new_subgroup
from evtrain.distributed.world import World
from evtrain.errors import ConfigError

T = TypeVar("T")
# In a DeviceMesh, the name of the last dimension if its ranks share a model.
MODEL_DIMENSION = "model"


class Mesh:
    """Which ranks get different batches, and which share one copy of the model.

    Each group of `model_size` consecutive ranks shares a model and works on the same batches. There
    are `data_size` such groups, and this rank is in number `data_rank`. Without tensor parallelism,
    those are the world's size and rank. All ranks of the world must call each method together.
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
        """The world's number for a rank of this rank's data-parallel group."""
        return data_rank * self.model_size + self.model_rank

    def data_peers(self, by_rank: list[T]) -> list[T]:
        """From a list with a value for each rank, those of this rank's data-parallel group."""
        return by_rank[self.model_rank :: self.model_size]

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Like `World.exchange`, over this rank's data-parallel group."""
        return self.data_peers(self.world.exchange(purpose, value))

    def fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T:
        """Like `World.fold`, over this rank's data-parallel group."""

        def by_group(lower: dict[int, T], higher: dict[int, T]) -> dict[int, T]:
            return lower | higher | {k: merge(lower[k], higher[k]) for k in lower.keys() & higher}

        return self.world.fold(purpose, {self.model_rank: value}, by_group)[self.model_rank]

    def all_gather(self, value: T, *, differentiable: bool = False) -> list[T]:
        """Like `World.all_gather`, with one value for each rank that has batches of its own."""
        return collectives.all_gather(self, value, differentiable, self.world.filling)

    def reduce(self, value: T, op: Reduction = "sum") -> T:
        """Like `World.reduce`, but ranks that work on the same batches count once."""
        return collectives.reduce(self, self.data_size, value, op)

    def group_for(self, tensor: Tensor) -> Any:
        """The process group in which `all_gather` and `reduce` send this tensor."""
        if self.model_size == 1:
            return self.world.group_for(tensor)
        return _data_group(self.world, self.model_size, tensor.device.type, "values")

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
        return _data_group(self.world, self.model_size, device.type, "gradients")

    def model_group(self, device: torch.device) -> Any:
        """The process group of the ranks that work on the same batches."""
        return _model_group(self.world, self.model_size, device.type)


# Cached, since torch never frees a process group.
@functools.cache
def _data_group(world: World, model_size: int, device_type: str, traffic: str) -> Any:
    """Each kind of `traffic` has a group of its own, so their order need not agree."""
    groups = [range(first, world.size, model_size) for first in range(model_size)]
    return new_subgroup(groups, device_type, world.timeout)


@functools.cache
def _model_group(world: World, model_size: int, device_type: str) -> Any:
    groups = [range(first, first + model_size) for first in range(0, world.size, model_size)]
    return new_subgroup(groups, device_type, world.timeout)
