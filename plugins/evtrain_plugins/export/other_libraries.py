"""peft adapters inside a model of another library, such as diffusers or sentence-transformers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
from torch import nn

from evtrain.toolkit import Lazy, Weights, fill, save_in_own_format
from evtrain_plugins.export import adapters


def save(twin: Any, weights: Weights, folder: Path) -> None:
    """Let the library write its adapters, and check that they hold all that was trained."""
    if hasattr(twin, "save_lora_adapter"):  # diffusers, whose `from_pretrained` takes no adapter
        weights = adapters.with_scaling_folded(twin, weights)
        fill(twin, weights, only=_adapter_weights(twin, twin, weights))
        for name in twin.peft_config:
            twin.save_lora_adapter(str(folder if name == "default" else folder / name), name)
        return
    save_in_own_format(twin, weights, folder)
    # Only the files tell whether the library saves adapters apart, or the model with its adapters.
    if any(folder.rglob("adapter_config.json")):
        for host in _hosts(twin):
            _adapter_weights(twin, host, weights)
        if (folded := adapters.with_scaling_folded(twin, weights)) != weights:
            save_in_own_format(twin, folded, folder)


def _hosts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules to which adapters were added."""
    if isinstance(module, peft.PeftModel) or "peft_config" in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _hosts(child)


def _adapter_weights(twin: nn.Module, host: Any, weights: Weights) -> set[Lazy]:
    """Those that peft saves of a host. It is an error if the host's model needs more than them."""
    adapters.require_repeatable(host)
    sources, state = adapters.sources(twin, weights), host.state_dict(keep_vars=True)
    own = {key: sources[tensor] for key, tensor in state.items() if tensor in sources}
    saved = adapters.computed_from(host, own)
    for name in host.peft_config:
        picked = peft.get_peft_model_state_dict(host, dict(state), name).values()
        saved.update(sources[tensor] for tensor in picked if tensor in sources)
    adapters.require_trained_saved(own, saved)
    return saved
