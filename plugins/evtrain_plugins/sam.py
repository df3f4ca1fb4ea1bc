"""Sharpness-aware minimization."""

import math
from numbers import Real

import torch

from evtrain import ConfigError, Pack, Trainer, needs_closure, replace
from evtrain.events import UpdateEvent
from evtrain.toolkit import Snapshot, buffer_slots


class SAM(Pack):
    """Sharpness-aware minimization: step with the gradient at a point `rho` uphill of the weights.

    Each window runs twice, and buffers change only in the first run. Guards see the first gradient;
    clipping applies to both.
    """

    def __init__(self, rho: float = 0.05) -> None:
        if not isinstance(rho, Real) or not 0 < float(rho) < math.inf:
            raise ConfigError(f"SAM's rho is {rho!r}. Give a number above zero, such as 0.05.")
        self.rho: float = float(rho)

    def __repr__(self) -> str:
        return f"SAM({self.rho:g})"

    def setup(self, trainer: Trainer) -> None:
        if any(map(needs_closure, trainer.optimizers)):
            raise ConfigError(
                "SAM and the optimizer would both evaluate the window again. Keep one."
            )
        self._buffers = Snapshot(buffer_slots(trainer.model))

    @replace("optimizer_step", on_shards=True)
    def step(self, event: UpdateEvent) -> None:
        if event.optimizer is event.optimizers[0]:
            self._buffers.take()
            self._climb_and_evaluate(event)
            # The guards have not seen this gradient. If it is unusable, take a plain step.
            if not event.trainer.layout.norm(2).isfinite():
                event.trainer.layout.publish()
                event.closure()
            self._buffers.restore()
        event.trainer.layout.step_optimizer(event.optimizer)

    def _climb_and_evaluate(self, event: UpdateEvent) -> None:
        layout = event.trainer.layout
        reach = self.rho / (layout.norm(2) + 1e-12)
        before = []
        with torch.no_grad():
            for shard in layout.shards().values():
                if shard.held is not None and (gradient := shard.held.grad) is not None:
                    before.append((shard.weight, shard.weight.clone()))
                    uphill = shard.part(gradient.to_dense() if gradient.is_sparse else gradient)
                    shard.weight.add_(uphill * reach.to(uphill.device))
        try:
            layout.publish()
            event.closure()
        except BaseException:
            layout.unpublished = True
            raise
        finally:
            for weight, original in before:
                weight.copy_(original)
