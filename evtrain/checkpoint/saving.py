"""From a live trainer to this rank's share of a checkpoint."""

import dataclasses
import datetime
import json
import logging
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from evtrain import randomness
from evtrain.checkpoint.values import Encoder
from evtrain.checkpoint.writer import Share
from evtrain.events import CheckpointEvent
from evtrain.layout import Shard
from evtrain.text import printable

if TYPE_CHECKING:
    from evtrain.runtime import Runtime
    from evtrain.trainer import Trainer

logger = logging.getLogger("evtrain")


def stateful_packs(trainer: "Trainer") -> Iterator[tuple[str, Any]]:
    """Packs with a `state_dict`, by a key that is the same in the next run."""
    seen: Counter[str] = Counter()
    for pack in trainer.packs:
        if hasattr(pack, "state_dict"):
            seen[pack.name] += 1
            yield pack.name if seen[pack.name] == 1 else f"{pack.name}#{seen[pack.name]}", pack


def group_members(trainer: "Trainer") -> list[list[list[str]]]:
    """The names in each group of each optimizer."""
    members: list[list[list[str]]] = [[[] for _ in o.param_groups] for o in trainer.optimizers]
    for name, groups in trainer.layout.assigned.items():
        for optimizer, index in groups.items():
            members[trainer.optimizers.index(optimizer)][index].append(name)
    return [[sorted(names) for names in groups] for groups in members]


def collect(runtime: "Runtime", event: CheckpointEvent) -> Share:
    trainer, layout = runtime.trainer, runtime.layout
    shards = layout.shards()
    common, own = Encoder("common"), Encoder("own")
    share = Share(_summary(trainer, event))

    def add_piece(key: str, shard: Shard, piece: Tensor) -> None:
        if shard.owner and piece.numel():
            share.tensors[key], share.starts[key] = piece.detach(), shard.start

    for name, shard in shards.items():
        add_piece(f"model/{name}", shard, shard.weight)
    optimizer_state: list[dict[str, Any]] = [{} for _ in trainer.optimizers]
    for number, optimizer in enumerate(trainer.optimizers):
        for name, shard in shards.items():
            state = {} if shard.held is None else optimizer.state.get(shard.held, {})
            mirrored = [key for key, value in state.items() if shard.mirrors(key, value)]
            for key in mirrored:
                add_piece(f"optimizer/{number}/{name}/{key}", shard, shard.part(state[key]))
            if state and shard.owner and shard.start == 0:
                others = {key: value for key, value in state.items() if key not in mirrored}
                optimizer_state[number][name] = {
                    "mirrored": mirrored,
                    "others": own.encode(others, (name,)),
                }

    shared = common.encode(_common_state(runtime, event))
    mine = own.encode(_own_state(runtime, event))
    for encoder in (common, own):
        for prefix, pieces in encoder.sharded.items():
            for name, piece in pieces.items():
                add_piece(f"{prefix}/{name}", shards[name], piece)
    share.document = {"own": mine, "optimizer": optimizer_state}
    share.tensors |= own.tensors
    if trainer.world.rank == 0:
        share.document["common"] = shared
        share.tensors |= common.tensors
    _warn_of_losses(runtime, shared, common.skipped + own.skipped)
    return share


def _summary(trainer: "Trainer", event: CheckpointEvent) -> dict[str, Any]:
    return {
        "step": trainer.state.step,
        "updates": trainer.state.updates,
        "epoch": trainer.state.epoch,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "packs": list(map(repr, trainer.packs)),
        "metrics": {name: repr(float(value)) for name, value in event.metrics.items()},
    }


def _common_state(runtime: "Runtime", event: CheckpointEvent) -> dict[str, Any]:
    trainer, layout = runtime.trainer, runtime.layout
    entries = layout.state_entries()
    config = getattr(trainer.model, "config", None)
    return {
        "shapes": {name: list(shard.shape) for name, shard in layout.shards().items()},
        "tied": {name: first for name, first in layout.canonical.items() if name != first},
        "buffers": {name: value for name, value in entries.items() if name not in layout.canonical},
        # So that an export is a folder that transformers can load.
        "config": config.to_json_string() if hasattr(config, "to_json_string") else None,  # type: ignore[union-attr]
        "counters": dataclasses.asdict(trainer.state),
        "frozen": runtime.changes.frozen,
        "trainable": {
            name: parameter.requires_grad
            for name, parameter in layout.parameters.items()
            if name in runtime.changes.touched
            or runtime.first_trainable.get(name) is (not parameter.requires_grad)
        },
        "optimizers": [
            {
                "class": type(optimizer).__name__,
                "members": members,
                "groups": [
                    {k: v for k, v in group.items() if k not in ("params", "param_names")}
                    for group in optimizer.param_groups
                ],
            }
            for optimizer, members in zip(trainer.optimizers, group_members(trainer), strict=True)
        ],
        "schedulers": [
            {
                "class": type(each.scheduler).__name__,
                "state": getattr(each.scheduler, "state_dict", dict)(),
            }
            for each in trainer.schedules.all
        ],
        "packs": {key: pack.state_dict() for key, pack in stateful_packs(trainer)},
        "user": dict(event.checkpoint),
    }


def _own_state(runtime: "Runtime", event: CheckpointEvent) -> dict[str, Any]:
    bus = runtime.trainer.bus
    subscriptions = (s for point in bus.points.values() for s in bus.subscriptions(point))
    return {
        "random": randomness.capture(runtime.trainer.device),
        "data": runtime.data_place(),
        "spent": [[s.point.name, s.label] for s in subscriptions if s.spent],
        "user": event.checkpoint.per_rank,
    }


def _warn_of_losses(runtime: "Runtime", shared: dict[str, Any], skipped: list[str]) -> None:
    """Each cause is said once, by rank 0."""
    digest = zlib.crc32(json.dumps(shared["user"]).encode())
    ranks = runtime.trainer.world.exchange("save()", (digest, skipped))
    warnings = [
        f"The checkpoint leaves out {key}, which is not plain data."
        for _, keys in ranks
        for key in keys
    ]
    if any(theirs != digest for theirs, _ in ranks):
        warnings.append(
            "event.checkpoint differs between the ranks, and only rank 0's is stored. Put a rank's "
            "own values in event.checkpoint.per_rank."
        )
    for warning in warnings:
        if warning not in runtime.warned and runtime.trainer.world.rank == 0:
            logger.warning("%s", printable(warning))
        runtime.warned.add(warning)
