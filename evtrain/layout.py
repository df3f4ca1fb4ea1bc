"""Where parameters and gradients live. A sharding pack provides a subclass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.events import LossFunction


class Layout:
    """The plain layout, in which this rank holds every tensor whole.

    Clipping, loss scaling and guards are written against these methods alone.
    """

    # Whether a rank holds only a part of the gradients, so that a norm takes a collective.
    sharded = False

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.optimizers = optimizers
        self.track()

    def track(self) -> None:
        """Note the model's parameters, and which of them the optimizers train."""
        held = {id(p) for o in self.optimizers for group in o.param_groups for p in group["params"]}
        self.parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self._distinct = list(self.model.parameters())
        self.trained = [parameter for parameter in self._distinct if id(parameter) in held]
        self._tracked = self._outline()

    def outdated(self) -> bool:
        """Whether a parameter was frozen, thawed or given to an optimizer since `track`."""
        return self._outline() != self._tracked

    def refresh(self) -> None:
        """Follow such a change. It runs between windows, on all ranks together."""
        self.track()

    def call(self, fn: LossFunction, batch: Any) -> Any:
        """Run `fn(model, batch)` with the parameters in place."""
        return fn(self.model, batch)

    def weights(self) -> list[Tensor]:
        """This rank's pieces of the weights that the optimizers update."""
        return [parameter.detach() for parameter in self.trained]

    def gradients(self) -> list[Tensor]:
        """This rank's pieces of the gradients. A change in place reaches the optimizer."""
        pieces = []
        for parameter in self.trained:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    parameter.grad = gradient = gradient.coalesce()
                    gradient = gradient.values()
                pieces.append(gradient)
        return pieces

    def norm(self, norm_type: float) -> Tensor:
        """The norm of all gradients, equal on every rank, and left on the device."""
        pieces = self.gradients()
        if not pieces:
            return torch.zeros(())
        # The operations of torch's clip_grad_norm_, without its regrouping on every call.
        norms = torch.stack(torch._foreach_norm(pieces, norm_type))
        norm: Tensor = torch.linalg.vector_norm(norms, norm_type)
        return norm.detach()

    def shape(self, name: str) -> torch.Size:
        """The shape of the whole parameter."""
        return self.parameters[name].shape

    def read_gradient(self, name: str) -> Tensor | None:
        gradient = self.parameters[name].grad
        return None if gradient is None else gradient.clone()

    def write_gradient(self, name: str, value: Tensor) -> None:
        parameter = self.parameters[name]
        parameter.grad = torch.empty_like(parameter).copy_(value.to_dense())

    def drop_gradients(self) -> None:
        """Forget all gradients, those that a backend hides included. It runs no collective."""
        for parameter in self._distinct:
            parameter.grad = None

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU. Tied weights stay tied."""
        copies: dict[int, Tensor] = {}
        state = {}
        for name, value in self.model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = self.whole(name, value).detach().to("cpu", copy=True)
            state[name] = copies.get(id(value), value)
        return state

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """The whole of a parameter or buffer, of which this rank may hold a part."""
        return tensor

    def _outline(self) -> list[Any]:
        outline: list[Any] = [parameter.requires_grad for parameter in self._distinct]
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                outline.append(len(group["params"]))
        return outline
