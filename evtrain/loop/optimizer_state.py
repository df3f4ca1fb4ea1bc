"""Saving and loading the optimizers, through their own `state_dict` and `load_state_dict`.

State in torch's usual form is stored by parameter name, in pieces like the weights, so that any
layout can take it up. Any other is stored as it is, for the layout that wrote it.
"""

import logging
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from evtrain.checkpoint.payload import Payload
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.values import Encoder
from evtrain.data.batches import map_tensors
from evtrain.errors import RunMismatchError
from evtrain.loop.job import Job
from evtrain.loop.model_state import read_piece
from evtrain.loop.optimizer_values import Converter, attributes_of, extras_of, set_attribute
from evtrain.parallel.optimizers import with_wrapped
from evtrain.parallel.shards import Shard
from evtrain.torch_internals import local, mark_stepped

logger = logging.getLogger("evtrain")
# How an optimizer is run here, which the saving run has no say in.
_IMPLEMENTATION = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_SCALARS = (bool, int, float, str, type(None))
REMEDY = "Build them as that run did, or pass keep_schedule=True to keep this run's."


class OptimizerState:
    def __init__(self, trainer: Job) -> None:
        self._trainer, self._optimizers = trainer, trainer.optimizers
        # An attribute that still has its first value is a setting, and stays the script's own.
        self._at_first = {
            id(each): {k: v for k, v in attributes_of(each) if isinstance(v, _SCALARS)}
            for each in self._optimizers
        }
        self._first_keys = {"params", "param_names", *_IMPLEMENTATION}.union(
            *(group for each in self._optimizers for group in each.param_groups)
        )

    def state_dict(self) -> list[dict[str, Any]]:
        """What is the same on every rank."""
        shards = self._trainer.layout.shards()
        return [
            {
                "class": type(optimizer).__name__,
                "members": members,
                "groups": Converter(optimizer, shards).to_plain(
                    [
                        {k: v for k, v in group.items() if k not in ("params", "param_names")}
                        for group in optimizer.param_groups
                    ]
                ),
            }
            for optimizer, members in zip(self._optimizers, self._members(), strict=True)
        ]

    def add_own_state(self, payload: Payload) -> None:
        """This rank's part of the rest. Call it on all ranks together."""
        world, shards = self._trainer.world, self._trainer.layout.shards()
        by_name: list[dict[str, Any]] = []
        extras = []
        for number, optimizer in enumerate(self._optimizers):
            convert = Converter(optimizer, shards).to_plain
            is_usual, extra = extras_of(optimizer)
            # Before its first step, a wrapper does not yet show that it keeps its state elsewhere.
            if not optimizer.state:
                is_usual &= all(each.state is optimizer.state for each in with_wrapped(optimizer))
            entries = list(_entries(optimizer, shards)) if is_usual else []
            cannot_divide = any(not _divisible(shards[name], rest) for name, _, rest in entries)
            if world.any(cannot_divide or not is_usual):
                is_usual, extra, entries = False, optimizer.state_dict(), []
            by_name.append({})
            for name, pieces, rest in entries:
                shard = shards[name]
                for key, piece in pieces.items():
                    payload.add_piece(f"optimizer/{number}/{name}/{key}", name, piece)
                if shard.owner and (0 in shard.region.span or not shard.shape.numel()):
                    by_name[-1][name] = {"mirrored": list(pieces), "others": convert(rest)}
            attributes = self._attributes(optimizer, convert, only_scalars=bool(extra))
            extras.append({"is_usual": is_usual, "state": convert(extra), "attributes": attributes})
        before = len(payload.skipped)
        payload.add("optimizer", by_name)
        signatures = world.exchange("save()", signature := _signature(shards))
        if signatures.index(signature) == world.rank:  # replicas have the same
            payload.add("optimizer_extras", {"layout": signature, "each": extras})
        payload.add("optimizer_gaps", payload.skipped[before:])

    def check(self, reader: Reader, keep_settings: bool) -> None:
        stored, remedy = reader.common["optimizers"], "Pass weights_only=True."
        theirs = [optimizer["class"] for optimizer in stored]
        ours = [type(optimizer).__name__ for optimizer in self._optimizers]
        if theirs != ours:
            what = f"its optimizers are {theirs}, not {ours}"
            raise reader.mismatch(what, remedy, RunMismatchError)
        for document in reader.documents:
            for key in document.get("optimizer_gaps", ()):
                what = f"it lacks the optimizer's {key}, which was not plain data"
                raise reader.mismatch(what, remedy, RunMismatchError)
        for optimizer, groups in zip(stored, self._members(), strict=True):
            if not keep_settings and optimizer["members"][: len(groups)] != groups:
                raise reader.mismatch("its groups have other members", REMEDY, RunMismatchError)

    def make_room(self, reader: Reader, keep_settings: bool) -> None:
        """For groups that were added during the run, and for parameters that are frozen now."""
        layout = self._trainer.layout
        for optimizer, stored in zip(self._optimizers, reader.common["optimizers"], strict=True):
            for names in () if keep_settings else stored["members"][len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [layout.parameters[name] for name in names]})
        numbers = range(len(self._optimizers))
        wanted = [layout.parameters[name] for n in numbers for _, name, _ in _stored(reader, n)]
        frozen = [parameter for parameter in wanted if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        if layout.outdated():
            layout.refresh()
        for parameter in frozen:
            parameter.requires_grad_(False)

    def read(self, reader: Reader) -> list[dict[str, Any]]:
        """What `load_state_dict` takes. It changes nothing."""
        layout, states = self._trainer.layout, []
        shards = layout.shards()
        for number, optimizer in enumerate(self._optimizers):
            convert, entries = Converter(optimizer, shards).from_plain, []
            for rank, name, stored in _stored(reader, number):
                if optimizer in layout.assigned.get(name, ()) and shards[name].held is not None:
                    shard, prefix = shards[name], f"optimizer/{number}/{name}"
                    others = reader.decode(stored["others"], rank)
                    if not _divisible(shard, others):
                        raise _other_layout(reader, optimizer)
                    keys = stored["mirrored"]
                    pieces = {key: read_piece(reader, f"{prefix}/{key}", shard) for key in keys}
                    entries.append((name, pieces, convert(others), reader.dtype(f"model/{name}")))
            groups = reader.decode(
                reader.common["optimizers"][number]["groups"], device=layout.device
            )
            extras = self._read_extras(reader, number, shards)
            states.append({"entries": entries, "groups": convert(groups), **convert(extras)})
        return states

    @torch.no_grad()
    def load_state_dict(self, states: list[dict[str, Any]], keep_settings: bool) -> None:
        for optimizer, stored in zip(self._optimizers, states, strict=True):
            settings = [dict(group) for group in optimizer.param_groups]
            for own, theirs in zip(
                settings, () if keep_settings else stored["groups"], strict=False
            ):
                own.update({k: v for k, v in theirs.items() if k not in _IMPLEMENTATION})
            self._load(optimizer, stored)
            for group, own in zip(optimizer.param_groups, settings, strict=True):
                group.update(own)
            if self._trainer.state.step and not keep_settings:
                # Steps that are being undone may have added keys, as timm's Lamb adds its count.
                for group, theirs in zip(optimizer.param_groups, stored["groups"], strict=False):
                    for key in group.keys() - theirs.keys() - self._first_keys:
                        del group[key]
            for path, value in (
                self._at_first.get(id(optimizer), {}) | stored["attributes"]
            ).items():
                set_attribute(optimizer, path, value)
            mark_stepped(optimizer)

    def _load(self, optimizer: Any, stored: dict[str, Any]) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        numbers, state = {id(p): n for n, p in enumerate(parameters)}, stored["state"]
        is_usual = extras_of(optimizer)[0]
        if stored["is_usual"]:
            entries = {numbers[id(held)]: entry for held, entry in self._placed(optimizer, stored)}
            groups = optimizer.state_dict()["param_groups"] if is_usual else None
            state = state | {"state": state.get("state", {}) | entries, "param_groups": groups}
        if is_usual or not stored["is_usual"]:
            _load_keeping_groups(optimizer, state)
        else:
            message = "This checkpoint is too old to have all the state of %s, which starts anew."
            logger.warning(message, type(optimizer).__name__)
        if is_usual or stored["is_usual"]:
            # As it was saved: torch casts all state to the parameter's dtype.
            optimizer.state.update(
                {p: state["state"][n] for n, p in enumerate(parameters) if n in state["state"]}
            )

    def _placed(self, optimizer: Any, stored: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Each tensor that the optimizer holds, with its state. Pieces are freed once copied."""
        layout, shards = self._trainer.layout, self._trainer.layout.shards()
        optimizer.state.clear()
        while stored["entries"]:
            name, pieces, others, weight_dtype = stored["entries"].pop()
            shard, group = shards[name], optimizer.param_groups[layout.assigned[name][optimizer]]
            yield shard.held, shard.optimizer_state(pieces, others, group, weight_dtype)

    def _read_extras(self, reader: Reader, number: int, shards: dict[str, Shard]) -> Any:
        """Those of a rank that held what this one holds, or else any that suit every layout."""
        stored = {
            r: d["optimizer_extras"]
            for r, d in enumerate(reader.documents)
            if "optimizer_extras" in d
        }
        if not stored:  # version 1
            return {"is_usual": True, "state": {}, "attributes": {}}
        alike = [rank for rank, each in stored.items() if each["layout"] == _signature(shards)]
        rank = alike[0] if alike else 0
        extras = reader.decode(stored[rank]["each"][number], rank, device=self._trainer.device)
        if not alike and (not extras["is_usual"] or _holds_arrays(extras)):
            raise _other_layout(reader, self._optimizers[number])
        return extras

    def _attributes(self, optimizer: Any, convert: Any, only_scalars: bool) -> dict[str, Any]:
        """An optimizer that has a `state_dict` of its own has put its tensors there."""
        at_first, changed = self._at_first.get(id(optimizer), {}), {}
        for path, value in attributes_of(optimizer):
            if isinstance(value, _SCALARS):
                if path not in at_first or at_first[path] != value:
                    changed[path] = value
            elif not only_scalars:
                (encoder := Encoder("")).encode({path: (plain := convert(value))})
                if not encoder.skipped:
                    changed[path] = plain
        return changed

    def _members(self) -> list[list[list[str]]]:
        """The names in each group of each optimizer."""
        members: dict[Any, list[list[str]]] = {
            optimizer: [[] for _ in optimizer.param_groups] for optimizer in self._optimizers
        }
        for name, groups in self._trainer.layout.assigned.items():
            for optimizer, index in groups.items():
                members[optimizer][index].append(name)
        return [list(map(sorted, groups)) for groups in members.values()]


def _entries(optimizer: Any, shards: dict[str, Shard]) -> Iterator[tuple[str, Any, Any]]:
    """Each parameter's name, its state that has an entry for each of its own, and the rest."""
    for name, shard in shards.items():
        if shard.held is not None and (state := optimizer.state.get(shard.held)):
            pieces = {k: shard.part(v) for k, v in state.items() if shard.mirrors(k, v)}
            yield name, pieces, {key: value for key, value in state.items() if key not in pieces}


def _stored(reader: Reader, number: int) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """For an optimizer: each rank that stored a parameter's entry, its name, and that entry."""
    for rank, document in enumerate(reader.documents):
        for name, entry in document["optimizer"][number].items():
            yield rank, name, entry


def _load_keeping_groups(optimizer: Any, state: Any) -> None:
    """Loading makes new groups, and a wrapper would no longer share them with what it wraps."""
    owners = [each for each in with_wrapped(optimizer) if "param_groups" in vars(each)]
    before = [each.param_groups for each in owners]
    optimizer.load_state_dict(state)
    for owner, groups in zip(owners, before, strict=True):
        for group, loaded in zip(groups, owner.param_groups, strict=True):
            group.update(loaded)
        owner.param_groups = groups


def _is_whole(shard: Shard) -> bool:
    is_plain = shard.held is None or local(shard.held) is shard.held
    return is_plain and shard.weight.shape == shard.shape


def _divisible(shard: Shard, others: Any) -> bool:
    return _is_whole(shard) or not _holds_arrays(others)


def _holds_arrays(value: Any) -> bool:
    def note(tensor: Tensor) -> None:
        found.append(tensor.numel() > 1)

    def enter(leaf: Any) -> None:
        if hasattr(leaf, "__dict__") or hasattr(leaf, "popleft"):
            found.append(True)

    found: list[bool] = []
    map_tensors(note, value, enter)
    return any(found)


def _signature(shards: dict[str, Shard]) -> int:
    held = [(n, s.region, _is_whole(s)) for n, s in shards.items() if s.held is not None]
    return zlib.crc32(repr(held).encode())


def _other_layout(reader: Reader, optimizer: Any) -> Exception:
    what = f"{type(optimizer).__name__} has state that cannot be divided among the ranks anew"
    remedy = "Use the backend and the number of ranks that wrote it, or pass weights_only=True."
    return reader.mismatch(what, remedy, RunMismatchError)
