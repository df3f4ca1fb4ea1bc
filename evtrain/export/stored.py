"""Exporting a checkpoint, with no trainer and none of the model's code."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.values import dtype_name
from evtrain.distributed.regions import Region
from evtrain.errors import CheckpointError
from evtrain.export.libraries import BY_TRAINER, exporter
from evtrain.export.target import MODEL, Plan, Target
from evtrain.export.weights import Weights, model_weights


def export_checkpoint(
    reader: Reader, target: Target, tokenizer: str | None, merge: bool, trained: bool
) -> None:
    common = reader.common
    plan: Plan | None = None
    if (library := reader.decode(common.get("library"))) and not target.file:
        if "obstacle" in library:
            raise CheckpointError(f"{library['obstacle']} {BY_TRAINER}")
        plan = partial(exporter(library["name"]).from_description, library["model"])
    elif common.get("config"):
        plan = _plan_of_version_1(common["config"])
    companions = [exporter("transformers").load_tokenizer(tokenizer)] if tokenizer else []
    in_shards = reader.manifest["version"] > 1
    target.write(_weights(reader, trained), plan, companions, merge, in_shards)


def _plan_of_version_1(config: str) -> Plan:
    """It has a transformers model's config, and no more."""

    def plan(weights: Weights, merge: bool, folder: Path) -> dict[str, Weights]:
        if merge or any(k.startswith("base_model.") or ".base_layer." in k for k in weights):
            raise CheckpointError(
                "A checkpoint of version 1 has no adapter's config, so it gives neither an adapter "
                f"nor a merged model. {BY_TRAINER}"
            )
        (folder / "config.json").write_bytes(config.encode())
        return {MODEL: weights}

    return plan


def _weights(reader: Reader, trained: bool) -> Weights:
    common = reader.common
    keys = {name: f"model/{name}" for name in common["shapes"]}
    buffers, averaged = reader.decode(common["buffers"]), set()
    for state in () if trained else _averages(common):
        averaged.update(names := state["weights"]["names"])
        keys |= {name: f"{state['weights']['key']}/{name}" for name in names}
        statistics = reader.decode(state.get("buffers", {}))
        buffers |= {key: value.to(buffers[key].dtype) for key, value in statistics.items()}
    moves = dict(_moves_for_evaluation(reader)) if "schedule_free" in common else {}

    def read(name: str) -> Tensor:
        size = math.prod(common["shapes"][name])
        whole = Region.run(size, 0, size)
        weight = reader.piece(keys[name], whole)
        if name in moves and name not in averaged:
            key, fraction = moves[name]
            weight.lerp_(reader.piece(key, whole).to(weight.dtype), fraction)
        return weight

    dtypes = common.get("dtypes") or {name: dtype_name(reader.dtype(k)) for name, k in keys.items()}
    return model_weights(common | {"buffers": buffers, "dtypes": dtypes}, read)


def _averages(common: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The states of packs with "weights" of their own, and maybe "buffers" that go with them."""
    for state in common["packs"].values():
        weights = state.get("weights") if isinstance(state, dict) else None
        if isinstance(weights, dict) and weights.get("$") == "sharded":
            yield state


def _moves_for_evaluation(reader: Reader) -> Iterator[tuple[str, tuple[str, float]]]:
    """What a schedule-free optimizer's `eval()` does: move a weight part of the way to a state."""
    common = reader.common
    stored = {key for document in reader.documents for key in document["tensors"]}
    for number, optimizer in enumerate(common["optimizers"]):
        for names, group in zip(optimizer["members"], optimizer["groups"], strict=True):
            # A wrapper has its mode and its momentum as attributes, not in its groups.
            settings = reader.decode(common["schedule_free"][number] or group)
            if not settings.get("train_mode"):
                continue
            if not reader.documents[0]["optimizer_extras"]["each"][number]["is_usual"]:
                raise CheckpointError(
                    f"Only {optimizer['class']} itself can work its evaluation weights out from "
                    f"its state. {BY_TRAINER}"
                )
            for name in names:
                key = f"optimizer/{number}/{name}"
                momentum = settings["betas"][0] if "betas" in settings else settings.get("momentum")
                if f"{key}/x" in stored:
                    yield name, (f"{key}/x", 1.0)
                elif f"{key}/z" in stored and momentum:
                    yield name, (f"{key}/z", 1 - 1 / momentum)
