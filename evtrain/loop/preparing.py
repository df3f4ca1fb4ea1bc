"""Preparing the model at its first use: convert, parallelize, recompute, compile and shard."""

from collections.abc import Iterator

from torch.nn.parameter import is_lazy

from evtrain import signals
from evtrain.distributed.randomness import seed_each_rank
from evtrain.errors import ConfigError
from evtrain.events import InitializeEvent, PrepareEvent
from evtrain.loop.agenda import agenda_of
from evtrain.loop.checks import check_optimizers
from evtrain.loop.job import Job, event_fields
from evtrain.loop.model_group import share_generators
from evtrain.loop.packing import keep_sequences_apart
from evtrain.parallel.buffers import WindowBuffers
from evtrain.parallel.initializing import reset_module
from evtrain.parallel.layout import Layout, own_name
from evtrain.parallel.optimizers import move_state, require_free
from evtrain.parallel.placement import place
from evtrain.parallel.sharded import ShardedLayout


def prepare(trainer: Job) -> Layout:
    """Run the stages in their order, whatever the order of the packs."""
    world, plan = trainer.world, trainer.bus.plan
    require_free(trainer)
    check_optimizers(trainer.model, [phase.optimizers for phase in trainer.phases])
    if world.size > 1:
        world.require_equal("stage handlers", agenda_of(trainer.bus).structure)
        world.require_equal("settings", list(_settings(trainer)))
    keep_sequences_apart(trainer.model)
    event = PrepareEvent(**event_fields(trainer))
    dtypes = {own_name(name): p.dtype for name, p in trainer.model.named_parameters()}
    with world.timing_new_groups():
        for stage in (signals.convert, signals.parallelize, signals.recompute, signals.compile):
            plan.run[stage](event)
        layout = plan.run[signals.prepare](event)
    if not isinstance(layout, Layout):
        raise ConfigError("The prepare stage gave no Layout. Return one, or call proceed().")
    if isinstance(layout, ShardedLayout):
        layout.adopt_early_state(dtypes)
    else:
        move_state(layout, dtypes)
    WindowBuffers(trainer.model).agree(trainer.mesh)
    seed_each_rank(trainer.mesh.data_rank, trainer.device)
    share_generators(trainer.mesh)
    return layout


def refresh(trainer: Job) -> None:
    """Follow a change in what is frozen, or in what the optimizers hold."""
    if not isinstance(trainer.layout, ShardedLayout):  # whose optimizers hold shards
        check_optimizers(trainer.model, [phase.optimizers for phase in trainer.phases])
    trainer.layout.refresh()


def place_model(event: PrepareEvent) -> Layout:
    """The default handler of `prepare`."""
    list(place(event.trainer))
    return Layout(event.trainer)


def initialize_module(event: InitializeEvent) -> None:
    """The default handler of `initialize`."""
    reset_module(event.model, event.module, event.name)


def _settings(trainer: Job) -> Iterator[str]:
    yield f"accumulate={trainer.accumulate}"
    yield from sorted(map(repr, trainer.declarations.values()))
    for name, parameter in trainer.model.named_parameters():
        if is_lazy(parameter):
            raise ConfigError(
                f"{name} is lazy and has no shape yet, so the ranks cannot share it. Run one "
                "batch through the model before you build the optimizer."
            )
        yield f"{name} {list(parameter.shape)}{'' if parameter.requires_grad else ' frozen'}"
