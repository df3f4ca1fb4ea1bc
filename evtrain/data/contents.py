"""The objects that the data is built from, however deeply they are wrapped."""

import logging
import random
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import MethodType, ModuleType
from typing import Any

import numpy
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from evtrain.distributed import randomness

_MOST_OBJECTS = 4096
_SHORT, _LONG = 32, 1024
_CONTAINERS = (list, tuple, dict)
_OPAQUE = (Tensor, numpy.ndarray, type, ModuleType, logging.Logger, *randomness.GENERATORS)


def contents(roots: Iterable[Any]) -> dict[str, Any]:
    """The roots and what they hold, nearest first, by a path that is the same in the next run."""
    found: dict[int, tuple[str, Any]] = {}
    waiting = deque((str(number), root) for number, root in enumerate(roots))
    while waiting and len(found) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) not in found:
            found[id(value)] = path, value
            inner = _members(value)
            waiting.extend((f"{path}.{name}", each) for name, each in inner if _is_part(each))
    return dict(found.values())


def _is_part(value: Any) -> bool:
    # Data may refer to the trainer or the model, whose state is saved elsewhere.
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is None
    if str(type(value).__module__).startswith("evtrain."):
        return False
    return hasattr(value, "__dict__") or isinstance(value, (*_CONTAINERS, numpy.ndarray))


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, DataLoader):  # not its iterator, which comes and goes
        return [(name, each) for name, each in vars(value).items() if name != "_iterator"]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return [*enumerate((value.func, *value.args)), *value.keywords.items()]
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        # A long one holds samples, unless it holds datasets.
        if len(value) > _SHORT and (len(value) > _LONG or not _is_dataset(next(iter(items)))):
            return ()
        return list(value.items() if isinstance(value, dict) else enumerate(value))
    return list(getattr(value, "__dict__", {}).items())


def _is_dataset(value: Any) -> bool:
    is_plain = isinstance(value, (*_OPAQUE, *_CONTAINERS, Mapping, str, bytes))
    return not is_plain and (hasattr(value, "__iter__") or hasattr(value, "__getitem__"))


class OwnGenerators:
    """The random generators that the data holds, as opposed to the global ones."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        # They are looked up anew each time, since `set_epoch` may replace one, and a dataset or
        # a collate function may make one on first use.
        self._holders = {
            path: holder
            for path, holder in objects.items()
            if "." not in path
            or path.endswith("collate_fn")
            or isinstance(holder, Dataset)
            or any(_is_generator(each) for _, each in _members(holder))
        }

    def __len__(self) -> int:
        return len(self._find())

    def capture(self) -> dict[str, Any]:
        return {key: randomness.state_of(generator) for key, generator in self._find().items()}

    def lacks(self, states: Mapping[str, Any] | list[Any]) -> bool:
        """Whether some of those generators have not been made yet."""
        return isinstance(states, Mapping) and bool(states.keys() - self._find().keys())

    def restore(self, states: Mapping[str, Any] | list[Any]) -> None:
        found = self._find()
        if isinstance(states, list):  # version 1 lists the roots' own, without names
            keys = [key for key in found if key.count(".") == 1]
            states = dict(zip(keys, states, strict=True)) if len(keys) == len(states) else {}
        for key in found.keys() & states.keys():
            randomness.set_state_of(found[key], states[key])

    def _find(self) -> dict[str, Any]:
        found: dict[int, tuple[str, Any]] = {}
        for path, holder in self._holders.items():
            for name, each in _members(holder):
                if _is_generator(each):
                    found.setdefault(id(each), (f"{path}.{name}:{type(each).__name__}", each))
        return dict(found.values())


def create_lazy_generators(dataset: Any, collate: Any, batched: bool) -> None:
    """Read one sample and drop it, so that the generators that are made on first use exist."""
    with randomness.random_state_kept(), suppress(Exception):  # it may take other keys than numbers
        next(iter(DataLoader(dataset, 1 if batched else None, sampler=[0], collate_fn=collate)))


def _is_generator(value: object) -> bool:
    kind: Any = type(value)
    return _is_generator_class(kind)


@lru_cache(maxsize=1024)  # torch.Generator's metaclass makes this check slow
def _is_generator_class(kind: type) -> bool:
    return issubclass(kind, randomness.GENERATORS) and not issubclass(kind, random.SystemRandom)
