"""Whole transformers models, under the names and in the shapes that `save_pretrained` writes.

It would need all the weights at once, so its steps are taken here, one group of weights at a time.
They have no public names: `_weight_conversions`, `_keys_to_ignore_on_save`, `core_model_loading`
and `_hf_peft_config_loaded`.
"""

import copy
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from evtrain import CheckpointError
from evtrain.toolkit import (
    BY_TRAINER,
    Weights,
    computed_together,
    own_class,
    save_in_own_format,
    saves_itself,
)

FILE = "model.safetensors"
PEFT_PREFIX = "base_model.model."


def describe(model: Any) -> dict[str, Any]:
    kind = own_class(model)
    description = {"class": kind.__name__, "is_stock": False}
    if not isinstance(model, PreTrainedModel):
        return description
    files = {"config.json": model.config.to_json_string()}
    if model.can_generate():
        generation: Any = model.generation_config
        files["generation_config.json"] = generation.to_json_string(keys_to_pop=["compile_config"])
    used = _own_conversions(model)
    return description | {
        "is_stock": kind.__module__.startswith("transformers.models."),
        "name_or_path": model.name_or_path,
        "files": files,
        # Saving reverses those that loading has used.
        "conversions": None if used is None else list(map(_signature, used)),
    }


def build(description: dict[str, Any]) -> Any:
    """The model on the meta device. Only the classes of transformers itself are built."""
    name = description["class"]
    kind: Any = getattr(transformers, name, None) if description["is_stock"] else None
    if not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
        raise CheckpointError(
            f"This export needs the code of {name}, which is not in transformers. {BY_TRAINER}"
        )
    with tempfile.TemporaryDirectory() as folder:
        _write_configs(description, Path(folder))
        # An implementation may be the name of a kernel on the hub, which is code.
        config = kind.config_class.from_pretrained(  # type: ignore[union-attr]
            folder, attn_implementation="eager", experts_implementation="eager"
        )
        config.name_or_path = description["name_or_path"]
        with torch.device("meta"):
            model: Any = kind(config)
        if "generation_config.json" in description["files"]:
            model.generation_config = GenerationConfig.from_pretrained(folder)
    if (used := description["conversions"]) is not None:
        known = {_signature(each)[0]: each for each in get_model_conversion_mapping(model)}
        model._weight_conversions = [known.get(key) or _renaming(key, given) for key, given in used]
    return model


def save_unbuilt(description: dict[str, Any], weights: Weights, folder: Path) -> dict[str, Weights]:
    """For a class whose code is not at hand. `from_pretrained` takes a model's own keys too."""
    _write_configs(description, folder)
    config = json.loads(description["files"]["config.json"])
    config["architectures"] = [description["class"]]
    if (dtype := _dtype(weights)) is not None:
        config["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return {FILE: weights}


def save(twin: Any, weights: Weights, folder: Path) -> dict[str, Weights]:
    if not saves_itself(twin):
        return {FILE: weights}
    if not isinstance(twin, PreTrainedModel):
        save_in_own_format(twin, weights, folder)
        return {}
    twin._weight_conversions = _own_conversions(twin)
    # The config gets the dtype of the first parameter, as in a model that was really saved.
    for key, parameter in twin.named_parameters():
        if key in weights:
            parameter.requires_grad_(False).data = weights[key].meta()
    # With no weights to write, its progress bar would only mislead.
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, disable=True))
    try:
        twin.save_pretrained(folder, state_dict={})
        ignored = twin._keys_to_ignore_on_save or ()
        # Ties are found by address, so a meta tensor will not do.
        marks = {lazy: torch.empty(1, device="cpu") for lazy in weights.values()}
        state = {key: marks[lazy] for key, lazy in weights.items() if key not in ignored}
        kept = remove_tied_weights_from_state_dict(state, twin)
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(f"transformers refuses to save the model: {error}") from error
    finally:
        transformers.logging.set_tqdm_hook(hook)
    (folder / FILE).unlink(missing_ok=True)
    return {FILE: _as_on_disk(twin, {key: weights[key] for key in kept})}


def forget_adapters(model: Any) -> None:
    """Make a model whose adapters were added in place, and are now merged, save itself whole."""
    del model.peft_config
    model._hf_peft_config_loaded = False  # as transformers and diffusers both call it
    model._weight_conversions = _own_conversions(model)


def _own_conversions(model: Any) -> Any:
    """Those that loading has used. With None, saving reverses the usual ones for the class.

    Loading an adapter in place replaces them with its own, which give all keys peft's prefix.
    """
    used = getattr(model, "_weight_conversions", None)
    patterns = (pattern for each in used or () for pattern in each.source_patterns)
    return None if any(pattern.startswith(PEFT_PREFIX) for pattern in patterns) else used


def _as_on_disk(twin: Any, weights: Weights) -> Weights:
    """Renamed, and split or fused. The names and shapes come from a run on meta tensors."""
    used = getattr(twin, "_weight_conversions", None)

    def revert(state: dict[str, Tensor]) -> Any:
        twin._weight_conversions = copy.deepcopy(used)  # reversing one rewrites its patterns
        return loading.revert_weight_conversion(twin, state)

    metas = {key: lazy.meta() for key, lazy in weights.items()}
    groups = _converted_together(twin, list(weights))
    converted = {key for group in groups for key in group}
    renamed = {id(meta): weights[key] for key, meta in metas.items() if key not in converted}
    outlines = revert(dict(metas))
    result = {name: renamed[id(meta)] for name, meta in outlines.items() if id(meta) in renamed}

    def convert(keys: list[str]) -> Any:
        return revert({key: weights[key].read() for key in keys})

    for group in groups:
        like: dict[str, Tensor] = revert({key: metas[key] for key in group})
        result |= computed_together(like, partial(convert, group))
    if differing := sorted(result.keys() ^ outlines.keys()):
        raise CheckpointError(
            f"transformers cannot convert {differing[0]} apart from the rest of the model. Export "
            "to a .safetensors file, whose keys from_pretrained takes too."
        )
    return result


def _converted_together(twin: Any, keys: list[str]) -> list[list[str]]:
    """The keys that each use of a converter takes, as `revert_weight_conversion` groups them."""
    conversions = getattr(twin, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(twin, add_legacy=False)
    converters: list[Any] = [
        each.reverse_transform()
        for each in reversed(copy.deepcopy(conversions))
        if isinstance(each, loading.WeightConverter)
    ]
    groups = defaultdict(list)
    for key in keys:
        name, pattern = loading.apply_converters(key, converters)
        if pattern is not None:
            groups[name].append(key)
    return list(groups.values())


def _signature(conversion: Any) -> tuple[Any, Any]:
    """What tells it from others, and the patterns that it was made from."""
    patterns = tuple(conversion.source_patterns), tuple(conversion.target_patterns)
    given = conversion._original_source_patterns, conversion._original_target_patterns
    return (type(conversion).__name__, conversion.scope_prefix, *patterns), given


def _renaming(key: tuple[Any, ...], given: tuple[list[str], list[str]]) -> Any:
    """One that transformers does not list, such as an entry of the user's `key_mapping`."""
    if key[:2] != ("WeightRenaming", None):
        raise CheckpointError(
            f"The model was loaded with a conversion of {given[0][0]} that this transformers does "
            f"not list. {BY_TRAINER}"
        )
    return loading.WeightRenaming(*given)


def _dtype(weights: Weights) -> torch.dtype | None:
    floating = [lazy for lazy in weights.values() if lazy.dtype.is_floating_point]
    return max(floating, key=lambda lazy: lazy.meta().numel()).dtype if floating else None


def _write_configs(description: dict[str, Any], folder: Path) -> None:
    for name in ("config.json", "generation_config.json"):
        if name in description["files"]:
            (folder / name).write_bytes(description["files"][name].encode())
