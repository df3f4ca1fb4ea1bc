"""Finding out how many items a scalar is a mean over, from the pass that made it."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from evtrain.data.batches import IGNORED_LABEL
from evtrain.distributed.randomness import random_state_kept
from evtrain.torch_internals import gradient_shape, may_be_written, saved_for_backward

# What was divided by. One that was kept in 16 bits is only known to lie in a range.
Divisors = set[range]
_MEAN = 1  # reduction="mean", as autograd keeps it
_NOTED = "evtrain: divisors"  # in the metadata of a compiled graph's node


def divisors_in_graph(loss: Tensor) -> Divisors:
    """Read from the scalar end of the loss's graph, so that the pass itself runs untouched."""
    known: dict[Any, Divisors] = {}
    last = loss.grad_fn, loss.output_nr
    pending: list[Any] = [last] if loss.grad_fn else []
    while pending:  # no recursion, since a loss may be a sum of thousands of terms
        node, output = pending[-1]
        terms = [
            (term, index)
            for term, index in node.next_functions
            if term and (math.prod(gradient_shape(term, index)) == 1 or "Stack" in term.name())
        ]
        if noted := node.metadata.get((_NOTED, output)):
            known[pending.pop()] = noted
        elif unknown := [term for term in terms if term not in known]:
            pending += unknown
        else:
            inner = set().union(*(known[term] for term in terms))
            known[pending.pop()] = inner | _divisors_of(node, bool(inner))
    return known.get(last, set())


def with_visible_means(graph: GraphModule) -> Callable[[Any, Sequence[Any]], Any]:
    """For a graph that torch.compile has traced: `run(compiled, inputs)`, for a checked pass.

    Compiled, it is a single node to autograd. So it first runs uncompiled, on copies and with no
    gradients, to learn what its scalars average. The pass itself is then the same as any other,
    which keeps a resumed run exact.
    """
    values = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    if not any(isinstance(v, Tensor) and v.requires_grad and not v.ndim for v in values):
        return lambda compiled, inputs: compiled(*inputs)
    uncompiled = GraphModule(graph, copy.deepcopy(graph.graph))
    written = list(map(may_be_written, graph.graph.find_nodes(op="placeholder")))

    def run(compiled: Any, inputs: Sequence[Any]) -> Any:
        watcher, copies, device = MeanWatcher(), list(inputs), torch.device("cpu")
        for index, value in enumerate(inputs):
            if not isinstance(value, Tensor):
                continue
            # Weights are detached too, or autocast would cache casts that have no gradient.
            stays = isinstance(value, Parameter) and not written[index]
            copies[index] = value.detach() if stays else value.detach().clone()
            device = device if value.is_cpu else value.device
            if not value.ndim:  # it may be a mean from before a break in the graph
                watcher.note(copies[index], divisors_in_graph(value))
        with random_state_kept(device), torch.no_grad(), watcher:
            found = list(map(watcher.divisors, uncompiled(*copies)))
        del watcher, copies
        outputs = compiled(*inputs)
        for output, divisors in zip(outputs, found, strict=True):
            if divisors and isinstance(output, Tensor) and output.grad_fn:
                node: Any = output.grad_fn
                node.metadata[_NOTED, output.output_nr] = divisors
        return outputs

    return run


def _divisors_of(node: Any, of_means: bool) -> Divisors:
    name = node.name()
    if name.startswith("NllLoss") and saved_for_backward(node, "reduction") == _MEAN:
        target, ignored = (saved_for_backward(node, key) for key in ("target", "ignore_index"))
        # Autograd gives the index back without its sign.
        return _counted(target, (ignored + 2**63) % 2**64 - 2**63)
    if name.startswith("MeanBackward") or saved_for_backward(node, "reduction") == _MEAN:
        term, index = node.next_functions[0]
        return _as_divisor(math.prod(gradient_shape(term, index))) if term else set()
    if name.startswith("DivBackward") and not of_means:
        return _as_divisor(saved_for_backward(node, "other"))
    # A compiled graph, or a function of the user's, keeps its divisor for its backward pass.
    return set().union(*map(_as_divisor, saved_for_backward(node, "tensors") or ()))


class MeanWatcher(TorchFunctionMode):
    """Finds divisors when there is no graph, by following scalars as they are computed."""

    def __init__(self) -> None:
        # The tensors are kept too, so that Python cannot reuse their ids.
        self._tensors: dict[int, tuple[Tensor, Divisors]] = {}
        self._numbers: dict[float, Divisors] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Compiled code would hide its means, or be compiled a second time.
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def note(self, tensor: Tensor, divisors: Divisors) -> None:
        self._tensors[id(tensor)] = tensor, divisors

    def divisors(self, value: object) -> Divisors:
        if isinstance(value, float):
            return self._numbers.get(value, set())
        return self._tensors[id(value)][1] if id(value) in self._tensors else set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(options := kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if not args:
            return result
        if isinstance(result, float):  # as from item()
            self._numbers[result] = self.divisors(result) | self.divisors(args[0])
        elif isinstance(result, Tensor) and (result.numel() == 1 or name == "stack"):
            terms = args[0] if name == "stack" else args
            found = set().union(*(self.divisors(t) for t in terms if isinstance(t, Tensor)))
            is_mean = options.get("reduction") == "mean"
            if is_mean and func in (F.cross_entropy, F.nll_loss):
                found |= _counted(args[1], options.get("ignore_index", IGNORED_LABEL))
            elif is_mean or name == "mean":
                found |= _as_divisor(len(args[2]) if func is F.ctc_loss else args[0].numel())
            elif name in ("div", "truediv", "itruediv", "divide") and args[1:] and not found:
                found = _as_divisor(args[1])
            if found:
                self.note(result, found)
        return result


def _counted(target: Tensor | None, ignored: int) -> Divisors:
    if target is None or target.is_floating_point():
        return set()
    return _as_divisor((target != ignored).sum())


def _as_divisor(value: Any) -> Divisors:
    error = 0.0
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        error = torch.finfo(value.dtype).eps if value.is_floating_point() else 0.0
        value = value.item()
    if not isinstance(value, int | float) or not 1 <= value < 2**53:
        return set()
    slack = value * error / 2 + 0.01  # a count may have had an epsilon added
    whole = range(math.ceil(value - slack), math.floor(value + slack) + 1)
    return {whole} if whole else set()
