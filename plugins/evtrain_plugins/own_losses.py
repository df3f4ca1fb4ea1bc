"""For models whose submodules keep their own losses, and read their own settings."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evtrain import ConfigError, Pack, Trainer, on, plain_call, wrap
from evtrain.errors import check_function
from evtrain.events import EvalEvent, Event, LossFunction
from evtrain.toolkit import State, describe

_ATTRIBUTES = ("loss", "scalar")
# How torch.compile and sharding wrappers name what they wrap. Metrics keep the model's own names.
_WRAPPER = re.compile(r"\b_\w+_mod(ule)?\.")


class _OldInt(int):
    """Marks a number from before the forward pass.

    Python may reuse one object for equal numbers, so identity alone would miss an assignment.
    """


class _OldFloat(float):
    """As `_OldInt`."""


_OLD: dict[type, type] = {int: _OldInt, float: _OldFloat}


class OwnLosses:
    """A loss function that sums the `loss` attributes which submodules set during forward.

    Each `loss` and `scalar` is also a metric, as in "encoder.loss". One that this forward pass
    did not assign is left out. `fn(model, batch)` runs the model, and what it returns as a loss is
    added, and logged as "task_loss". Without it, the model is called as `predict` would call it.
    """

    def __init__(self, fn: LossFunction | None = None) -> None:
        if fn is not None:
            check_function("OwnLosses' fn", fn, "model", "batch")
        self._fn = fn

    def __call__(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        with _assignments(model) as fresh:
            output = (self._fn or plain_call(model))(model, batch)
        metrics, losses = self._task(output)
        for name, held, key in fresh:
            metrics[name] = value = _one_number(name, held[key])
            if key == "loss":
                losses.append(value)
            if isinstance(value, Tensor):
                # Otherwise the module would keep the graph alive, and could not be copied.
                held[key] = held[key].detach()
        if not losses:
            raise ConfigError(
                "OwnLosses found no loss: no submodule assigned self.loss in this forward pass. "
                "Assign it there, or give OwnLosses a function that returns one."
            )
        return {**metrics, "loss": sum(losses[1:], losses[0])}

    def _task(self, output: Any) -> tuple[dict[str, Any], list[Any]]:
        if not isinstance(output, Mapping):
            output = {} if self._fn is None else {"loss": output}
        metrics = dict(output)
        if (loss := metrics.pop("loss", None)) is None:
            return metrics, []
        metrics["task_loss"] = loss = _one_number("The function's loss", loss)
        return metrics, [loss]


class SetAttribute(Pack):
    """Before each window and evaluation, set `name` on every submodule that has it.

    `value` is a constant, or a function of `trainer.state`. By default it is the step. A tensor or
    buffer is filled in place, which a compiled model takes without recompiling.
    """

    def __init__(self, name: str, value: Callable[[State], Any] | Any = None) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"SetAttribute's name is {name!r}. Give the attribute's name.")
        if callable(value):
            check_function("SetAttribute's value", value, "state")
        self._attribute, self._value = name, value

    def __repr__(self) -> str:
        return f"SetAttribute({self._attribute!r})"

    def setup(self, trainer: Trainer) -> None:
        name = self._attribute
        # dir(), since a wrapper also answers for the attributes of what it wraps.
        self._modules = [module for module in trainer.model.modules() if name in dir(module)]
        if not self._modules:
            raise ConfigError(
                f"No submodule has the attribute {name!r}, so {self!r} would do nothing. Check "
                "the name, or give it a first value in the module's __init__."
            )
        for module in self._modules:
            if callable(held := getattr(module, name)) or isinstance(held, nn.Parameter):
                raise ConfigError(
                    f"{type(module).__name__}.{name} is a {type(held).__name__}, which {self!r} "
                    "would overwrite. Make it a plain attribute or a buffer, or use another name."
                )

    @on("pre_step")
    def assign(self, event: Event) -> None:
        state, value = event.trainer.state, self._value
        if value is None:
            value = state.step
        elif callable(value):
            value = value(state)
        for module in self._modules:
            if isinstance(held := getattr(module, self._attribute), Tensor):
                with torch.no_grad():
                    held.copy_(value) if isinstance(value, Tensor) else held.fill_(value)
            else:
                setattr(module, self._attribute, value)

    @wrap("evaluation")
    def assign_for_evaluation(self, event: EvalEvent, proceed: Callable[[], Any]) -> None:
        self.assign(event)
        proceed()


@contextmanager
def _assignments(model: nn.Module) -> Iterator[list[tuple[str, dict[str, Any], str]]]:
    """Lists the attributes assigned in the block: metric name, the module's `vars`, and key."""
    slots = [
        (path, vars(module), key) for path, module in model.named_modules() for key in _ATTRIBUTES
    ]
    before = [(held, key, held[key]) for _, held, key in slots if key in held]
    marks = {}
    for held, key, value in before:
        held[key] = marks[id(held), key] = _OLD.get(type(value), lambda same: same)(value)
    assigned: list[tuple[str, dict[str, Any], str]] = []
    try:
        yield assigned
        for path, held, key in slots:
            if held.get(key) is not None and held[key] is not marks.get((id(held), key)):
                prefix = _WRAPPER.sub("", f"{path}.").lstrip(".") or "model."
                assigned.append((prefix + key, held, key))
    finally:
        for held, key, value in before:
            if held.get(key) is marks[id(held), key]:
                held[key] = value


def _one_number(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(())
    if isinstance(value, int | float):
        return value
    raise ConfigError(f"{name} is {describe(value)}. Make it one number, such as its mean.")
