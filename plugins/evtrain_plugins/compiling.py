"""torch.compile for the loss function, with the model inside it."""

import inspect
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from evtrain import ConfigError, Layout, Pack, Trainer, on, wrap
from evtrain.concerns import Replays, Sharding
from evtrain.errors import unknown
from evtrain.events import BatchEvent, Event, LossFunction, PrepareEvent
from evtrain.sharding import GatheringLayout, Selector, find_blocks
from evtrain.toolkit import with_visible_means
from evtrain.torch_internals import (
    compile_as_one_frame,
    compile_checkpoints_with_side_effects,
    graph_compiler,
    tensor_hooks,
)

logger = logging.getLogger("evtrain")
_WITHOUT_CUDA_GRAPHS = {
    ("mode", "reduce-overhead"): "default",
    ("mode", "max-autotune"): "max-autotune-no-cudagraphs",
    ("backend", "cudagraphs"): "aot_eager",
}
# A function that calls a layer more often than this in one pass is taken to be decoding.
_MOST_CALLS = 2
# By then something has been compiled, even if other packs ran the first passes eagerly.
_FIRST_PASSES = 8
_NOTHING_COMPILED = (
    "Compile has compiled nothing, so the job runs eagerly. Check that blocks= names more than "
    "single layers, and that compiling is not turned off. TORCH_LOGS=graph_breaks shows more."
)


_UNREACHED_HOOK = (
    "A hook or retain_grad() asks for the gradient of a tensor, such as the logits, from which the "
    "same compiled graph computes the loss. Autograd does not see inside that graph, and would "
    "miss the gradient. Use Compile(loss=False) and compute the loss outside the model, or compile "
    "only the inner modules with Compile(blocks=...)."
)


@dataclass
class _Pass:
    """What a forward pass and the compiled graphs that it runs tell each other."""

    is_watched: bool = False
    graphs: int = 0
    # Gradient hooks with lower ids may be a sharding backend's.
    first_hook: int = 0


_current: ContextVar[_Pass | None] = ContextVar("compiled pass", default=None)


@dataclass(frozen=True)
class _Backend:
    """The user's backend. Equal ones share torch's cache, so it holds no state of a trainer's."""

    backend: Any
    dynamic: bool | None

    def __call__(self, graph: Any, inputs: Any, mode: Any = None, options: Any = None) -> Any:
        # These come first, since a backend may rewrite the graph.
        run_watched, inner = with_visible_means(graph), _inner_outputs(graph)
        compiled = graph_compiler(self.backend, mode, options, self.dynamic)(graph, inputs)

        def run(*arguments: Any) -> Any:
            current = _current.get() or _Pass()
            current.graphs += 1
            outputs = (
                run_watched(compiled, arguments) if current.is_watched else compiled(*arguments)
            )
            for index in inner:
                if outputs[index].grad_fn is not None:
                    _forbid_hooks(outputs[index], current)
            return outputs

        return run


def _inner_outputs(graph: Any) -> list[int]:
    """The indices of the outputs from which the graph computes a scalar output, such as a loss."""
    outputs, ancestors = graph.graph.output_node().args[0], set[Any]()
    values = [node.meta.get("example_value") for node in outputs]
    trained = [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]
    waiting = [outputs[index] for index in trained if not values[index].ndim]
    while waiting:
        found = set(waiting.pop().all_input_nodes) - ancestors
        ancestors |= found
        waiting += found
    return [index for index in trained if outputs[index] in ancestors]


def _forbid_hooks(output: Tensor, current: _Pass) -> None:
    """A first hook, which raises if the tensor has been given others."""
    reference = weakref.ref(output)

    def check(gradient: Tensor | None) -> None:
        if (tensor := reference()) is None:
            return
        others = (key for key in tensor_hooks(tensor) if key != own)
        if tensor.retains_grad or any(key >= current.first_hook for key in others):
            raise ConfigError(_UNREACHED_HOOK)

    own = output.register_hook(check).id


class Compile(Pack):
    """Compile the loss function together with the model. Parameter names stay as they are.

    Args:
        blocks: Compile each of these modules on its own instead. With several ranks or under
            sharding the repeated blocks are, so that communication still overlaps with computing.
        loss: False compiles only the model.
        options: Those of `torch.compile`. A mode that asks for CUDA graphs gets `Capture()`.
    """

    def __init__(self, blocks: Selector = None, *, loss: bool = True, **options: Any) -> None:
        known = inspect.signature(torch.compile).parameters.keys() - {"model"}
        for name in options.keys() - known:
            raise unknown("option of torch.compile", name, known)
        self._selector, self._wants_loss = blocks, loss
        plain = _without_cuda_graphs(options)
        self._wants_cuda_graphs = plain != options
        self._options: dict[str, Any] = plain | {
            "backend": _Backend(plain.get("backend"), plain.get("dynamic"))
        }

    def setup(self, trainer: Trainer) -> None:
        self._trainer, self._blocks = trainer, find_blocks(trainer.model, self._selector)
        self._by_block = self._is_sharded = False
        self._losses: dict[int, LossFunction] | None = None
        self._passes = self._most_graphs = 0
        self._is_decoding = self._has_warned = False
        # Traced, the growing list of logged values would be a reason to compile again.
        trainer.log = torch.compiler.disable(trainer.log)  # type: ignore[method-assign]
        if self._wants_cuda_graphs and trainer.device.type == "cuda":
            if trainer.declared(Replays) is None:
                trainer.use("capture")
            if trainer.world.rank == 0:
                logger.warning(
                    "Compile leaves CUDA graphs to Capture(), since torch.compile's own overwrite "
                    "gradients and losses that are still in use. Leave the mode out, and give "
                    "packs=[Compile(), Capture()]."
                )

    def explain(self) -> list[str]:
        """Its line in `trainer.explain()`."""
        what = f"{len(self._blocks)} blocks" if self._by_block else "the model"
        what = "the loss function with the model" if self._losses else what
        if not self._most_graphs:
            return ["nothing has been compiled"]
        return [f"{what}; compiled graphs in a pass: {self._most_graphs} at most"]

    @wrap("compile")
    def compile_model(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        compile_checkpoints_with_side_effects()
        self._is_sharded = event.trainer.declared(Sharding) is not None
        self._by_block = self._selector is not None or (
            self._is_sharded and not all(map(_is_single_layer, self._blocks))
        )
        # The model is compiled in place too. Inside a compiled loss that makes no difference, and
        # it serves other functions, and a loss on which torch gives up.
        for module in self._blocks if self._by_block else [event.model]:
            if _is_from_torch(module):
                compile_as_one_frame(module, self._options)
            else:
                module.compile(**self._options)
        proceed()

    @wrap("forward", fillers=True, innermost=True)
    def run_compiled(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        fn, trainer = event.fn, self._trainer
        if self._losses is None:
            self._losses = self._compile_losses()
        event.fn = self._losses.get(id(fn), fn)
        token = _current.set(current := _Pass(event.eager and event.training))
        try:
            if event.training:
                proceed()
            else:
                with _gradient_shards_hidden(trainer.layout):
                    self._evaluate(event, proceed, is_loss=fn is trainer.loss)
        finally:
            _current.reset(token)
            event.fn = fn
        if self._is_sharded:
            current.first_hook = RemovableHandle.next_id
        self._most_graphs = max(self._most_graphs, current.graphs)
        self._passes += event.training
        if self._passes == _FIRST_PASSES:
            self.warn_if_idle(event)

    @on("on_fit_end")
    def warn_if_idle(self, event: Event) -> None:
        if self._passes and not (self._most_graphs or self._has_warned or self._trainer.world.rank):
            self._has_warned = True
            logger.warning(_NOTHING_COMPILED)

    def _compile_losses(self) -> dict[int, LossFunction]:
        trainer = self._trainer
        # A backend that gathers weights in the middle of a pass does so in hooks of its own.
        if self._by_block or not self._wants_loss or getattr(trainer.layout, "lockstep", None):
            return {}
        losses = {id(fn): fn for fn in (trainer.loss, *(phase.loss for phase in trainer.phases))}
        return {key: self._compiled(fn) for key, fn in losses.items()}

    def _compiled(self, fn: LossFunction) -> LossFunction:
        # fullgraph is asked of the model alone, since `trainer.log` ends a graph.
        options: dict[str, Any] = self._options | {"fullgraph": False}
        # With compiling turned off torch gives back what it got, which must not be the user's.
        plain = fn if inspect.isfunction(fn) else partial(fn)
        compiled: Any = torch.compile(plain, **options)
        if compiled is not fn:
            compiled.__wrapped__ = fn
        return compiled  # type: ignore[no-any-return]

    def _evaluate(self, event: BatchEvent, proceed: Callable[[], Any], is_loss: bool) -> None:
        """A function other than the loss may decode, with new shapes at each call of the model.

        That is left uncompiled. The first batch runs eagerly, to see whether it does.
        """
        if is_loss:
            proceed()
        elif event.index == 0:
            calls: Counter[int] = Counter()

            def count(module: nn.Module, arguments: Any) -> None:
                calls[id(module)] += any(True for _ in module.parameters(recurse=False))

            event.eager = True
            with torch.compiler.set_stance("force_eager"), register_module_forward_pre_hook(count):
                proceed()
            self._is_decoding = max(calls.values(), default=0) > _MOST_CALLS
        elif self._is_decoding:
            with torch.compiler.set_stance("force_eager"):
                proceed()
        else:
            proceed()


@contextmanager
def _gradient_shards_hidden(layout: Layout) -> Iterator[None]:
    """torch cannot compile for a gathered parameter whose `grad` is still the last step's shard."""
    parameters = layout.parameters.values() if isinstance(layout, GatheringLayout) else ()
    hidden = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in hidden:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in hidden.items():
            parameter.grad = gradient


def _without_cuda_graphs(given: dict[str, Any]) -> dict[str, Any]:
    plain = {
        name: _WITHOUT_CUDA_GRAPHS.get((name, value), value) if isinstance(value, str) else value
        for name, value in given.items()
    }
    if (given.get("options") or {}).get("triton.cudagraphs"):
        plain["options"] = given["options"] | {"triton.cudagraphs": False}
    return plain


def _is_from_torch(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torch.nn.")


def _is_single_layer(module: nn.Module) -> bool:
    return _is_from_torch(module) and not any(True for _ in module.children())
