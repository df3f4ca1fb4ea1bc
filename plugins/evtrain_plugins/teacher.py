"""A frozen model beside the trained one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evtrain import ConfigError, Layout, Pack, Trainer, wrap
from evtrain.concerns import Dtypes
from evtrain.events import PrepareEvent
from evtrain.toolkit import cast_model


class Teacher(Pack):
    """Freeze a teacher or reference model, and give it the trained model's device and dtype.

    The loss function calls it directly. It stays in eval mode, whole on every rank, and out of
    checkpoints.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"Teacher takes an nn.Module, not a {type(module).__name__}.")
        self.module = module

    def setup(self, trainer: Trainer) -> None:
        if not set(self.module.parameters()).isdisjoint(trainer.model.parameters()):
            raise ConfigError("The teacher shares parameters with the model. Pass a copy.deepcopy.")
        self.module.requires_grad_(False).eval()

    @wrap("prepare")
    def place(self, event: PrepareEvent, proceed: Callable[[], Layout]) -> Any:
        layout = proceed()
        dtypes = event.trainer.declared(Dtypes)
        held = {layout.parameters[name].dtype for name in layout.assigned}
        # A backend's own settings may choose 16 bits, with or without a declaration.
        if held in ({torch.float16}, {torch.bfloat16}):
            dtypes = Dtypes(held.pop())
        if dtypes is not None:
            cast_model(self.module, dtypes)
        self.module.to(event.trainer.device)
