"""The fixed memory in which replays leave the gradients: one buffer for each parameter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from evtrain.torch_internals import foreach_mul, foreach_zero_, use_counter


class Buffer:
    """It lies outside the graphs' pool, and all shapes share it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.tensor = parameter, torch.zeros_like(parameter)
        self.address, self.count_users = self.tensor.data_ptr(), use_counter(self.tensor)
        self.own_users = self.count_users()

    def fits(self) -> bool:
        """Whether the parameter is still laid out as it was."""
        ours, theirs = self.tensor, self.parameter
        return (ours.dtype, ours.shape, ours.stride()) == (
            theirs.dtype,
            theirs.shape,
            theirs.stride(),
        )

    def is_in_use(self) -> bool:
        """Whether it is a parameter's gradient, or one that a handler has kept."""
        if (users := self.count_users()) < self.own_users:
            self.own_users = users
        return users > self.own_users


@contextmanager
def counted_as_own(buffers: Iterable[Buffer]) -> Iterator[None]:
    """Views that are made inside belong to graphs, and are no sign that a buffer is in use."""
    before = [(buffer, buffer.count_users()) for buffer in buffers]
    try:
        yield
    finally:
        for buffer, users in before:
            buffer.own_users += buffer.count_users() - users


def add_to_gradients(buffers: list[Buffer], backward: Callable[[], None]) -> None:
    """Run a graph that adds to the buffers, and make those the parameters' gradients."""
    new = []
    for buffer in buffers:
        gradient = buffer.parameter.grad
        if gradient is None and not buffer.is_in_use():
            new.append(buffer)
        elif gradient is None or gradient.is_sparse or gradient.data_ptr() != buffer.address:
            parameters = [buffer.parameter for buffer in buffers]
            torch.autograd.backward(parameters, copied_gradients(buffers, backward))
            return
    if new:
        foreach_zero_([buffer.tensor for buffer in new])
    backward()
    for buffer in new:
        buffer.parameter.grad = buffer.tensor.detach()


def copied_gradients(buffers: list[Buffer], backward: Callable[[], None]) -> list[Tensor]:
    """What that graph adds, in new memory. A buffer that is in use keeps its values."""
    tensors = [buffer.tensor for buffer in buffers]
    kept = [(each.tensor, each.tensor.clone()) for each in buffers if each.is_in_use()]
    foreach_zero_(tensors)
    backward()
    gradients: list[Tensor] = list(foreach_mul(tensors, 1))
    for tensor, values in kept:
        tensor.copy_(values)
    return gradients
