"""One rank's piece of a parameter, and the gradients and optimizer state that go with it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.transfer import to_device
from evtrain.distributed.regions import Region
from evtrain.torch_internals import local

# Optimizer state that is one number, which a parameter of no dimensions could be mistaken for.
_COUNTERS = ("step", "mu_product", "eta", "mu")


@dataclass(eq=False)
class Shard:
    """This rank's piece of a parameter.

    Attributes:
        shape: The shape of the whole parameter.
        region: Which of the parameter's entries the piece has.
        weight: Those entries, in any shape. Updates change this tensor.
        held: The tensor that stands for the piece in an optimizer's group, or None if no optimizer
            on this rank trains it. It may be a DTensor, or have padding.
        owner: Where several ranks have the same piece, it is True on one of them. Count only that
            one in a sum over the ranks.
        in_part: Under tensor parallelism, where the piece lies in this rank's part of the layer.
    """

    shape: torch.Size
    region: Region
    weight: Tensor
    held: Tensor | None
    owner: bool = True
    in_part: Region | None = None

    @classmethod
    def run(
        cls, shape: torch.Size, start: int, weight: Tensor, held: Tensor | None, owner: bool = True
    ) -> "Shard":
        """Make the shard of consecutive entries of the flattened parameter, from `start` on."""
        return cls(shape, Region.run(shape.numel(), start, weight.numel()), weight, held, owner)

    @property
    def live(self) -> Tensor:
        """The same values as `weight`, in a tensor that follows an assignment to `p.data`."""
        is_parameter = type(self.held) is nn.Parameter and self.held.shape == self.weight.shape
        return self.held if self.held is not None and is_parameter else self.weight

    def part(self, like_held: Tensor) -> Tensor:
        """The piece inside `held`, its gradient or its optimizer state, without any padding."""
        piece, size = local(like_held), self.weight.numel()
        return piece if piece.numel() == size else piece.view(-1)[:size]

    def cut(self, whole: Tensor) -> Tensor:
        """The piece inside a tensor of the whole parameter's shape."""
        return self.region.cut(whole).view(self.weight.shape)

    def mirrors(self, key: str, value: object) -> bool:
        """Whether this optimizer state has one entry for each weight, as a momentum does."""
        return self.held is not None and is_per_weight(key, value, self.held.shape)

    def state_from(self, piece: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor like `held` with these values, to be its gradient or optimizer state."""
        assert self.held is not None
        state = torch.zeros_like(self.held, dtype=dtype)
        self.part(state).copy_(piece)
        return state

    def optimizer_state(
        self,
        pieces: dict[str, Tensor],
        others: dict[str, Any],
        group: dict[str, Any],
        old_dtype: torch.dtype | None,
    ) -> dict[str, Any]:
        """What an optimizer keeps in `state[held]`.

        Args:
            pieces: This shard's piece of each tensor that has one entry for each weight.
            others: The rest of the parameter's state, such as its step count.
            group: The parameter's group in the optimizer.
            old_dtype: The dtype that the weight had when that state was made.
        """
        state = {k: on_device(k, value, group, self.weight.device) for k, value in others.items()}
        for key, piece in pieces.items():
            state[key] = self.state_from(piece, state_dtype(piece, old_dtype, self.weight.dtype))
        return state


def is_per_weight(key: str, value: object, shape: torch.Size) -> bool:
    """Whether this optimizer state has one entry for each entry of a parameter of that shape."""
    return isinstance(value, Tensor) and value.shape == shape and key not in _COUNTERS


def state_dtype(state: Tensor, old: torch.dtype | None, new: torch.dtype) -> torch.dtype:
    """State that had its weight's dtype follows the weight into a new one. Other state does not."""
    return new if state.dtype == old else state.dtype


def on_device(key: str, value: Any, group: dict[str, Any], device: torch.device) -> Any:
    """Move optimizer state to where torch's optimizers look for it."""
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    return value if on_host else to_device(value, device)
