"""A model that the ranks of a model group divide. Some parameters are DTensors, the rest whole."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.distributed.mesh import MODEL_DIMENSION, Mesh
from evtrain.distributed.regions import Box, Region
from evtrain.errors import ConfigError
from evtrain.parallel.layout import LossFunction, ModelOwner
from evtrain.parallel.optimizers import require_runnable, take_over
from evtrain.parallel.placement import place
from evtrain.parallel.sharded import DataWatch, ShardedLayout
from evtrain.parallel.shards import Shard
from evtrain.torch_internals import foreach_copy_, local

_NAME = "tensor parallelism"
_CHECKED_WINDOWS = 3
_BUCKET_ENTRIES = 2**23
# Kernels that add in any order differ by rounding. A missing share is of the gradient's own size.
_ROUNDING = 0.05


def _placement(parameter: Any) -> Any:
    """How the model group holds a parameter, or None if it is no DTensor to that group."""
    if local(parameter) is parameter or parameter.device_mesh.mesh_dim_names[-1] != MODEL_DIMENSION:
        return None
    return parameter.placements[-1]


def _divided_along(parameter: Tensor) -> int | None:
    placement = _placement(parameter)
    return placement.dim % parameter.ndim if placement and placement.is_shard() else None


def shard_of(
    parameter: Tensor, held: Tensor | None, mesh: Mesh, position: int = 0, among: int = 1
) -> Shard:
    """This rank's shard of a parameter that tensor parallelism may have divided.

    If the rows of that part are sharded `among` several ranks, this rank is at `position` of them.
    """
    shape, along = tuple(parameter.shape) or (1,), _divided_along(parameter)
    offsets, sizes = [0] * len(shape), list(shape)
    if along is not None:
        offsets[along], sizes[along] = _chunk(shape[along], mesh.model_rank, mesh.model_size)
    (first, rows), width = _chunk(sizes[0], position, among), math.prod(sizes[1:])
    in_part = Region.run(math.prod(sizes), first * width, rows * width)
    offsets[0], sizes[0] = offsets[0] + first, rows
    region = Region(shape, (Box(tuple(offsets), tuple(sizes)),))
    if not along:
        region = Region.run(math.prod(shape), offsets[0] * width, rows * width)
    owner, weight = along is not None or not mesh.model_rank, local(parameter).detach()
    return Shard(parameter.shape, region, weight, held, owner, _placement(parameter) and in_part)


def _chunk(length: int, index: int, count: int) -> tuple[int, int]:
    """The start and the length of a part, as `torch.chunk` cuts them."""
    width = -(-length // count)
    start = min(index * width, length)
    return start, min(width, length - start)


def require_runnable_divided(trainer: ModelOwner, devices: Any) -> None:
    """Try the optimizers on matrices that are divided either way, beside vectors that are not."""
    from torch.distributed.tensor import Shard, distribute_tensor

    def divide(dimension: int, whole: Tensor) -> Tensor:
        if whole.ndim < 2:
            return whole.clone()
        return distribute_tensor(whole, devices, [Shard(dimension)])

    for dimension in (0, 1):
        require_runnable(trainer, _NAME, partial(divide, dimension))


class Copies:
    """Keeps the parameters equal that every rank of a model group has a copy of.

    Their gradients are the same up to rounding, which would add up over a run. So all take the
    first rank's, and the first windows check that nothing more than rounding is thrown away.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh, self._device, self._windows_left = mesh, device, _CHECKED_WINDOWS
        self._names: list[str] = []

    def note(self, parameters: Mapping[str, Tensor]) -> None:
        """Find the undivided parameters, and check them anew. Call it when others are trained."""
        self._names = [name for name, each in parameters.items() if _divided_along(each) is None]
        self._windows_left = _CHECKED_WINDOWS

    @torch.no_grad()
    def equalize(self, parameters: Mapping[str, Tensor]) -> None:
        """Give the group its first rank's gradients. Call it on all ranks, after reducing."""
        if self._mesh.model_size == 1:
            return
        gradients = ((name, parameters[name].grad) for name in self._names)
        pieces = {name: local(each) for name, each in gradients if each is not None}
        group, gaps = self._mesh.model_group(self._device), {}
        for bucket in _in_buckets(pieces):
            own = [*bucket.values()]
            flat = torch.cat([piece.reshape(-1) for piece in own]).to(self._device)
            dist.broadcast(flat, group=group, group_src=0)
            parts = flat.to(own[0].device).split([piece.numel() for piece in own])
            firsts = [part.view_as(piece) for part, piece in zip(parts, own, strict=True)]
            if self._windows_left:
                for name, first in zip(bucket, firsts, strict=True):
                    gaps[name] = _norm(first - bucket[name]), _norm(first)
            if self._mesh.model_rank:
                foreach_copy_(own, firsts)
        if self._windows_left:
            self._check(gaps)

    def _check(self, gaps: dict[str, tuple[float, float]]) -> None:
        # A gradient that is zero in theory is nothing but rounding.
        floor = 1e-3 * max((size for _, size in gaps.values()), default=0)
        wrong = [name for name, (gap, size) in gaps.items() if gap > _ROUNDING * max(size, floor)]
        for name in filter(None, self._mesh.world.distinct("comparing gradients", wrong[-1:])):
            raise ConfigError(
                f"{name[0]} is not divided, yet the ranks that share a model got different "
                "gradients for it, so no update was made. If it works on a divided tensor, such as "
                "a rank's own heads, the plan must divide it or sum its gradient. Otherwise, look "
                "for a random generator or a batch that differs between those ranks."
            )
        self._windows_left -= 1


def _norm(tensor: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float)))
    )


def _in_buckets(pieces: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    for dtype in dict.fromkeys(piece.dtype for piece in pieces.values()):
        bucket, entries = {}, 0
        for name, piece in pieces.items():
            if piece.dtype == dtype and piece.numel():
                bucket[name], entries = piece, entries + piece.numel()
            if entries >= _BUCKET_ENTRIES:
                yield bucket
                bucket, entries = {}, 0
        if bucket:
            yield bucket


class DividedLayout(ShardedLayout):
    """Each model group has the whole model. A subclass averages the groups' gradients."""

    def __init__(self, trainer: ModelOwner) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        group, kind = trainer.mesh.model_group(trainer.device), trainer.device.type
        devices = DeviceMesh.from_group(group, kind, mesh_dim_names=(MODEL_DIMENSION,))
        require_runnable_divided(trainer, devices)
        take_over(trainer, _NAME, divided=True)
        super().__init__(trainer)
        self._copies = Copies(self.mesh, self.device)
        list(place(trainer, broadcast=True, devices=devices))
        self.track()
        divided = {n: p for n, p in self.parameters.items() if local(p) is not p}
        for parameter in dict.fromkeys(divided.values()):
            _place_gradient_like(parameter)
        self._watch = DataWatch(divided)
        self.guard_whole_weights()
        self.bind(self.reshard())

    def reshard(self) -> dict[str, Shard]:
        mesh, shards = self.mesh, {}
        for index, name in enumerate(self.names):
            parameter = self.parameters[name]
            shards[name] = shard_of(parameter, parameter if name in self.assigned else None, mesh)
            shards[name].owner &= index % mesh.data_size == mesh.data_rank
        self._copies.note({name: self.parameters[name] for name in self.names})
        self._whole = [name for name in self.names if local(p := self.parameters[name]) is p]
        return shards

    def call(self, fn: LossFunction, batch: Any) -> Any:
        output = fn(self.model, batch)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and not loss.ndim and local(loss) is not loss:
            raise ConfigError(
                "The loss is a DTensor, since a term of it comes from a divided parameter. Call "
                "full_tensor() on that term before you add it, or use weight decay."
            )
        return output

    def watch_usage(self) -> None:
        """An unused parameter keeps `grad=None` by itself here."""

    def adopt_edits(self) -> None:
        self._watch.check()
        self.adopt_assignments(self._whole)

    def finish_gradients(self) -> None:
        for name in self._whole:
            if (gradient := self.parameters[name].grad) is not None and gradient.is_sparse:
                self.parameters[name].grad = gradient.to_dense()
        self._copies.equalize(self.parameters)


def _place_gradient_like(parameter: Any) -> None:
    """Divide the gradient as its parameter is. torch would leave it whole, or a partial sum."""
    is_trained, placements = parameter.requires_grad, parameter.placements
    parameter.requires_grad_(True).register_hook(
        lambda g: g if g.placements == placements else g.redistribute(placements=placements)
    )
    parameter.requires_grad_(is_trained)
