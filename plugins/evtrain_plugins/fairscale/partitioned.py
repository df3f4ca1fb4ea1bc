"""fairscale's OSS, which gives each whole parameter to one rank, and its ShardedDataParallel."""

from typing import Any

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import Tensor

from evtrain import Layout, Trainer
from evtrain.sharding import Idle, Shard, ShardedLayout, place, take_over


def copy_gradient(parameter: Tensor) -> None:
    """Autograd may give two parameters views of one gradient, and fairscale scales it in place."""
    if parameter.grad is not None:
        parameter.grad = parameter.grad.clone()


class _EvenOffsets(OSS):  # type: ignore[misc]
    """Its parameters lie end to end, and view_as_complex needs an even offset."""

    def _setup_flat_buffers(self) -> None:
        for ranks in self._per_device_params.values():
            for parameters in ranks:
                parameters.sort(key=lambda parameter: parameter.numel() % 2)
        super()._setup_flat_buffers()


class _Partitioned(ShardedLayout):
    """OSS chooses each parameter's owner, and broadcasts what the owner has computed."""

    def partition(self) -> dict[str, Shard]:
        members = [self.parameters[name] for name in self.assigned]
        trained = [name for name in self.assigned if self.parameters[name].requires_grad]
        self.require_dtype("fairscale", trained, {parameter.dtype for parameter in members})
        self.world.ensure_process_group()
        self.oss = _EvenOffsets(members, optim=Idle)
        self.after_partition()
        mine = {id(p) for group in self.oss.optim.param_groups for p in group["params"]}
        shards = Layout.shards(self)
        for name in self.assigned:
            shard = shards[name]
            shard.owner = id(shard.held) in mine
            if not shard.owner:
                shards[name] = shard = Shard.run(
                    shard.shape, 0, shard.weight.new_empty(0), None, False
                )
            # OSS broadcasts only what trains, so a frozen weight stays whole on every rank.
            if not self.parameters[name].requires_grad:
                whole = self.parameters[name].detach()
                shards[name] = Shard.run(shard.shape, 0, whole, shard.held, shard.owner)
        return shards

    def after_partition(self) -> None:
        """Build whatever moves the parameters again, before their places are noted."""

    def publish(self) -> None:
        self.adopt_edits()
        self.oss.step()

    def whole_weight(self, name: str) -> Tensor:
        return self.parameters[name].detach()


class OSSLayout(_Partitioned):
    """Gradients are whole on every rank, so those are the business of the `replicated` layout."""

    sharded = False

    def __init__(self, trainer: Trainer, replicated: Layout) -> None:
        take_over(trainer, "FairScale('oss')", stand_ins=True)
        super().__init__(trainer)
        self._replicated = replicated
        self.bind(self.partition())

    def reshard(self) -> dict[str, Shard]:
        self._replicated.refresh()
        return self.partition()

    def outdated(self) -> bool:
        self._replicated.note_outline()
        return self._replicated.outdated() or super().outdated()

    def finish_gradients(self) -> None:
        self._replicated.finish_gradients()
        self.compare_weights()

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._replicated.drop_gradients()

    gradients = Layout.gradients
    norm = Layout.norm
    read_gradient = Layout.read_gradient
    write_gradient = Layout.write_gradient


class ShardedDDPLayout(_Partitioned):
    """Each gradient is reduced to its parameter's owner, and dropped elsewhere.

    Left alone, ShardedDataParallel reduces gradients as they arrive. It would hang if the ranks
    used different parameters, and miss those that only earlier micro-batches used. So its
    reductions are started from here, in one order on every rank.
    """

    def __init__(self, trainer: Trainer) -> None:
        take_over(trainer, "FairScale('sddp')", stand_ins=True)
        list(place(trainer, broadcast=True))
        super().__init__(trainer)
        self.reducing = False
        self._hooks: list[Any] = []
        self.bind(self.partition())

    def reshard(self) -> dict[str, Shard]:
        return self.partition()

    def after_partition(self) -> None:
        # Without buckets, gradients can be None, as unused ones must be.
        self.module = ShardedDataParallel(
            self.model,
            self.oss,
            broadcast_buffers=False,
            sync_models_at_startup=False,
            reduce_buffer_size=0,
        )
        self.module.refresh_trainable()
        for hook in self._hooks + self.module._grad_hooks:
            hook.remove()
        self._reducers = dict(
            zip(self.module._trainable_params, self.module._manual_reduce, strict=True)
        )
        self._names = [name for name in self.names if self.parameters[name] in self._reducers]
        self._hooks = [p.register_post_accumulate_grad_hook(self._arrive) for p in self._reducers]
        self._arm()

    def finish_gradients(self) -> None:
        used = self.agree_usage()
        for name in reversed(self._waiting):
            parameter = self.parameters[name]
            if name in used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._reducers[parameter]()
        self.module._consume_work_handles()

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._arm()

    def _arm(self) -> None:
        self._waiting = list(self._names)
        self._arrived: set[Tensor] = set()
        self._copied: set[Tensor] = set()
        self.module._work_handles.clear()
        self.module._clear_counters()
        self.module._bucket_flush_callback_set = True  # the waiting is done in `finish_gradients`

    def _arrive(self, parameter: Tensor) -> None:
        if parameter not in self._copied:
            self._copied.add(parameter)
            copy_gradient(parameter)
        if self.reducing:
            self.stray_gradient |= parameter in self._arrived
            self._arrived.add(parameter)
            # Last layers first, which is how a backward pass usually meets them.
            while self._waiting and self.parameters[self._waiting[-1]] in self._arrived:
                self._reducers[self.parameters[self._waiting.pop()]]()
