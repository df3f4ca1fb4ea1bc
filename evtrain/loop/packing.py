"""Packed sequences: several samples in one row, each with positions that begin again.

A transformers model keeps them apart only when it builds no cache, and some models never do.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.batches import tensors_of
from evtrain.errors import ConfigError
from evtrain.torch_internals import has_pre_hook

# With any of these, the call has said what each token sees. The cache has had several names.
_EXPLICIT = ("attention_mask", "cache", "cache_params", "past_key_values")
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# The module's attribute that holds the outcome of its trial.
_MIXES = "_evtrain_mixes_samples"
# The length of each of the trial's two samples.
_LENGTH = 4


def keep_sequences_apart(model: nn.Module) -> None:
    """Turn the cache off for calls with packed samples, and refuse them if that is not enough."""
    for module in model.modules():
        if not (hasattr(type(module), "save_pretrained") and hasattr(module, "config")):
            continue
        hooks = [_require_apart] if _needs_trial(module) else []
        if inspect.signature(module.forward).parameters.keys() >= {"use_cache", "position_ids"}:
            hooks.append(_without_cache)
        for hook in hooks:
            if not has_pre_hook(module, hook):
                module.register_forward_pre_hook(hook, with_kwargs=True)


def _needs_trial(module: Any) -> bool:
    """Any text model does, except a plain decoder built on transformers' common attention."""
    config = module.config
    is_text = getattr(module, "main_input_name", None) == "input_ids"
    if not is_text or getattr(config, "is_encoder_decoder", False):
        return False
    return not (
        module.is_backend_compatible()
        and _MASKED_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        and not any(isinstance(each, nn.Conv1d) for each in module.modules())
        and all(getattr(each, "is_causal", True) for each in module.modules())
    )


def _positions(options: dict[str, Any]) -> Tensor | None:
    """A call's positions, if they are all that could tell its samples apart."""
    is_explicit = any(options.get(name) is not None for name in _EXPLICIT)
    return None if is_explicit else options.get("position_ids")


def _is_packed(positions: Tensor) -> bool:
    return bool(((positions[..., 1:] == 0) & (positions.diff() < 0)).any())


def _without_cache(module: nn.Module, args: Any, options: dict[str, Any]) -> Any:
    if (positions := _positions(options)) is None:
        return None
    if options.get("use_cache"):
        is_unwanted = _is_packed(positions)
    else:  # Training has no use for a cache, so only other calls pay for a look at the positions.
        is_unwanted = torch.is_grad_enabled() or bool((positions.diff() != 1).any())
    return (args, options | {"use_cache": False}) if is_unwanted else None


def _require_apart(module: nn.Module, args: Any, options: dict[str, Any]) -> None:
    if (positions := _positions(options)) is None:
        return
    # Whether or not this batch is packed, so that the ranks of a sharded model all try together.
    if vars(module).get(_MIXES) is None:
        torch.compiler.disable(_try_out)(module, options)
    if getattr(module, _MIXES) and _is_packed(positions):
        raise ConfigError(
            f"The batch packs several samples in one row, and this {type(module).__name__} lets "
            "each of them see the others. Pad the samples instead, as DataCollatorForSeq2Seq "
            "does. If they are meant to see each other, pass an attention_mask of ones."
        )


def _try_out(module: nn.Module, options: dict[str, Any]) -> None:
    """Note whether a change in one packed sample moves the outputs for the next.

    Only a trial can tell, since it depends on the kernels that are installed and on the call.
    """
    device = options["position_ids"].device
    modes = {each: each.training for each in module.modules()}
    for each in modes:
        each.training = False
    # The models inside must let the trial's samples pass. Each gets a trial of its own later.
    outcomes = {
        each: vars(each).get(_MIXES) for each in modes if has_pre_hook(each, _require_apart)
    }
    for each in outcomes:
        vars(each)[_MIXES] = False
    try:
        with torch.no_grad():
            packed, joined = (
                _influence(module, _layout(lengths, options, device))
                for lengths in ([_LENGTH, _LENGTH], [2 * _LENGTH])
            )
    finally:
        for each, training in modes.items():
            each.training = training
        for each, outcome in outcomes.items():
            vars(each)[_MIXES] = outcome
    # An expert that gets another number of tokens may round its outputs differently.
    has_experts = any("expert" in name for name, _ in module.named_modules())
    setattr(module, _MIXES, packed > (0.03 * joined if has_experts else 0))


def _layout(lengths: list[int], options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Describes a row of samples with those of `DataCollatorWithFlattening`'s keys in `options`."""
    sizes = torch.tensor(lengths, device=device)
    edges = nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
    described = {
        "position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None],
        "seq_idx": torch.repeat_interleave(sizes).int()[None],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges),
        **dict.fromkeys(("max_length_q", "max_length_k"), max(lengths)),
    }
    return {key: value for key, value in described.items() if options.get(key) is not None}


def _influence(module: nn.Module, layout: dict[str, Any]) -> float:
    """How far the outputs for the second half of a row move when its first half is changed."""
    ids = torch.arange(3, 3 + 2 * _LENGTH, device=layout["position_ids"].device)[None]
    other = torch.cat([ids[:, :_LENGTH] + _LENGTH, ids[:, _LENGTH:]], 1)
    outputs = []
    for each in (ids, other):
        output = module.forward(input_ids=each, use_cache=False, **layout)
        by_token = (t for t in tensors_of(output) if t.ndim == 3 and t.shape[:2] == ids.shape)
        outputs.append(next(by_token, ids)[:, _LENGTH:].float())
    return float(torch.dist(outputs[0], outputs[1]))
