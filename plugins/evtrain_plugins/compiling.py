"""torch.compile, in place."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from evtrain import Pack, Trainer, wrap
from evtrain.concerns import Sharding
from evtrain.errors import unknown
from evtrain.events import PrepareEvent
from evtrain.sharding import Selector, find_blocks


class Compile(Pack):
    """Compile the model with these options of `torch.compile`. Parameter names stay as they are.

    With several ranks, under sharding, or when `blocks` selects some, each repeated block is
    compiled on its own, so that communication still overlaps with computing.
    """

    def __init__(self, blocks: Selector = None, **options: Any) -> None:
        known = inspect.signature(torch.compile).parameters.keys() - {"model"}
        for name in options.keys() - known:
            raise unknown("option of torch.compile", name, known)
        self._selector, self._options = blocks, options

    def setup(self, trainer: Trainer) -> None:
        self._blocks = find_blocks(trainer.model, self._selector)
        # Traced, the growing list of logged values would be a reason to compile again.
        trainer.log = torch.compiler.disable(trainer.log)  # type: ignore[method-assign]

    @wrap("compile")
    def compile_model(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        by_block = event.trainer.declared(Sharding) or self._selector is not None
        for module in (by_block and self._blocks) or [event.model]:
            module.compile(**self._options)
        proceed()
