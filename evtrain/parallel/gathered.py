"""Units that compute with gathered copies of their parameters, which a forward pass may change."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from evtrain.data.batches import tensors_of
from evtrain.parallel.containers import replace_tensors
from evtrain.parallel.drift import is_plain
from evtrain.parallel.shards import Shard
from evtrain.torch_internals import (
    foreach_copy_,
    is_compilers_own,
    is_newest_node,
    is_view,
    local,
    version,
)

DATA: Any = Tensor.data


class Watched(nn.Parameter):
    """The class of a frozen or rounded parameter while it is gathered.

    It notes each use of `data`, since a change through `data` does not raise the tensor's version.
    """

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # it would follow this property for ever
            return cast(Tensor, torch.compiler.disable(getattr)(self, "data"))
        if not is_compilers_own(sys._getframe(1)):
            self.is_edited = True
        return cast(Tensor, DATA.__get__(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        self.is_edited = True
        DATA.__set__(self, value)


def may_be_edited(whole: Tensor, shard: Shard, piece: Tensor) -> bool:
    """Whether a gathered parameter may differ from the `piece` that this rank gave to it.

    A `Watched` one is compared the first time. From then on, it counts as edited for good once its
    version has risen or its `data` was used.
    """
    if type(whole) is not Watched:
        return True
    notes = vars(whole)
    if "first_version" not in notes:
        notes["first_version"] = version(whole)
        if not shard.cut(whole.detach()).to(piece.device).equal(piece.to(whole.dtype)):
            notes["is_edited"] = True
    return "is_edited" in notes or version(whole) != notes["first_version"]


def _copy_changes(rounded: Tensor, weight: Tensor) -> None:
    rounded = rounded.to(weight.device)
    weight.copy_(torch.where(rounded != weight.to(rounded), rounded, weight))


class Gathered:
    """Writes this rank's pieces of a unit's whole parameters back to their shards.

    Comparing costs more than copying, so it copies all but the frozen ones that show no sign of a
    change. A rounded copy gives back only the entries that changed, and `needs_float32` is told.
    The backend must gather a parameter into the same storage each time, until `forget` is called.
    """

    def __init__(
        self,
        unit: nn.Module,
        slots: Mapping[str, tuple[nn.Module, str]],
        shard_of: Callable[[str], Shard],
        note: Callable[[str, Tensor], None],
        needs_float32: Callable[[str], None],
    ) -> None:
        self._needs_float32 = needs_float32
        self.module, self.slots, self._shard_of, self._note = unit, slots, shard_of, note
        # By name: the whole parameter, and the memory that the backend gathers it into.
        self._homes: dict[str, tuple[Tensor, Tensor]] = {}
        self._pieces: dict[str, Tensor] = {}
        # The pieces inside parameters that a model group divides, which stay DTensors.
        self._divided: dict[str, Tensor] = {}
        self.wholes: dict[str, Tensor] = {}
        self._storages: set[torch.UntypedStorage] = set()
        # Set by a backward pass with create_graph, whose graph has no hooks to gather the unit.
        self.in_new_graph = False
        self._entered = False
        unit.register_forward_pre_hook(torch.compiler.disable(self._enter), prepend=True)
        unit.register_forward_hook(torch.compiler.disable(self._leave))

    def is_in_model(self) -> bool:
        """Whether the modules hold the very tensors that their forward pass had."""
        return all(getattr(*self.slots[name]) is whole for name, whole in self.wholes.items())

    def forget(self) -> None:
        """Call it when the backend is going to gather into new tensors."""
        self._homes, self._pieces, self._divided, self.wholes = {}, {}, {}, {}
        self._storages = set()

    def catch_direct_calls(self) -> None:
        """`unit.forward(x)` skips the hooks that gather the parameters, so it becomes `unit(x)`."""
        forward = self.module.forward

        @wraps(forward)
        def gather_first(*args: Any, **kwargs: Any) -> Any:
            hooked = torch.compiler.is_compiling() or self._entered
            return (forward if hooked else self.module)(*args, **kwargs)

        self.module.forward = gather_first

    def write_back(self) -> None:
        """Copy this rank's pieces to the shards. Call it only while the parameters are whole."""
        weights, pieces = [], []
        for name, (whole, home) in self._homes.items():
            shard = self._shard_of(name)
            if not whole.is_set_to(home):
                whole.data = home.copy_(whole.data.clone())
            self._note(name, home)
            weight, piece = shard.weight.data, self._pieces[name]
            if home.dtype != weight.dtype:
                if may_be_edited(whole, shard, weight):
                    self._needs_float32(name)
                    _copy_changes(piece, weight)
            elif whole.requires_grad or may_be_edited(whole, shard, weight):
                weights.append(weight)
                pieces.append(piece)
        for name, piece in self._divided.items():
            if piece.dtype == (weight := self._shard_of(name).weight.data).dtype:
                weights.append(weight)
                pieces.append(piece)
            else:
                _copy_changes(piece, weight)
        if pieces:
            foreach_copy_(weights, pieces)

    def _enter(self, unit: nn.Module, inputs: Any) -> None:
        self._entered = True
        if not self.wholes:
            for name, slot in self.slots.items():
                whole, shard = getattr(*slot), self._shard_of(name)
                if shard.in_part is not None:
                    self._divided[name] = shard.in_part.cut(local(whole).data).view_as(shard.weight)
                self.wholes[name] = whole
                if not is_plain(whole):
                    continue
                # Through `.data`, so that autograd does not take the copying for a change.
                home = DATA.__get__(whole)
                self._homes[name], self._pieces[name] = (whole, home), shard.cut(home)
                self._storages.add(home.untyped_storage())
                is_rounded = whole.dtype != shard.weight.dtype
                if type(whole) is nn.Parameter and (is_rounded or not whole.requires_grad):
                    whole.__class__ = Watched
        for whole, home in self._homes.values():
            if not whole.is_set_to(home):  # it was assigned again while the unit was recomputed
                whole.data = home

    def _leave(self, unit: nn.Module, inputs: Any, output: Any) -> Any:
        self._entered = False
        self.write_back()
        torch.clear_autocast_cache()  # or it keeps its 16-bit copy of every unit's weights
        tensors = tensors_of(output)
        # The backend gathers again from a hook on each output. That must run before the backward
        # pass of all else that the unit has made, such as a loss that it keeps as an attribute.
        first = next((each for each in tensors if each.requires_grad), None)
        overtaken = None if first is None or is_newest_node(first.grad_fn) else first
        copies = {t: t.clone() for t in tensors if t is overtaken or self._needs_copy(t)}
        for tensor in (copies.get(t, t) for t in tensors):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._note_backward)
        return replace_tensors(output, copies) if copies else None

    def _needs_copy(self, output: Tensor) -> bool:
        if output.requires_grad and is_view(output):  # it would lose its hooks if changed in place
            return True
        # The memory of a whole parameter is about to be freed.
        return output.layout == torch.strided and output.untyped_storage() in self._storages

    def _note_backward(self, gradient: Tensor) -> None:
        self.in_new_graph |= torch.is_grad_enabled()
