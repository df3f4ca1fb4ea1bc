"""Watching single operations, and replaying them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

# The documented way to see each operation, those of a backward pass too.
DispatchMode = _python_dispatch.TorchDispatchMode


def in_dispatch_mode() -> bool:
    """Whether someone, such as a FLOP counter, watches each operation."""
    return bool(torch._C._len_torch_dispatch_stack())


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def below_autograd_and_autocast() -> Any:
    """A context in which operations go straight to their kernels."""
    return torch._C._ExcludeDispatchKeyGuard(_above_kernels())


@functools.cache
def _above_kernels() -> Any:
    keys: Any = torch._C.DispatchKey
    skipped = torch._C.DispatchKeySet(keys.AutocastCPU)
    return skipped.add(keys.AutogradFunctionality).add(keys.ADInplaceOrView)


def bound_call(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """`op(*args, **kwargs)` for later, with no Python frame in between."""
    return functools.partial(getattr(op, "_op", op), *args, **kwargs)


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation changes."""
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    # BatchNorm's schemas do not say so.
    also = ("running_mean", "running_var") if given.get("training") else ()
    return [given[a.name] for a in arguments if a.name in given and (a.is_write or a.name in also)]


@functools.cache
def out_variant(op: Any) -> tuple[Any, list[str]]:
    """The overload that writes into given tensors, with their names. There may be none."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [each for each in other._schema.arguments if each.is_out]
        if outs and inputs(other) == inputs(op) and all(str(a.type) == "Tensor" for a in outs):
            return other, [each.name for each in outs]
    return None, []


# The operation behind `Tensor.to`.
TO_COPY = torch.ops.aten._to_copy.default


def function_modes() -> list[Any]:
    """The TorchFunctionModes that are active, outermost first."""
    return list(torch.overrides._get_current_function_mode_stack())
