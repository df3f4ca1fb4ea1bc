"""Data parallelism on torch's DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evtrain import Layout, Pack, Trainer, replace, wrap
from evtrain.concerns import Sharding
from evtrain.events import BackwardEvent, PrepareEvent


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
        super().__init__(trainer.model.to(trainer.device), trainer.optimizers)
        self._options = options
        self._wrap()

    def refresh(self) -> None:
        # DDP never reduces a parameter that was frozen when it was built.
        super().refresh()
        self._wrap()

    def _wrap(self) -> None:
        if old := getattr(self, "module", None):
            old._remove_autograd_hooks()
        self.module: Any = None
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
            event.loss = self._layout.module(event.loss)
        proceed()
