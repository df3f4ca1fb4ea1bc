"""A module's own tables of parameters, buffers, children and hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

# The common base of all BatchNorm modules, other libraries' too.
BatchNorm = nn.modules.batchnorm._BatchNorm
# What `torch.compile(model)` calls the model that it wraps.
COMPILED_CHILD = "_orig_mod"
# MultiheadAttention and Transformer initialise themselves by the second name.
RESET_METHODS = ("reset_parameters", "_reset_parameters")


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers. `named_buffers` leaves out those that are None."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. `setattr` would run other libraries' hooks."""
    return module._parameters


def renamed_state(state: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """A state dict under other names, with the version numbers that loading it depends on."""
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    renamed._metadata = {rename(f"{key}.").removesuffix("."): v for key, v in versions.items()}
    return cast(dict[str, Any], renamed)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the buffer is part of the state dict."""
    return buffer not in module._non_persistent_buffers_set


def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to()` does, without going on into the children."""
    nn.Module._apply(module, convert, recurse=False)


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def parameter_dtype(module: nn.Module) -> torch.dtype | None:
    """That of the first floating parameter. `parameters()` would take several µs on each call."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter.dtype
    for child in module._modules.values():
        if child is not None and (dtype := parameter_dtype(child)) is not None:
            return dtype
    return None


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's live table of children. `named_children` leaves out a child's second name."""
    return module._modules


def wrapped_child(module: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile` or `checkpoint_wrapper` has returned."""
    children = module._modules
    return children.get(COMPILED_CHILD, children.get("_checkpoint_wrapped_module"))


@contextmanager
def without_weak_references(module: nn.Module) -> Iterator[None]:
    """A recurrent layer refers weakly to its weights, and `swap_tensors` refuses such a tensor."""
    if not isinstance(module, nn.RNNBase):
        yield
        return
    module._flat_weight_refs.clear()
    yield
    module._init_flat_weights()


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Such a hook may use or change the module's weights."""
    return bool(module._forward_pre_hooks)


def global_module_hooks() -> list[dict[Any, Any]]:
    tables = vars(nn.modules.module).items()
    return [
        table for name, table in tables if name.startswith("_global_") and isinstance(table, dict)
    ]


def state_dict_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's live table of hooks that edit its `state_dict`. Nothing public lists them."""
    return module._state_dict_hooks


def forward_hooks(module: nn.Module) -> dict[str, Any]:
    """Copies of the module's tables of forward hooks, by the names of their attributes."""
    tables = ("_forward_pre_hooks", "_forward_hooks")
    names = (name + suffix for name in tables for suffix in ("", "_with_kwargs"))
    return {name: vars(module)[name].copy() for name in names}
