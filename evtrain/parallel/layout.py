"""Where parameters and gradients live. A sharding pack provides a subclass."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.bus import Bus
from evtrain.data.transfer import to_device
from evtrain.distributed import randomness
from evtrain.distributed.mesh import Mesh
from evtrain.distributed.regions import Region
from evtrain.distributed.world import World
from evtrain.parallel.stepping import ELEMENTWISE, MixedTensors, SharedDraws, WholeReductions
from evtrain.torch_internals import (
    COMPILED_CHILD,
    foreach_norm,
    local,
    own_parameters,
    renamed_state,
)

_requires_grad = attrgetter("requires_grad")
LossFunction = Callable[[Any, Any], Any]
# Optimizer state that is one number, which a parameter of no dimensions could be mistaken for.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class ModelOwner(Protocol):
    """What laying a model out needs of the trainer."""

    model: nn.Module
    optimizers: list[Optimizer]
    world: World
    mesh: Mesh
    device: torch.device
    bus: Bus

    def run(self, stage: str, **fields: Any) -> Any: ...


def own_name(name: str) -> str:
    """A name without the part that `torch.compile` adds."""
    return name.replace(f"{COMPILED_CHILD}.", "")


@dataclass(eq=False)
class Shard:
    """This rank's piece of a parameter: the entries in `region`.

    `weight` is the piece that updates change, in any shape. `held` is the tensor that an optimizer
    holds for it. Where several ranks have the same piece, one of them is its `owner`.
    """

    shape: torch.Size
    region: Region
    weight: Tensor
    held: Tensor | None
    owner: bool = True
    # For a parameter that a model group divides: the piece, inside this rank's part.
    in_part: Region | None = None

    @classmethod
    def run(
        cls, shape: torch.Size, start: int, weight: Tensor, held: Tensor | None, owner: bool = True
    ) -> "Shard":
        """A piece that is one run of the flattened parameter, from `start`."""
        return cls(shape, Region.run(shape.numel(), start, weight.numel()), weight, held, owner)

    @property
    def live(self) -> Tensor:
        """`weight`, for keeping: it stays true even if the parameter's `data` is assigned."""
        return (
            self.held
            if type(self.held) is nn.Parameter and self.held.shape == self.weight.shape
            else self.weight
        )

    def part(self, like_held: Tensor) -> Tensor:
        """The piece inside `held`, its gradient or its optimizer state, without any padding."""
        piece, size = local(like_held), self.weight.numel()
        return piece if piece.numel() == size else piece.view(-1)[:size]

    def cut(self, whole: Tensor) -> Tensor:
        """The piece inside a tensor of the whole parameter's shape."""
        return self.region.cut(whole).view(self.weight.shape)

    def mirrors(self, key: str, value: object) -> bool:
        """Whether this optimizer state has an entry for each of the parameter's."""
        if not isinstance(value, Tensor) or self.held is None or key in _COUNTERS:
            return False
        return value.shape == self.held.shape

    def on_its_device(self, key: str, value: Any, group: dict[str, Any]) -> Any:
        """Any other optimizer state, on the device where torch's optimizers look for it."""
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        return value if on_host else to_device(value, self.weight.device)

    def state_from(self, piece: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A gradient or mirroring state, in the form that the optimizer expects, from its piece."""
        assert self.held is not None
        state = torch.zeros_like(self.held, dtype=dtype)
        self.part(state).copy_(piece)
        return state


class Layout:
    """The plain layout, in which this rank holds every tensor whole.

    Clipping, loss scaling, guards, averaging and checkpoints are written against this class alone.
    """

    # Whether a rank holds only a part of the gradients, so that a norm takes a collective.
    sharded = False

    def __init__(self, trainer: ModelOwner) -> None:
        self.model: nn.Module = trainer.model
        self.optimizers: Sequence[Optimizer] = trainer.optimizers
        self.world, self.mesh, self.device = trainer.world, trainer.mesh, trainer.device
        # It rises whenever the shards may have changed.
        self.version = 0
        # Set when shards were changed on an error path, where `publish` must not be called.
        self.unpublished = False
        self.draws: SharedDraws | None = None
        if self.world.size > 1 and any(type(o) not in ELEMENTWISE for o in self.optimizers):
            first = self.world.broadcast(randomness.capture(self.device))
            self.draws = SharedDraws(first, self.device)
        self.track()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The model's parameters under all their own names, whatever has wrapped them since."""
        named = self.model.named_parameters(remove_duplicate=False)
        return ((own_name(name), parameter) for name, parameter in named)

    def track(self) -> None:
        """Note the model's parameters, and the optimizer and group that train each."""
        self.version += 1
        self.parameters = dict(self.named_parameters())
        first: dict[int, str] = {}
        # A tied weight has several names. The first stands for all.
        self.canonical = {
            name: first.setdefault(id(p), name) for name, p in self.parameters.items()
        }
        self.names = list(first.values())
        self._distinct = [self.parameters[name] for name in self.names]
        self.assigned = self.assignments(first)
        self._trained = [self.parameters[name] for name in self.names if name in self.assigned]
        self.note_outline()

    def assignments(self, names: dict[int, str]) -> dict[str, dict[Optimizer, int]]:
        """For each tensor whose id is in `names`: its optimizers, and its group's index in each."""
        assigned: dict[str, dict[Optimizer, int]] = {}
        for optimizer in self.optimizers:
            for index, group in enumerate(optimizer.param_groups):
                for parameter in group["params"]:
                    if id(parameter) in names:
                        assigned.setdefault(names[id(parameter)], {})[optimizer] = index
        return assigned

    def note_outline(self) -> None:
        """Remember what `outdated` compares with."""
        self._tracked = self._outline()

    def outdated(self) -> bool:
        """Whether a parameter was frozen, thawed or given to an optimizer since `track`."""
        return self._outline() != self._tracked

    def refresh(self) -> None:
        """Follow such a change. It runs between windows, on all ranks together."""
        self.track()

    def shards(self) -> dict[str, Shard]:
        """This rank's piece of every parameter, frozen ones too, by canonical name."""
        return {name: self.whole_shard(name, index) for index, name in enumerate(self.names)}

    def whole_shard(self, name: str, index: int) -> Shard:
        """For a parameter that every rank has whole. The ranks take turns to own them."""
        parameter = self.parameters[name]
        held = parameter if name in self.assigned else None
        owner = index % self.world.size == self.world.rank
        return Shard.run(parameter.shape, 0, parameter.detach(), held, owner)

    def follow(self, pieces: dict[str, Tensor]) -> None:
        """Keep these pieces, by name, in step with the shards whenever those are divided anew."""

    def adopt_edits(self) -> None:
        """If the shards are copies, take in what has been changed through the model's tensors.

        `shards()` does this, so call it only before you read shards that you have kept.
        """

    def publish(self) -> None:
        """Make the model compute with the shards' weights, after they were changed by hand."""

    @contextmanager
    def changing_shards(self) -> Iterator[dict[str, Shard]]:
        """The shards, whose weights the model computes with once the block has ended."""
        yield self.shards()
        self.publish()

    def catch_up(self) -> None:
        """Between calls, a layer may have been replaced, or an error have left work undone."""
        if self.unpublished:
            self.unpublished = False
            self.publish()
        if self.has_other_parameters():
            self.follow_model()

    def has_other_parameters(self) -> bool:
        """Whether the model's parameters are no longer those that `track` has noted."""
        now = dict(self.named_parameters())
        return now.keys() != self.parameters.keys() or any(
            parameter is not self.parameters[name] for name, parameter in now.items()
        )

    def follow_model(self) -> None:
        """Go by the model as it is now. The next window does whatever needs all ranks."""
        Layout.track(self)
        self._tracked = []

    def step_optimizer(self, optimizer: Optimizer, *closure: Any) -> None:
        """`optimizer.step()`, with the result that it would have on one process."""
        is_mixed = self.mesh.model_size > 1
        if type(optimizer) in ELEMENTWISE and not is_mixed:
            optimizer.step(*closure)
            return
        with ExitStack() as stack:
            if self.draws is not None and not closure:  # a closure's dropout is the rank's own
                stack.enter_context(self.draws.in_use())
            held = (group["params"][0] for group in optimizer.param_groups if group["params"])
            if is_mixed or any(local(tensor) is not tensor for tensor in held):
                stack.enter_context(MixedTensors() if is_mixed else WholeReductions())
            optimizer.step(*closure)

    def call(self, fn: LossFunction, batch: Any) -> Any:
        """Run `fn(model, batch)` with the parameters in place."""
        return fn(self.model, batch)

    def weights(self) -> list[Tensor]:
        """This rank's pieces of the weights that the optimizers update."""
        return [parameter.detach() for parameter in self._trained]

    def gradients(self) -> list[Tensor]:
        """This rank's pieces of the gradients. A change in place reaches the optimizer."""
        pieces = []
        for parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    parameter.grad = gradient = gradient.coalesce()
                    gradient = gradient.values()
                pieces.append(gradient.detach() if gradient.requires_grad else gradient)
        return pieces

    def finish_gradients(self) -> None:
        """After a window's last backward pass, bring its gradients where the optimizers look."""

    def norm(self, norm_type: float) -> Tensor:
        """The norm of all gradients, equal on every rank, and left on the device."""
        pieces = self.gradients()
        if not pieces:
            return torch.zeros((), device=self.device)
        # The operations of torch's clip_grad_norm_, without its regrouping on every call.
        norms = torch.stack(foreach_norm(pieces, norm_type))
        norm: Tensor = torch.linalg.vector_norm(norms, norm_type)
        return norm

    def shape(self, name: str) -> torch.Size:
        """The shape of the whole parameter."""
        return self.parameters[name].shape

    def read_gradient(self, name: str) -> Tensor | None:
        """A copy of a whole gradient. Call it on all ranks together."""
        gradient = self.parameters[name].grad
        return None if gradient is None else gradient.clone()

    def write_gradient(self, name: str, value: Tensor) -> None:
        """Overwrite a whole gradient."""
        parameter = self.parameters[name]
        parameter.grad = torch.empty_like(parameter).copy_(value.to_dense())

    def drop_gradient(self, name: str) -> None:
        """Leave a parameter out of this update."""
        self.parameters[name].grad = None

    def drop_gradients(self) -> None:
        """Forget all gradients, those that a backend hides included. It runs no collective."""
        for parameter in self._distinct:
            parameter.grad = None

    def unwrapped(self) -> AbstractContextManager[Any]:
        """Inside, the model has none of the modules that a backend has wrapped its own in."""
        return nullcontext()

    def state_entries(self) -> dict[str, Any]:
        """The model's `state_dict(keep_vars=True)`, under its own names and with no collective."""
        with self.unwrapped():
            return renamed_state(self.model.state_dict(keep_vars=True), own_name)

    def state_keys(self, entries: dict[str, Any]) -> dict[str, str]:
        """Those of the `state_entries` that are parameters, with the canonical name of each."""
        names = {id(self.parameters[name]): name for name in self.names}
        return {key: names[id(value)] for key, value in entries.items() if id(value) in names}

    def load_entries(self, entries: dict[str, Any]) -> tuple[list[str], list[str]]:
        """The model's `load_state_dict`, of some entries. Returns missing and extra keys."""
        with self.unwrapped():
            state = self.model.state_dict(keep_vars=True)
            keys = {own_name(key): key for key in state}
            state.clear()  # it keeps the modules' version numbers
            state.update({keys.get(key, key): value for key, value in entries.items()})
            missing, unexpected = self.model.load_state_dict(state, strict=False)
        return list(map(own_name, missing)), unexpected

    def whole_weight(self, name: str) -> Tensor:
        """A whole parameter. Call it on all ranks together."""
        return self.parameters[name].detach()

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's own `state_dict`, whole and on the CPU. Tied weights stay tied."""
        self.adopt_edits()
        wholes = {name: self.whole_weight(name).to("cpu", copy=True) for name in self.names}
        entries = self.state_entries()
        keys = self.state_keys(entries)
        if set(keys.values()) != wholes.keys():
            # Some module leaves a parameter out, or works an entry out from it.
            with self._standing_in(wholes):
                entries, keys = self.state_entries(), {}
        state = copy.copy(entries)
        for key, value in entries.items():
            if key in keys:
                state[key] = wholes[keys[key]]
            elif isinstance(value, Tensor):
                state[key] = value.detach().to("cpu", copy=True)
        return state

    @contextmanager
    def _standing_in(self, wholes: dict[str, Tensor]) -> Iterator[None]:
        stand_ins = {id(self.parameters[name]): whole for name, whole in wholes.items()}
        tables = [own_parameters(module) for module in self.model.modules()]
        before = [dict(table) for table in tables]
        try:
            for table in tables:
                table.update({key: stand_ins.get(id(p), p) for key, p in table.items()})
            yield
        finally:
            for table, parameters in zip(tables, before, strict=True):
                table.update(parameters)

    def _outline(self) -> list[Any]:
        outline: list[Any] = [*map(_requires_grad, self._distinct)]
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                outline.append(len(group["params"]))
        return outline
