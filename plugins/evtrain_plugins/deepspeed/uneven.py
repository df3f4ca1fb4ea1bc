"""ZeRO-3 without gradients, where each rank may call the model in its own way.

The engine fetches ahead by a trace of the last pass, which must be the same on all ranks. So its
hooks never see these calls, and the parameters are gathered here, a block at a time.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import z3_leaf_module
from torch import Tensor, nn

from evtrain.sharding import (
    GatheringLayout,
    find_blocks,
    gather_pieces,
    outside_inference_mode,
)
from evtrain.toolkit import tensors_of
from evtrain_plugins.deepspeed.aliases import alias_inputs, alias_outputs

_IN_USE = -2  # in place of a module's number, among those that keep a parameter whole


class UnevenCalls:
    """Stands in for the engine's hooks whenever `turns` lets a rank go its own way."""

    def __init__(self, layout: GatheringLayout) -> None:
        self._layout, self._turns = layout, layout.turns
        self._units: dict[Any, tuple[int, list[Any]]] = {}
        # What each module that is running has gathered, and what stays until the ranks rejoin.
        self._calls: list[list[Any]] = []
        self._kept: list[Any] = []
        self._turns.on_rejoin = lambda uneven: self._release_kept()
        for parameter in layout.model.parameters():
            own: Any = parameter
            own.all_gather = partial(self._on_demand, parameter, own.all_gather)

    def follow(self, engine: Any) -> None:
        """Take over the hooks of a new engine."""
        offload, model = engine.optimizer.parameter_offload, self._layout.model
        self._root, self._in_flight = engine.module, engine.module.ds_inflight_param_registry
        blocks, small = set(find_blocks(model, untied=True)), set(offload.persistent_parameters)
        inside = {module for block in blocks for module in block.modules()} - blocks
        self._holders = {m for m in model.modules() if any(True for _ in m.parameters())} - inside
        for module in model.modules():
            members = module.parameters(recurse=module in blocks or z3_leaf_module(module))
            self._add(module, [p for p in members if p not in small])
        for parameter in model.parameters():
            self._add(parameter, [parameter])
        # The hooks come in pairs: one for a module's inputs, and one for its output.
        for handles, instead, adapter in (
            (offload.forward_hooks[0::2], self._enter, operator.call),
            (offload.forward_hooks[1::2], self._leave, operator.call),
            (offload.backward_hooks[0::2], None, alias_outputs),
            (offload.backward_hooks[1::2], None, alias_inputs),
        ):
            for handle in handles:
                hooks = handle.hooks_dict_ref()
                hooks[handle.id] = self._guarded(partial(adapter, hooks[handle.id]), instead)

    def release_all(self) -> None:
        """An error may have left some parameters whole. It runs no collective."""
        while self._calls:
            self._release(self._calls.pop())
        self._release_kept()

    def _add(self, key: Any, parameters: list[Any]) -> None:
        if members := [parameter for parameter in parameters if parameter.ds_numel]:
            self._units[key] = self._turns.add(partial(self._gather, members)), members

    def _guarded(self, hook: Any, instead: Callable[..., None] | None) -> Any:
        is_first = instead == self._enter

        def guarded(module: nn.Module, *arguments: Any) -> Any:
            if module is not self._root:
                if self._turns.is_free():
                    return instead and instead(module, *arguments)
                if is_first:
                    self._turns.keep_in_step(module if module in self._holders else None)
            return hook(module, *arguments)

        return torch.compiler.disable(guarded)

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if not self._calls:  # one that is read outside its own module would be found empty
            self._await_fetched(list(self._in_flight))
        self._calls.append(self._take(module))
        for parameter in self._calls[-1]:
            parameter.ds_active_sub_modules.add(_IN_USE)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if gathered := self._calls.pop():
            returned = tensors_of(output)  # a module may hand its bias to its caller
            self._kept += set(gathered).intersection(returned)
            self._release(gathered, but=self._kept)

    def _on_demand(
        self, parameter: Any, gather: Any, param_list: Any = None, *args: Any, **options: Any
    ) -> Any:
        """The engine gathers a parameter that is read outside its own module."""
        if not self._turns.is_free():
            self._turns.keep_in_step(None)
            return gather(param_list, *args, **options)
        if param_list is None and parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
            # It has noted the parameter for later passes, which the other ranks may not have.
            parameter_offload.FWD_MODULE_STACK[-1]._external_params.pop(id(parameter), None)
        for each in param_list or [parameter]:
            self._kept += self._take(each)
        return None

    @outside_inference_mode()
    def _take(self, key: Any) -> list[Any]:
        """Make a unit's parameters whole, and return those that were not."""
        unit, members = self._units.get(key, (0, []))
        self._await_fetched(members)
        absent = {p: None for p in members if p.ds_status == ZeroParamStatus.NOT_AVAILABLE}
        if absent:
            self._turns.take(unit)
            for parameter, flat in zip(members, self._gather(members), strict=True):
                if parameter in absent:
                    parameter.data = flat[: parameter.ds_numel].view(parameter.ds_shape)
                    parameter.ds_status = ZeroParamStatus.AVAILABLE
        return list(absent)

    @outside_inference_mode()
    def _await_fetched(self, parameters: Sequence[Any]) -> None:
        """The engine fetches ahead what a training pass would need next."""
        for parameter in parameters:
            if parameter.ds_status == ZeroParamStatus.INFLIGHT:
                self._in_flight[parameter].wait()

    def _gather(self, members: Sequence[Any]) -> list[Tensor]:
        layout = self._layout
        return gather_pieces([each.ds_tensor for each in members], layout.world, layout.device)

    def _release_kept(self) -> None:
        kept, self._kept = self._kept, []
        self._release(kept)

    @outside_inference_mode()
    def _release(self, parameters: list[Any], but: Sequence[Any] = ()) -> None:
        staying = set(but)
        for parameter in parameters:
            parameter.ds_active_sub_modules.discard(_IN_USE)
            if not parameter.ds_active_sub_modules and parameter not in staying:
                parameter.partition()
