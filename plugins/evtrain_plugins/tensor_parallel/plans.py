"""From patterns and the names of styles to a style for each layer, checked before any is used."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from evtrain import ConfigError
from evtrain.errors import unknown
from evtrain.sharding import own_name
from evtrain.torch_internals import has_gradient_hooks
from evtrain_plugins.tensor_parallel.styles import (
    STYLES,
    leaves_output_divided,
    takes_divided_input,
    weight_dimension,
)

Plan = Mapping[str, str | ParallelStyle]
_COUNTS_HEADS = re.compile(r"(\w+_heads|heads|n_?head|n_kv_head|nheads)")
_REMEDY = "Give a plan that leaves it out."


class Entry(NamedTuple):
    """A layer's name and style, and the module whose forward pass calls it."""

    name: str
    style: ParallelStyle
    holder: nn.Module


def resolve(model: nn.Module, plan: Plan | None, size: int) -> dict[nn.Module, Entry]:
    """The layers to divide, by the given plan or else by the model's own.

    A model's own plan may name layers that this variant of it lacks. In a user's, that is an error.
    """
    entries: dict[nn.Module, Entry] = {}
    plans = list(_own_plans(model, "")) if plan is None else [("", model, plan)]
    for prefix, root, patterns in plans:
        for name, layer, holder, given in _matches(root, patterns, strict=plan is not None):
            if isinstance(given, str) and given not in STYLES:
                raise unknown("style", given, STYLES, f"It is the style of {prefix}{name}.")
            # torch's styles keep notes on the layer that they were last applied to.
            style = STYLES[given](holder) if isinstance(given, str) else copy.copy(given)
            entries.pop(layer, None)
            if style is not None:
                entries[layer] = Entry(prefix + name, style, holder)
    entries = dict(_through_adapters(entries, strict=plan is not None))
    _settle_ties(model, entries, strict=plan is not None)
    if not entries:
        raise ConfigError(
            f"{type(model).__name__} has no tensor-parallel plan that divides anything. Give one, "
            'such as plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    for layer, entry in entries.items():
        _check_layer(layer, entry, size)
    return entries


def enclosing_modules(model: nn.Module, entries: Mapping[nn.Module, Entry]) -> dict[nn.Module, str]:
    """The innermost modules whose code runs between a column-wise and a row-wise layer, by name."""
    modules, found = dict(model.named_modules()), {}
    row_wise = {layer for layer, e in entries.items() if takes_divided_input(e.style, layer)}
    for name, layer in modules.items():
        while name and layer in entries and leaves_output_divided(entries[layer].style):
            module = modules[name := name.rpartition(".")[0]]
            is_called = type(module).forward is not nn.Module.forward
            if is_called and not row_wise.isdisjoint(module.modules()):
                found[module] = own_name(name)
                break
    return found


def _own_plans(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, Plan]]:
    """The outermost modules with a `tp_plan`, but not wrappers that only pass it on."""
    if (hasattr(type(module), "tp_plan") or "tp_plan" in vars(module)) and module.tp_plan:
        plan: Any = module.tp_plan
        yield own_name(prefix), module, plan
    else:
        for name, child in module.named_children():
            yield from _own_plans(child, f"{prefix}{name}.")


def _matches(
    root: nn.Module, plan: Plan, strict: bool
) -> Iterator[tuple[str, nn.Module, nn.Module, str | ParallelStyle]]:
    """Each match's name, layer, parent and style. A `*` stands for one part of a name."""
    modules = {own_name(f"{name}.")[:-1]: module for name, module in root.named_modules()}
    names = [*filter(None, modules), *(own_name(name) for name, _ in root.named_parameters())]
    by_depth = defaultdict(list)
    for name in names:
        by_depth[name.count(".")].append(name)
    for pattern, style in plan.items():
        parts = pattern.split(".")
        found = [n for n in by_depth[len(parts) - 1] if all(map(fnmatchcase, n.split("."), parts))]
        if strict and not found:
            known = {re.sub(r"\b\d+\b", "*", name) for name in modules if name}
            raise unknown("module pattern", pattern, known, "It matches nothing in the model.")
        for name in found:
            if name not in modules:
                raise ConfigError(
                    f"The plan divides the bare parameter {name}, and torch's styles work only on "
                    "modules. Give a plan that leaves its module's layers out."
                )
            yield name, modules[name], modules[name.rpartition(".")[0]], style


def _through_adapters(
    entries: dict[nn.Module, Entry], strict: bool
) -> Iterator[tuple[nn.Module, Entry]]:
    """A LoRA layer is divided as its base layer, with the matrix that faces the divided side."""
    layer: Any
    for layer, entry in entries.items():
        is_wrapper = type(layer).__module__.startswith("peft.")
        base, adapters = getattr(layer, "base_layer", None), getattr(layer, "lora_A", None)
        is_lora = isinstance(base, nn.Linear) and adapters is not None and not layer.lora_variant
        if is_lora and isinstance(entry.style, ColwiseParallel | RowwiseParallel):
            side = "lora_B" if isinstance(entry.style, ColwiseParallel) else "lora_A"
            inner = {f"{side}.{key}": each for key, each in getattr(layer, side).items()}
            for name, each in {"base_layer": base, **inner}.items():
                yield each, entry._replace(name=f"{entry.name}.{name}")
        elif strict or not is_wrapper or not _stands_alone(entry.style):
            yield layer, entry


def _stands_alone(style: ParallelStyle) -> bool:
    """Whether the layer takes and gives whole tensors, and so might as well stay whole."""
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return False
    return all(each.is_replicate() for each in (*style.input_layouts, *style.output_layouts))


def _settle_ties(model: nn.Module, entries: dict[nn.Module, Entry], strict: bool) -> None:
    users: dict[Tensor, list[tuple[str, nn.Module]]] = defaultdict(list)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            users[parameter].append((name, module))
    for tied in (each for each in users.values() if len(each) > 1):
        planned = {layer: entries[layer].style for _, layer in tied if layer in entries}
        ways = {weight_dimension(style, layer) for layer, style in planned.items()}
        if not planned or (len(planned) == len(tied) and len(ways) == 1):
            continue
        if strict or not all(map(_stands_alone, planned.values())):
            raise ConfigError(
                f"{' and '.join(name for name, _ in tied)} share a parameter, and the plan does "
                "not divide them alike. Leave all of them out, or give an embedding "
                '"embedding_rowwise" and its head "colwise_gather_output".'
            )
        for layer in planned:
            del entries[layer]


def _check_layer(layer: nn.Module, entry: Entry, size: int) -> None:
    name, style, holder = entry
    if any(map(has_gradient_hooks, layer.parameters())):
        raise ConfigError(
            f"A parameter of {name} has a gradient hook, which dividing it would lose. Edit the "
            "gradient in a pre_optimizer_step listener."
        )
    if (dimension := weight_dimension(style, layer)) is None:
        return
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ConfigError(
            f"{name} is a {type(layer).__name__} of {type(layer).__module__}, and "
            f"{type(style).__name__} divides only nn.Linear and nn.Embedding. {_REMEDY}"
        )
    if dict(layer.named_parameters()).keys() - {"weight", "bias"}:
        raise ConfigError(f"{name} has parameters besides its weight and bias. {_REMEDY}")
    if getattr(layer, "max_norm", None) is not None or getattr(layer, "sparse", False):
        raise ConfigError(f"{name} has max_norm or sparse=True, which need it whole. {_REMEDY}")
    if not leaves_output_divided(style):
        return
    features = layer.weight.shape[dimension]
    counts = {
        f"{key}={count}": count
        for key, count in vars(holder).items()
        if type(count) is int and _COUNTS_HEADS.fullmatch(key) and count and features % count == 0
    }
    if type(width := getattr(holder, "head_dim", None)) is int and features % width == 0:
        counts = {f"{features // width} heads": features // width}
    for what, count in (counts | {f"{features} features": features}).items():
        if count % size:
            raise ConfigError(
                f"{name} has {what}, which do not divide among {size} ranks. Choose a size that "
                'divides them, or use "colwise_gather_output" with "rowwise_split_input".'
            )
