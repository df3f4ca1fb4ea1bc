"""Sharding a second model that is never trained, beside whichever backend shards the first."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evtrain.data.batches import map_tensors, tensors_of
from evtrain.errors import ConfigError
from evtrain.parallel.blocks import find_blocks
from evtrain.parallel.drift import is_plain, renormalises
from evtrain.parallel.gathering import GatheringLayout, gather_pieces
from evtrain.parallel.layout import ModelOwner
from evtrain.parallel.placement import place
from evtrain.torch_internals import own_parameters, parameter_without_memory


class Absent(Tensor):
    """Stands for a parameter, of which it holds this rank's `piece`. Any use of it gathers it."""

    piece: Tensor
    shards: "FrozenShards"
    unit: int

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # so `data` and `state_dict()` gather nothing
            alias = parameter_without_memory(cls, args[0])
            vars(alias).update(vars(args[0]))
            return alias
        absent = [tensor for tensor in tensors_of((args, kwargs)) if isinstance(tensor, Absent)]
        wholes = absent[0].shards.for_operation(absent)
        args, kwargs = map_tensors(lambda t: wholes.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if getattr(value, "piece", None) is not self.piece:
            self.copy_(value)

    def _refuse(self, *_: Any) -> NoReturn:
        raise ConfigError(
            "A sharded teacher cannot be saved or copied as it is. Call clone() on its tensors on "
            "all ranks, or keep it whole with Teacher(module, shard=False)."
        )

    data_ptr = storage = __reduce_ex__ = __deepcopy__ = _refuse

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"Sharded parameter of size {list(self.shape)} and dtype {self.dtype}"


class FrozenShards:
    """Each rank keeps an equal slice of every parameter. A block is whole while it is called."""

    def __init__(self, owner: ModelOwner, layout: GatheringLayout) -> None:
        self._world, self._device, self._turns = owner.world, owner.device, layout.turns
        self._in_use: list[tuple[Absent, Tensor]] = []
        self._turns.meets_often = True  # one rank alone may call it between two blocks
        model = owner.model
        blocks = find_blocks(model, untied=True)
        for unit in place(owner, blocks, broadcast=True):
            self._shard(unit)
        inside = {module for block in blocks for module in block.modules()}
        for module in model.modules():
            if module in blocks or module not in inside:
                self._gather_when_called(module, list(module.modules()) if module in blocks else [])
        layout.follow_generation(model)

    def for_operation(self, absent: Sequence[Absent]) -> dict[int, Tensor]:
        """Whole tensors by id, for a use of parameters outside their modules' calls."""
        distinct = {id(each): each for each in absent}
        wholes = {key: each.shards.take(each.unit, [each])[0] for key, each in distinct.items()}
        self._in_use = [(distinct[key], whole) for key, whole in wholes.items()]
        return wholes

    def _shard(self, unit: nn.Module) -> None:
        made: dict[int, Absent] = {}
        replaced = []  # kept until the end, so that Python cannot reuse their ids
        for table in map(own_parameters, unit.modules()):
            for key, whole in table.items():
                if whole is None or isinstance(whole, Absent):
                    continue
                if whole.numel() and is_plain(whole) and type(whole) is nn.Parameter:
                    if id(whole) not in made:
                        made[id(whole)] = self._absent(whole)
                    replaced.append(whole)
                    table[key] = made[id(whole)]

    def _absent(self, whole: Tensor) -> Absent:
        absent = parameter_without_memory(Absent, whole)
        absent.piece, absent.shards = self._cut(whole), self
        absent.unit = self._turns.add(partial(self._gather, [absent]))
        return absent

    def _own_entries(self, whole: Tensor) -> Tensor:
        width = -(-whole.numel() // self._world.size)
        return whole.detach().reshape(-1)[self._world.rank * width :][:width]

    def _cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's entries, padded to the length of the other ranks' pieces."""
        own = self._own_entries(whole)
        return F.pad(own, (0, -(-whole.numel() // self._world.size) - len(own)))

    def _gather_when_called(self, module: nn.Module, inside: list[nn.Module]) -> None:
        slots = [
            (table, key, parameter)
            for table in map(own_parameters, inside or [module])
            for key, parameter in table.items()
            if isinstance(parameter, Absent)
        ]
        if not slots:
            return
        members = list({id(absent): absent for _, _, absent in slots}.values())
        unit = self._turns.add(partial(self._gather, members))
        # Each rank limits other rows of these, and does so again whenever it reads them.
        by_batch = {id(each.weight) for each in module.modules() if renormalises(each)}
        calls: list[list[tuple[dict[str, Any], str, Absent]]] = []

        def enter(module: nn.Module, inputs: Any) -> None:
            calls.append([])  # `leave` runs even if gathering fails
            gathered = (nn.Parameter(whole, False) for whole in self.take(unit, members))
            wholes = dict(zip(map(id, members), gathered, strict=True))
            calls[-1] = [(table, key, each) for table, key, each in slots if table[key] is each]
            for table, key, absent in calls[-1]:
                table[key] = wholes[id(absent)]

        def leave(module: nn.Module, inputs: Any, output: Any) -> None:
            for table, key, absent in calls.pop():
                if id(absent) not in by_batch:  # the pass may have changed it, as max-norm does
                    own = self._own_entries(table[key])
                    absent.piece[: len(own)] = own
                table[key] = absent

        module.register_forward_pre_hook(torch.compiler.disable(enter), prepend=True)
        module.register_forward_hook(torch.compiler.disable(leave), always_call=True)

    def take(self, unit: int, members: Sequence[Absent]) -> list[Tensor]:
        self._turns.take(unit)
        return self._gather(members)

    def _gather(self, members: Sequence[Absent]) -> list[Tensor]:
        # The last operation may have changed its tensors, or made a view that was changed since.
        for absent, whole in self._in_use:
            absent.piece.copy_(self._cut(whole))
        self._in_use = []
        flat = gather_pieces([each.piece for each in members], self._world, self._device)
        return [run[: m.numel()].view(m.shape) for run, m in zip(flat, members, strict=True)]
