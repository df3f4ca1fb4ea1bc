"""Which module first makes a NaN, in the forward pass or in the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from evtrain.trace.sink import Sink, clipped
from evtrain.trace.tensors import has_nan, tensors_in

_MARK = "evtrain.owner"
_OUTSIDE = "the loss function"


class NanSearch:
    """The search in one batch. It ends at the first NaN, since the rest follow from that one."""

    def __init__(self, model: nn.Module, sink: Sink, step: int) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._sink = sink
        self._step = step
        self._thread = get_ident()
        self._inside = [_OUTSIDE]
        self._found = False

    @contextmanager
    def in_modules(self, batch: Any) -> Iterator[None]:
        """Follow the modules that run inside. Global hooks leave the model itself as it is."""
        self._check(batch, "the batch")
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def follow(self, value: Any, owner: str | None = None) -> None:
        """Put what is new in `value` and in its graph down to `owner`, or the running module."""
        owner = owner or self._inside[-1]
        self._check(value, owner)
        nodes = [] if self._found else [tensor.grad_fn for tensor in tensors_in(value)]
        while nodes:
            node: Any = nodes.pop()
            # A node without inputs stands for a parameter, and outlives the batch.
            if node is not None and node.next_functions and _MARK not in node.metadata:
                node.metadata[_MARK] = owner
                node.register_hook(partial(self._after_node, owner, node.name()))
                nodes += (earlier for earlier, _ in node.next_functions)

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if self._follows(module):
            self.follow(inputs)
            name = self._names[id(module)]
            self._inside.append(f"{f'module {name}' if name else 'the model'} ({_kind(module)})")

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._follows(module):
            self.follow(output)
            self._inside.pop()

    def _follows(self, module: nn.Module) -> bool:
        # In compiled code a check would break the graph, and so change the rounding.
        if torch.compiler.is_compiling():
            return False
        return id(module) in self._names and get_ident() == self._thread

    def _after_node(self, owner: str, operation: str, made: Any, received: Any) -> None:
        if not self._found and has_nan(made) and not has_nan(received):
            self._report(f"the backward pass of {owner}, in {operation}")

    def _check(self, value: Any, owner: str) -> None:
        if not self._found and has_nan(value):
            self._report(owner)

    def _report(self, source: str) -> None:
        self._found = True
        self._sink.note(nan=clipped(source), step=self._step)


def _kind(module: nn.Module) -> str:
    return type(module).__name__
