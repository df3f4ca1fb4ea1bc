"""Activation checkpointing, for every backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from evtrain import ConfigError, Pack, Trainer, wrap
from evtrain.events import PrepareEvent
from evtrain.sharding import Selector, find_blocks
from evtrain.toolkit import Snapshot, buffer_slots


class ActivationCheckpointing(Pack):
    """Keep only each block's inputs, and compute the rest again in the backward pass.

    `blocks` takes classes, or a test of a module. By default, the model's repeated blocks.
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
            if getattr(block.forward, "func", None) is not _checkpointed:
                block.forward = partial(_checkpointed, block, block.forward)
        proceed()


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The second run would append to a transformers cache again, and training has no use for one.
    args = tuple(None if _is_cache(value) else value for value in args)
    kwargs = {key: None if _is_cache(value) else value for key, value in kwargs.items()}
    options: dict[str, Any] = {}
    if any(True for _ in block.buffers()):
        options["context_fn"] = lambda: (nullcontext(), _buffers_kept(block))

    # torch keeps the random state of the devices that it finds among the positional arguments.
    def run(keywords: dict[str, Any], *positional: Any) -> Any:
        return forward(*positional, **keywords)

    return checkpoint(run, kwargs, *args, use_reentrant=False, **options)


def _is_cache(value: object) -> bool:
    return type(value).__module__ == "transformers.cache_utils"


@contextmanager
def _buffers_kept(block: nn.Module) -> Iterator[None]:
    """Or BatchNorm would count each batch twice."""
    snapshot = Snapshot(buffer_slots(block))
    snapshot.take()
    try:
        yield
    finally:
        snapshot.restore()
