"""Packed sequences, which a transformers model keeps apart only when it builds no cache."""

import inspect
from typing import Any

import torch
from torch import nn

from evtrain.torch_internals import has_pre_hook

_ARGUMENTS = {"use_cache", "position_ids"}
# With any of these, the call has said what it wants. The cache's name differs between releases.
_EXPLICIT = ("use_cache", "cache", "past_key_values", "attention_mask")


def keep_sequences_apart(model: nn.Module) -> None:
    """Where a call packs sequences and leaves `use_cache` open, turn the cache off."""
    for module in model.modules():
        is_theirs = hasattr(type(module), "save_pretrained") and hasattr(module, "config")
        takes = inspect.signature(module.forward).parameters.keys() if is_theirs else set()
        if takes >= _ARGUMENTS and not has_pre_hook(module, _without_cache):
            module.register_forward_pre_hook(_without_cache, with_kwargs=True)


def _without_cache(module: nn.Module, args: Any, options: dict[str, Any]) -> Any:
    positions = options.get("position_ids")
    if positions is None or any(options.get(name) is not None for name in _EXPLICIT):
        return None
    # Training has no use for a cache, so only other calls pay for a look at the positions.
    if torch.is_grad_enabled() or (positions.diff() != 1).any():
        return args, options | {"use_cache": False}
    return None
