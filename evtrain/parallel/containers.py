"""Lets a unit take and return its tensors in lists, mappings and dataclasses.

A backend's hooks would give the unit a copy of such an input, so the caller would miss what the
unit puts in or takes out. They also find no outputs in some of them, and then do not gather the
unit for the backward pass.
"""

import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.batches import map_tensors, tensors_of


@contextmanager
def containers_hidden(unit: nn.Module) -> Iterator[None]:
    """Call `fully_shard(unit)` inside. Its hooks then see one input, and the new tensors.

    torch replaces the inputs that it sees by aliases, to learn when the unit's backward pass ends.
    One is enough for that. With more, the unused ones would get gradients of zero, even those that
    an earlier pass has left in a batch.
    """
    # By each tensor that the running unit was given: the tensor that its caller has.
    originals: dict[Tensor, Tensor] = {}

    def hide_inputs(unit: nn.Module, args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        given = tensors_of(inputs := (*args, *kwargs.values()))
        trained = [tensor for tensor in given if tensor.requires_grad]
        if len(trained) < 2 and not _has_container(inputs):
            return None
        originals.update(zip(given, given, strict=True))
        return _Hidden((args, kwargs), trained[:1]).pair(), {}

    def show_inputs(unit: nn.Module, args: Any, kwargs: Any) -> Any:
        if not _Hidden.is_in(args):
            return None
        originals.update(zip(args[1], args[0].tensors, strict=True))
        return args[0].open(args[1])

    def hide_output(unit: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or (not originals and _is_plain(output)):
            return None
        # A hook on an input that is only handed on would gather the unit again when it is done.
        made = outputs_in(output) + (tensors_of((args, kwargs)) if originals else [])
        return _Hidden(output, [tensor for tensor in made if tensor not in originals]).pair()

    def show_output(unit: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if originals:
            replace_tensors((args, kwargs), originals)
            originals.clear()
        return output[0].open(output[1]) if _Hidden.is_in(output) else None

    before, after = unit.register_forward_pre_hook, unit.register_forward_hook
    before(torch.compiler.disable(show_inputs), prepend=True, with_kwargs=True)
    after(torch.compiler.disable(hide_output), with_kwargs=True)
    yield
    before(torch.compiler.disable(hide_inputs), prepend=True, with_kwargs=True)
    after(torch.compiler.disable(show_output), with_kwargs=True, always_call=True)


class _Hidden:
    """A value that torch does not look into, and the tensors that it is shown instead."""

    def __init__(self, value: Any, tensors: list[Tensor]) -> None:
        self.value, self.tensors = value, tuple(dict.fromkeys(tensors))

    def pair(self) -> tuple["_Hidden", tuple[Tensor, ...]]:
        return self, self.tensors

    @staticmethod
    def is_in(pair: Any) -> bool:
        return type(pair) is tuple and len(pair) == 2 and isinstance(pair[0], _Hidden)

    def open(self, returned: tuple[Tensor, ...]) -> Any:
        return replace_tensors(self.value, dict(zip(self.tensors, returned, strict=True)))


def outputs_in(value: Any, depth: int = 3) -> list[Tensor]:
    """The tensors in `value`, also in the attributes of an object, such as a Distribution."""
    found: list[Tensor] = []

    def enter(leaf: Any) -> Any:
        if depth and hasattr(leaf, "__dict__") and not callable(leaf):
            found.extend(outputs_in(list(vars(leaf).values()), depth - 1))
        return leaf

    map_tensors(found.append, value, enter)
    return found


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, Tensor)


def _has_container(value: Any) -> bool:
    """Whether `value` is a list, a mapping or a dataclass, or a tuple with one inside."""
    if isinstance(value, tuple):
        return any(map(_has_container, value))
    return isinstance(value, list | Mapping) or dataclasses.is_dataclass(type(value))


def replace_tensors(value: Any, new: Mapping[Tensor, Tensor]) -> Any:
    """Replace tensors in place. Only what cannot be changed, such as a tuple, is copied."""

    def changes(items: Any) -> dict[Any, Any]:
        return {key: now for key, old in items if (now := replace_tensors(old, new)) is not old}

    if isinstance(value, Tensor):
        return new.get(value, value)
    if isinstance(value, tuple) and (changed := changes(enumerate(value))):
        items = [changed.get(index, old) for index, old in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | MutableMapping):
        places = enumerate(value) if isinstance(value, list) else value.items()
        for key, now in changes(places).items():
            value[key] = now
    elif isinstance(value, Mapping) and (changed := changes(value.items())):
        return {**value, **changed}
    elif dataclasses.is_dataclass(type(value)):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        for name, now in changes(fields).items():
            object.__setattr__(value, name, now)  # it may be frozen
    return value
