"""The refusal of stored tensors that do not fit a model, with advice that loses none."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from evtrain import ConfigError
from evtrain.errors import printable
from evtrain_plugins.pretrained import library
from evtrain_plugins.pretrained.adapters import whole_shape
from evtrain_plugins.pretrained.files import Stored

_QUANTISED = re.compile(
    r"\b(qweight|qzeros|weight_packed|weight_scale\w*|scale_weight|absmax|quant_state|SCB|W_q)\b"
    r"|_proj_(blocks|scales)$"
)
_DEQUANTISE = "Give the weights that it was made from, or dequantise and save them first."
_OWN_CONFIG = "Build the model from the config that came with these weights."


def refuse_quantised(model: nn.Module, unused: Iterable[str], source: str) -> None:
    if config := getattr(getattr(model, "config", None), "quantization_config", None):
        method = (config if isinstance(config, dict) else vars(config)).get("quant_method")
        raise ConfigError(
            f"The model's config says that {source} is quantised, with {method!r}, which "
            f"Pretrained cannot decode. {_DEQUANTISE}"
        )
    if key := next(filter(_QUANTISED.search, unused), None):
        raise ConfigError(
            f"{source} is quantised, as its {printable(key)} shows, and Pretrained cannot decode "
            f"that. {_DEQUANTISE}"
        )


def require_fit(model: nn.Module, name: str, like: Tensor, found: Stored, source: str) -> None:
    dtype, shape = found.dtype, whole_shape(like)
    is_number = dtype is not None and dtype.is_floating_point and dtype.itemsize > 1
    if like.is_floating_point() and isinstance(like, nn.Parameter):
        is_decodable = is_number or dtype == like.dtype
    else:
        is_decodable = dtype is not None
    if not is_decodable:
        raise ConfigError(
            f"{source} has {name} as {dtype or 'packed numbers'}, so it is quantised, and "
            f"Pretrained cannot decode that. {_DEQUANTISE}"
        )
    if found.shape != shape:
        advice = _fresh_advice([name]) if _is_head(model, name, shape, found) else _OWN_CONFIG
        is_grown = found.shape[1:] == shape[1:] and found.shape < shape
        if is_grown and library.is_transformers_model(model) and _is_vocabulary(model, name):
            advice += " If you have added tokens, pass new_tokens=True."
        raise ConfigError(
            f"{source} has no {name} of shape {list(shape)}: it has one of shape "
            f"{list(found.shape)}. {advice}"
        )


def _is_head(model: Any, name: str, shape: tuple[int, ...], found: Stored) -> bool:
    """Whether this is the last layer, and differs only in its number of classes."""
    last = [path for path, module in model.named_modules() if [*module.parameters(False)]][-1]
    is_last = name.rpartition(".")[0] == last and not _is_vocabulary(model, name)
    return (is_last or _is_for_task(model, name)) and shape[1:] == found.shape[1:]


def _is_vocabulary(model: Any, name: str) -> bool:
    owner = dict(model.named_modules()).get(name.rpartition(".")[0])
    head = model.get_output_embeddings() if library.is_transformers_model(model) else None
    return isinstance(owner, nn.Embedding) or (owner is head and head is not None)


def _is_for_task(model: Any, name: str) -> bool:
    """Whether it is in a transformers model's head, which a file for another task does not have."""
    if not library.is_transformers_model(model) or _is_vocabulary(model, name):
        return False
    is_base = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
    return not is_base or "pooler" in name.split(".")


def _fresh_advice(names: list[str]) -> str:
    modules = dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names)
    return f"If that part is new, pass fresh={list(modules)} to initialise it anew."


def refuse_missing(
    model: nn.Module, missing: list[str], unused: dict[str, Stored], source: str
) -> None:
    """`fresh` is only offered where the file cannot hold the same weights by another name."""
    if not missing:
        return
    state = model.state_dict()
    shapes = {tuple(state[name].shape) for name in missing}
    is_library = library.is_transformers_model(model)
    parts = [name for name, m in model.named_modules() if name and hasattr(m, "from_pretrained")]
    has_lookalike = any(found.shape in shapes for found in unused.values())
    if parts and not is_library:
        advice = f"If they are the weights of one part, pass module={parts[0]!r}."
    elif any(_in_layer(model, name, repeated_only=True) for name in missing):
        advice = _OWN_CONFIG
    elif all(_is_for_task(model, name) for name in missing):
        advice = _fresh_advice(missing)
    elif has_lookalike or 2 * len(missing) > len(state):
        advice = "Give this model's weights. If they have other names, pass key_mapping=."
    elif any(_is_vocabulary(model, name) for name in missing):
        advice = _OWN_CONFIG
    else:
        advice = _fresh_advice(missing)
    others = f" It has {_some(unused)}, for which the model has no place." if unused else ""
    raise ConfigError(f"{source} has no {_some(missing)}.{others} {advice}")


def report_unused(model: nn.Module, unused: dict[str, Stored], source: str) -> None:
    """A head may go unused. Without a part of one of its layers, a model computes other things."""
    unused = {key: found for key, found in unused.items() if not _is_constant(key, found)}
    lost = [key for key in unused if _in_layer(model, key)]
    if lost:
        raise ConfigError(
            f"{source} has {_some(lost)}, which the model's layers have no place for, so they "
            f"would compute something else. {_OWN_CONFIG} To drop stored tensors on purpose, "
            "name them or their modules in unused=."
        )
    if unused:
        warnings.warn(
            f"The model has no place for {_some(unused)} of {source}. If that is expected, name "
            "them or their modules in unused=.",
            stacklevel=2,
        )


def _is_constant(key: str, found: Stored) -> bool:
    """Older versions of a model stored their causal masks, and what they fill them with."""
    is_mask = found.shape[:2] == (1, 1) and len(found.shape) == 4 and key.endswith(("bias", "mask"))
    return is_mask or key.endswith((".masked_bias", ".num_batches_tracked"))


def _in_layer(model: nn.Module, key: str, repeated_only: bool = False) -> bool:
    """Whether a key leads into a list of layers, or into a single layer that has weights."""
    module = model
    for part in key.split(".")[:-1]:
        if isinstance(module, nn.ModuleList):
            return True
        if not isinstance(child := getattr(module, part, None), nn.Module):
            break
        module = child
    is_leaf = next(module.children(), None) is None
    return not repeated_only and is_leaf and next(module.parameters(), None) is not None


def _some(keys: Iterable[str]) -> str:
    listed = list(keys)
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    return printable(", ".join(listed[:3])) + more
