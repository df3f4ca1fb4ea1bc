"""Which parameters got a gradient. Backends fill in zeros, but a plain loop leaves them alone."""

import zlib
from array import array
from collections.abc import Mapping
from functools import partial, reduce
from operator import or_

from torch import Tensor

from evtrain.distributed.world import World
from evtrain.errors import ConfigError


class Usage:
    """Watches the order in which gradients arrive, over one window."""

    def __init__(self, parameters: Mapping[str, Tensor], world: World) -> None:
        self._world = world
        self._names = list(parameters)
        self.arrivals: list[int] = []
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(_note, self.arrivals, index))
            for index, parameter in enumerate(parameters.values())
            if parameter.requires_grad
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def clear(self) -> None:
        self.arrivals.clear()

    def used(self, lockstep: str | None, stray: bool) -> set[str]:
        """The names that any rank used. `lockstep` names a backend that needs all ranks alike."""
        own = sum(1 << index for index in set(self.arrivals))
        order = zlib.crc32(array("I", self.arrivals))
        ranks = self._world.distinct("finishing gradients", (own, order, stray))
        masks, orders, strays = zip(*ranks, strict=True)
        if any(strays):
            raise ConfigError(
                "A gradient came from a backward pass besides the trainer's, and this backend "
                "cannot reduce it. No weight was changed. Add extra terms to event.loss in "
                "pre_backward, checkpoint with use_reentrant=False, or use DDP()."
            )
        anywhere = reduce(or_, masks)
        if lockstep and len(set(orders)) > 1:
            differing = self._named(reduce(or_, (mask ^ anywhere for mask in masks)))
            raise ConfigError(
                f"The ranks used different parameters {sorted(differing)[:3] or 'or orders'} in "
                f"this window, so {lockstep} has mixed up their gradients. No weight was changed. "
                "Use the same parameters on every rank in each micro-batch, or use DDP()."
            )
        return self._named(anywhere)

    def _named(self, mask: int) -> set[str]:
        bits = reversed(f"{mask:b}")
        return {name for name, bit in zip(self._names, bits, strict=False) if bit == "1"}


def _note(arrivals: list[int], index: int, parameter: Tensor) -> None:
    arrivals.append(index)
