"""Which module first makes a NaN, in the forward pass or in the backward pass."""

from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from evtrain.trace.sink import Sink, clipped
from evtrain.trace.tensors import has_nan, tensors_in

_MARK = "evtrain.owner"


class NanSearch:
    """The search in one batch. It ends at the first NaN, since the rest follow from that one."""

    def __init__(self, model: nn.Module, sink: Sink, step: int) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._sink = sink
        self._step = step
        self._thread = get_ident()
        self._inside: list[tuple[nn.Module | None, str]] = [(None, "the loss function")]
        self._found = False

    def follow(self, value: Any, owner: str | None = None) -> None:
        """Attribute a NaN in `value`, and its new graph nodes, to `owner` or the running module."""
        owner = owner or self._inside[-1][1]
        if not self._found and has_nan(value):
            self._report(owner)
        nodes = [] if self._found else [tensor.grad_fn for tensor in tensors_in(value)]
        while nodes:
            node: Any = nodes.pop()
            # A node without inputs stands for a parameter, and outlives the batch.
            if node is not None and node.next_functions and _MARK not in node.metadata:
                node.metadata[_MARK] = owner
                node.register_hook(partial(self._after_node, owner, node.name()))
                nodes += (earlier for earlier, _ in node.next_functions)

    def enter(self, module: nn.Module, inputs: Any) -> None:
        """A module is about to run."""
        if id(module) in self._names and get_ident() == self._thread:
            self.follow(inputs)
            name = self._names[id(module)]
            place = f"module {name}" if name else "the model"
            self._inside.append((module, f"{place} ({type(module).__name__})"))

    def leave(self, module: nn.Module, output: Any) -> None:
        """A module has run."""
        if self._inside[-1][0] is module and get_ident() == self._thread:
            self.follow(output)
            self._inside.pop()

    def _after_node(self, owner: str, operation: str, made: Any, received: Any) -> None:
        if not self._found and has_nan(made) and not has_nan(received):
            self._report(f"the backward pass of {owner}, in {operation}")

    def _report(self, source: str) -> None:
        self._found = True
        self._sink.note(nan=clipped(source), step=self._step)


class ModuleHooks:
    """Tells the current `search` of each module that runs. Global hooks leave the model as it is.

    They stay until `remove`, since torch.compile compiles anew whenever the set of hooks changes.
    In compiled code they do nothing: a check would break the graph, and so change the rounding.
    """

    def __init__(self) -> None:
        self.search: NanSearch | None = None
        self._handles = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]

    def remove(self) -> None:
        """Take the hooks out."""
        for handle in self._handles:
            handle.remove()

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and self.search is not None:
            self.search.enter(module, inputs)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self.search is not None:
            self.search.leave(module, output)
