"""Fully sharded data parallelism, on torch's `fully_shard`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor import Shard as Rows

from evtrain import ConfigError, Layout, Trainer, replace, wrap
from evtrain.concerns import Dtypes, Sharding
from evtrain.errors import require_count
from evtrain.events import BackwardEvent, PrepareEvent
from evtrain.sharding import (
    MODEL_DIMENSION,
    Copies,
    DataWatch,
    GatheringLayout,
    Narrowing,
    Objective,
    Selector,
    Shard,
    ShardingPack,
    find_blocks,
    on_meta,
    place,
    require_runnable,
    require_runnable_divided,
    shard_of,
    take_over,
)
from evtrain.torch_internals import (
    foreach_copy_,
    forget_forward_order,
    has_gradient_hooks,
    local,
    set_gathering_policies,
)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# An older torch reduces a unit's gradients only if they all have one dtype.
_MIXES_GRADIENTS = hasattr(MixedPrecisionPolicy, "param_dtype_override_fn")
_REMEDY = "choose other units with FSDP(blocks=...), or use DDP()."
# By the words in torch's error.
_FAULTS = {
    "DTensor": "uses a parameter outside its block's forward pass, where FSDP holds only a shard "
    f"of it. Call the block itself, {_REMEDY}",
    "RegisterPostBackward": "changes a block's input in place, which FSDP cannot differentiate. "
    f"Work on a copy, as with inplace=False, {_REMEDY}",
}


class FSDP(ShardingPack):
    """Each rank holds a slice of every parameter, gradient and optimizer state.

    Args:
        blocks: Classes, or a test of a module, for the units that are gathered one at a time.
            By default the model's repeated blocks.
        shard_size: Shard within groups of this many ranks, such as one machine's, and replicate
            across the groups.
        reshard_after_forward: False keeps each block whole until its backward pass.
        offload: Keep shards and optimizer state in CPU memory.
        gather_float32: Under mixed precision, gather even the weights that autocast rounds in
            float32. That takes more memory and traffic.
    """

    def __init__(
        self,
        blocks: Selector = None,
        *,
        shard_size: int | None = None,
        reshard_after_forward: bool = True,
        offload: bool = False,
        gather_float32: bool = False,
    ) -> None:
        if shard_size is not None:
            require_count("FSDP's shard_size", shard_size)
        self.blocks, self.shard_size, self.gather_float32 = blocks, shard_size, gather_float32
        self.reshard_after_forward, self.offload = reshard_after_forward, offload

    def declarations(self) -> list[object]:
        return [Sharding("FSDP")]

    def init_context(self) -> AbstractContextManager[None]:
        """Modules built inside take no memory until they are initialised, block by block."""
        return on_meta()

    def setup(self, trainer: Trainer) -> None:
        if trainer.mesh.data_size % (self.shard_size or 1):
            raise ConfigError(
                f"FSDP's shard_size={self.shard_size} does not divide the {trainer.mesh.data_size} "
                "ranks that hold different batches into equal groups. Choose one that does."
            )

    @replace("prepare")
    def shard(self, event: PrepareEvent) -> Layout:
        self._layout = FSDPLayout(event.trainer, self)
        return self._layout

    @wrap("backward", fillers=True)
    def finish_backward(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        with self._layout.differentiating(event.loss):
            self._layout.backward(proceed)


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

    def __init__(self, trainer: Trainer, settings: FSDP) -> None:
        blocks = find_blocks(trainer.model, settings.blocks, untied=True)
        _refuse_tensor_hooks(trainer.model)
        self._shard_size = settings.shard_size or trainer.mesh.data_size
        replicas = trainer.mesh.data_size // self._shard_size
        trainer.world.ensure_process_group()
        sizes = {"replicate": replicas, "shard": self._shard_size}
        if is_divided := trainer.mesh.model_size > 1:
            sizes[MODEL_DIMENSION] = trainer.mesh.model_size
        mesh = _device_mesh(dist.group.WORLD, trainer.device.type, **sizes)
        devices = mesh[MODEL_DIMENSION] if is_divided else None
        sharded = partial(distribute_tensor, device_mesh=mesh["shard"], placements=[Rows(0)])
        require_runnable(trainer, "FSDP", sharded)
        if is_divided:
            require_runnable_divided(trainer, devices)
        take_over(trainer, "FSDP", divided=True)
        super().__init__(trainer)
        self._copies = Copies(self.mesh, self.device)
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        offload = CPUOffloadPolicy(pin_memory=self.device.type != "cpu")
        # torch averages the replicas during each backward pass. Its way of putting that off loses
        # or mixes up gradients when a window's micro-batches use different parameters.
        each_pass = replicas > 1 and trainer.accumulate == 1
        self._replicas = mesh.get_group("replicate") if replicas > 1 and not each_pass else None
        self._narrow_dtype = (trainer.declared(Dtypes) or Dtypes()).autocast
        self._narrowable: set[str] = set()
        if self._narrow_dtype and not settings.gather_float32:
            self._narrowable = Narrowing(self.model, self.parameters, self.turns.news.add).names
        self._narrowed: set[str] = set()
        options: dict[str, Any] = {
            "mesh": mesh["replicate", "shard"] if each_pass else mesh["shard"],
            "offload_policy": offload if settings.offload else OffloadPolicy(),
        }
        self.root = Objective(self.model)
        for unit in place(trainer, blocks, broadcast=True, devices=devices):
            self.parameters.update(self.named_parameters() if is_divided else ())
            for parameter in unit.parameters():
                if not parameter.ndim:  # fully_shard needs a row to split
                    parameter.data = parameter.data.reshape(1)
                elif not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()
                if not parameter.numel():  # it has nothing to learn, and reducing it would fail
                    parameter.requires_grad_(False)
            slots = self.keep_forward_edits(self.root if unit is self.model else unit).slots
            trained = [name for name in slots if self.parameters[name].requires_grad]
            self.require_dtype("FSDP", trained, _FLOATS)
            if unit is self.model:
                fully_shard(self.root, **options)
            else:
                fully_shard(unit, reshard_after_forward=settings.reshard_after_forward, **options)
            for name in slots:
                # torch has replaced it, but the optimizer and the user's own lists still hold it.
                whole = local(self.parameters[name])
                whole.data = whole.new_empty(0)
        self._units = [module for module in self.root.modules() if isinstance(module, FSDPModule)]
        self._awaiting_backward = False
        # During a backward pass: the gathered parameters of the blocks that it has called again.
        self._recomputed: set[Tensor] | None = None
        for block in blocks:
            block.register_forward_pre_hook(self._note_recomputation)
            sharded_block: Any = block
            release = sharded_block.reshard if settings.reshard_after_forward else lambda: None
            self.take_turns(block, sharded_block.unshard, release)
        for gathered in self._gathered_units if self._narrowable and not _MIXES_GRADIENTS else ():
            widen = torch.compiler.disable(partial(self._widen_gradients, gathered.slots))
            gathered.module.register_forward_pre_hook(widen)
        for gathered in self._gathered_units[:-1]:
            gathered.catch_direct_calls()
        self.turns.on_rejoin = self._rejoin
        self.track()
        self.bind(self.reshard())
        self._weights_watch, self._gradients_watch = DataWatch(self.parameters), DataWatch({})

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
        self._narrow(self._narrowed)  # a thawed unit needs its dtype of reduction

    def _narrow(self, names: set[str]) -> None:
        """From now on, gather these parameters in 16 bits, and all others as they are."""
        if not self._narrowable:
            return
        self.publish()
        self._narrowed = names
        narrowed = {id(self.parameters[name]) for name in names}

        def policy_of(shard: Tensor) -> MixedPrecisionPolicy:
            dtype = self._narrow_dtype if id(shard) in narrowed else None
            return MixedPrecisionPolicy(dtype, torch.promote_types(shard.dtype, torch.float32))

        for unit in self._gathered_units:
            set_gathering_policies(unit.module, policy_of)
            unit.forget()

    def _widen_gradients(self, slots: Mapping[str, tuple[nn.Module, str]], *_: Any) -> None:
        trained = [whole for slot in slots.values() if (whole := getattr(*slot)).requires_grad]
        if len({whole.dtype for whole in trained}) > 1:
            for whole in trained:
                whole.grad_dtype = torch.float32

    def call(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        if self._narrowable and not self._awaiting_backward:
            # Autocast is off in a `generate` between the trainer's calls.
            is_on = torch.is_autocast_enabled(self.device.type)
            if (names := self._narrowable - self.turns.told if is_on else set()) != self._narrowed:
                self._narrow(names)
        self._awaiting_backward |= torch.is_grad_enabled()
        # A torch.autograd.grad in `fn` would shard the root's parameters before `fn` is done.
        self._keep_whole([self.root], True)
        try:
            return self.root(partial(self.in_turns, fn, batch))
        except RuntimeError as error:
            for words, fault in _FAULTS.items():
                if words in str(error):
                    raise ConfigError(f"{self.layer_of(error)[0]} {fault}") from error
            if self._narrowed and "type" in str(error):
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
        for unit in self._gathered_units:
            if unit.is_in_model():  # so handlers could change it since the forward pass
                unit.write_back()
        self._finish_writing()
        recomputed: set[Tensor] = set()
        self._recomputed = recomputed
        needed: list[Any] = [unit.module for unit in self._gathered_units if unit.in_new_graph]
        for module in needed:
            module.unshard()
        self._keep_whole(needed, True)
        try:
            run()
        finally:
            self._recomputed = None
            self._keep_whole(needed, False)
            for unit in self._gathered_units:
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
        self._copies.level(self.parameters)
        gradients = {f"{name}.grad": p.grad for name, p in self.parameters.items()}
        self._gradients_watch = DataWatch({k: g for k, g in gradients.items() if g is not None})

    def _average_replicas(self, group: dist.ProcessGroup) -> None:
        """One unit at a time, so that the copy stays small."""
        for unit in self._gathered_units:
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
