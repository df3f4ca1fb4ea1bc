"""A model as it was before peft wrapped it, and what its adapters take from its weights."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evtrain import ConfigError
from evtrain.errors import printable
from evtrain.toolkit import make_twin
from evtrain.torch_internals import COMPILED_CHILD, own_children, version, without_weak_references
from evtrain_plugins.pretrained.files import Stored

# The methods whose first values do not depend on the base's weights, or are computed again.
_METHODS = {"LORA", "IA3", "PREFIX_TUNING", "P_TUNING", "PROMPT_TUNING"}
_VARIANTS = ("Dora", "ALora")
# What changes an adapter's effect, and cannot be seen in its tensors' shapes.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


def _is(module: nn.Module, home: str, kind: str) -> bool:
    loaded = sys.modules.get(f"peft.{home}")
    return loaded is not None and isinstance(module, getattr(loaded, kind))


def is_tuner_layer(module: nn.Module) -> bool:
    return _is(module, "tuners.tuners_utils", "BaseTunerLayer")


def uncompiled(module: nn.Module) -> nn.Module:
    return dict(module.named_children()).get(COMPILED_CHILD, module)


def base_model(module: nn.Module) -> nn.Module:
    inner: Any = uncompiled(module)
    return uncompiled(inner.get_base_model()) if _is(inner, "peft_model", "PeftModel") else inner


def _wrapped(module: Any) -> list[nn.Module]:
    """What a wrapper of peft's stands for: the original module first, and then its copies."""
    if is_tuner_layer(module):
        return [module.base_layer]
    if _is(module, "utils.other", "ModulesToSaveWrapper"):
        return [module.original_module, *module.modules_to_save.values()]
    if _is(module, "utils.other", "TrainableTokensWrapper"):
        return [module.token_adapter]
    return [] if base_model(module) is module else [base_model(module)]


def plain_paths(module: nn.Module, path: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Each module that is no adapter's, with its name before peft as a prefix of its keys."""
    for inner in (wrapped := _wrapped(module)):
        yield from plain_paths(inner, path)
    if not wrapped:
        yield module, path
        # Not named_children, which gives a child only one of its names.
        for name, child in own_children(module).items():
            yield from plain_paths(child, f"{path}{name}.") if child is not None else ()


def skeleton(model: nn.Module) -> nn.Module:
    """A copy with empty parameters and without peft's wrappers, which sharding will not change."""
    twin: nn.Module = make_twin(
        model,
        lambda tensor: torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta"),
        lambda module: next(iter(_wrapped(module)), None),
    )
    for module in twin.modules():
        with without_weak_references(module):
            pass  # on leaving, a recurrent layer refers to the twin's weights, not the model's
    return twin


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**own), *module.named_buffers(**own)]


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    """A parameter that was built in ZeRO-3's context is empty, and remembers its shape."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def require_supported(model: nn.Module) -> None:
    for module in model.modules():
        causes = [
            type(variant).__name__
            for variant in vars(module).get("lora_variant", {}).values()
            if not type(variant).__name__.startswith(_VARIANTS)
        ]
        for config in getattr(module, "peft_config", {}).values():
            causes += _unsupported(config)
        if causes:
            raise ConfigError(
                f"Pretrained cannot load weights under an adapter with {causes[0]}, since peft "
                "may have made it from the weights that were there. Load the model with "
                "from_pretrained, then call get_peft_model, and leave Pretrained out."
            )


def _unsupported(config: Any) -> Iterator[str]:
    if (method := getattr(config.peft_type, "value", config.peft_type)) not in _METHODS:
        yield f"the method {method}"
    harmless: dict[str, tuple[Any, ...]] = {
        "init_lora_weights": (True, False, "gaussian"),
        "prompt_tuning_init": ("RANDOM",),
        "layer_replication": (None,),
        "init_weights": (None, True, False, "zero"),
    }
    for field, values in harmless.items():
        if getattr(config, field, values[0]) not in values:
            yield f"{field}={getattr(config, field)!r}"


def refuse_lost_weights(model: nn.Module, stored: set[nn.Module]) -> None:
    """Refuse an adapter that `PeftModel.from_pretrained` has loaded on the meta device.

    A copy into a meta tensor keeps no values. Its only trace is the tensor's version counter,
    which is compared here with that of a new adapter.
    """
    for adapter, config in configs_of(model).items():
        layers = (getattr(layer, "lora_B", {}) for layer in filter(is_tuner_layer, model.modules()))
        ups = [each[adapter] for each in layers if adapter in each and each[adapter] not in stored]
        counts = {version(up.weight) for up in ups if up.weight.is_meta}
        if len(counts) != 1:
            continue
        from peft import LoraConfig, inject_adapter_in_model

        alike = LoraConfig(target_modules=["0"], init_lora_weights=config.init_lora_weights)
        with torch.device("meta"):
            probe = inject_adapter_in_model(alike, nn.Sequential(nn.Linear(1, 1)))
        usual = version(probe.get_parameter("0.lora_B.default.weight"))
        # One that was moved to the meta device began to count from zero.
        if counts <= {1, usual + 1} - {usual}:
            raise ConfigError(
                f"Weights were loaded into the adapter {adapter!r} on the meta device, where they "
                "are lost. Name its folder in Pretrained(base, adapter=folder)."
            )


def configs_of(model: nn.Module) -> dict[str, Any]:
    held = (vars(module).get("peft_config", {}) for module in model.modules())
    return {adapter: config for configs in held for adapter, config in configs.items()}


def reset_lora(layer: Any, configs: dict[str, Any]) -> None:
    for adapter in vars(layer).get("r", ()):
        layer.reset_lora_parameters(adapter, configs[adapter].init_lora_weights)


def is_untrained(layer: Any) -> bool:
    """Whether the adapter has no effect yet. One that was loaded or trained must stay as it is."""
    if "token_indices" in vars(layer):
        rows = layer.trainable_tokens_original
        return all(torch.equal(rows[key], layer.trainable_tokens_delta[key]) for key in rows)
    zero = ("lora_B.", "lora_embedding_A.")
    return not any(p.any() for name, p in layer.named_parameters() if name.startswith(zero))


def recompute_from_base(layer: Any, loaded: set[Tensor]) -> None:
    """Compute again what peft takes from a layer's weights: DoRA's norms, and trained tokens."""
    for adapter, magnitude in getattr(layer, "lora_magnitude_vector", {}).items():
        if (kept := magnitude.weight) in loaded:
            continue
        if adapter in layer.lora_embedding_A:
            down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        base, scaling = layer.get_base_layer(), layer.scaling[adapter]
        magnitude.update_layer(base_layer=base, lora_A=down, lora_B=up, scaling=scaling)
        # peft has made a new parameter, and the optimizer holds the old one.
        kept.copy_(magnitude.weight)
        magnitude.weight = kept
        for weight in (base.weight, down, up):
            weight.mul_(1)  # counts as a write, so that no initialiser runs over it later
    for adapter, rows in vars(layer).get("token_indices", {}).items():
        if adapter in layer.trainable_tokens_original:  # or they belong to a tied layer
            for holder in (layer.trainable_tokens_delta, layer.trainable_tokens_original):
                if holder[adapter] not in loaded:
                    holder[adapter].copy_(layer.get_base_layer().weight[rows])


def base_of(config_file: Path) -> str | None:
    return json.loads(config_file.read_text()).get("base_model_name_or_path") or None


def saved_adapter(
    model: Any, config_file: Path, stored: dict[str, Stored], source: str
) -> dict[int, Stored]:
    """What a saved adapter has for the model's active one, by the id of the model's tensor."""
    remedy = (
        f"Take PeftConfig.from_pretrained({source!r}), set its inference_mode to False, and "
        "give it to get_peft_model."
    )
    if not getattr(model, "peft_config", None):
        raise ConfigError(f"{source} is an adapter, and the model has none. {remedy}")
    from peft import get_peft_model_state_dict

    active = model.active_adapters
    name = (active() if callable(active) else active)[0]
    saved = json.loads(config_file.read_text())
    for field in _SCALING:
        ours = getattr(model.peft_config[name], field, None)
        if (saved.get(field) or None) != (ours or None):
            raise ConfigError(
                f"{source} has {field}={saved.get(field)!r}, and the model {ours!r}. {remedy}"
            )
    state = model.state_dict(keep_vars=True)
    wanted = get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
    # peft also saves the base's embeddings, if it has adapted or resized them.
    known = {_short(key): tensor for key, tensor in (state | wanted).items()}
    stored = {_short(key): value for key, value in stored.items()}
    held = set(map(id, state.values()))
    unfit = [key for key in map(_short, wanted) if key not in stored] + [
        key
        for key, value in stored.items()
        if id(known.get(key)) not in held or whole_shape(known[key]) != value.shape
    ]
    if unfit:
        raise ConfigError(
            f"{source} and the model's adapter differ in {printable(unfit[0])}. {remedy}"
        )
    return {id(known[key]): value for key, value in stored.items()}


def _short(key: str) -> str:
    return key.removeprefix("base_model.model.")
