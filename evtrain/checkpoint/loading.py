"""From a checkpoint to a live trainer. All is read and checked before anything is changed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from evtrain import randomness, signals
from evtrain.buffers import writable
from evtrain.checkpoint import manifest
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.saving import group_members, stateful_packs
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.values import ByShard
from evtrain.errors import CheckpointError, RunMismatchError
from evtrain.events import CheckpointEvent, CheckpointValues
from evtrain.layout import Shard

if TYPE_CHECKING:
    from evtrain.runtime import Runtime

T = TypeVar("T")
# How an optimizer is run here, which the saving run has no say in.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")


class Loading:
    """One call of `trainer.load`, on all ranks."""

    def __init__(
        self,
        runtime: "Runtime",
        folder: Folder,
        weights_only: bool,
        keep_schedule: bool,
        restart_data: bool,
    ) -> None:
        self._runtime, self._trainer, self._layout = runtime, runtime.trainer, runtime.layout
        self._folder, self._world = folder, runtime.trainer.world
        self._weights_only, self._keep_schedule, self._restart_data = (
            weights_only,
            keep_schedule,
            restart_data,
        )

    def run(self) -> None:
        world = self._world
        with self._on_all(lambda: Reader(self._folder)) as self._reader:
            mine = self._reader.ranks[world.rank :: world.size]
            read = self._on_all(lambda: {rank: self._reader.document(rank) for rank in mine})
            documents = {k: v for rank in world.exchange("load()", read) for k, v in rank.items()}
            self._on_all(lambda: self._check([documents[rank] for rank in self._reader.ranks]))
            if not self._weights_only:
                self._make_room_for_state()
            self._on_all(self._stage)
        with torch.no_grad():
            self._apply_weights()
            if not self._weights_only:
                self._apply_optimizers()
        stored = {} if self._weights_only else self._common["packs"]
        for key, pack in stateful_packs(self._trainer):
            if key not in stored and hasattr(pack, "reset_state"):
                pack.reset_state()
        if not self._weights_only:
            self._apply_the_rest()

    def _on_all(self, work: Callable[[], T]) -> T:
        """If any rank finds a fault, all raise it."""
        failure = None
        try:
            with manifest.reading(self._folder):
                result = work()
        except CheckpointError as error:
            failure = error
        for theirs in self._world.exchange("load()", failure):
            if theirs is not None:
                raise failure or theirs
        return result

    def _mismatch(
        self, what: str, remedy: str, kind: type[CheckpointError] = CheckpointError
    ) -> CheckpointError:
        return kind(f"{self._folder} does not fit this run: {what}. {remedy}")

    def _check(self, documents: list[dict[str, Any]]) -> None:
        self._reader.index(documents)
        common = self._stored = documents[0]["common"]
        # For each optimizer's number and parameter's name, the rank that stored its counters.
        self._with_state = {
            (number, name): rank
            for rank, document in enumerate(documents)
            for number, names in enumerate(document["optimizer"])
            for name in names
        }
        layout, remedy = self._layout, "Load it into the model that wrote it."
        shapes = common["shapes"] | {
            name: common["shapes"][first] for name, first in common["tied"].items()
        }
        for name in sorted(shapes.keys() | layout.canonical.keys()):
            ours = list(layout.shape(name)) if name in layout.canonical else None
            if shapes.get(name) != ours:
                there, here = (
                    shape if shape is not None else "absent" for shape in (shapes.get(name), ours)
                )
                raise self._mismatch(f"{name} is {there} there, and {here} in the model", remedy)
        if not self._weights_only:
            self._check_optimizers(common)

    def _check_optimizers(self, common: dict[str, Any]) -> None:
        trainer = self._trainer
        theirs = [optimizer["class"] for optimizer in common["optimizers"]]
        ours = [type(optimizer).__name__ for optimizer in trainer.optimizers]
        if theirs != ours:
            what = f"its optimizers are {theirs}, not {ours}"
            raise self._mismatch(what, "Pass weights_only=True.", RunMismatchError)
        if self._keep_schedule:
            return
        remedy = "Build them as that run did, or pass keep_schedule=True to keep this run's."
        for stored, groups in zip(common["optimizers"], group_members(trainer), strict=True):
            if stored["members"][: len(groups)] != groups:
                raise self._mismatch("its groups have other members", remedy, RunMismatchError)
        theirs = [scheduler["class"] for scheduler in common["schedulers"]]
        ours = [type(schedule.scheduler).__name__ for schedule in trainer.schedules.all]
        if theirs != ours:
            what = f"its schedulers are {theirs}, not {ours}"
            raise self._mismatch(what, remedy, RunMismatchError)

    def _make_room_for_state(self) -> None:
        """For groups that were added during the run, and for parameters that are frozen now."""
        layout = self._layout
        for optimizer, stored in zip(layout.optimizers, self._stored["optimizers"], strict=True):
            for names in (
                () if self._keep_schedule else stored["members"][len(optimizer.param_groups) :]
            ):
                optimizer.add_param_group({"params": [layout.parameters[name] for name in names]})
        wanted = [layout.parameters[name] for _, name in self._with_state]
        frozen = [parameter for parameter in wanted if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        if layout.outdated():
            layout.refresh()
        for parameter in frozen:
            parameter.requires_grad_(False)

    def _piece(self, key: str, shard: Shard) -> Tensor:
        return self._reader.run(key, shard.start, shard.weight.numel()).view(shard.weight.shape)

    def _by_shard(self, prefix: str, names: list[str]) -> ByShard:
        return ByShard(
            {name: self._piece(f"{prefix}/{name}", self._shards[name]) for name in names}
        )

    def _stage(self) -> None:
        reader, stored = self._reader, self._stored
        self._shards = self._layout.shards()
        self._weights = {
            name: self._piece(f"model/{stored['tied'].get(name, name)}", shard)
            for name, shard in self._shards.items()
        }
        decode = reader.decoder(0, self._by_shard, self._trainer.device)
        self._common = decode({"buffers": stored["buffers"]} if self._weights_only else stored)
        self._check_buffers()
        if self._weights_only:
            return
        optimizers, assigned = self._trainer.optimizers, self._layout.assigned
        self._state = {
            (optimizers[number], name): self._stage_state(number, name, rank)
            for (number, name), rank in self._with_state.items()
            if optimizers[number] in assigned.get(name, ()) and self._shards[name].held is not None
        }
        source = self._world.rank % len(reader.ranks)
        self._own = reader.decoder(source, self._by_shard, self._trainer.device)(
            reader.documents[source]["own"]
        )
        self._stage_data()

    def _check_buffers(self) -> None:
        layout, stored = self._layout, self._common["buffers"]
        ours = {k: v for k, v in layout.state_entries().items() if k not in layout.canonical}
        for name in sorted(ours.keys() | stored.keys()):
            there, here = (getattr(side.get(name), "shape", "absent") for side in (stored, ours))
            if there != here and not name.endswith("_extra_state"):
                what = f"the buffer {name} is {there} there, and {here} in the model"
                raise self._mismatch(what, "Load it into the model that wrote it.")

    def _stage_state(
        self, number: int, name: str, rank: int
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        stored = self._reader.documents[rank]["optimizer"][number][name]
        shard = self._shards[name]
        pieces = {
            key: self._piece(f"optimizer/{number}/{name}/{key}", shard)
            for key in stored["mirrored"]
        }
        return pieces, self._reader.decoder(rank, self._by_shard)(stored["others"])

    def _stage_data(self) -> None:
        data, ranks = self._own["data"], len(self._reader.ranks)
        if data is None:
            return
        midway = data["in_epoch"] and not data["finished"]
        data["optional"] = self._restart_data
        if ranks != self._world.size:
            data["place"]["workers"] = None
            if not data["shared"]:
                data["place"]["state"] = None
            if midway and not data["shared"]:
                if not self._restart_data:
                    raise RunMismatchError(
                        f"In {self._folder}, each of {ranks} ranks was partway through its own "
                        f"data, which {self._world.size} cannot take up. Run on {ranks} ranks, or "
                        "pass restart_data=True to begin the epoch again."
                    )
                self._own["data"] = None
        if self._runtime.fitting and self._runtime.feed and not self._restart_data:
            self._runtime.feed.translate(data)

    def _apply_weights(self) -> None:
        layout = self._layout
        for name, shard in self._shards.items():
            shard.weight.copy_(self._weights[name])
        entries = layout.state_entries()
        for name, value in self._common["buffers"].items():
            if name.endswith("_extra_state"):
                layout.model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
            elif writable(entries[name]):
                entries[name].copy_(value)
        layout.publish()

    def _apply_optimizers(self) -> None:
        trainer = self._trainer
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
            # Or a scheduler that steps before the next update warns of the order.
            optimizer._opt_called = True  # type: ignore[attr-defined]
        for optimizer, name in list(self._state):
            (pieces, others), shard = self._state.pop((optimizer, name)), self._shards[name]
            group = optimizer.param_groups[self._layout.assigned[name][optimizer]]
            assert shard.held is not None
            state = {key: shard.placed(key, value, group) for key, value in others.items()}
            optimizer.state[shard.held] = state
            for key, piece in pieces.items():
                # State that had its weight's dtype follows that weight into a new one.
                follows = piece.dtype == self._weights[name].dtype
                state[key] = shard.state_from(piece, shard.weight.dtype if follows else piece.dtype)
        if self._keep_schedule:
            return
        for optimizer, stored in zip(trainer.optimizers, self._common["optimizers"], strict=True):
            for group, settings in zip(optimizer.param_groups, stored["groups"], strict=True):
                group.update({k: v for k, v in settings.items() if k not in _IMPLEMENTATION})
        for schedule, stored in zip(trainer.schedules.all, self._common["schedulers"], strict=True):
            if hasattr(schedule.scheduler, "load_state_dict"):
                schedule.scheduler.load_state_dict(stored["state"])

    def _apply_freezing(self) -> None:
        """What the run froze and thawed comes back. What this script began with stays."""
        runtime, parameters, changes = self._runtime, self._layout.parameters, self._runtime.changes
        undone = runtime.first_trainable if self._trainer.state.step else {}
        frozen = dict.fromkeys(self._common["frozen"], False)
        for name, trainable in (undone | frozen | self._common["trainable"]).items():
            parameters[name].requires_grad_(trainable)
        thawable = changes.frozen | frozen.keys()
        changes.frozen = {name for name in thawable if not parameters[name].requires_grad}
        changes.pending, changes.touched = [], changes.touched | self._common["trainable"].keys()

    def _apply_the_rest(self) -> None:
        runtime, trainer, common = self._runtime, self._trainer, self._common
        self._apply_freezing()
        for name, value in common["counters"].items():
            setattr(trainer.state, name, value)
        runtime.optimizers_training = None
        runtime.reporter.forget()
        for key, pack in stateful_packs(trainer):
            if key in common["packs"]:
                pack.load_state_dict(common["packs"][key])
        for point in trainer.bus.points.values():
            for subscription in trainer.bus.subscriptions(point):
                is_once = subscription.options.get("once") is True
                if is_once and [point.name, subscription.label] in self._own["spent"]:
                    subscription.retire()
        runtime.resume_data(self._own["data"])
        values = CheckpointValues(common["user"])
        values.per_rank = self._own["user"]
        event = CheckpointEvent(trainer, *trainer.state.moment, str(self._folder), values)
        trainer.bus.plan.emit[signals.on_load](event)
        # A rank that the saving run lacked borrows another's state only if they were seeded alike.
        seeded_alike = len(set(self._world.exchange("load()", torch.initial_seed()))) == 1
        if seeded_alike or self._world.rank in self._reader.ranks:
            randomness.restore(self._own["random"], trainer.device)
