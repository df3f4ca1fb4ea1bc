"""Saving and loading the optimizers by parameter name, so that any layout can take them up."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from evtrain.checkpoint.reader import Reader
from evtrain.errors import RunMismatchError
from evtrain.loop.model_state import read_piece
from evtrain.parallel.layout import Layout
from evtrain.torch_internals import mark_stepped

# How an optimizer is run here, which the saving run has no say in.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
REMEDY = "Build them as that run did, or pass keep_schedule=True to keep this run's."


class OptimizerState:
    """State with an entry for each of the parameter's is stored in pieces, like the weights."""

    def __init__(self, layout: Layout, keep_settings: bool = False) -> None:
        self._layout, self._optimizers = layout, layout.optimizers
        self._keep_settings = keep_settings

    def state_dict(self) -> list[dict[str, Any]]:
        """What is the same on every rank."""
        return [
            {
                "class": type(optimizer).__name__,
                "members": members,
                "groups": [
                    {k: v for k, v in group.items() if k not in ("params", "param_names")}
                    for group in optimizer.param_groups
                ],
            }
            for optimizer, members in zip(self._optimizers, self._members(), strict=True)
        ]

    def by_parameter(self) -> tuple[list[dict[str, Any]], dict[str, tuple[str, Tensor]]]:
        """For each optimizer, the other state that this rank stores; and its pieces, by key."""
        others: list[dict[str, Any]] = [{} for _ in self._optimizers]
        pieces, shards = {}, self._layout.shards()
        for number, optimizer in enumerate(self._optimizers):
            for name, shard in shards.items():
                state = {} if shard.held is None else optimizer.state.get(shard.held, {})
                mirrored = [key for key, value in state.items() if shard.mirrors(key, value)]
                for key in mirrored:
                    pieces[f"optimizer/{number}/{name}/{key}"] = name, shard.part(state[key])
                has_first_entry = 0 in shard.region.span or not shard.shape.numel()
                if state and shard.owner and has_first_entry:
                    rest = {key: value for key, value in state.items() if key not in mirrored}
                    others[number][name] = {"mirrored": mirrored, "others": rest}
        return others, pieces

    def check(self, reader: Reader) -> None:
        stored = reader.common["optimizers"]
        theirs = [optimizer["class"] for optimizer in stored]
        ours = [type(optimizer).__name__ for optimizer in self._optimizers]
        if theirs != ours:
            what = f"its optimizers are {theirs}, not {ours}"
            raise reader.mismatch(what, "Pass weights_only=True.", RunMismatchError)
        for optimizer, groups in zip(stored, self._members(), strict=True):
            if not self._keep_settings and optimizer["members"][: len(groups)] != groups:
                raise reader.mismatch("its groups have other members", REMEDY, RunMismatchError)

    def make_room(self, reader: Reader) -> None:
        """For groups that were added during the run, and for parameters that are frozen now."""
        layout = self._layout
        for optimizer, stored in zip(self._optimizers, reader.common["optimizers"], strict=True):
            added = () if self._keep_settings else stored["members"][len(optimizer.param_groups) :]
            for names in added:
                optimizer.add_param_group({"params": [layout.parameters[name] for name in names]})
        wanted = [layout.parameters[name] for _, _, name, _ in _stored_state(reader)]
        frozen = [parameter for parameter in wanted if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        if layout.outdated():
            layout.refresh()
        for parameter in frozen:
            parameter.requires_grad_(False)

    def read(self, reader: Reader) -> dict[str, Any]:
        """What `load_state_dict` takes. It changes nothing."""
        layout, shards, state = self._layout, self._layout.shards(), []
        for rank, number, name, stored in _stored_state(reader):
            if self._optimizers[number] in layout.assigned.get(name, ()):
                shard, prefix = shards[name], f"optimizer/{number}/{name}"
                if shard.held is not None:
                    keys = stored["mirrored"]
                    pieces = {key: read_piece(reader, f"{prefix}/{key}", shard) for key in keys}
                    others = reader.decode(stored["others"], rank)
                    state.append((number, name, pieces, others, reader.dtype(f"model/{name}")))
        settings = reader.decode(reader.common["optimizers"], device=layout.device)
        return {"state": state, "optimizers": settings}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        shards = self._layout.shards()
        for optimizer in self._optimizers:
            optimizer.state.clear()
            mark_stepped(optimizer)
        while state["state"]:  # each is let go of as soon as it is copied
            number, name, pieces, others, weight_dtype = state["state"].pop()
            optimizer, shard = self._optimizers[number], shards[name]
            group = optimizer.param_groups[self._layout.assigned[name][optimizer]]
            assert shard.held is not None
            own = {key: shard.on_its_device(key, value, group) for key, value in others.items()}
            for key, piece in pieces.items():
                # State that had its weight's dtype follows that weight into a new one.
                dtype = shard.weight.dtype if piece.dtype == weight_dtype else piece.dtype
                own[key] = shard.state_from(piece, dtype)
            optimizer.state[shard.held] = own
        if not self._keep_settings:
            for optimizer, stored in zip(self._optimizers, state["optimizers"], strict=True):
                for group, settings in zip(optimizer.param_groups, stored["groups"], strict=True):
                    group.update({k: v for k, v in settings.items() if k not in _IMPLEMENTATION})

    def _members(self) -> list[list[list[str]]]:
        """The names in each group of each optimizer."""
        members: dict[Any, list[list[str]]] = {
            optimizer: [[] for _ in optimizer.param_groups] for optimizer in self._optimizers
        }
        for name, groups in self._layout.assigned.items():
            for optimizer, index in groups.items():
                members[optimizer][index].append(name)
        return [list(map(sorted, groups)) for groups in members.values()]


def _stored_state(reader: Reader) -> Iterator[tuple[int, int, str, dict[str, Any]]]:
    """The rank that stored it, the optimizer's number, the parameter's name, and the entry."""
    for rank, document in enumerate(reader.documents):
        for number, entries in enumerate(document["optimizer"]):
            for name, entry in entries.items():
                yield rank, number, name, entry
