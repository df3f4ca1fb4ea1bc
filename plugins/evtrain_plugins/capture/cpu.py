"""A CPU's stand-in for CUDA graphs: it replays torch's operations on fixed memory."""

import contextlib
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from evtrain import torch_internals
from evtrain.toolkit import random_state_kept
from evtrain_plugins.capture.tape import Operation, Tape, Unreplayable, View, flat_results


class CpuGraphs:
    """As on a GPU, recording changes nothing, and each replay fills the same tensors anew."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._bytes = device, 0
        self.capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        # Memory for what does not outlive a replay, which all graphs therefore share.
        self._pool: weakref.WeakSet[Any] = weakref.WeakSet()

    def allocated(self) -> int:
        """A number of bytes that rises by what a recording takes."""
        return self._bytes

    def same_kernels(self) -> contextlib.AbstractContextManager[None]:
        """Inside, a pass runs the kernels that a replay does. Compiled ones cannot be recorded."""
        stance: contextlib.AbstractContextManager[None] = torch.compiler.set_stance("force_eager")
        return stance

    rehearsing = same_kernels

    def record(
        self, work: Callable[[], Any], shares_pool: bool = True
    ) -> tuple[Any, Callable[[], None]]:
        """What `work` returns, and the function that replays it."""
        tape = Tape(self._device, [], undoable=True)
        with random_state_kept(), tape.watching():
            result = work()
        if tape.fault:
            raise Unreplayable(tape.fault)
        return result, partial(_run, list(self._calls(tape)))

    def _calls(self, tape: Tape) -> Iterator[Callable[[], Any]]:
        storages = {number: block.storage() for number, block in enumerate(tape.memory)}
        passing = {number for number, storage in storages.items() if storage is None}
        self._bytes += sum(
            b.nbytes for n, b in enumerate(tape.memory) if b.made_at and n not in passing
        )
        last_use = {block: each for each in tape.operations for block in each.blocks}
        free = defaultdict(list)
        for storage in self._pool:
            free[storage.nbytes()].append(storage)
        for operation in tape.operations:
            for block in operation.blocks & passing:
                if storages[block] is None:
                    size = tape.memory[block].nbytes
                    storages[block] = free[size].pop() if free[size] else self._allocate(size)
            yield _call(operation, storages)
            for block in operation.blocks & passing:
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
    def real(value: Any) -> Any:
        if isinstance(value, View):
            return value.on(storages[value.block])
        return list(map(real, value)) if isinstance(value, list | tuple) else value

    op, args, results = operation.op, real(operation.args), real(operation.results)
    kwargs = {name: real(value) for name, value in operation.kwargs.items()}
    if not any(operation.results):
        return torch_internals.bound_call(op, args, kwargs)
    writing, names = torch_internals.out_variant(op)
    # Losses use a scalar that they are given as scratch memory, and resize it.
    if all(each and each.shape for each in operation.results) and len(names) == len(results):
        return torch_internals.bound_call(
            writing, args, kwargs | dict(zip(names, results, strict=True))
        )

    def call_and_copy() -> None:
        for target, value in zip(results, flat_results(op(*args, **kwargs)), strict=True):
            if target is not None:
                target.copy_(value)

    return call_and_copy
