"""peft adapters, as `PeftModel.save_pretrained` writes them."""

import copy
import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.adalora import AdaLoraLayer
from peft.tuners.lora import LoraLayer
from peft.tuners.lycoris_utils import LycorisLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from evtrain import CheckpointError
from evtrain.toolkit import BY_TRAINER, Lazy, Weights, make_twin

# Initialising would read weights, data or a tokenizer, and a Megatron config names a module to
# import. None of them changes what is saved.
_NOT_FOR_BUILDING = {
    "init_lora_weights": True,
    "prompt_tuning_init": "RANDOM",
    "megatron_config": None,
}
# peft initialises an adapter again when it loads one. These rewrite the base from random numbers or
# from data. Exact PiSSA and OLoRA work from the base alone, and so arrive at the same weights.
_NOT_REPEATED = ("pissa_niter", "corda", "astra", "lora_ga")


def base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model.base_model.model


def describe(model: Any, base: Any) -> dict[str, Any]:
    layers = _layers(base)
    return {
        "configs": {name: config.to_dict() for name, config in model.peft_config.items()},
        "active": list(dict.fromkeys(name for each in layers for name in each.active_adapters)),
        "merged": list(dict.fromkeys(name for each in layers for name in each.merged_adapters)),
        # A script may have changed them since they were worked out from the configs.
        "scalings": [_scaling(each) for each in layers],
    }


def build(description: dict[str, Any], base: Any) -> Any:
    """The base, which is on the meta device, with the adapters that were described."""
    model: Any = None
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            for name, values in description["configs"].items():
                config: Any = peft.PeftConfig.from_peft_type(**copy.deepcopy(values))
                own = {key: vars(config)[key] for key in _NOT_FOR_BUILDING if key in vars(config)}
                vars(config).update({key: _NOT_FOR_BUILDING[key] for key in own})
                if model is None:
                    model = peft.get_peft_model(base, config, name)
                else:
                    model.add_adapter(name, config)
                named = {"base_model_name_or_path": values["base_model_name_or_path"]}
                vars(model.peft_config[name]).update(own | named)
    except (RuntimeError, ValueError, TypeError) as error:
        raise CheckpointError(f"peft cannot build the adapter: {error} {BY_TRAINER}") from error
    if config.is_prompt_learning:
        model.prompt_tokens = {k: torch.arange(len(v)) for k, v in model.prompt_tokens.items()}
    elif len(description["configs"]) > 1:
        model.base_model.set_adapter(description["active"])
    # If the layers are not those described, `sources` says which differ.
    for layer, scaling in zip(_layers(base), description["scalings"], strict=False):
        layer.merged_adapters = list(description["merged"])
        if scaling:
            layer.scaling.update(scaling)
    return model


def _layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def _scaling(layer: Any) -> dict[str, float]:
    """The factor on each adapter's output, for the methods that let a script change it."""
    # AdaLoRA inherits LoRA's `set_scale`, whose formula is not its own.
    if not isinstance(layer, LoraLayer | LycorisLayer) or isinstance(layer, AdaLoraLayer):
        return {}
    return {name: float(value) for name, value in layer.scaling.items()}


def with_scaling_folded(twin: Any, weights: Weights) -> Weights:
    """An adapter is loaded with its config's scaling, so any other goes into LoRA's B matrices."""
    lazies = sources(twin, weights)
    scaled: dict[Lazy, Lazy] = {}
    for layer in _layers(twin):
        for name, actual in _scaling(layer).items():
            layer.set_scale(name, 1.0)
            if math.isclose(actual, layer.scaling[name]):
                continue
            if not isinstance(layer, LoraLayer):
                raise CheckpointError(
                    f"The scaling of the adapter {name!r} has been changed, and its files cannot "
                    "say so. Export with merge, or set the scaling back."
                )
            is_embedding = name in layer.lora_embedding_B
            for each in (
                [layer.lora_embedding_B[name]] if is_embedding else layer.lora_B[name].parameters()
            ):
                scaled[lazies[each]] = _times(lazies[each], actual / layer.scaling[name])
    return {key: scaled.get(lazy, lazy) for key, lazy in weights.items()}


def _times(lazy: Lazy, factor: float) -> Lazy:
    return dataclasses.replace(lazy, read=lambda: lazy.read() * factor)


def sources(twin: Any, weights: Weights) -> dict[Tensor, Lazy]:
    """What each tensor of the twin stands for."""
    state = twin.state_dict(keep_vars=True)
    keys = {key for key, value in state.items() if isinstance(value, Tensor)}
    if differing := sorted(keys ^ weights.keys()):
        raise CheckpointError(
            f"The model is not as its configs describe it: they disagree on {differing[0]}. "
            f"{BY_TRAINER}"
        )
    return {state[key]: lazy for key, lazy in weights.items()}


def save(twin: Any, weights: Weights, folder: Path) -> dict[str, Weights]:
    if not isinstance(twin, peft.PeftModel):
        raise CheckpointError(f"peft cannot save a {type(twin).__name__}. Pass merge=True.")
    require_repeatable(twin)
    weights = with_scaling_folded(twin, weights)
    lazies, computed = sources(twin, weights), computed_from(twin, weights)
    twin = make_twin(twin, lambda p: lazies[p].read() if lazies[p] in computed else p)
    for module in twin.modules():  # transformers' `eval()` fails on the meta device
        module.training = False
    # A tensor of its own for each key, so that those which peft picks can be told apart.
    state = {k: lazy.read() if lazy in computed else lazy.meta() for k, lazy in weights.items()}
    picked = {tensor: weights[key] for key, tensor in state.items()}
    # For the configs and the model card. The files of weights that it writes are replaced.
    empty = {key: torch.empty(0) if each.is_meta else each for key, each in state.items()}
    twin.save_pretrained(str(folder), state_dict=empty, save_embedding_layers=False)
    files: dict[str, Weights] = {}
    for name in twin.peft_config:
        entries = peft.get_peft_model_state_dict(twin, dict(state), name)
        path = "adapter_model.safetensors"
        files[path if name == "default" else f"{name}/{path}"] = {
            key: picked.get(tensor) or _worked_out(key, tensor) for key, tensor in entries.items()
        }
    require_trained_saved(weights, computed.union(*(file.values() for file in files.values())))
    return files


def require_repeatable(model: Any) -> None:
    for config in model.peft_config.values():
        if (method := str(getattr(config, "init_lora_weights", ""))).startswith(_NOT_REPEATED):
            raise CheckpointError(
                f"init_lora_weights={method!r} has changed the base weights, and loading the "
                "adapter would not change them in the same way. Export with merge. If you have "
                "saved the changed base yourself, set the config's init_lora_weights to True."
            )


def require_trained_saved(weights: Weights, saved: set[Lazy]) -> None:
    for key, lazy in weights.items():
        if lazy.trained and lazy not in saved:
            raise CheckpointError(
                f"The run trains {key}, or did before it was frozen, and peft would leave it out "
                "of the adapter. Export with merge, or name its module in modules_to_save."
            )


def computed_from(twin: Any, weights: Weights) -> set[Lazy]:
    """LoRA's weights are saved as they are. Other methods may work out what they save."""
    names = {name for name, config in twin.peft_config.items() if config.peft_type != "LORA"}
    return {
        lazy
        for key, lazy in weights.items()
        if names.intersection(key.split(".")) and ".modules_to_save." not in key
    }


def _worked_out(key: str, tensor: Tensor) -> Lazy:
    if tensor.is_meta:
        raise CheckpointError(f"peft works {key} out from what is not at hand. {BY_TRAINER}")
    return Lazy.of(tensor)
