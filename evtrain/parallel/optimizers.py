"""The user's optimizers keep running under every backend, on this rank's shards."""

import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from evtrain.data.batches import map_tensors
from evtrain.errors import ConfigError
from evtrain.parallel import trials
from evtrain.parallel.layout import Layout, ModelOwner
from evtrain.parallel.shards import Shard, is_per_weight, on_device, state_dtype
from evtrain.parallel.stepping import ELEMENTWISE

_taken: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Idle(Optimizer):
    """An optimizer that does nothing. A backend's step around it only sends out new weights."""

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        return None


def take_over(
    trainer: ModelOwner, backend: str, *, stand_ins: bool = False, divided: bool = False
) -> None:
    """Refuse what no sharded run can do, then mark the model and optimizers as changed for good.

    With `stand_ins`, the model's own `p.grad` is not what the optimizers step on. With
    `divided`, the backend can hold a model that several ranks share.
    """
    if trainer.mesh.model_size > 1 and not divided:
        raise ConfigError(f"{backend} cannot run beside a pack that divides the model. Use DDP().")
    for optimizer in trainer.optimizers:
        if needs_closure(optimizer):
            raise ConfigError(
                f"{type(optimizer).__name__} works on all parameters as one vector, which "
                f"{backend} divides among the ranks. Use DDP() with a whole model."
            )
    for replacer in trainer.bus.plan.handlers(trainer.bus.resolve("optimizer_step"), "replace"):
        if stand_ins and not replacer.options.get("on_shards"):
            raise ConfigError(
                f"{replacer} replaces optimizer_step, but under {backend} the optimizer holds "
                "shards, not the model's parameters. Use wrap, or work on trainer.layout.shards() "
                "and say so with on_shards=True."
            )
    for part in (trainer.model, *trainer.optimizers):
        _taken[part] = backend


def require_free(trainer: ModelOwner) -> None:
    """Refuse a model or an optimizer that another trainer has sharded."""
    for part in (trainer.model, *trainer.optimizers):
        if part in _taken:
            raise ConfigError(
                f"This {type(part).__name__} was sharded by {_taken[part]} for another trainer. "
                "Keep using that trainer, or build a new model and load its full_state_dict()."
            )


def require_divisible(trainer: ModelOwner, backend: str, *, flat: bool) -> None:
    """Refuse an optimizer whose result depends on which tensors, or which shapes, it is given."""
    trial = trials.treats_entries_alone if flat else trials.treats_parameters_alone
    need = "whole parameters with their shapes" if flat else "all parameters at once"
    _require(trainer, trial, f"needs {need}, and {backend} gives it only a part")


def require_runnable(trainer: ModelOwner, backend: str, shard: Callable[[Tensor], Tensor]) -> None:
    """Refuse an optimizer that goes wrong on the kind of tensor that `shard` makes."""
    trial = functools.partial(trials.works_on, shard=shard)
    _require(trainer, trial, f"fails on {backend}'s sharded tensors")


def _require(trainer: ModelOwner, trial: Callable[[Any, torch.device], bool], fault: str) -> None:
    for optimizer in trainer.optimizers:
        if type(optimizer) in ELEMENTWISE or needs_closure(optimizer):
            continue
        cause = None
        try:
            if trial(optimizer, trainer.device):
                continue
        except Exception as error:  # it rejects such tensors, which is the same answer
            cause = error
        raise ConfigError(
            f"{type(optimizer).__name__} {fault}. Use DDP() with a whole model, or an "
            "optimizer that treats each entry alone, such as AdamW."
        ) from cause


def rebind(layout: Layout, shards: dict[str, Shard]) -> None:
    """Point each parameter group at the tensors that this rank holds for its members."""
    members = defaultdict(list)
    for name, groups in layout.assigned.items():
        if shards[name].held is not None:
            for optimizer, index in groups.items():
                members[optimizer, index].append(shards[name].held)
    for optimizer in layout.optimizers:
        for index, group in enumerate(optimizer.param_groups):
            group["params"] = members[optimizer, index]
            group.pop("param_names", None)
    layout.note_outline()


def adopt_state(
    optimizer: Optimizer,
    group: int,
    shard: Shard,
    whole: dict[str, Any],
    old_dtype: torch.dtype | None,
) -> None:
    """Give the optimizer this rank's piece of the state of a whole parameter of `old_dtype`."""
    if shard.held is None or not whole:
        return
    pieces = {
        # A model on the meta device has state there too, which means zeros.
        key: torch.zeros((), dtype=value.dtype) if value.is_meta else shard.cut(value)
        for key, value in whole.items()
        if is_per_weight(key, value, shard.shape)
    }
    others = {key: value for key, value in whole.items() if key not in pieces}
    settings = optimizer.param_groups[group]
    optimizer.state[shard.held] = shard.optimizer_state(pieces, others, settings, old_dtype)


def move_state(layout: Layout, old_dtypes: dict[str, torch.dtype]) -> None:
    """Make the state of whole parameters follow them to their new device and dtype."""
    for name, groups in layout.assigned.items():
        parameter = layout.parameters[name]
        convert = functools.partial(_converted, old=old_dtypes.get(name), new=parameter.dtype)
        for optimizer, index in groups.items():
            for each in with_wrapped(optimizer):
                state = getattr(each, "state", {}).get(parameter, {})
                for key, value in state.items():
                    moved = on_device(key, value, optimizer.param_groups[index], parameter.device)
                    state[key] = moved if key == "step" else map_tensors(convert, moved)


def _converted(state: Tensor, old: torch.dtype | None, new: torch.dtype) -> Tensor:
    return state.to(state_dtype(state, old, new))


def with_wrapped(optimizer: Any) -> list[Any]:
    """An optimizer, and those that it wraps."""
    inner = [each for each in vars(optimizer).values() if hasattr(each, "param_groups")]
    return [optimizer, *inner]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether `step` must be given a closure, as that of LBFGS must."""
    return _requires_closure(type(optimizer).step)


@functools.cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
