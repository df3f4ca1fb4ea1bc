"""Activation checkpointing, for every backend."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from evtrain import ConfigError, Pack, Trainer, wrap
from evtrain.events import PrepareEvent
from evtrain.sharding import Selector, find_blocks
from evtrain.toolkit import Snapshot, buffer_slots

# Up to this many entries, a buffer is copied in every pass, in case it changes in a later one.
_SMALL_BUFFER = 2**16


class ActivationCheckpointing(Pack):
    """Keep only each block's inputs, and compute the rest again in the backward pass.

    Args:
        blocks: The modules to treat in this way, as classes or as a function that tests a module.
            By default, the model's repeated blocks.
    """

    def __init__(self, blocks: Selector = None) -> None:
        self._selector = blocks

    def setup(self, trainer: Trainer) -> None:
        self._blocks = find_blocks(trainer.model, self._selector)
        if not self._blocks:
            raise ConfigError(
                "ActivationCheckpointing found no repeated blocks. Give it their class."
            )

    @wrap("recompute", fillers=True)
    def patch_blocks(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        # No wrapper module, so that parameter names stay, and backends' hooks stay outside.
        for block in self._blocks:
            if not isinstance(block.forward, _Checkpointed):
                block.forward = _Checkpointed(block)
        proceed()


class _Checkpointed:
    """A block's `forward`. Its second run must compute just what its first did.

    torch sees to that only for its own random numbers. Buffers that the block changes, as
    `spectral_norm` does, and the generators of Python and NumPy are put back here.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block, self._forward = block, block.forward
        self._constants: set[Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        # The second run would append to a transformers cache again, and training needs none.
        args = tuple(None if _is_cache(value) else value for value in args)
        kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
        options: dict[str, Any] = {}
        if not torch.compiler.is_compiling() or any(True for _ in self._block.buffers()):
            options["context_fn"] = self._contexts

        # torch keeps the random state of the devices that it finds among the positional arguments.
        def run(keywords: dict[str, Any], *positional: Any) -> Any:
            return self._forward(*positional, **keywords)

        return checkpoint(run, kwargs, *args, use_reentrant=False, **options)

    def _contexts(self) -> tuple[Any, Any]:
        slots = [slot for slot in buffer_slots(self._block) if slot not in (self._constants or ())]
        first_run = self._finding_constants(slots) if self._constants is None else nullcontext()
        return first_run, _Rewound(slots)

    @contextmanager
    def _finding_constants(self, slots: list[Any]) -> Iterator[None]:
        """Large buffers that stay as they are, such as quantised weights, need no copy."""
        large = {slot: b.clone() for slot in slots if _is_large(b := getattr(*slot[:2]))}
        yield
        self._constants = {slot for slot, old in large.items() if old.equal(getattr(*slot[:2]))}


class _Rewound:
    """Inside, the buffers and the generators are as they were when it was made.

    It may be entered again, since each backward pass through a retained graph recomputes.
    """

    def __init__(self, slots: list[Any]) -> None:
        self._slots, self._then = slots, _State(slots)

    def __enter__(self) -> None:
        self._now = _State(self._slots)
        self._then.restore()

    def __exit__(self, *error: Any) -> None:
        self._now.restore()


class _State:
    def __init__(self, slots: list[Any]) -> None:
        self._python, self._numpy = random.getstate(), numpy.random.get_state(legacy=False)
        self._buffers = Snapshot(slots)
        self._buffers.take()

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        self._buffers.restore()


def _is_large(buffer: Tensor | None) -> bool:
    if buffer is None or is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and buffer.numel() > _SMALL_BUFFER


def _is_cache(value: object) -> bool:
    return type(value).__module__ == "transformers.cache_utils"
