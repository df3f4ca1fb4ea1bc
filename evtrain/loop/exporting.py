"""`trainer.export`: rank 0 writes, and asks the others for one parameter at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.checkpoint.values import ByShard
from evtrain.errors import CheckpointError, ConfigError
from evtrain.export.libraries import exporter, library_of
from evtrain.export.target import Plan, Target
from evtrain.export.twin import make_twin
from evtrain.export.weights import model_weights
from evtrain.loop.changes import Changes
from evtrain.loop.job import Job
from evtrain.loop.model_state import ModelState
from evtrain.loop.modes import OptimizerModes
from evtrain.loop.persistence import stateful_packs
from evtrain.parallel.layout import Layout
from evtrain.parallel.sharded import ShardedLayout
from evtrain.torch_internals import wrapped_child


def export(
    trainer: Job,
    modes: OptimizerModes,
    changes: Changes,
    path: Any,
    companions: Sequence[Any],
    merge: bool,
    trained: bool,
) -> None:
    for companion in companions:
        if not hasattr(companion, "save_pretrained"):
            raise ConfigError(
                f"export() was given a {type(companion).__name__}, which has no save_pretrained. "
                "After the path, give tokenizers or processors, and options by keyword."
            )
    target, layout, world = Target(path), trainer.layout, trainer.world
    if len(paths := world.distinct("export()", target.path)) > 1:
        raise ConfigError(f"The ranks gave export() different paths: {paths[:2]}. Give one.")
    layout.catch_up()
    was_training = modes.set(training=False)
    outline, gather = _state(trainer, trained)

    def read(name: str) -> Tensor:
        world.distinct("export()", name)
        return gather(name)

    failure: Exception | None = None
    if world.rank == 0:
        try:
            weights = model_weights(outline | changes.state_dict(), read)
            target.write(weights, _plan(layout), companions, merge)
        except Exception as error:
            failure = error
        world.distinct("export()", failure and CheckpointError(str(failure)))
    else:
        while isinstance(request := world.distinct("export()", None)[0], str):
            gather(request)
        failure = request
    modes.set(was_training)
    if failure is not None:
        raise failure


def _state(trainer: Job, trained: bool) -> tuple[dict[str, Any], Callable[[str], Tensor]]:
    """The model's outline, and a function that gives a whole parameter on all ranks together.

    A pack's "weights", such as an average, come first, with the "buffers" that go with them.
    """
    layout = trainer.layout
    outline, shards, averages = ModelState(layout).outline(), layout.shards(), ByShard()
    for _, pack in () if trained else stateful_packs(trainer):
        state, buffers = pack.state_dict(), outline["buffers"]
        if isinstance(state, dict) and isinstance(state.get("weights"), ByShard):
            averages.update(state["weights"])
            buffers |= {k: v.to(buffers[k].dtype) for k, v in state.get("buffers", {}).items()}

    def gather(name: str) -> Tensor:
        if name not in averages:
            return layout.whole_weight(name)
        if isinstance(layout, ShardedLayout):
            return layout.assemble(shards[name], averages[name])
        return averages[name]

    return outline, gather


def _plan(layout: Layout) -> Plan | None:
    if (library := library_of(layout.model)) is None:
        return None
    names = {id(layout.parameters[name]): name for name in layout.names}
    parts = {part for name in layout.parameters for part in name.split(".")}

    def outline(parameter: Tensor) -> Tensor:
        shape = layout.shape(names[id(parameter)]) if id(parameter) in names else parameter.shape
        return torch.empty(shape, dtype=parameter.dtype, device="meta")

    def inside(module: nn.Module) -> nn.Module | None:
        """The layout's names leave out the child of a backend's wrapper."""
        unnamed = (child for name, child in module.named_children() if name not in parts)
        holder = next((child for child in unnamed if any(True for _ in child.parameters())), None)
        return wrapped_child(module) if holder is None else holder

    with layout.unwrapped():
        return partial(exporter(library).from_twin, make_twin(layout.model, outline, inside))
