"""Tensors, their hooks, and autograd's graph."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T", bound=Tensor)


def version(tensor: Tensor) -> int:
    """A counter that rises with each change in place, except those made through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view of another tensor."""
    return tensor._base is not None


def is_newest_node(node: Any) -> bool:
    """Whether autograd has made no node since. A backward pass runs the newest nodes first."""
    return node is not None and node._sequence_nr() + 1 >= torch._C._autograd._get_sequence_nr()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """Whether a forward pass runs inside a backward pass.

    A custom Function's forward pass has gradients off, but unlike its backward pass, in both modes.
    """
    return in_backward() and (torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled())


def gradient_shape(node: Any, index: int) -> list[int]:
    """The shape of the tensor that this node of a graph made."""
    return list(node._input_metadata[index].shape)


def saved_for_backward(node: Any, name: str) -> Any:
    """What the node has kept. None if there is no such thing, or a hook would have to fetch it."""
    raw = getattr(node, f"_raw_saved_{name}", ())
    if any(getattr(each, "unpack_hook", None) for each in (raw if type(raw) is tuple else [raw])):
        return None
    return getattr(node, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)


def offset_in_file(tensor: torch.Tensor) -> int:
    """Where the storage begins of a tensor that `torch.load` has put on the meta device.

    With `mmap=True` instead, every page that was read would count as the process's memory.
    """
    offset = tensor.untyped_storage()._checkpoint_offset
    assert offset is not None
    return offset


def parameter_without_memory(kind: type[T], like: Tensor) -> T:
    """A frozen parameter of a subclass, whose `__torch_dispatch__` gets every operation on it."""
    maker: Any = kind
    parameter = maker._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)
    parameter._is_param = True
    return cast(T, parameter)


def may_hook_saved_tensors() -> bool:
    """New hooks would displace those of checkpointing or offloading, and torch.func allows none."""
    autograd: Any = torch._C._autograd
    is_allowed = autograd._saved_tensors_hooks_is_enabled()
    return bool(is_allowed and autograd._top_saved_tensors_default_hooks(False) is None)


# `Tensor.numpy`, even while Capture has put a watcher in its place.
as_array: Callable[[Tensor], Any] = torch._C.TensorBase.numpy


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def use_counter(tensor: Tensor) -> Callable[[], int]:
    """A function that counts the tensors on this one's memory. Keep the tensor alive beside it."""
    return functools.partial(torch._C._storage_Use_Count, tensor.untyped_storage()._cdata)


@contextmanager
def without_gradient_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """`torch.autograd.grad` runs a parameter's hooks, which only the real gradient should meet."""
    tables = [(hooks, dict(hooks)) for p in parameters if (hooks := p._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, before in tables:
            hooks.update(before)


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[[Tensor], Any]]:
    """The live table that `register_hook` fills, by the ids of the handles."""
    return tensor._backward_hooks or {}


def version_kept(tensor: Tensor) -> Any:
    """A context for a write that changes no value, so that what autograd has saved stays valid."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)
