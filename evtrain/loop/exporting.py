"""`trainer.export`: rank 0 writes, and asks the others for one parameter at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.checkpoint.values import ByShard
from evtrain.concerns import Replays
from evtrain.errors import CheckpointError, ConfigError
from evtrain.export.libraries import exporter, library_of
from evtrain.export.own_format import save_in_own_format, saves_itself
from evtrain.export.target import NOTHING_TO_MERGE, Plan, Target
from evtrain.export.twin import make_twin, modules_held
from evtrain.export.weights import Weights, model_weights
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
    module: str,
) -> None:
    _check_companions(companions, trainer.model)
    target, layout, world = Target(path), trainer.layout, trainer.world
    if len(paths := world.distinct("export()", target.path)) > 1:
        raise ConfigError(f"The ranks gave export() different paths: {paths[:2]}. Give one.")
    layout.catch_up()
    if replays := trainer.declared(Replays):
        replays.check()
    was_training = modes.set(training=False)
    outline, gather = _state(trainer, trained)

    def read(name: str) -> Tensor:
        world.distinct("export()", name)
        return gather(name)

    failure: Exception | None = None
    if world.rank == 0:
        try:
            weights = model_weights(outline | changes.state_dict(), read)
            twin, weights = _part(_twin(layout), weights, module)
            target.write(weights, _plan(twin), companions, merge)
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


def _check_companions(companions: Sequence[Any], model: nn.Module) -> None:
    modules = set(model.modules())
    for companion in companions:
        given = f"export() was given a {type(companion).__name__}"
        if not hasattr(companion, "save_pretrained"):
            raise ConfigError(
                f"{given}, which has no save_pretrained. After the path, give tokenizers or "
                "processors, and options by keyword."
            )
        is_part = isinstance(companion, nn.Module) and not modules.isdisjoint(companion.modules())
        if is_part or modules_held(companion, modules):
            raise ConfigError(
                f"{given} that holds the trained model or a part of it, and would save neither "
                "whole weights nor their average. Leave it out. To export a part, give its name "
                "as module=."
            )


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


def _twin(layout: Layout) -> nn.Module:
    """The model as it was built, with whole parameters on the meta device."""
    names = {id(layout.parameters[name]): name for name in layout.names}
    parts = {part for name in layout.parameters for part in name.split(".")}

    def outline(parameter: Tensor) -> Tensor:
        shape = layout.shape(names[id(parameter)]) if id(parameter) in names else parameter.shape
        return torch.empty(shape, dtype=parameter.dtype, device="meta")

    def unwrap(module: nn.Module) -> nn.Module | None:
        """The layout's names leave out the child of a backend's wrapper."""
        unnamed = (child for name, child in module.named_children() if name not in parts)
        holder = next((child for child in unnamed if any(True for _ in child.parameters())), None)
        return wrapped_child(module) if holder is None else holder

    with layout.unwrapped():
        twin: nn.Module = make_twin(layout.model, outline, unwrap)
    return twin


def _part(twin: nn.Module, weights: Weights, name: str) -> tuple[nn.Module, Weights]:
    if not name:
        return twin, weights
    modules, prefix = dict(twin.named_modules(remove_duplicate=False)), f"{name}."
    own = {key.removeprefix(prefix): v for key, v in weights.items() if key.startswith(prefix)}
    if name not in modules or not own:
        children = ", ".join(child for child, _ in twin.named_children())
        raise CheckpointError(
            f"No weights lie under module={name!r}. Give a submodule's name, such as: {children}."
        )
    return modules[name], own


def _plan(twin: nn.Module) -> Plan | None:
    def in_own_format(weights: Weights, merge: bool, folder: Path) -> dict[str, Weights]:
        if merge:
            raise CheckpointError(NOTHING_TO_MERGE)
        save_in_own_format(twin, weights, folder)
        return {}

    if (library := library_of(twin)) is not None:
        return partial(exporter(library).from_twin, twin)
    return in_own_format if saves_itself(twin) else None
