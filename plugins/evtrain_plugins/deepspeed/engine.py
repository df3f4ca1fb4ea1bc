"""The adapter to a DeepSpeed engine: every use of its private parts is here.

The engine reduces gradients and spreads weights, around an idle optimizer. The user's optimizers
step on each parameter's own run of the engine's flat master copy. So groups, step counts and
unused parameters mean what they do on one process, which they would not on the flat tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pydantic
import torch
import torch.nn.functional as F
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor, nn

from evtrain import ConfigError, Layout, Trainer
from evtrain.casting import under_autocast
from evtrain.concerns import Dtypes
from evtrain.layout import Shard
from evtrain.sharding import Idle, Objective, ShardedLayout, find_blocks, place, take_over
from evtrain_plugins.deepspeed import library
from evtrain_plugins.deepspeed.config import Config


def layout_for(
    trainer: Trainer, config: Config, dtypes: Dtypes | None, name: str
) -> "EngineLayout":
    take_over(trainer, name, stand_ins=config.stage > 0)
    kind = (Unsharded, FlatPartitions, FlatPartitions, PartitionedParameters)[config.stage]
    return kind(trainer, config, dtypes, name)


class EngineLayout(ShardedLayout):
    """What the stages have in common."""

    def __init__(self, trainer: Trainer, config: Config, dtypes: Dtypes | None, name: str) -> None:
        super().__init__(trainer)
        self.lockstep = name if config.stage > 1 else None
        self._dtypes = dtypes or Dtypes()
        self._linear = F.linear
        self._dirty = self._mid_pass = False
        self._engines_arrivals = 0
        self._members: set[str] = set()
        entries = sum(getattr(p, "ds_numel", p.numel()) for p in self.model.parameters())
        self._config = config.for_engine(dtypes, trainer.accumulate, entries)
        self._dtype = config.engine_dtype(dtypes)
        trained = {self.parameters[name].dtype for name in self._trainable()}
        if config.stage and trained != {self._dtype}:
            raise ConfigError(
                f"{name} trains parameters in {self._dtype}, and the model has {trained}. Add the "
                "Precision pack that you mean."
            )
        try:
            with library.loaded(self.device) as deepspeed:
                self.place_model(trainer, deepspeed)
            self.bind(self._start())
        except (pydantic.ValidationError, DeepSpeedConfigError, AssertionError) as error:
            raise ConfigError(f"{config} is not valid: {error}") from None

    def place_model(self, trainer: Trainer, deepspeed: Any) -> None:
        list(place(trainer, broadcast=True))

    def locate(self) -> dict[str, Shard]:
        """This rank's shards in the new engine."""
        return Layout.shards(self)

    def reshard(self) -> dict[str, Shard]:
        # An engine can leave a parameter alone, but cannot take a new one in.
        if self._trainable() <= self._members:
            return self.shards()
        self.engine.destroy()
        return self._start()

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        # On CUDA the engine turns off an autocast that is outside it.
        work = partial(under_autocast, partial(fn, self.model, batch), self._dtypes, self.device)
        return self.checked(self.engine(work))

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self._dirty = self._mid_pass = True
        self.engine.set_gradient_accumulation_boundary(last)
        with library.linear_as(self._linear):
            yield

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        before = self.arrivals()
        self.engine.backward(loss, retain_graph=retain_graph, scale_wrt_gas=False)
        self._engines_arrivals += self.arrivals() - before
        self._mid_pass = False

    def agree_usage(self) -> set[str]:
        self.stray_gradient = self.arrivals() != self._engines_arrivals
        return super().agree_usage()

    def step_shards(self, step: Callable[[], Any]) -> None:
        """Wrappers of the step work on the model's own tensors, and the optimizer on copies."""
        if not self.exposing:
            step()
            return
        self.collect_gradients()
        self.adopt_edits()
        step()
        self.publish()
        self.expose_gradients()

    def step(self) -> None:
        """After the optimizers: the engine spreads the new weights, and clears its gradients."""
        if self.exposing:
            self.adopt_edits()
        ShardedLayout.drop_gradients(self)
        self.engine.step()
        self._dirty = False

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._engines_arrivals = 0
        if self._dirty:
            self._dirty = False
            self.drop_hidden_gradients()

    def drop_hidden_gradients(self) -> None:
        """What the engine does on an overflow, less the collectives."""

    def take_edit(self, name: str, piece: Tensor) -> None:
        """Bring into the master copy those entries of the model's own weight that were changed."""
        master = self.shards()[name].weight
        piece = piece.to(master.device)
        master.copy_(torch.where(piece != master.to(piece.dtype), piece, master))

    def stand_in(self, name: str, start: int, weight: Tensor) -> Shard:
        parameter = self.parameters[name]
        shape = torch.Size(getattr(parameter, "ds_shape", parameter.shape))
        held = nn.Parameter(weight) if name in self._members and weight.numel() else None
        return Shard(shape, start, weight, held)

    def as_master(self, name: str, gradient: Tensor) -> Tensor:
        """Unscaled, and in the master copy's dtype. In float32 it is the engine's own memory."""
        weight = self.shards()[name].weight
        gradient = gradient.reshape(-1)[: weight.numel()].to(weight)
        scale = self.engine.optimizer.loss_scale
        return gradient if scale == 1 else gradient / scale

    def _trainable(self) -> set[str]:
        return {name for name in self.assigned if self.parameters[name].requires_grad}

    def _start(self) -> dict[str, Shard]:
        # A parameter that was trained once stays a member, and so keeps its optimizer state.
        self._members |= self._trainable()
        members = [p for name, p in self.parameters.items() if name in self._members]
        flags = {parameter: parameter.requires_grad for parameter in self.model.parameters()}
        self.model.requires_grad_(False)
        try:
            for parameter in members:
                parameter.requires_grad_(True)
            with library.loaded(self.device) as deepspeed:
                self.engine = deepspeed.initialize(
                    model=Objective(self.model), optimizer=Idle(members), config=self._config
                )[0]
        finally:
            for parameter, flag in flags.items():
                parameter.requires_grad_(flag)
        # The verdict is the trainer's. The engine's buffers also hold other phases' gradients,
        # and those from before an edit, and an overflow there would skip the spreading of weights.
        self.engine.optimizer.check_overflow = lambda partition_gradients=True: None
        # This hook divides by the accumulation steps if the engine's own output is differentiated,
        # whatever `scale_wrt_gas` says. Each loss has its share of the window already.
        self.engine._backward_prologue_per_tensor = lambda gradient: gradient
        return self.locate()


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

    def adopt_edits(self) -> None:
        super().adopt_edits()
        for name in self._offsets:
            self.take_edit(name, self.shards()[name].cut(self.parameters[name].detach()))

    def publish(self) -> None:
        self.engine.optimizer.update_lp_params()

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

    def adopt_edits(self) -> None:
        for name, shard in self.shards().items():
            parameter: Any = self.parameters[name]
            edited, self._versions[name] = (
                parameter._version != self._versions[name],
                parameter._version,
            )
            if parameter.numel():  # a small one, which stays gathered
                piece = shard.cut(parameter.detach())
                self.take_edit(name, piece)
                parameter.ds_tensor[: len(piece)].copy_(piece)
            elif edited and parameter.ds_numel:
                raise ConfigError(
                    f"{name} was changed in place, but under {self.lockstep} it is empty between "
                    "passes. Change trainer.layout.shards()[name].weight, and call publish()."
                )

    def expose_gradients(self) -> None:
        self._gather_small_parameters()  # which the backward pass has let go of
        super().expose_gradients()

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
