"""Data parallelism on torch's DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evtrain import Layout, Pack, Trainer, replace, wrap
from evtrain.concerns import Sharding
from evtrain.events import BackwardEvent, PrepareEvent
from evtrain.sharding import place


class _Gate(nn.Module):
    """Holds the parameters, and passes the finished loss through.

    DDP looks for unused parameters from its module's output. Giving it the final loss, rather
    than the model, covers every way to use a parameter: other methods, several calls, and terms
    that handlers add. Earlier micro-batches and evaluation never meet DDP at all.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DDPLayout(Layout):
    """Whole tensors on every rank. `module` is the DistributedDataParallel, for comm hooks."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        list(place(trainer))
        super().__init__(trainer)
        self._options = options
        self._reduced: list[int] = []
        self._wrap()

    def outdated(self) -> bool:
        # After an error in a backward pass, the reducer would wait for the rest of it for ever.
        return self._reducing or super().outdated()

    def refresh(self) -> None:
        # DDP never reduces a parameter that was frozen when it was built.
        super().refresh()
        self._wrap()

    def reduce_in(self, event: BackwardEvent, backward: Callable[[], Any]) -> None:
        """Run a window's last backward pass, averaging each gradient as it is ready."""
        event.loss, self._reducing = self.module(event.loss), True
        try:
            backward()
        except RuntimeError as error:
            if "ready only once" in str(error):
                error.add_note("Reentrant checkpointing needs DDP(find_unused_parameters=False).")
            raise
        self._reducing, self._reduced = False, self._versions()

    def finish_gradients(self, late: bool) -> None:
        if not late or not self.world.any(self._versions() != self._reduced):
            return
        # What the ranks share is unchanged by a second average.
        parameters = list(self.model.parameters())
        present = self.world.all_gather([parameter.grad is not None for parameter in parameters])
        for parameter, *flags in zip(parameters, *present, strict=True):
            if any(flags):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.world.reduce(own, "mean")

    def _versions(self) -> list[int]:
        return [-1 if p.grad is None else p.grad._version for p in self.parameters.values()]

    def _wrap(self) -> None:
        if old := getattr(self, "module", None):
            old._remove_autograd_hooks()
        self.module: Any = None
        self._reducing = False
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            self.module = DistributedDataParallel(_Gate(self.model), **self._options)
            # The trainer shares buffers itself, after each update.
            self.module.will_sync_module_buffers = lambda: False


class DDP(Pack):
    """Every rank holds the whole model, and gradients are averaged once per window.

    `options` go to DistributedDataParallel. A parameter that no rank used keeps `grad=None`, as
    on one process. `find_unused_parameters=False` saves that search, and is needed for reentrant
    activation checkpointing.
    """

    name = "ddp"

    def __init__(self, **options: Any) -> None:
        self._options = {"find_unused_parameters": True, "gradient_as_bucket_view": True, **options}

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.size > 1

    def declarations(self) -> list[object]:
        return [Sharding("DDP")]

    @replace("prepare")
    def replicate(self, event: PrepareEvent) -> Layout:
        self._layout = DDPLayout(event.trainer, self._options)
        return self._layout

    @wrap("backward", fillers=True)
    def reduce_last(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        if event.last:
            self._layout.reduce_in(event, proceed)
        else:
            proceed()
