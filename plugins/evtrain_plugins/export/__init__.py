"""The exporter of transformers and peft models. The entry point `evtrain.exporters` names it.

The libraries' own code runs on a twin of the model, whose parameters are on the meta device.
"""

from pathlib import Path
from typing import Any

import transformers

from evtrain import CheckpointError
from evtrain.toolkit import Weights, saves_itself
from evtrain_plugins.export import models


def takes(model: Any) -> bool:
    # peft's tuners, such as a bare LoraModel, cannot be saved by themselves.
    return saves_itself(model) and (
        _is_ours(model) or any(_has_adapters(module) for module in model.modules())
    )


def describe(model: Any) -> dict[str, Any]:
    if not (_is_ours(model) and _has_adapters(model)):
        return {"base": models.describe(model)}
    from evtrain_plugins.export import adapters  # peft is optional

    base = model if isinstance(model, transformers.PreTrainedModel) else adapters.base_of(model)
    description = {"base": models.describe(base), "peft": adapters.describe(model, base)}
    return description | {"in_place": base is model}


def from_twin(twin: Any, weights: Weights, merge: bool, folder: Path) -> dict[str, Weights]:
    if isinstance(twin, transformers.PreTrainedModel):
        if _has_adapters(twin):  # its `add_adapter` was called
            return from_description(describe(twin), weights, merge, folder)
        _refuse_merge(merge)
        return models.save(twin, weights, folder)
    from evtrain_plugins.export import adapters, merging, other_libraries

    if merge:
        return models.save(*merging.merge(twin, weights), folder)
    if _is_ours(twin):
        return adapters.save(twin, weights, folder)
    other_libraries.save(twin, weights, folder)
    return {}


def from_description(
    description: dict[str, Any], weights: Weights, merge: bool, folder: Path
) -> dict[str, Weights]:
    base = description["base"]
    if "peft" not in description:
        if base["is_stock"] or "files" not in base:
            return from_twin(models.build(base), weights, merge, folder)
        _refuse_merge(merge)
        return models.save_unbuilt(base, weights, folder)
    from evtrain_plugins.export import adapters

    if description["in_place"]:
        weights = {models.PEFT_PREFIX + key: lazy for key, lazy in weights.items()}
    twin = adapters.build(description["peft"], models.build(base))
    return from_twin(twin, weights, merge, folder)


def load_tokenizer(name: str) -> Any:
    loader: Any = transformers.AutoProcessor  # it gives a tokenizer where there is no processor
    try:
        return loader.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot load a tokenizer from {name}: {error}") from error


def _is_ours(model: Any) -> bool:
    """Whether it is a model of transformers or peft, and does not merely hold their layers."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return isinstance(model, transformers.PreTrainedModel) or "peft" in packages


def _has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _refuse_merge(merge: bool) -> None:
    if merge:
        raise CheckpointError("The model has no adapter, so there is nothing to merge.")
