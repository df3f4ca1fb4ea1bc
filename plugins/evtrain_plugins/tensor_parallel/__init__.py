"""Tensor parallelism, on torch's `parallelize_module`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from evtrain import ConfigError, Pack, Trainer, torch_internals, world, wrap
from evtrain.concerns import ModelParallel
from evtrain.errors import require_count, unknown
from evtrain.events import BatchEvent, PrepareEvent
from evtrain.sharding import on_meta
from evtrain_plugins.tensor_parallel.checks import PlanCheck
from evtrain_plugins.tensor_parallel.dropout import OwnMasks
from evtrain_plugins.tensor_parallel.plans import Entry, Plan, resolve
from evtrain_plugins.tensor_parallel.styles import STYLES


class TensorParallel(Pack):
    """Divide the layers of one model among each run of `size` ranks, which get the same batches.

    Args:
        size: How many ranks share a model, usually those of one machine.
        plan: Patterns of module names, each with one of torch's parallel styles or the name of
            one. By default the model's own `tp_plan`, which most transformers models have.
    """

    def __init__(self, size: int, plan: Plan | None = None) -> None:
        require_count("TensorParallel's size", size)
        if not isinstance(plan, Mapping | None):
            raise ConfigError(f"The plan is {plan!r}. Give a mapping from patterns to styles.")
        for pattern, style in (plan or {}).items():
            if not isinstance(pattern, str):
                raise ConfigError(f"The plan has the key {pattern!r}. Give a pattern of names.")
            if not isinstance(style, ParallelStyle) and style not in list(STYLES):
                raise unknown("style", style, STYLES, f"It is the style of {pattern}.")
        self.size, self.plan = size, plan
        self._entries: dict[nn.Module, Entry] = {}

    def __repr__(self) -> str:
        return f"TensorParallel({self.size})"

    def declarations(self) -> list[object]:
        return [ModelParallel(self.size, self._divide)]

    def init_context(self) -> AbstractContextManager[None]:
        """Modules built inside take no memory until they are initialised, block by block."""
        return on_meta()

    def setup(self, trainer: Trainer) -> None:
        self._entries = resolve(trainer.model, self.plan, self.size)

    def explain(self) -> list[str]:
        """Its line in `trainer.explain()`."""
        return [f"{len(self._entries)} layers, each across {self.size} ranks"]

    @wrap("parallelize")
    def choose_layers(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        """Read the plan again, since layers may have been converted after `setup`."""
        self.setup(event.trainer)
        torch_internals.allow_recomputing_draws_beside_dtensors()
        lines = [f"{name} {type(style).__name__}" for name, style, _ in self._entries.values()]
        event.trainer.world.require_equal("tensor-parallel plans", lines)
        # The models of transformers are written for their own plans, and need no check.
        entries = {
            layer: entry
            for layer, entry in self._entries.items()
            if self.plan or not type(entry.holder).__module__.startswith("transformers.")
        }
        self._check = PlanCheck(event.trainer, entries if self.size > 1 else {})
        self._masks = OwnMasks(event.trainer, self._entries)
        proceed()

    @wrap("forward", fillers=True)
    def watch_first_pass(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        watchers: list[Any] = [self._check] if self._check.is_due else []
        if event.training and self._masks.is_due:
            watchers.append(self._masks)
        # A replayed pass would not change generators.
        event.eager |= bool(watchers or self._masks.drawing_modules)
        with ExitStack() as stack:
            if watchers:  # so that no compiled graph has their hooks
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for watcher in watchers:
                stack.enter_context(watcher.watching())
            proceed()

    def _divide(self, modules: list[nn.Module], devices: DeviceMesh) -> None:
        # By the whole parameter, so that tied layers stay tied.
        divided: dict[nn.Parameter, nn.Parameter] = {}
        for layer in filter(self._entries.__contains__, modules):
            entry, before = self._entries[layer], dict(layer.named_parameters())
            buffers = dict(layer.named_buffers())
            # The ranks have the same weights already, so each cuts out its own part.
            parallelize_module(layer, devices, entry.style, src_data_rank=None)
            for name, whole in before.items():
                if (part := layer.get_parameter(name)) is not whole:
                    _require_plain_placement(f"{entry.name}.{name}", part)
                    part.requires_grad_(whole.requires_grad)
                    _put(layer, name, divided.setdefault(whole, part))
            for name, buffer in buffers.items():  # torch has made DTensors of them too
                _put(layer, name, buffer)
            layer.register_forward_pre_hook(_sum_differentiably)
            layer.register_forward_hook(_await_output)
        for whole in divided:  # the optimizer and the user's own lists still hold it
            whole.data, whole.grad = whole.new_empty(0), None


def _put(layer: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, key = name.rpartition(".")
    setattr(layer.get_submodule(path), key, tensor)


def _sum_differentiably(layer: nn.Module, inputs: Any) -> Any:
    """Sum a whole input's gradient in `redistribute`, whose backward pass has a graph.

    Otherwise `from_local` would sum it, and silently cut the graph of a gradient penalty.
    """
    first = inputs[0] if inputs and not torch.compiler.is_compiling() else None
    if isinstance(first, DTensor) and first.requires_grad and first.placements[0].is_replicate():
        if torch.__version__ < "2.13":  # there, its backward pass has no graph either
            first.register_hook(_refuse_graph)
        return first.redistribute(placements=first.placements), *inputs[1:]
    return None


def _refuse_graph(gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise ConfigError(
            "This torch cannot differentiate a gradient that has passed a divided layer, as "
            "create_graph=True asks. Use torch 2.13 or newer, or leave TensorParallel out."
        )


def _await_output(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """An output may be a collective under way, which a compiled block cannot differentiate."""
    is_pending = not torch.compiler.is_compiling() and hasattr(output, "wait")
    return _Awaited.apply(output) if is_pending else None  # type: ignore[no-untyped-call]


class _Awaited(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pending: Any) -> Any:
        return pending.wait().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


def _require_plain_placement(name: str, parameter: Any) -> None:
    if [type(each) for each in getattr(parameter, "placements", ())] not in ([Shard], [Replicate]):
        raise ConfigError(
            f"The style of {name} made it neither Shard(dim) nor Replicate(), so it could not be "
            "saved. Use another style."
        )


def across_all_ranks() -> TensorParallel:
    """The pack named "tensor-parallel": one model for the whole job, by its own plan."""
    return TensorParallel(world().size)
