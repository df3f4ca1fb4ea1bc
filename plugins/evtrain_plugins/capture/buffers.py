"""The fixed memory in which replays leave the gradients: one buffer for each parameter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from evtrain.torch_internals import foreach_mul, foreach_zero_, use_counter


class Buffer:
    """Memory for one parameter's gradient. It lies outside the graphs' pool, and all share it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.tensor = parameter, torch.zeros_like(parameter)
        self.address, self.count_users = self.tensor.data_ptr(), use_counter(self.tensor)
        self.own_users = self.count_users()

    def fits(self) -> bool:
        """Whether the parameter is still laid out as it was."""
        ours, theirs = ((t.dtype, t.shape, t.stride()) for t in (self.tensor, self.parameter))
        return ours == theirs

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


class Backward(NamedTuple):
    """A recorded backward pass. `write` overwrites the buffers, and `add` adds to them."""

    buffers: list[Buffer]
    write: Callable[[], None]
    add: Callable[[], None]

    def accumulate(self) -> None:
        """Add to the parameters' `grad`, with no copy if that is the buffer or None."""
        new = []
        for buffer in self.buffers:
            gradient = buffer.parameter.grad
            if gradient is None and not buffer.is_in_use():
                new.append(buffer)
            elif gradient is None or gradient.is_sparse or gradient.data_ptr() != buffer.address:
                torch.autograd.backward([each.parameter for each in self.buffers], self.copies())
                return
        if len(new) == len(self.buffers):
            self.write()
        else:
            if new:
                foreach_zero_([buffer.tensor for buffer in new])
            self.add()
        for buffer in new:
            buffer.parameter.grad = buffer.tensor.detach()

    def copies(self) -> list[Tensor]:
        """The pass's gradients, in new memory. A buffer that is in use keeps its values."""
        kept = [(each.tensor, each.tensor.clone()) for each in self.buffers if each.is_in_use()]
        self.write()
        gradients: list[Tensor] = list(foreach_mul([each.tensor for each in self.buffers], 1))
        for tensor, values in kept:
            tensor.copy_(values)
        return gradients
