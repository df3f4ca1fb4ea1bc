"""peft's own merge, one layer at a time."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from evtrain import CheckpointError
from evtrain.toolkit import BY_TRAINER, Lazy, Weights, computed_together, fill, make_twin
from evtrain_plugins.export.adapters import sources
from evtrain_plugins.export.models import forget_adapters


def merge(twin: Any, weights: Weights) -> tuple[Any, Weights]:
    """The twin without its adapters, and the weights with them merged in."""
    for module in twin.modules():
        configs = getattr(module, "peft_config", {}).values()
        if any(getattr(config, "layer_replication", None) for config in configs):
            raise CheckpointError("No config describes replicated layers. Export without merge.")
    # A twin that was built from a checkpoint's configs has no values in its buffers.
    parameters = {v for t, v in sources(twin, weights).items() if type(t) is nn.Parameter}
    fill(twin, weights, only=set(weights.values()) - parameters)
    lazies = sources(twin, weights)
    merged: dict[nn.Module, Weights] = {}
    originals: dict[Lazy, Lazy] = {}  # for each merged weight, the one that it was
    for layer in dict.fromkeys(_adapted_layers(twin)):
        base = layer.get_base_layer()
        merged[base] = own = _merged_weights(layer, lazies)
        originals |= {own[key]: lazies[p] for key, p in base.named_parameters(recurse=False)}
    for module in twin.modules():
        if isinstance(module, BaseTunerLayer):  # they have no values to merge
            vars(module)["merge"] = lambda *args, **kwargs: None
    with warnings.catch_warnings(action="ignore"):  # of ties, which are seen to below
        model = _without_adapters(twin)
    adapted = {
        f"{prefix}.{key}": lazy
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, lazy in merged.get(module, {}).items()
    }
    state = model.state_dict(keep_vars=True)
    result = {k: adapted.get(k) or lazies[v] for k, v in state.items() if isinstance(v, Tensor)}
    _keep_equal_weights_tied(result, originals)
    if isinstance(model, PreTrainedModel):
        _untie(model, result)
    return model, result


def _without_adapters(module: Any) -> Any:
    """The module as it was before it got adapters. The twin's layers have no values to merge."""
    if isinstance(module, (peft.PeftModel, peft.PeftMixedModel)):
        if not hasattr(module.base_model, "merge_and_unload"):
            raise CheckpointError("peft cannot merge this kind of adapter. Export without merge.")
        return module.merge_and_unload()
    if hasattr(module, "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(True, False, None)
    if isinstance(module, BaseTunerLayer):
        return module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _without_adapters(child))
    if "peft_config" in vars(module):
        forget_adapters(module)
    return module


def _adapted_layers(module: nn.Module) -> Iterator[Any]:
    """The outermost, which merge those inside them."""
    for child in module.children():
        yield from [child] if isinstance(child, BaseTunerLayer) else _adapted_layers(child)


def _merged_weights(layer: Any, lazies: dict[Tensor, Lazy]) -> Weights:
    """The weights that take an adapted layer's place. They are computed when they are read."""
    _require_constants(layer)
    kept = make_twin(layer, Tensor.detach)  # the layer itself is about to lose its adapters
    pairs = zip(kept.parameters(), layer.parameters(), strict=True)
    own: dict[Tensor, Lazy] = {ours: lazies[theirs] for ours, theirs in pairs}
    outlines = _unloaded(make_twin(kept, lambda p: own[p].meta()), merge=False)
    return computed_together(outlines, partial(_merged, kept, own))


def _require_constants(layer: nn.Module) -> None:
    """Some methods keep tensors that no checkpoint holds. Indexing by a meta one gives no error."""
    # The original rows of trainable tokens serve only to undo a merge.
    held = [each for name, each in layer.named_buffers() if "trainable_tokens_original" not in name]
    torchs_own = vars(nn.Module()).keys()
    for module in layer.modules():
        for value in (vars(module)[name] for name in vars(module).keys() - torchs_own):
            held += value.values() if type(value) is dict else [value]
    if any(type(each) is Tensor and each.is_meta for each in held):
        raise CheckpointError(
            f"Merging this adapter needs tensors that are not stored. {BY_TRAINER}"
        )


def _merged(layer: Any, lazies: dict[Tensor, Lazy]) -> dict[str, Tensor]:
    try:
        return _unloaded(make_twin(layer, lambda p: lazies[p].read().clone()), merge=True)
    except (NotImplementedError, ValueError) as error:
        raise CheckpointError(f"peft cannot merge: {error} Export without merge.") from error


def _unloaded(layer: Any, merge: bool) -> dict[str, Tensor]:
    """The parameters that `merge_and_unload` leaves in a layer's place."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        base = layer.unload_and_optionally_merge_module(merge, False, None)
    else:
        # Adapters of mixed kinds wrap each other, and are merged from the inside out.
        for each in reversed(list(layer.modules())) if merge else ():
            if isinstance(each, BaseTunerLayer):
                each.merge()
        base = layer.get_base_layer()
    return dict(base.named_parameters())


def _keep_equal_weights_tied(weights: Weights, originals: dict[Lazy, Lazy]) -> None:
    """An adapter on one of two tied layers changes only that one. peft's merge changes both."""
    distinct: dict[Lazy, list[Lazy]] = defaultdict(list)
    for key, lazy in weights.items():
        earlier = distinct[originals.get(lazy, lazy)]
        same = next((e for e in earlier if e is lazy or torch.equal(e.read(), lazy.read())), None)
        if same is None:
            earlier.append(lazy)
        weights[key] = same or lazy


def _untie(model: Any, weights: Weights) -> None:
    """If weights that the config ties have come apart, say so in the config and save them all."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if all(weights[target] is weights[source] for target, source in ties.items()):
        return
    weights.update({target: copy.copy(weights[target]) for target in ties})
    for config in (model.config, model.config.get_text_config()):
        # T5 reads the flag as another setting, and stays tied. It is then left alone, since
        # from_pretrained does not tie weights that differ.
        untied = type(config).from_dict(config.to_dict() | {"tie_word_embeddings": False})
        if getattr(config, "tie_word_embeddings", False) and not untied.tie_word_embeddings:
            config.tie_word_embeddings = False
