"""Lets a unit take and return its tensors in lists, mappings and dataclasses.

A backend's hooks would give the unit a copy of such an input, so the caller would miss what the
unit puts in or takes out. They also find no outputs in some of them, and then do not gather the
unit for the backward pass.
"""

import dataclasses
from collections.abc import Container, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.batches import tensors_of


@contextmanager
def containers_hidden(unit: nn.Module, in_batch: Container[Tensor]) -> Iterator[None]:
    """Call `fully_shard(unit)` inside. Its hooks then see only the tensors of such containers.

    `in_batch` holds the tensors that the current batch came with. If a model writes into a batch
    that is used again, they belong to an earlier pass, and must stay out of this one's graph.
    """
    # torch replaces each input by an alias. The containers hold those only while the unit runs.
    originals: dict[Tensor, Tensor] = {}

    def hide_inputs(unit: nn.Module, args: Any, kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and has_container((*args, *kwargs.values()))):
            return None
        given = tensors_of((args, kwargs))
        originals.update(zip(given, given, strict=True))
        return _Hidden((args, kwargs), [t for t in given if t not in in_batch]).pair(), {}

    def show_inputs(unit: nn.Module, args: Any, kwargs: Any) -> Any:
        if not _Hidden.is_in(args):
            return None
        originals.update(zip(args[1], args[0].tensors, strict=True))
        return args[0].open(args[1])

    def hide_output(unit: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not (torch.is_grad_enabled() and (originals or has_container(output))):
            return None
        added = [t for t in tensors_of((args, kwargs)) if t not in originals] if originals else []
        return _Hidden(output, tensors_of(output) + added).pair()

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


def has_container(value: Any) -> bool:
    """Whether `value` is a list, a mapping or a dataclass, or a tuple with one inside."""
    if isinstance(value, tuple):
        return any(map(has_container, value))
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
