"""Gathering and reducing users' values, over the world or over a data-parallel group."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.errors import unknown

T = TypeVar("T")
Reduction = Literal["sum", "mean", "max", "min"]
_COMBINE: dict[str, Any] = {"sum": sum, "mean": sum, "max": max, "min": min}


class Peers(Protocol):
    """The ranks that take part. `World` and `Mesh` are such."""

    def exchange(self, purpose: str, value: T) -> list[T]: ...

    def fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T: ...

    def group_for(self, tensor: Tensor) -> Any: ...


def all_gather(peers: Peers, value: T, differentiable: bool, in_filler: bool) -> list[T]:
    """Each peer's value. Those that run a filler batch give the others a tensor with no rows."""
    if not isinstance(value, Tensor):
        return peers.exchange("all_gather()", value)
    tensor = value if differentiable else value.detach()
    ranks = peers.exchange(f"all_gather() of {tensor.dtype}", (tensor.shape, in_filler))
    if len(ranks) == 1:
        return [cast(T, tensor)]
    shapes, fillers = zip(*ranks, strict=True)
    padding = max(shape.numel() for shape in shapes) - tensor.numel()
    padded = torch.nn.functional.pad(tensor.reshape(-1), (0, padding))
    rows = _Gather.apply(padded, peers.group_for(tensor))  # type: ignore[no-untyped-call]
    parts = [row[: shape.numel()].view(shape) for row, shape in zip(rows, shapes, strict=True)]
    return [
        part[:0] if is_filler and part.ndim and not in_filler else part
        for part, is_filler in zip(parts, fillers, strict=True)
    ]


def reduce(peers: Peers, size: int, value: T, op: Reduction) -> T:
    """A number, or a tensor element by element, combined over the `size` peers."""
    if op not in _COMBINE:
        raise unknown("reduction", op, _COMBINE)
    result: Any
    if isinstance(value, Tensor):
        # Ranks whose tensors differ get an error here, and do not hang in the collective.
        peers.fold(f"reduce() of {value.dtype} {list(value.shape)}", None, lambda *pair: None)
        result = value.detach().clone(memory_format=torch.contiguous_format)
        if size > 1:
            reduction = getattr(dist.ReduceOp, _COMBINE[op].__name__.upper())
            dist.all_reduce(result, reduction, peers.group_for(result))
    else:
        result = peers.fold("reduce()", value, lambda *pair: _COMBINE[op](pair))
    return cast(T, result / size if op == "mean" else result)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, row: Tensor, group: Any) -> Tensor:
        context.group = group
        rows = row.new_empty(dist.get_world_size(group), row.numel())
        dist.all_gather(list(rows), row, group)
        return rows

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total[dist.get_rank(context.group)], None
