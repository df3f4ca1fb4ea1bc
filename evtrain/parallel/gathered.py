"""Units that compute with gathered copies of their parameters, which a forward pass may change."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.batches import map_tensors
from evtrain.parallel.drift import Drift, is_plain
from evtrain.parallel.layout import Shard
from evtrain.torch_internals import foreach_copy_, is_view


class Gathered:
    """Writes this rank's pieces of a unit's whole parameters back to their shards.

    A change through `.data` leaves no mark, and comparing costs more than copying, so it always
    copies. The backend must gather a parameter into the same storage each time, in its own dtype.
    """

    def __init__(
        self,
        unit: nn.Module,
        slots: Mapping[str, tuple[nn.Module, str]],
        shard_of: Callable[[str], Shard],
        drift: Drift,
    ) -> None:
        self.module, self.slots, self._shard_of, self._drift = unit, slots, shard_of, drift
        # By name: the whole parameter, and the memory that the backend gathers it into.
        self._homes: dict[str, tuple[Tensor, Tensor]] = {}
        self._pieces: list[Tensor] = []
        self._weights: list[Tensor] = []
        # Set by a backward pass with create_graph, whose graph has no hooks to gather the unit.
        self.in_new_graph = False
        self._entered = False
        unit.register_forward_pre_hook(torch.compiler.disable(self._enter), prepend=True)
        unit.register_forward_hook(torch.compiler.disable(self._leave))

    def is_in_model(self) -> bool:
        """Whether the modules hold the very tensors that their forward pass had."""
        return all(getattr(*self.slots[name]) is whole for name, (whole, _) in self._homes.items())

    def catch_direct_calls(self) -> None:
        """`unit.forward(x)` skips the hooks that gather the parameters, so it becomes `unit(x)`."""
        forward = self.module.forward

        @wraps(forward)
        def gather_first(*args: Any, **kwargs: Any) -> Any:
            hooked = torch.compiler.is_compiling() or self._entered
            return (forward if hooked else self.module)(*args, **kwargs)

        self.module.forward = gather_first

    def write_back(self) -> None:
        """Call it only while the parameters are whole."""
        for name, (whole, home) in self._homes.items():
            if not whole.is_set_to(home):
                whole.data = home.copy_(whole.data.clone())
            self._drift.note(name, home)
        if self._pieces:
            foreach_copy_(self._weights, self._pieces)

    def _enter(self, unit: nn.Module, inputs: Any) -> None:
        self._entered = True
        if not self._homes:
            for name, slot in self.slots.items():
                whole, shard = getattr(*slot), self._shard_of(name)
                if not is_plain(whole):
                    continue
                # Through `.data`, so that autograd does not take the copying for a change.
                self._homes[name] = whole, whole.data
                self._pieces.append(shard.cut(whole.data))
                self._weights.append(shard.weight.data)
        for whole, home in self._homes.values():
            if not whole.is_set_to(home):  # it was assigned again while the unit was recomputed
                whole.data = home

    def _leave(self, unit: nn.Module, inputs: Any, output: Any) -> Any:
        self._entered = False
        self.write_back()
        # The backend gathers again from a hook on each output, and a view that is changed in
        # place loses its hooks.
        tensors: list[Tensor] = []
        map_tensors(tensors.append, output)
        copies = {t: t.clone() for t in tensors if t.requires_grad and is_view(t)}
        for tensor in (copies.get(t, t) for t in tensors):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._note_backward)
        return map_tensors(lambda t: copies.get(t, t), output) if copies else None

    def _note_backward(self, gradient: Tensor) -> None:
        self.in_new_graph |= torch.is_grad_enabled()
