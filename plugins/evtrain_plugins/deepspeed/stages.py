"""Where each ZeRO stage keeps weights and gradients, in the engine's private parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from evtrain import ConfigError, Layout, Trainer
from evtrain.concerns import Dtypes
from evtrain.sharding import (
    GatheringLayout,
    Shard,
    find_blocks,
    place,
    round_again_in_backward,
    take_over,
)
from evtrain_plugins.deepspeed.config import Config
from evtrain_plugins.deepspeed.engine import EngineLayout
from evtrain_plugins.deepspeed.large import LargeParameters
from evtrain_plugins.deepspeed.uneven import UnevenCalls

_NO_MODULE = -1


def layout_for(trainer: Trainer, config: Config, dtypes: Dtypes | None, name: str) -> EngineLayout:
    take_over(trainer, name, stand_ins=config.stage > 0)
    kind = (Unsharded, FlatPartitions, FlatPartitions, PartitionedParameters)[config.stage]
    return kind(trainer, config, dtypes, name)


class Unsharded(EngineLayout):
    """Stage 0: the engine only averages gradients."""

    sharded = False
    norm = Layout.norm
    read_gradient = Layout.read_gradient
    whole_weight = Layout.whole_weight


class FlatPartitions(EngineLayout):
    """Stages 1 and 2: the parameters lie end to end, and each rank has one stretch of them."""

    def locate(self) -> dict[str, Shard]:
        zero = self.engine.optimizer
        if not isinstance(zero, DeepSpeedZeroOptimizer):
            raise ConfigError(
                "Stage 1 with data_types.grad_accum_dtype is not supported. Use stage 2."
            )
        if not zero.partition_gradients:
            zero.reduce_gradients = partial(_with_every_gradient, zero, zero.reduce_gradients)
        (self._master,) = zero.single_partition_of_fp32_groups
        self._slice = zero.parallel_partitioned_bit16_groups[0][self.world.rank].detach()
        self._is_copy = zero.cpu_offload or self._slice.dtype != self._master.dtype
        if not self._is_copy:  # so the optimizer steps on the model's own memory, as in stage 3
            self._master.data = self._slice
        self._offsets: dict[str, int] = {}
        shards = Layout.shards(self)
        for name, shard in shards.items():
            if name not in self._members:
                shard.held = None
            elif (mapping := self.parameters[name]._hp_mapping) is None:  # type: ignore[attr-defined]
                shards[name] = self.stand_in(name, 0, self._master.detach()[:0])
            else:
                self._offsets[name] = mapping.hp_fragment_address.start
                size = mapping.hp_fragment_address.numel
                mapping.hp_fragment = weight = self._master.detach()[self._offsets[name] :][:size]
                shards[name] = self.stand_in(name, mapping.lp_fragment_address.start, weight)
        return shards

    def finish_gradients(self) -> None:
        zero = self.engine.optimizer
        self._pieces: dict[int, Tensor] = {}
        if zero.cpu_offload:
            zero._wait_for_offload_copies()
            self._pieces = {offset: self._master.grad[offset:] for offset in self._offsets.values()}
            # Or the engine would judge the gradients by what they were before any edit.
            zero.norm_for_param_grads, zero.local_overflow = {}, False
        else:
            offset = 0
            for piece in zero.averaged_gradients[0]:
                self._pieces[offset] = piece
                offset += piece.numel()
        super().finish_gradients()
        self._pieces = {}

    def reduced_gradient(self, name: str) -> Tensor:
        return self.as_master(name, self._pieces[self._offsets[name]])

    def drop_hidden_gradients(self) -> None:
        zero = self.engine.optimizer
        zero.micro_step_id = -1
        zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        zero.averaged_gradients[0] = zero.all_grad_tensors[0] = None
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero.params_already_reduced = [False] * len(zero.params_already_reduced)
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            zero._offload_accumulated_param_ids = set()
            zero._offload_partition_only_param_ids = set()
            zero._offload_unpublished_param_ids = set()

    def copies(self) -> list[tuple[Tensor, list[Tensor]]]:
        return [(self._slice, [self._master.detach()])] if self._is_copy else []

    def publish(self) -> None:
        self.adopt_edits()
        self.engine.optimizer.update_lp_params()
        self.note_weights()

    whole_weight = Layout.whole_weight


def _with_every_gradient(zero: Any, reduce: Callable[..., None], **options: Any) -> None:
    """Stage 1 reduces the gradients that exist, which need not be the same ones on every rank."""
    for parameter in zero.bit16_groups[0]:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    reduce(**options)


class PartitionedParameters(EngineLayout, GatheringLayout):
    """Stage 3: each rank has an equal slice of every parameter, the last ones padded."""

    def place_model(self, trainer: Trainer, deepspeed: Any) -> None:
        if self._config["zero_optimization"].get("memory_efficient_linear", True):
            self._linear = zero3_linear_wrap
        if self._dtypes.autocast:
            # The engine's own linear function saves the parameter, not a copy.
            spared = (torch.nn.Linear,) if self._linear is zero3_linear_wrap else ()
            round_again_in_backward(self.model, but=spared)
        early = [p for p in self.model.parameters() if hasattr(p, "ds_tensor")]
        if any(p.ds_tensor.dtype != p.dtype for p in early):
            raise ConfigError(
                f"The model was sharded in another dtype. Build it in init_context({self._dtype})."
            )
        for unit in place(trainer, find_blocks(self.model, untied=True)):
            deepspeed.zero.Init(module=unit, config_dict_or_path=self._config, dtype=self._dtype)
        self._large = LargeParameters(self, self._config["zero_optimization"])
        # Only the engine can gather quantised weights.
        self._uneven = UnevenCalls(self) if self._large.exact else None

    def locate(self) -> dict[str, Shard]:
        zero = self.engine.optimizer
        # The trainer has judged the norm, and the engine would take it again for nothing.
        zero._get_norm_groups = lambda: [torch.zeros((), device=self.device)]
        shards = {}
        for name in self.names:
            parameter: Any = self.parameters[name]
            width = parameter.partition_numel()
            start = min(self.world.rank * width, parameter.ds_numel)
            piece = parameter.ds_tensor
            if name in self._members:
                group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
                piece = zero.fp32_partitioned_groups_flat[group][offset:]
            size = min(width, parameter.ds_numel - start)
            shards[name] = self.stand_in(name, start, piece.detach()[:size])
        self._gather_small_parameters()
        small = set(map(id, zero.persistent_parameters))
        named = {name: self.parameters[name] for name in self.names}
        self._small = [name for name, p in named.items() if id(p) in small]
        self._large.follow({name: shards[name] for name, p in named.items() if id(p) not in small})
        # A module's own pre-hooks, such as weight_norm's, need its parameters in both passes, so
        # the engine's pre-hooks go first. Its hooks come in pairs, and the root's pair is the last.
        offload = zero.parameter_offload
        for handle in (*offload.backward_hooks[1:-2:2], *offload.forward_hooks[:-2:2]):
            handle.hooks_dict_ref().move_to_end(handle.id, last=False)
        if self._uneven is not None:
            self._uneven.follow(self.engine)
        return shards

    def copies(self) -> list[tuple[Tensor, list[Tensor]]]:
        """Only the small parameters stay gathered between passes, and so have copies."""
        pairs = []
        for name in self._small:
            parameter: Any = self.parameters[name]
            shard = self._shards[name]
            partition = parameter.ds_tensor.detach()[: len(shard.weight)]
            own = shard.cut(parameter.detach()) if parameter.numel() else partition.to(self.device)
            pairs.append((own, [shard.weight, partition]))
        return pairs

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        self._large.begin_forward()
        try:
            with self._small_parameters_kept():
                output = super().call(lambda model, batch: self.in_turns(fn, batch), batch)
        finally:
            if self._uneven is not None:
                self._uneven.release_all()
        for name in self._small:
            self.drift.note(name, self.parameters[name])
        if not torch.is_grad_enabled():
            self._large.end_forward()
        return output

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        self._large.end_forward()
        gathering = self.engine.optimizer.parameter_offload._DeepSpeedZeRoOffload__allgather_stream
        if gathering is not None:
            gathering.wait_stream(torch.get_device_module(self.device).current_stream())
        with self.differentiating(loss), self._small_parameters_kept():
            super().backward(loss, retain_graph)
        self._large.end_backward()

    def bind(self, shards: dict[str, Shard]) -> None:
        super().bind(shards)
        self._homes.clear()  # the engine gives a parameter new memory each time it gathers it

    def adopt_edits(self) -> None:
        super().adopt_edits()
        self._large.adopt_edits()
        self._large.refuse_lost_edits()

    @contextmanager
    def _small_parameters_kept(self) -> Iterator[None]:
        """Mark them as in use, or a pass would release them and lose any edit."""
        small = self.engine.optimizer.persistent_parameters
        for parameter in small:
            parameter.ds_active_sub_modules.add(_NO_MODULE)
        try:
            yield
        finally:
            for parameter in small:
                parameter.ds_active_sub_modules.discard(_NO_MODULE)

    def reduced_gradient(self, name: str) -> Tensor:
        zero = self.engine.optimizer
        return self.as_master(
            name, zero._get_fp32_grad_state_partition(self.parameters[name], False)[0]
        )

    def drop_hidden_gradients(self) -> None:
        zero = self.engine.optimizer
        zero._overflow_clean_up(zero.loss_scale)
        for bucket in zero.ipg_buckets.values():
            bucket.clear_params()
        zero.params_already_reduced = dict.fromkeys(zero.params_already_reduced, False)
        if self._mid_pass:
            EngineLayout.adopt_edits(self)
            self._large.adopt_edits()
            zero._partition_all_parameters()
            self.unpublished = self.world.size > 1  # other ranks may be gone
            if not self.unpublished:
                self._gather_small_parameters()
            self.note_weights()

    def publish(self) -> None:
        zero = self.engine.optimizer
        self.adopt_edits()
        # Small parameters stay gathered between steps, and would keep their old values.
        zero._partition_all_parameters()
        for group in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        zero.invalidate_secondary_tensor()
        self._gather_small_parameters()
        self.note_weights()
        self._finish_writing()

    def step(self) -> None:
        super().step()
        self._finish_writing()

    def _finish_writing(self) -> None:
        """The engine gathers on a stream of its own, which does not wait for new weights."""
        torch.get_device_module(self.device).synchronize()

    def _gather_small_parameters(self) -> None:
        """As the engine does after each step. Handlers can then read and change them."""
        if small := self.engine.optimizer.persistent_parameters:
            small[0].all_gather(small)
