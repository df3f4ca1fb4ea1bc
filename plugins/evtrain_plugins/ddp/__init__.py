"""Data parallelism: the whole model on every rank."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evtrain import ConfigError, Layout, Pack, Trainer, replace, torch_internals, wrap
from evtrain.concerns import Sharding
from evtrain.errors import unknown
from evtrain.events import BackwardEvent, LossFunction, PrepareEvent
from evtrain.sharding import DividedLayout, Drift, copy_first_ranks, place
from evtrain_plugins.ddp.buckets import Buckets

_PASSED_ON = (
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "bucket_cap_mb",
    "bucket_cap_mb_list",
    "batched_grad_copy",
    "lazy_bucket_allocation",
)
# The trainer places the model, chooses the group, and keeps weights and buffers equal.
_NEEDLESS = (
    "device_ids",
    "output_device",
    "dim",
    "process_group",
    "init_sync",
    "broadcast_buffers",
    "forward_sync_buffers",
    "check_reduction",
    "static_graph",
)
_REFUSED = {
    "mixed_precision": "Precision() does that under every backend",
    "device_mesh": "the trainer's own mesh says which ranks divide the data",
    "skip_all_reduce_unused_params": "ranks that used different parameters would hang",
    **dict.fromkeys(
        ["delay_all_reduce_named_params", "param_to_hook_all_reduce"],
        "it would average on every micro-batch, not once in a window",
    ),
}


class DDP(Pack):
    """Every rank holds the whole model, and gradients are averaged once per window.

    That overlaps with the last backward pass. A parameter that no rank used keeps `grad=None`, as
    on one process. `options` are those of torch's DistributedDataParallel, which then does the
    work, unless they only promise it a graph that never changes.
    """

    name = "ddp"

    def __init__(self, **options: Any) -> None:
        known = inspect.signature(DistributedDataParallel).parameters
        for name, value in options.items():
            if name not in known or name == "module":
                raise unknown("option of DDP", name, known.keys() - {"module"})
            if name not in _PASSED_ON and name not in _NEEDLESS and value not in (None, False):
                reason = _REFUSED.get(name, "evtrain has not been tested with it")
                raise ConfigError(f"DDP cannot take {name}: {reason}. Leave it out.")
        self._group = options.get("process_group")
        self._options = {name: options[name] for name in _PASSED_ON if name in options}
        # torch would take these promises on trust, and average wrongly if a window broke them.
        # The buckets search no graph either, and need no promise.
        is_static = options.get("static_graph") or not options.get("find_unused_parameters", True)
        self._uses_torch = bool(self._options) and not is_static

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.size > 1

    def declarations(self) -> list[object]:
        return [Sharding("DDP")]

    @replace("prepare")
    def replicate(self, event: PrepareEvent) -> Layout:
        trainer = event.trainer
        peers = [trainer.mesh.world_rank(rank) for rank in range(trainer.mesh.data_size)]
        if self._group is not None and dist.get_process_group_ranks(self._group) != peers:
            raise ConfigError(
                f"DDP's process_group is not the data-parallel ranks, {peers}. Leave it out."
            )
        if trainer.mesh.model_size > 1:  # torch's DistributedDataParallel takes no DTensors
            self._layout: Averaging = DividedReplicas(trainer, self._options.get("bucket_cap_mb"))
            return self._layout
        list(place(trainer, broadcast=True))
        # NCCL cannot reduce sparse gradients, which the buckets make dense.
        needs_buckets = trainer.device.type != "cpu" and _with_sparse_gradients(trainer.model)
        if self._uses_torch and not needs_buckets:
            self._layout = TorchLayout(trainer, self._options)
        else:
            self._layout = ReplicatedLayout(trainer, self._options.get("bucket_cap_mb"))
        return self._layout

    @wrap("backward", fillers=True)
    def reduce_last(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        if event.final:
            self._layout.reduce_during(event, proceed)
        else:
            proceed()


class Averaging(Layout):
    """The ranks of a data-parallel group hold the same tensors, and average their gradients."""

    # After a backward pass that has averaged: the parameters that this rank had no gradient for,
    # and whether some gradient came too late.
    _reduced: tuple[list[Tensor], bool] | None = None

    def __init__(self, trainer: Trainer, bucket_mb: float | None = None) -> None:
        self._bucket_mb = bucket_mb
        self._drift = Drift(trainer.model, trainer.mesh)
        super().__init__(trainer)

    def track(self) -> None:
        super().track()
        self._trainable: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        if old := vars(self).pop("_buckets", None):
            old.close()

    @cached_property
    def _buckets(self) -> Buckets:
        group = self.mesh.data_group(self.device)
        return Buckets(self._trainable, _with_sparse_gradients(self.model), group, self._bucket_mb)

    def call(self, fn: LossFunction, batch: Any) -> Any:
        if not (self._drift.windows_left and torch.is_grad_enabled()):
            return super().call(fn, batch)
        with self._drift.noting_changes(self.parameters):
            return super().call(fn, batch)

    def reduce_during(self, event: BackwardEvent, backward: Callable[[], Any]) -> None:
        """Run a window's last backward pass, averaging the gradients as they come."""
        if self._buckets.is_small:
            backward()
        else:
            self._reduced = self._buckets.reduce(backward)

    def finish_gradients(self) -> None:
        self._drift.check()
        reduced, self._reduced = self._reduced, None
        if reduced is None and self._buckets.is_small:
            self._buckets.reduce_in_one_hop()
            return
        missing, late = reduced or self._buckets.reduce()
        ids = set(map(id, missing))
        own = {index for index, p in enumerate(self._trainable) if id(p) in ids} if ids else set()
        unused, late = self.mesh.fold(
            "finishing gradients", (own, late), lambda a, b: (a[0] & b[0], a[1] or b[1])
        )
        if late:
            # What the ranks share already is unchanged by a second average.
            self._buckets.reduce()
        for index in unused:
            self._trainable[index].grad = None

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._reduced = None
        self._drift.clear()


class ReplicatedLayout(Averaging):
    """Whole tensors on every rank."""

    def __init__(self, trainer: Trainer, bucket_mb: float | None = None) -> None:
        self._equal = set(trainer.model.parameters())
        super().__init__(trainer, bucket_mb)

    def track(self) -> None:
        super().track()
        for parameter in self.model.parameters():
            if parameter not in self._equal:  # it has joined since, with each rank's own values
                copy_first_ranks(parameter, self.mesh)
        self._equal = set(self.model.parameters())


class DividedReplicas(Averaging, DividedLayout):
    """Each group of ranks that shares a model is one replica."""

    def reduce_during(self, event: BackwardEvent, backward: Callable[[], Any]) -> None:
        if self.mesh.data_size > 1:
            super().reduce_during(event, backward)
        else:
            backward()

    def finish_gradients(self) -> None:
        if self.mesh.data_size > 1:
            Averaging.finish_gradients(self)
        DividedLayout.finish_gradients(self)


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


class TorchLayout(ReplicatedLayout):
    """The same, averaged by `module`, a DistributedDataParallel with the user's options."""

    module: Any = None

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._options = {"find_unused_parameters": True, "gradient_as_bucket_view": True, **options}
        super().__init__(trainer)

    def track(self) -> None:
        """DDP never reduces a parameter that was frozen when it was built."""
        super().track()
        if self.module is not None:
            torch_internals.remove_ddp_hooks(self.module)
        self.module, self._reducing = None, False
        if self._trainable:
            # The ranks agree already, and their caches may differ in size.
            self.module = DistributedDataParallel(
                _Gate(self.model),
                process_group=self.mesh.data_group(self.device),
                init_sync=False,
                **self._options,
            )
            # The trainer broadcasts buffers itself, after each update.
            self.module.will_sync_module_buffers = lambda: False

    def outdated(self) -> bool:
        # After an error in a backward pass, the reducer would wait for the rest of it for ever.
        return self._reducing or super().outdated()

    def reduce_during(self, event: BackwardEvent, backward: Callable[[], Any]) -> None:
        event.loss, self._reducing = self.module(event.loss), True
        try:
            backward()
        except RuntimeError as error:
            if "ready only once" in str(error):
                error.add_note("Reentrant checkpointing needs DDP() with no options.")
            raise
        # These are the reducer's own views, whose `data` a handler must not be able to assign.
        for parameter in self._trainable:
            if parameter.grad is not None and not parameter.grad.requires_grad:
                parameter.grad = parameter.grad.detach()
        self._reducing, self._reduced = False, ([], False)


def _with_sparse_gradients(model: nn.Module) -> set[Any]:
    return {m.weight for m in model.modules() if getattr(m, "sparse", False) is True}
