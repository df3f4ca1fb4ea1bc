"""What an optimizer that was written for one process needs around its step on several."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

from evtrain.data.batches import map_tensors, tensors_of
from evtrain.distributed import randomness
from evtrain.torch_internals import local

# They treat each entry alone, draw no random numbers, and work on DTensors.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.ASGD),
)
_ELEMENTWISE_LIST_OPERATION = re.compile(r"_foreach_(?!norm|max$|powsum|mm).*")


class WholeReductions(TorchFunctionMode):
    """Finishes each reduction of a DTensor at once.

    torch leaves it as a partial result on each rank, which `item()` and some operations then use.
    This also runs the operations on lists of tensors that torch has no rule for.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            result = function(*args, **(kwargs or {}))
        except NotImplementedError:
            if not _ELEMENTWISE_LIST_OPERATION.fullmatch(function.__name__):
                raise
            return _on_local_tensors(function, args, kwargs or {})
        if type(result) in (list, tuple):
            return type(result)(map(_finished, result))
        if _is_partial(result) and result.itemsize < 4 and not function.__name__.endswith("_"):
            # Each rank has rounded its share to 16 bits, which one process does only to the sum.
            result = function(*map_tensors(_replicated, args), **(kwargs or {}))
        return _finished(result)


class MixedTensors(WholeReductions):
    """Lets one optimizer hold DTensors of several meshes, beside plain tensors.

    torch refuses an operation on such a mix. One on lists runs once for each kind of tensor, and
    any other gets the plain value of each DTensor that is whole on this rank.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        run, name = partial(self._run, function, types, kwargs or {}), function.__name__
        if not name.startswith(("_foreach_", "_fused_")):
            return run(args)
        kinds = defaultdict(list)
        for index, tensor in enumerate(args[0]):
            kinds[_mesh_of(tensor)].append(index)
        results: dict[int, Tensor] = {}
        for indices in kinds.values():
            own = [_picked(each, indices) for each in args]
            results.update(zip(indices, run(own) or (), strict=False))
        return [results[index] for index in sorted(results)]

    def _run(self, function: Any, types: Any, kwargs: Any, args: Sequence[Any]) -> Any:
        tensors = tensors_of(args)
        if len(set(map(_mesh_of, tensors))) > 1:
            # A number can join any mesh. Larger ones must stay as they are beside a divided one.
            are_whole = all(map(_is_whole, tensors))
            args = map_tensors(
                lambda t: local(t) if are_whole or (_is_whole(t) and not t.ndim) else t, args
            )
        return super().__torch_function__(function, types, args, kwargs)


def _picked(argument: Any, indices: list[int]) -> Any:
    is_list = isinstance(argument, list | tuple) and argument
    return [argument[index] for index in indices] if is_list else argument


def _mesh_of(tensor: Tensor) -> Any:
    return getattr(tensor, "device_mesh", None)


def _is_whole(tensor: Tensor) -> bool:
    return all(each.is_replicate() for each in getattr(tensor, "placements", ()))


def _on_local_tensors(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    results = function(*map_tensors(local, args), **kwargs)
    if function.__name__.endswith("_"):
        return args[0]
    made = [
        torch.empty_like(like, dtype=each.dtype)
        for like, each in zip(args[0], results, strict=True)
    ]
    for tensor, result in zip(made, results, strict=True):
        local(tensor).copy_(result)
    return made


def _is_partial(value: Any) -> bool:
    placements = getattr(value, "placements", ()) if isinstance(value, Tensor) else ()
    return any(each.is_partial() for each in placements)


def _finished(value: Any) -> Any:
    return _replicated(value, only_partial=True) if _is_partial(value) else value


def _replicated(tensor: Any, only_partial: bool = False) -> Any:
    if local(tensor) is tensor:
        return tensor
    from torch.distributed.tensor import Replicate

    wanted = [p if only_partial and not p.is_partial() else Replicate() for p in tensor.placements]
    return tensor.redistribute(placements=wanted)


class SharedDraws:
    """Random numbers that are the same on every rank, or replicas would step apart."""

    def __init__(self, state: randomness.RandomState, device: torch.device) -> None:
        self.state, self._device = state, device

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with randomness.random_state_kept(self._device):
            randomness.restore(self.state, self._device)
            yield
            self.state = randomness.capture(self._device)
