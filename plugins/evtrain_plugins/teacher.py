"""A frozen model beside the trained one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evtrain import ConfigError, Layout, Pack, Trainer, signals, wrap
from evtrain.concerns import Dtypes
from evtrain.events import InitializeEvent, PrepareEvent
from evtrain.sharding import Bus, FrozenShards, GatheringLayout, place, reset_module
from evtrain.toolkit import cast_model, keep_sequences_apart, random_state_kept


class Teacher(Pack):
    """Freeze a teacher or reference model, and give it the trained model's device and dtype.

    The loss function calls it directly. It stays in eval mode, and out of checkpoints.

    Args:
        module: The teacher.
        loaders: Packs that fill it with weights, such as `Pretrained(name)`. A teacher on the
            meta device needs one.
        shard: False keeps it whole on every rank, even where the model's parameters are sharded.
    """

    def __init__(self, module: nn.Module, *loaders: Pack, shard: bool = True) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"Teacher takes an nn.Module, not a {type(module).__name__}.")
        for loader in loaders:
            marks = loader.handlers() if isinstance(loader, Pack) else ()
            points = {getattr(point, "name", point) for _, (_, point, _) in marks}
            if points != {signals.initialize.name}:
                raise ConfigError(
                    f"{loader!r} loads no weights. Give Teacher a pack such as Pretrained(name), "
                    "and all other packs to the trainer."
                )
        self.module, self._loaders, self._shard = module, loaders, shard

    def setup(self, trainer: Trainer) -> None:
        if not set(self.module.parameters()).isdisjoint(trainer.model.parameters()):
            raise ConfigError("The teacher shares parameters with the model. Pass a copy.deepcopy.")
        if not self._loaders and any(p.is_meta for p in self.module.parameters()):
            raise ConfigError(
                "The teacher is on the meta device, and has no weights. Say where they are, as in "
                "Teacher(module, Pretrained(name))."
            )
        self._owner = _Owner(self.module, trainer, self._loaders)
        self.module.requires_grad_(False).eval()
        keep_sequences_apart(self.module)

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
        with random_state_kept(layout.device):
            if self._shard and isinstance(layout, GatheringLayout) and layout.world.size > 1:
                FrozenShards(self._owner, layout)
            else:
                list(place(self._owner))


class _Owner:
    """Stands for the trainer towards the teacher's loaders, so that they see it as the model."""

    def __init__(self, model: nn.Module, trainer: Trainer, loaders: tuple[Pack, ...]) -> None:
        self.model, self.world, self.device = model, trainer.world, trainer.device
        self.mesh = trainer.mesh
        self.optimizers: list[torch.optim.Optimizer] = []
        self.bus = Bus(signals.ALL)
        self.bus.attach("default", signals.initialize, {}, _reset)
        for loader in loaders:
            for handler, (verb, _, options) in loader.handlers():
                self.bus.attach(verb, signals.initialize, options, handler, loader)
            loader.setup(self)

    def run(self, stage: str, **fields: Any) -> Any:
        event = InitializeEvent(trainer=self, step=0, epoch=0, **fields)
        return self.bus.plan.run[signals.initialize](event)


def _reset(event: InitializeEvent) -> None:
    reset_module(event.model, event.module, event.name)
