"""The adapter to torch's `fully_shard`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor import Shard as Rows

from evtrain import ConfigError, Trainer
from evtrain.concerns import Dtypes
from evtrain.sharding import (
    MODEL_DIMENSION,
    Copies,
    DataWatch,
    GatheringLayout,
    Objective,
    Selector,
    Shard,
    containers_hidden,
    find_blocks,
    place,
    require_runnable,
    require_runnable_divided,
    round_again_in_backward,
    shard_of,
    take_over,
)
from evtrain.torch_internals import (
    foreach_copy_,
    forget_forward_order,
    has_gradient_hooks,
    local,
)
from evtrain_plugins.fsdp.mixed import NarrowGathers

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REMEDY = "choose other units with FSDP(blocks=...), or use DDP()."
# By the words in torch's error.
_FAULTS = {
    "DTensor": "uses a parameter outside its block's forward pass, where FSDP holds only a shard "
    f"of it. Call the block itself, {_REMEDY}",
    "RegisterPostBackward": "changes a block's input in place, which FSDP cannot differentiate. "
    f"Work on a copy, as with inplace=False, {_REMEDY}",
}


def _mesh_for(trainer: Trainer, shard_size: int) -> DeviceMesh:
    trainer.world.ensure_process_group()
    sizes = {"replicate": trainer.mesh.data_size // shard_size, "shard": shard_size}
    if trainer.mesh.model_size > 1:
        sizes[MODEL_DIMENSION] = trainer.mesh.model_size
    return _device_mesh(dist.group.WORLD, trainer.device.type, **sizes)


@cache
def _device_mesh(job: object, device_type: str, **sizes: int) -> DeviceMesh:
    """Trainers of one job share it, since its process groups and their threads are never freed."""
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _refuse_tensor_hooks(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if has_gradient_hooks(parameter):
            raise ConfigError(
                f"{name} has a gradient hook, which FSDP would lose as it replaces the parameter. "
                "Edit the gradient in a pre_optimizer_step listener, or use another backend."
            )


class FSDPLayout(GatheringLayout):
    """Parameters are DTensors, split by rows, so optimizers that need shapes still work."""

    lockstep = "FSDP"

    def __init__(
        self,
        trainer: Trainer,
        selector: Selector,
        *,
        shard_size: int | None,
        reshard_after_forward: bool,
        offload: bool,
        gather_float32: bool,
    ) -> None:
        blocks = find_blocks(trainer.model, selector, untied=True)
        _refuse_tensor_hooks(trainer.model)
        self._shard_size = shard_size or trainer.mesh.data_size
        mesh = _mesh_for(trainer, self._shard_size)
        devices = mesh[MODEL_DIMENSION] if trainer.mesh.model_size > 1 else None
        sharded = partial(distribute_tensor, device_mesh=mesh["shard"], placements=[Rows(0)])
        require_runnable(trainer, "FSDP", sharded)
        if devices is not None:
            require_runnable_divided(trainer, devices)
        take_over(trainer, "FSDP", divided=True)
        super().__init__(trainer)
        self._copies = Copies(self.mesh, self.device)
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self._awaiting_backward = False
        # During a backward pass: the gathered parameters of the blocks that it has called again.
        self._recomputed: set[Tensor] | None = None
        autocast = (trainer.declared(Dtypes) or Dtypes()).autocast
        if autocast and gather_float32:
            round_again_in_backward(self.model)
        self._narrowing = None
        if autocast and not gather_float32:
            self._narrowing = NarrowGathers(self, autocast)

        # torch averages the replicas during each backward pass. Its way of putting that off loses
        # or mixes up gradients when a window's micro-batches use different parameters.
        is_replicated = mesh["replicate"].size() > 1
        each_pass = is_replicated and trainer.accumulate == 1
        self._replicas = mesh.get_group("replicate") if is_replicated and not each_pass else None
        on_cpu = CPUOffloadPolicy(pin_memory=self.device.type != "cpu")
        options: dict[str, Any] = {
            "mesh": mesh["replicate", "shard"] if each_pass else mesh["shard"],
            "offload_policy": on_cpu if offload else OffloadPolicy(),
        }
        self.root = Objective(self.model)
        for unit in place(trainer, blocks, broadcast=True, devices=devices):
            self.parameters.update(self.named_parameters() if devices is not None else ())
            if unit is self.model:
                self._shard(self.root, **options)
            else:
                self._shard(unit, reshard_after_forward=reshard_after_forward, **options)
        self._units = [module for module in self.root.modules() if isinstance(module, FSDPModule)]
        self._add_hooks(blocks, reshard_after_forward)
        self.track()
        self.bind(self.reshard())
        self._weights_watch, self._gradients_watch = DataWatch(self.parameters), DataWatch({})

    def _shard(self, unit: nn.Module, **options: Any) -> None:
        for parameter in unit.parameters():
            if not parameter.ndim:  # fully_shard needs a row to split
                parameter.data = parameter.data.reshape(1)
            elif not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            if not parameter.numel():  # it has nothing to learn, and reducing it would fail
                parameter.requires_grad_(False)
        names = self.keep_forward_edits(unit).slots
        trained = [name for name in names if self.parameters[name].requires_grad]
        self.require_dtype("FSDP", trained, _FLOATS)
        with containers_hidden(unit):
            fully_shard(unit, **options)
        for name in names:
            # torch has replaced it, but the optimizer and the user's own lists still hold it.
            whole = local(self.parameters[name])
            whole.data = whole.new_empty(0)

    def _add_hooks(self, blocks: list[Any], reshards: bool) -> None:
        for block in blocks:
            block.register_forward_pre_hook(self._note_recomputation)
            self.take_turns(block, block.unshard, block.reshard if reshards else lambda: None)
        if self._narrowing is not None:
            self._narrowing.add_hooks()
        for gathered in self.gathered_units[:-1]:  # the last is the root
            gathered.catch_direct_calls()
        self.turns.on_rejoin = self._rejoin

    def reshard(self) -> dict[str, Shard]:
        shards = {}
        replica, position = divmod(self.mesh.data_rank, self._shard_size)
        for name in self.names:
            parameter = self.parameters[name]
            held = parameter if name in self.assigned else None
            shard = shard_of(parameter, held, self.mesh, position, self._shard_size)
            shard.shape, shard.owner = self._shapes[name], shard.owner and not replica
            shards[name] = shard
        self._copies.note({name: self.parameters[name] for name in self.names})
        return shards

    def refresh(self) -> None:
        super().refresh()
        if self._narrowing is not None:
            self._narrowing.apply()  # a thawed unit needs its dtype of reduction

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        if self._narrowing is not None and not self._awaiting_backward:
            fn = self._narrowing.before_pass(fn)
        self._awaiting_backward |= torch.is_grad_enabled()
        # A torch.autograd.grad in `fn` would shard the root's parameters before `fn` is done.
        self._keep_whole([self.root], True)
        try:
            return self.root(partial(self.in_turns, fn, batch))
        except RuntimeError as error:
            for words, fault in _FAULTS.items():
                if words in str(error):
                    raise ConfigError(f"{self.layer_of(error)[0]} {fault}") from error
            if self._narrowing is not None and "type" in str(error):
                error.add_note(
                    "evtrain: FSDP gathers linear and convolution layers' weights in 16 bits. To "
                    "use one in float32 outside its layer, pass FSDP(gather_float32=True)."
                )
            raise
        finally:
            self._keep_whole([self.root], False)
            if not torch.is_grad_enabled():
                # Only a backward pass would do it, and the copies would go stale.
                self.publish()
                if not self._awaiting_backward:  # or it would grow with every evaluation
                    forget_forward_order(self._units)

    def _rejoin(self, uneven: bool) -> None:
        if uneven:
            forget_forward_order(self._units)

    def backward(self, run: Callable[[], Any]) -> None:
        """Under reentrant checkpointing, torch leaves a block's second call unreduced."""
        for unit in self.gathered_units:
            if unit.is_in_model():  # so handlers could change it since the forward pass
                unit.write_back()
        self._finish_writing()
        recomputed: set[Tensor] = set()
        self._recomputed = recomputed
        needed: list[Any] = [unit.module for unit in self.gathered_units if unit.in_new_graph]
        for module in needed:
            module.unshard()
        self._keep_whole(needed, True)
        try:
            run()
        finally:
            self._recomputed = None
            self._keep_whole(needed, False)
            for unit in self.gathered_units:
                unit.in_new_graph = False
        if needed or any(parameter.grad is not None for parameter in recomputed):
            # Any backward pass through the root ends by reducing what is left in every block.
            self.root(torch.zeros((), device=self.device, requires_grad=True).clone).backward()

    def _finish_writing(self) -> None:
        """torch reads shards on its own stream, which waits for writes only before a forward."""
        device = torch.get_device_module(self.device)
        try:  # the private names only save a wait on the host
            gathering = self._units[0]._get_fsdp_state()._comm_ctx.all_gather_copy_in_stream
        except AttributeError:
            device.synchronize()
        else:
            gathering.wait_stream(device.current_stream())

    def _keep_whole(self, units: list[Any], keep: bool) -> None:
        for unit in units:
            unit.set_reshard_after_backward(not keep, recurse=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_recomputation(self, block: nn.Module, inputs: Any) -> None:
        if self._recomputed is not None:
            self._recomputed.update(p for p in block.parameters() if not isinstance(p, DTensor))

    def adopt_edits(self) -> None:
        self._weights_watch.check()
        self.adopt_gradient_edits()

    def adopt_gradient_edits(self) -> None:
        self._gradients_watch.check()

    def finish_gradients(self) -> None:
        self._awaiting_backward = False
        super().finish_gradients()
        if self._replicas is not None:
            self._average_replicas(self._replicas)
        self._copies.equalize(self.parameters)
        gradients = {f"{name}.grad": p.grad for name, p in self.parameters.items()}
        self._gradients_watch = DataWatch({k: g for k, g in gradients.items() if g is not None})

    def _average_replicas(self, group: dist.ProcessGroup) -> None:
        """One unit at a time, so that the copy stays small."""
        for unit in self.gathered_units:
            gradients = (self.parameters[name].grad for name in unit.slots)
            pieces = [local(each).detach().view(-1) for each in gradients if each is not None]
            if sum(sizes := [len(piece) for piece in pieces]):
                flat = torch.cat(pieces).to(self.device).div_(group.size())
                dist.all_reduce(flat, group=group)
                foreach_copy_(pieces, flat.to(pieces[0].device).split(sizes))

    def drop_gradients(self) -> None:
        if self._awaiting_backward:
            self._awaiting_backward = False
            # From torch 2.13, this also recovers from an error in the middle of a pass.
            getattr(self.root, "reset_iter_state", self.publish)()
        super().drop_gradients()
        self._gradients_watch = DataWatch({})

    def has_other_parameters(self) -> bool:
        if self._awaiting_backward:  # gathered parameters stand in the place of the shards
            self.publish()
        return super().has_other_parameters()

    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()
