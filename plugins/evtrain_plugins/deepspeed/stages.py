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
from evtrain.layout import Shard
from evtrain.sharding import find_blocks, place, take_over
from evtrain_plugins.deepspeed.config import Config
from evtrain_plugins.deepspeed.engine import EngineLayout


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
        self._offsets: dict[str, int] = {}
        shards = Layout.shards(self)
        for name, shard in shards.items():
            if name not in self._members:
                shard.held = None
            elif (mapping := self.parameters[name]._hp_mapping) is None:  # type: ignore[attr-defined]
                shards[name] = self.stand_in(name, 0, self._master.detach()[:0])
            else:
                self._offsets[name] = mapping.hp_fragment_address.start
                shards[name] = self.stand_in(
                    name, mapping.lp_fragment_address.start, mapping.hp_fragment.detach()
                )
        return shards

    def finish_gradients(self, late: bool) -> None:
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
        super().finish_gradients(late)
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

    def own_pieces(self) -> dict[str, Tensor]:
        shards = self.shards()
        return {name: shards[name].cut(self.parameters[name].detach()) for name in self._offsets}

    def adopt_edits(self) -> None:
        super().adopt_edits()
        self.take_edits()

    def publish(self) -> None:
        self.engine.optimizer.update_lp_params()
        self.note_weights()

    whole_weight = Layout.whole_weight


def _with_every_gradient(zero: Any, reduce: Callable[..., None], **options: Any) -> None:
    """Stage 1 reduces the gradients that exist, which need not be the same ones on every rank."""
    for parameter in zero.bit16_groups[0]:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    reduce(**options)


class PartitionedParameters(EngineLayout):
    """Stage 3: each rank has an equal slice of every parameter, the last ones padded."""

    def place_model(self, trainer: Trainer, deepspeed: Any) -> None:
        if self._config["zero_optimization"].get("memory_efficient_linear", True):
            self._linear = zero3_linear_wrap
        self.watch_calls(
            [m for m in self.model.modules() if any(True for _ in m.parameters(False))]
        )
        early = [p for p in self.model.parameters() if hasattr(p, "ds_tensor")]
        if any(p.ds_tensor.dtype != p.dtype for p in early):
            raise ConfigError(
                f"The model was sharded in another dtype. Build it in init_context({self._dtype})."
            )
        for unit in place(trainer, find_blocks(self.model, untied=True)):
            deepspeed.zero.Init(module=unit, config_dict_or_path=self._config, dtype=self._dtype)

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
        self._versions = {name: self.parameters[name]._version for name in self.names}
        return shards

    def own_pieces(self) -> dict[str, Tensor]:
        """Those of the small parameters, which stay gathered."""
        whole = {name: self.parameters[name].detach() for name in self.names}
        return {name: self.shards()[name].cut(p) for name, p in whole.items() if p.numel()}

    def expect_edits(self, expected: bool) -> None:
        if expected:
            self._gather_small_parameters()
        super().expect_edits(expected)

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        with self._edits_kept():
            return super().call(fn, batch)

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        with self._edits_kept():
            super().backward(loss, retain_graph)

    def adopt_edits(self) -> None:
        self.take_edits()
        for name, shard in self.shards().items():
            parameter: Any = self.parameters[name]
            before, self._versions[name] = self._versions[name], parameter._version
            if parameter.numel():
                parameter.ds_tensor[: len(shard.weight)].copy_(shard.weight)
            elif parameter._version != before and parameter.ds_numel:
                raise ConfigError(
                    f"{name} was changed in place, but under {self.lockstep} it is empty between "
                    "passes. Change trainer.layout.shards()[name].weight, and call publish()."
                )

    @contextmanager
    def _edits_kept(self) -> Iterator[None]:
        """A pass may let go of the small parameters, and of any edit with them."""
        if self.expects_edits:
            self.adopt_edits()
        yield
        self.expect_edits(self.expects_edits)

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
            zero._partition_all_parameters()

    def publish(self) -> None:
        zero = self.engine.optimizer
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
