"""A CPU's stand-in for CUDA graphs: it replays torch's operations on fixed memory."""

import contextlib
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evtrain import torch_internals
from evtrain.toolkit import random_state_kept
from evtrain_plugins.capture.tape import Operation, Tape, Unreplayable, View, flat_results

_aten = torch.ops.aten
# torch's functions of these names take the operations' arguments, and parse them in half the time.
_FUNCTIONS = {"addmm", "mm", "bmm", "sum", "add", "sub", "mul", "div", "tanh", "_softmax"}
_FUNCTIONS |= {"_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}


class CpuGraphs:
    """As on a GPU, recording changes nothing, and each replay fills the same tensors anew."""

    # Compiled kernels bypass torch's dispatcher, which is where operations are recorded here.
    records_compiled_code = False

    def __init__(self, device: torch.device) -> None:
        self._device, self._bytes = device, 0
        self.capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        # Memory for what does not outlive a replay, which all graphs therefore share.
        self._pool: weakref.WeakSet[Any] = weakref.WeakSet()

    def allocated(self) -> int:
        """A number of bytes that rises by what a recording takes."""
        return self._bytes

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        """A pass inside runs just as a recorded one does, as it always does here."""
        return contextlib.nullcontext()

    def record(
        self, work: Callable[[], Any], shares_pool: bool = True
    ) -> tuple[Any, Callable[[], None]]:
        """Returns the result of `work`, and the function that replays it."""
        tape, result = self._watch(work)
        self._bytes += sum(b.nbytes for b in tape.memory if b.made_at and b.storage() is not None)
        return result, self._replayer(tape, tape.operations, {})

    def record_backward(
        self, work: Callable[[], list[Tensor]], buffers: list[Tensor]
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """Returns functions that write the gradients from `work` to the buffers, and add them."""
        tape, gradients = self._watch(work)
        views = list(map(tape.view, gradients))
        del gradients  # so that their memory comes from the pool
        copies, adds, placed = [], [], dict[int, Any]()
        for buffer, view in zip(buffers, views, strict=True):
            adds.append(Operation(_aten.add_.Tensor, (buffer, view), {}, [], {view.block}, ""))
            block = tape.memory[view.block]
            is_alike = (view.dtype, view.offset, view.strides) == (buffer.dtype, 0, buffer.stride())
            is_whole = block.made_at and block.nbytes == buffer.nbytes
            # Most gradients can be computed right in their buffers.
            if is_alike and is_whole and view.block not in placed:
                placed[view.block] = buffer.untyped_storage()
            else:
                copies.append(adds[-1]._replace(op=_aten.copy_.default))
        write = self._replayer(tape, tape.operations + copies, placed)
        return write, self._replayer(tape, tape.operations + adds, {})

    def _watch(self, work: Callable[[], Any]) -> tuple[Tape, Any]:
        tape = Tape(self._device, [], undoable=True)
        with random_state_kept(), tape.watching():
            result = work()
        if tape.fault:
            raise Unreplayable(tape.fault)
        return tape, result

    def _replayer(
        self, tape: Tape, operations: list[Operation], placed: dict[int, Any]
    ) -> Callable[[], None]:
        storages = {number: block.storage() for number, block in enumerate(tape.memory)} | placed
        return partial(_run, list(self._calls(tape, operations, storages)))

    def _calls(
        self, tape: Tape, operations: list[Operation], storages: dict[int, Any]
    ) -> Iterator[Callable[[], Any]]:
        """A block that has no storage borrows one from the pool, from its first use to its last."""
        borrowed = {number for number, storage in storages.items() if storage is None}
        last_use = {block: each for each in operations for block in each.blocks}
        free = defaultdict(list)
        for storage in self._pool:
            free[storage.nbytes()].append(storage)
        for operation in operations:
            for block in operation.blocks & borrowed:
                if storages[block] is None:
                    size = tape.memory[block].nbytes
                    storages[block] = free[size].pop() if free[size] else self._allocate(size)
            yield _call(operation, storages)
            for block in operation.blocks & borrowed:
                if last_use[block] is operation:
                    free[tape.memory[block].nbytes].append(storages[block])

    def _allocate(self, size: int) -> Any:
        self._bytes += size
        self._pool.add(storage := torch.UntypedStorage(size, device=self._device))
        return storage


def _run(calls: list[Callable[[], Any]]) -> None:
    with torch_internals.below_autograd_and_autocast():
        for call in calls:
            call()


def _call(operation: Operation, storages: dict[int, Any]) -> Callable[[], Any]:
    """The operation on real tensors, with its results going to their blocks."""

    def real(value: Any) -> Any:
        if isinstance(value, View):
            return value.on(storages[value.block])
        return list(map(real, value)) if isinstance(value, list | tuple) else value

    op, args, targets = operation.op, real(operation.args), real(operation.results)
    kwargs = {name: real(value) for name, value in operation.kwargs.items()}
    plain = torch_internals.bound_call(op, args, kwargs)
    if not any(operation.results):
        return plain
    if op is _aten.relu.default:  # its own variant computes this, and then copies
        return partial(torch.clamp_min, *args, 0, out=targets[0])
    writing, names = torch_internals.out_variant(op)
    # Most losses use a scalar that they are given as scratch memory, and resize it.
    keeps_scalars = op is _aten.nll_loss_forward.default or torch.Tag.pointwise in op.tags
    fits = all(view and (view.shape or keeps_scalars) for view in operation.results)
    if fits and len(names) == len(targets):
        kwargs = kwargs | dict(zip(names, targets, strict=True))
        if (name := op.overloadpacket.__name__) in _FUNCTIONS:
            return partial(getattr(torch, name), *args, **kwargs)
        return torch_internals.bound_call(writing, args, kwargs)

    def call_and_copy() -> None:
        for target, value in zip(targets, flat_results(plain()), strict=True):
            if target is not None:
                target.copy_(value)

    return call_and_copy
