"""Data parallelism: the whole model on every rank."""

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


def _with_sparse_gradients(model: nn.Module) -> set[Any]:
    return {m.weight for m in model.modules() if getattr(m, "sparse", False) is True}


class ReplicatedLayout(Layout):
    """Whole tensors on every rank, whose gradients are averaged after the backward pass.

    On one machine's CPUs that is quickest, since there is no idle core to overlap it with.
    """

    def __init__(self, trainer: Trainer) -> None:
        list(place(trainer, broadcast=True))
        super().__init__(trainer)

    def track(self) -> None:
        super().track()
        self._flat: list[Tensor] = []
        self._views: dict[Tensor, Tensor] = {}

    def finish_gradients(self, late: bool) -> None:
        if not self._flat:
            self._allocate()
        gradients = [parameter.grad for parameter in self._views]
        missing = {index for index, gradient in enumerate(gradients) if gradient is None}
        unused = set.intersection(*self.world.exchange("finishing gradients", missing))
        for view, gradient in zip(self._views.values(), gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                torch.div(gradient.detach().to_dense(), self.world.size, out=view)
        for flat in self._flat:
            self.world.sum_(flat)
        for index, (parameter, view) in enumerate(self._views.items()):
            if index not in unused:
                # Never the view itself, which a handler could lead astray by assigning its `data`.
                parameter.grad = view.to_sparse(1) if parameter in self._sparse else view.detach()

    def _allocate(self) -> None:
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._sparse = _with_sparse_gradients(self.model)
        for dtype in dict.fromkeys(parameter.dtype for parameter in trainable):
            members = [parameter for parameter in trainable if parameter.dtype == dtype]
            sizes = [parameter.numel() for parameter in members]
            self._flat.append(members[0].new_empty(sum(sizes)))
            for parameter, piece in zip(members, self._flat[-1].split(sizes), strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views[parameter] = piece.as_strided(parameter.shape, strides)


class DDPLayout(ReplicatedLayout):
    """The same, averaged during the backward pass by `module`, a DistributedDataParallel."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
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
        # These are the reducer's own views, whose `data` a handler must not be able to assign.
        for parameter in self.parameters.values():
            if parameter.grad is not None and not parameter.grad.requires_grad:
                parameter.grad = parameter.grad.detach()
        self._reducing, self._reduced = False, self._versions()

    def finish_gradients(self, late: bool) -> None:
        # What the ranks share already is unchanged by a second average.
        if late and self.world.any(self._versions() != self._reduced):
            super().finish_gradients(late)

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

    A parameter that no rank used keeps `grad=None`, as on one process. Accelerators, several
    machines, or any `options`, which go to it, bring in torch's DistributedDataParallel. There,
    `find_unused_parameters=False` saves a search, and is needed for reentrant checkpointing.
    """

    name = "ddp"

    def __init__(self, **options: Any) -> None:
        self._options = options

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.size > 1

    def setup(self, trainer: Trainer) -> None:
        self._overlapping: DDPLayout | None = None

    def declarations(self) -> list[object]:
        return [Sharding("DDP")]

    @replace("prepare")
    def replicate(self, event: PrepareEvent) -> Layout:
        trainer = event.trainer
        if trainer.device.type == "cpu":
            if trainer.world.shares_memory and not self._options:
                return ReplicatedLayout(trainer)
        elif _with_sparse_gradients(trainer.model):  # which NCCL cannot reduce
            return ReplicatedLayout(trainer)
        defaults = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
        self._overlapping = DDPLayout(trainer, defaults | self._options)
        return self._overlapping

    @wrap("backward", fillers=True, on_shards=True)
    def reduce_last(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        if event.last and self._overlapping is not None:
            self._overlapping.reduce_in(event, proceed)
        else:
            proceed()
