"""Gradient hooks that handlers put on a pass's outputs, such as its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from evtrain.torch_internals import tensor_hooks

# By the index of the output.
Hooks = dict[int, list[Callable[[Tensor], Any]]]


class OutputHooks:
    """Handlers get copies of the outputs, and the loss's gradient passes through no other copy.

    So their hooks are taken off the copies, and put on the tensors that the function has returned.
    Make this after the forward pass, since a backend's own hooks must stay where they are.
    """

    def __init__(self, copies: dict[int, Tensor]) -> None:
        self._copies, self._first_id = copies, RemovableHandle.next_id

    def take(self) -> Hooks:
        """Remove the hooks that were registered since, and return them."""
        taken: Hooks = {}
        for index, copy in self._copies.items():
            table = tensor_hooks(copy)
            hooks = [table.pop(key) for key in list(table) if key >= self._first_id]
            if copy.retains_grad:
                hooks.append(partial(_retain, copy))
            if hooks:
                taken[index] = hooks
        return taken


def register(hooks: Hooks, outputs: list[Tensor]) -> None:
    """Put the hooks on these outputs."""
    for index, each in hooks.items():
        for hook in each:
            outputs[index].register_hook(hook)


def _retain(copy: Tensor, gradient: Tensor) -> None:
    copy.grad = gradient.clone()
