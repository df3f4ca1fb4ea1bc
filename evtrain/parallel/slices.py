"""Refusing to compute with a parameter of which this rank holds only a slice, or nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.batches import map_tensors, tensors_of
from evtrain.errors import ConfigError
from evtrain.torch_internals import in_backward

# They hand the values to Python.
_READING = {"tolist", "numpy", "item", "equal", "allclose", "__array__", "__bool__", "__float__"}
_READING |= {"__int__", "__reduce_ex__", "__deepcopy__"}
# Their results take only a dtype or a shape from the second tensor.
_CONVERSIONS = {"to", "type_as", "expand_as", "view_as"}
# They treat each entry alone, though torch does not tag them as pointwise.
_ENTRYWISE = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "bool", "type_as"}
_ENTRYWISE |= {"detach", "contiguous", "copy", "requires_grad", "share_memory", "isfinite"}
_ENTRYWISE |= {"fill", "zero", "constant", "normal", "uniform"}
_is_allowed = ContextVar("slices are allowed", default=False)


@contextmanager
def slices_allowed() -> Iterator[None]:
    """For code that knows the parameters to be slices. Inside, they are ordinary tensors."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


class Slice(Tensor):
    """A tensor that is only a part of what its user takes it for.

    It may be described, and changed entry by entry. What is computed entry by entry from it is a
    slice too. Anything else, such as a norm, would silently be wrong, and raises a ConfigError.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        # In a backward pass, it is the backend that uses the parameter.
        is_checked = not (_describes(func, args) or in_backward() or _is_allowed.get())
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_checked and (name in _READING or (is_write and _depends_on_position(name, args))):
            raise _refusal(name)
        result = Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if not is_checked or not isinstance(result, Tensor | tuple | list):
            return result
        given = tensors_of((args, kwargs))
        shapes = {tensor.shape for tensor in given if isinstance(tensor, Slice)}

        def as_slice(made: Tensor) -> Tensor:
            if any(made is tensor for tensor in given):
                return made
            if made.shape not in shapes or _depends_on_position(name, args):
                raise _refusal(name)
            return made.as_subclass(Slice)

        return map_tensors(as_slice, result) if tensors_of(result) else result


class SlicedParameter(Slice, nn.Parameter):
    """The class that a backend gives a parameter for as long as it is not gathered."""


def _describes(func: Any, args: Any) -> bool:
    """Whether the result does not depend on the slice's values."""
    name = func.__name__
    if name == "__get__":
        return func.__self__ is not Tensor.data
    is_blank = name.startswith("new_") or name.endswith("_like")
    return is_blank or (name in _CONVERSIONS and not isinstance(args[0], Slice))


def _depends_on_position(name: str, args: Any) -> bool:
    """Whether it matters to the operation where an entry lies. An empty slice has none."""
    if name in ("__getitem__", "__setitem__"):
        is_entrywise = isinstance(args[1], Slice) or args[1] is ...  # a mask, or everything
    else:
        is_entrywise = _is_entrywise(name)
    return not is_entrywise and any(isinstance(t, Slice) and t.numel() for t in tensors_of(args))


@cache
def _is_entrywise(name: str) -> bool:
    bare = name.removeprefix("_foreach_").strip("_")
    if bare in _ENTRYWISE or (name.startswith("__") and "matmul" not in name):
        return True
    operation: Any = getattr(torch.ops.aten, bare, None)
    overloads = [getattr(operation, each) for each in operation.overloads()] if operation else []
    return any(torch.Tag.pointwise in each.tags for each in overloads)


def _refusal(operation: str) -> ConfigError:
    return ConfigError(
        f"{operation}() got a parameter outside its block's forward pass, where this rank holds "
        "only a shard of it. Inside a forward pass, take it as an attribute, such as layer.weight. "
        "Elsewhere, call trainer.layout.whole_weight(name) on all ranks. For a penalty on the "
        "weights, use weight decay, or compute it in the block and collect it with OwnLosses. Or "
        "use DDP()."
    )
