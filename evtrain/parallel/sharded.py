"""Norms, whole tensors and optimizer state, written once over a backend's shards."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.data.transfer import to_device
from evtrain.errors import ConfigError
from evtrain.parallel.drift import Drift
from evtrain.parallel.layout import Layout, ModelOwner
from evtrain.parallel.optimizers import adopt_state, rebind
from evtrain.parallel.shards import Shard
from evtrain.parallel.usage import Usage
from evtrain.torch_internals import foreach_norm, local

# Methods of transformers and peft that read or write all weights, and would find only shards.
_NEED_WHOLE_WEIGHTS = ("save_pretrained", "merge_and_unload", "merge_adapter")


class Objective(nn.Module):
    """The module that a backend wraps in place of the model.

    Its forward pass is the whole loss function, which may therefore call the model several times,
    or through its other methods.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class DataWatch:
    """Finds assignments to a DTensor's `data`. They have no effect but to give it a new storage."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._seen = {name: (each, each.untyped_storage()) for name, each in tensors.items()}

    def check(self) -> None:
        """Raise a ConfigError if one was assigned to since the last check."""
        for name, (tensor, storage) in self._seen.items():
            if tensor.untyped_storage() is not storage:
                self._seen[name] = tensor, tensor.untyped_storage()
                raise ConfigError(
                    f"{name}.data was assigned, which has no effect on a DTensor. Change it in "
                    "place, as with copy_()."
                )


class ShardedLayout(Layout):
    """The base of a sharding backend's layout.

    A subclass shards the model in its constructor, and calls `bind` with this rank's shards. This
    class then provides norms, whole gradients and weights, and the moving of optimizer state.
    """

    sharded = True
    # The backend's name, if it reduces each gradient as it arrives. All ranks must then use the
    # same parameters in the same order.
    lockstep: str | None = None

    def __init__(self, trainer: ModelOwner) -> None:
        self._shards: dict[str, Shard] = {}
        self._usage: Usage | None = None
        # Set when a gradient has come at a time at which the backend cannot reduce it.
        self.stray_gradient = False
        # The memory that each parameter had when it was bound, which the backend works on.
        self._homes: dict[str, Tensor] = {}
        self._followers: dict[int, dict[str, Tensor]] = {}
        self.assigned = {}
        super().__init__(trainer)
        self.drift = Drift(self.model, self.mesh)
        # Parameters are about to be replaced, so state from earlier training is set aside.
        self._early_state = {
            (name, optimizer): optimizer.state.pop(self.parameters[name], {})
            for name, groups in self.assigned.items()
            for optimizer in groups
        }

    def adopt_early_state(self, old_dtypes: Mapping[str, torch.dtype]) -> None:
        """Shard what the optimizers had learnt before the model was converted and sharded."""
        while self._early_state:
            (name, optimizer), state = self._early_state.popitem()
            group = self.assigned[name][optimizer]
            adopt_state(optimizer, group, self._shards[name], state, old_dtypes.get(name))

    def bind(self, shards: dict[str, Shard]) -> None:
        """Point the optimizers at `shards`. On a later call, their state moves to the new ones."""
        before, self._shards = self._shards, shards
        moved = {name for name, old in before.items() if not _same_piece(old, shards[name])}
        moved = set().union(*self.world.distinct("dividing parameters", moved))
        for name in (name for name in shards if name in moved):
            self._move(name, before[name], shards[name])
        self._held = [shard for shard in shards.values() if shard.held is not None]
        self._homes = {name: self.parameters[name].detach() for name in shards}
        rebind(self, shards)
        self.watch_usage()

    def follow(self, pieces: dict[str, Tensor]) -> None:
        self._followers[id(pieces)] = pieces

    def adopt_edits(self) -> None:
        self.adopt_gradient_edits()
        self.adopt_assignments(self._homes)

    def adopt_assignments(self, names: Iterable[str]) -> None:
        """Copy what was assigned to `p.data` back into the memory that the backend works on."""
        for name in names:
            parameter, home = self.parameters[name], self._homes[name]
            if not parameter.is_set_to(home) and _kind(parameter) == _kind(home):
                parameter.data = home.copy_(parameter.detach().clone())

    def adopt_gradient_edits(self) -> None:
        """If optimizers step on copies of the model's gradients, take in what was changed."""

    def require_dtype(
        self, backend: str | None, names: Iterable[str], allowed: Collection[torch.dtype]
    ) -> None:
        """Refuse these parameters unless all have the same dtype, and that one is `allowed`."""
        for name in sorted(names, key=lambda name: self.parameters[name].is_complex()):
            dtype = self.parameters[name].dtype
            if dtype not in allowed:
                remedy = "Convert it, add a Precision pack"
                if dtype.is_complex:
                    remedy = "Hold it as real pairs for torch.view_as_complex"
                raise ConfigError(
                    f"{name} is {dtype}, and {backend} needs {' or '.join(map(str, allowed))} "
                    f"there. {remedy}, or use DDP()."
                )
            allowed = [dtype]

    def guard_whole_weights(self) -> None:
        """Make the model's own ways of saving and merging raise an error while it is sharded."""
        names = {id(self.parameters[name]): name for name in self.names}

        def require_whole(module: nn.Module, action: str, dtensors_will_do: bool) -> None:
            for parameter in module.parameters():
                name = names.get(id(parameter))
                held = parameter if dtensors_will_do else local(parameter)
                is_dtensor = held is not parameter
                if name and (is_dtensor or held.numel() != self.shape(name).numel()):
                    raise ConfigError(
                        f"{action}() needs whole weights, and {self.lockstep or 'this rank'} "
                        f"holds only a shard of {name}. On all ranks, call trainer.export(path), "
                        "with merge=True to merge an adapter, or trainer.full_state_dict()."
                    )

        def check_state(module: nn.Module, prefix: str, keep_vars: bool) -> None:
            if not keep_vars:
                require_whole(module, "state_dict", dtensors_will_do=True)

        def guarded(module: nn.Module, action: str) -> Callable[..., Any]:
            method = getattr(module, action)

            @wraps(method)
            def check_first(*args: Any, **kwargs: Any) -> Any:
                if kwargs.get("state_dict") is None:
                    require_whole(module, action, dtensors_will_do=False)
                with self.unwrapped():
                    return method(*args, **kwargs)

            return check_first

        with self.unwrapped():
            for module in self.model.modules():
                module.register_state_dict_pre_hook(check_state)
                for action in _NEED_WHOLE_WEIGHTS:
                    if hasattr(type(module), action):
                        vars(module)[action] = guarded(module, action)

    def watch_usage(self) -> None:
        """Begin to note which parameters get a gradient."""
        if self._usage is not None:
            self._usage.close()
        self._usage = Usage({name: self.parameters[name] for name in self._shards}, self.world)

    def assignments(self, names: dict[int, str]) -> dict[str, dict[Optimizer, int]]:
        """As in `Layout`, with earlier members kept: groups now hold only this rank's shards."""
        ours = {id(shard.held) for shard in self._shards.values()}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if self._shards and any(
                    id(p) not in names and id(p) not in ours for p in group["params"]
                ):
                    raise ConfigError(
                        "An optimizer was given a parameter that the sharded model does not have. "
                        "Take it from model.parameters() as they are now."
                    )
        seen = super().assignments(names)
        return {
            name: self.assigned.get(name, {}) | seen.get(name, {}) for name in self.assigned | seen
        }

    def refresh(self) -> None:
        self.adopt_edits()
        self.track()
        if set(self.names) != self._shards.keys():
            raise ConfigError("A parameter was added after the model was sharded. Add it earlier.")
        self.bind(self.reshard())

    def follow_model(self) -> None:
        raise ConfigError(
            "A parameter was added or replaced after the model was sharded. Do that before the "
            "trainer's first use, or build a new model and load full_state_dict() into it."
        )

    def reshard(self) -> dict[str, Shard]:
        """The shards after a parameter was frozen, thawed or given to an optimizer."""
        raise NotImplementedError

    def shards(self) -> dict[str, Shard]:
        self.adopt_edits()
        return self._shards

    def shape(self, name: str) -> torch.Size:
        return self._shards[self.canonical[name]].shape

    def weights(self) -> list[Tensor]:
        return [shard.weight for shard in self._held]

    def gradients(self) -> list[Tensor]:
        return self._gradients_of(self._held)

    def arrivals(self) -> int:
        """How many times a parameter has got a gradient in this window, on this rank."""
        return 0 if self._usage is None else len(self._usage.arrivals)

    def agree_usage(self) -> set[str]:
        """Set `used` to the names that got a gradient on any rank. Call it on all ranks."""
        assert self._usage is not None
        self.used = self._usage.used(self.lockstep, self.stray_gradient)
        self.compare_weights()
        return self.used

    def compare_weights(self) -> None:
        """Refuse a forward pass that has changed a weight differently on each rank."""
        if self.drift.windows_left:
            for name in self.names:
                self.drift.note(name, self.parameters[name])
        self.drift.check()

    def finish_gradients(self) -> None:
        self.agree_usage()
        for name, shard in self._shards.items():
            if shard.held is not None:
                shard.held.grad = self.reduced_gradient(name) if name in self.used else None

    def reduced_gradient(self, name: str) -> Tensor | None:
        """The gradient for a shard's `held`, from wherever the backend has left it."""
        held = self._shards[name].held
        return None if held is None else held.grad

    def norm(self, norm_type: float) -> Tensor:
        pieces = self._gradients_of([shard for shard in self._held if shard.owner])
        own = torch.zeros(1, device=self.device)
        if pieces:
            dtype = torch.float32 if pieces[0].element_size() < 4 else None
            norms = torch.stack(foreach_norm(pieces, norm_type, dtype=dtype))
            own.copy_(torch.linalg.vector_norm(norms, norm_type))
        if self.world.size == 1:
            return own[0]
        return _combined_norm(own, norm_type, self.world.group_for(own))

    def read_gradient(self, name: str) -> Tensor | None:
        shard = self._shards[self.canonical[name]]
        pieces = self._gradients_of([shard])
        if not self.world.any(pieces):
            return None
        return self.assemble(shard, pieces[0] if pieces else torch.zeros_like(shard.weight))

    def write_gradient(self, name: str, value: Tensor) -> None:
        self.adopt_gradient_edits()
        self.set_gradient(self._shards[self.canonical[name]], value)

    def set_gradient(self, shard: Shard, value: Tensor) -> None:
        """Give the shard its piece of a whole gradient."""
        if shard.held is None:
            return
        piece = shard.cut(value.to_dense())
        if shard.held.grad is None:
            shard.held.grad = shard.state_from(piece)
        else:  # in place, since the model's own `p.grad` may be a view of it
            shard.part(shard.held.grad).copy_(piece)

    def drop_gradient(self, name: str) -> None:
        super().drop_gradient(name)
        if (held := self._shards[name].held) is not None:
            held.grad = None

    def drop_gradients(self) -> None:
        super().drop_gradients()
        for shard in self._held:
            shard.held.grad = None  # type: ignore[union-attr]
        self.stray_gradient = False
        self.drift.clear()
        if self._usage is not None:
            self._usage.clear()

    def whole_weight(self, name: str) -> Tensor:
        shard = self._shards[self.canonical[name]]
        return self.assemble(shard, shard.weight).to(self.parameters[name].dtype)

    def assemble(self, shard: Shard, piece: Tensor) -> Tensor:
        """The whole tensor, from each rank's piece of it. Call it on all ranks together."""
        whole = torch.zeros(shard.shape, dtype=piece.dtype, device=self.device)
        if shard.owner:
            shard.region.paste(piece.detach(), whole)
        if self.world.size > 1:
            dist.all_reduce(whole, group=self.world.group_for(whole))
        return whole

    def _gradients_of(self, shards: list[Shard]) -> list[Tensor]:
        self.adopt_gradient_edits()
        return [
            shard.part(shard.held.grad).detach()
            for shard in shards
            if shard.held is not None and shard.held.grad is not None and shard.weight.numel()
        ]

    def _move(self, name: str, old: Shard, new: Shard) -> None:
        """Move a parameter's weights, optimizer state and followers into its new shard."""
        new.weight.copy_(new.cut(self.assemble(old, old.weight)))
        for pieces in self._followers.values():
            if name in pieces:
                whole = self.assemble(old, pieces[name])
                pieces[name] = new.cut(whole).to(new.weight.device, copy=True)
        for optimizer, group in self.assigned.get(name, {}).items():
            state = {} if old.held is None else optimizer.state.pop(old.held, {})
            adopt_state(optimizer, group, new, self._whole_state(old, state), old.weight.dtype)

    def _whole_state(self, shard: Shard, state: dict[str, Any]) -> dict[str, Any]:
        pieces = {
            key: shard.part(value) for key, value in state.items() if shard.mirrors(key, value)
        }
        others = {key: None if key in pieces else value for key, value in state.items()}
        portable = to_device(others, "cpu")
        dtypes = {key: piece.dtype for key, piece in pieces.items()}
        # A rank that held nothing of the parameter learns from the others what its state has.
        ranks = self.world.exchange("moving optimizer state", (portable, dtypes))
        theirs, dtypes = max(ranks, key=lambda rank: len(rank[0]))
        whole = {
            key: self.assemble(shard, pieces.get(key, shard.weight).to(dtype))
            for key, dtype in dtypes.items()
        }
        return {**theirs, **others, **whole}


def _combined_norm(own: Tensor, order: float, group: Any) -> Tensor:
    """The norm of the ranks' norms. An all-reduce works it out once, and so all get the same."""
    if order == math.inf:
        # A backend's maximum may pass over a NaN, so that travels as a flag.
        pair = torch.cat([own.nan_to_num(0.0, math.inf), own.isnan()])
        dist.all_reduce(pair, dist.ReduceOp.MAX, group)
        return pair[0].masked_fill(pair[1] > 0, math.nan)
    # In 64 bits, where the power of a finite norm is finite too.
    total = own.double().pow_(order)
    dist.all_reduce(total, group=group)
    return total.pow_(1 / order).to(own.dtype)[0]


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _same_piece(old: Shard, new: Shard) -> bool:
    return old.held is new.held and (old.region, old.weight.shape) == (new.region, new.weight.shape)
