"""What an optimizer that was written for one process needs around its step on several."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

from evtrain.distributed import randomness

# They treat each entry alone, and draw no random numbers.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


class WholeReductions(TorchFunctionMode):
    """Finishes each reduction of a DTensor at once.

    torch leaves it as a partial result on each rank, which `item()` and some operations then use.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if type(result) in (list, tuple):
            return type(result)(map(_finished, result))
        return _finished(result)


def _finished(value: Any) -> Any:
    placements = getattr(value, "placements", ()) if isinstance(value, Tensor) else ()
    if not any(each.is_partial() for each in placements):
        return value
    from torch.distributed.tensor import Replicate

    return value.redistribute(placements=[Replicate() if p.is_partial() else p for p in placements])


class SharedDraws:
    """Random numbers that are the same on every rank, or replicas would step apart."""

    def __init__(self, state: randomness.RandomState, device: torch.device) -> None:
        self.state, self._device = state, device

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with randomness.random_state_kept(self._device):
            randomness.restore(self.state, self._device)
            yield
            self.state = randomness.capture(self._device)
