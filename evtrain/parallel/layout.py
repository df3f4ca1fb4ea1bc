"""Where parameters and gradients live. A sharding pack provides a subclass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.bus import Bus
from evtrain.distributed import randomness
from evtrain.distributed.mesh import Mesh
from evtrain.distributed.world import World
from evtrain.parallel.shards import Shard
from evtrain.parallel.stepping import ELEMENTWISE, MixedTensors, SharedDraws, WholeReductions
from evtrain.torch_internals import (
    COMPILED_CHILD,
    foreach_norm,
    local,
    renamed_state,
)

_requires_grad = attrgetter("requires_grad")
LossFunction = Callable[[Any, Any], Any]


class ModelOwner(Protocol):
    """The part of the trainer that a layout uses."""

    model: nn.Module
    optimizers: list[Optimizer]
    world: World
    mesh: Mesh
    device: torch.device
    bus: Bus

    def run(self, stage: str, **fields: Any) -> Any: ...


def own_name(name: str) -> str:
    """A module's or parameter's name, without the part that `torch.compile` adds."""
    return name.replace(f"{COMPILED_CHILD}.", "")


class Layout:
    """Knows where the model's parameters and gradients are. It is `trainer.layout`.

    In this base class every rank holds every tensor whole, and a sharding pack provides a subclass.
    A pack that reaches weights and gradients only through the layout works under every backend.

    Attributes:
        parameters: The model's parameters by name. A tied weight is there under each of its names.
        names: One name for each distinct parameter, which is called its canonical name.
        canonical: For any name of a parameter, its canonical name.
        assigned: By canonical name, the optimizers that hold a parameter, each with the index of
            the parameter's group.
        sharded: Whether a rank holds only a part of the gradients.
        version: A number that rises whenever shards that you have kept may be out of date.
    """

    sharded = False

    def __init__(self, trainer: ModelOwner) -> None:
        self.model: nn.Module = trainer.model
        self.optimizers: Sequence[Optimizer] = trainer.optimizers
        self.world, self.mesh, self.device = trainer.world, trainer.mesh, trainer.device
        self.version = 0
        # Set when shards were changed on an error path, where `publish` must not be called.
        self.unpublished = False
        self.draws: SharedDraws | None = None
        if self.world.size > 1 and any(type(o) not in ELEMENTWISE for o in self.optimizers):
            first = self.world.broadcast(randomness.capture(self.device))
            self.draws = SharedDraws(first, self.device)
        self.track()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters under all their names, without the prefixes of any wrapper modules."""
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
        """Bring an `outdated` layout up to date. It runs between windows, on all ranks together."""
        self.track()

    def shards(self) -> dict[str, Shard]:
        """This rank's piece of every parameter, frozen ones too, by canonical name.

        If you change a shard's `weight`, call `publish()` afterwards on all ranks.
        """
        return {name: self.whole_shard(name, index) for index, name in enumerate(self.names)}

    def whole_shard(self, name: str, index: int) -> Shard:
        """The shard of a parameter that every rank has whole. Its `index` picks the owner."""
        parameter = self.parameters[name]
        held = parameter if name in self.assigned else None
        owner = index % self.world.size == self.world.rank
        return Shard.run(parameter.shape, 0, parameter.detach(), held, owner)

    def follow(self, pieces: dict[str, Tensor]) -> None:
        """Keep a pack's own tensors, such as averages, divided in the same way as the shards.

        `pieces` has tensors like the shards' weights, by canonical name. Whenever the parameters
        are divided anew, as after unfreezing a layer, the layout replaces its values.
        """

    def adopt_edits(self) -> None:
        """If the shards are copies, take in what has been changed through the model's tensors.

        `shards()` does this, so call it only before you read shards that you have kept.
        """

    def publish(self) -> None:
        """Make the model see changes to the shards' weights. Call it on all ranks together."""

    @contextmanager
    def changing_shards(self) -> Iterator[dict[str, Shard]]:
        """A `with` block that gives `shards()`, and calls `publish()` at its end."""
        yield self.shards()
        self.publish()

    def catch_up(self) -> None:
        """Take in a replaced layer, and finish what an error left undone, as a new call begins."""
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
        """Track the model as it is now. What needs all ranks is left to the next `refresh`."""
        Layout.track(self)
        self._tracked = []

    def step_optimizer(self, optimizer: Optimizer, *closure: Any) -> None:
        """Call `optimizer.step()`, so that it has the result that it would on one process."""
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
        """Run `fn(model, batch)`. A sharding backend gathers the parameters as it needs them."""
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
        """The norm of all gradients, as a tensor on the device. Call it on all ranks together."""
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
        """A copy of a parameter's whole gradient, or None. Call it on all ranks together."""
        gradient = self.parameters[name].grad
        return None if gradient is None else gradient.clone()

    def write_gradient(self, name: str, value: Tensor) -> None:
        """Replace a parameter's whole gradient. Call it on all ranks, with the same value."""
        parameter = self.parameters[name]
        parameter.grad = torch.empty_like(parameter).copy_(value.to_dense())

    def drop_gradient(self, name: str) -> None:
        """Set a parameter's gradient to None, which leaves the parameter out of this update."""
        self.parameters[name].grad = None

    def drop_gradients(self) -> None:
        """Forget all gradients, also those inside a backend. It does not wait for other ranks."""
        for parameter in self._distinct:
            parameter.grad = None

    def unwrapped(self) -> AbstractContextManager[Any]:
        """A `with` block in which a backend's wrapper modules are taken out of the model."""
        return nullcontext()

    def state_entries(self) -> dict[str, Any]:
        """The model's `state_dict(keep_vars=True)`. Sharded parameters are not gathered."""
        with self.unwrapped():
            return renamed_state(self.model.state_dict(keep_vars=True), own_name)

    def whole_weight(self, name: str) -> Tensor:
        """A parameter's whole value, which may not be a copy. Call it on all ranks together."""
        return self.parameters[name].detach()

    def _outline(self) -> list[Any]:
        outline: list[Any] = [*map(_requires_grad, self._distinct)]
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                outline.append(len(group["params"]))
        return outline
