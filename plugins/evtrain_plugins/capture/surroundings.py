"""The Python values that a pass may read, and that a replay would not see change."""

import functools
from collections import deque
from collections.abc import Hashable, Iterator
from itertools import chain
from operator import attrgetter, iadd, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from evtrain import torch_internals
from evtrain.toolkit import GENERATORS
from evtrain_plugins.capture.source import is_users

SIMPLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range)
# Of a longer list or dictionary, only the length and the keys that the code names are followed.
_MOST_ITEMS = 256
_CONTAINERS = (dict, list, tuple, set, deque)
_requires_grad = attrgetter("requires_grad")
_MISSING = object()


class Surroundings:
    """Every attribute of the model's modules, and what the user's functions can reach by name."""

    def __init__(self, model: nn.Module, function: Any) -> None:
        self._model, self.tensors = model, list[Tensor]()
        self.generators: dict[str, Any] = {}
        self._tables: dict[int, tuple[Any, str]] = {}
        self._named: dict[tuple[int, str], tuple[Any, str, str]] = {}
        self._visited: dict[tuple[int, frozenset[str]], Any] = {}
        self._long: dict[str, Any] = {}
        self._arrays: dict[str, Any] = {}
        self._waiting = deque([(model, "model", frozenset[str]()), (function, "", frozenset())])
        for table in torch_internals.global_module_hooks():
            self._waiting.append((table, "the hooks of all modules", frozenset()))
        while self._waiting:
            self._visit(*self._waiting.popleft())
        # Most are a module's tables of hooks, and it is quick to see that they are still empty.
        self._empty = [table for table, _ in self._tables.values() if not table]
        self._views = [
            t.values() if isinstance(t, dict) else t for t, _ in self._tables.values() if t
        ]
        self._reads = [
            functools.partial(
                dict.get if isinstance(owner, dict) else getattr, owner, name, _MISSING
            )
            for owner, name, _ in self._named.values()
        ]
        self.values = self._read()
        self._numbers = self._measure()

    def are_unchanged(self) -> bool:
        values = self._read()
        is_same = len(values) == len(self.values) and all(map(is_, values, self.values))
        return is_same and not any(self._empty) and self._measure() == self._numbers

    def follow(self) -> bool:
        """Take in new numbers and flags. Returns False if an object has been replaced."""
        values = self._read()
        if (
            any(self._empty)
            or len(values) != len(self.values)
            or not all(
                now is before or (isinstance(now, SIMPLE) and isinstance(before, SIMPLE))
                for now, before in zip(values, self.values, strict=True)
            )
        ):
            return False
        self.values, self._numbers = values, self._measure()
        return True

    def key(self) -> Hashable:
        """Equal for equal surroundings, as long as `values` is kept alive."""
        return *map(_identity, self.values), *self._numbers

    def change(self) -> str:
        """The name of something that has changed."""
        filled = set(map(id, filter(None, self._empty)))
        if filled:
            return next(label for key, (_, label) in self._tables.items() if key in filled)
        now = chain(map(_identity, self._read()), self._measure())
        pairs = zip(self._labels(), self.key(), now, strict=False)  # type: ignore[call-overload]
        return next((label for label, old, new in pairs if old != new), "a list or dictionary")

    def _read(self) -> list[Any]:
        values: list[Any] = functools.reduce(iadd, self._views, [])
        return values + [read() for read in self._reads]

    def _measure(self) -> list[Any]:
        tensors = self.tensors
        return [
            *map(Tensor.data_ptr, tensors),
            *map(_requires_grad, tensors),
            *map(len, self._long.values()),
            *map(numpy.ndarray.tobytes, self._arrays.values()),
        ]

    def _labels(self) -> Iterator[str]:
        for table, label in self._tables.values():
            yield from (_member(table, label, key) for key in _keys(table))
        yield from (label for _, _, label in self._named.values())
        yield from ["a tensor's memory"] * len(self.tensors)
        yield from ["a tensor's requires_grad"] * len(self.tensors)
        yield from self._long
        yield from self._arrays

    def _visit(self, value: Any, label: str, names: frozenset[str]) -> None:
        if isinstance(value, SIMPLE) or (id(value), names) in self._visited:
            return
        self._visited[id(value), names] = value
        if isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                self.tensors.append(value)
        elif isinstance(value, numpy.ndarray):
            if value.size <= _MOST_ITEMS:
                self._arrays[label] = value
        elif isinstance(value, GENERATORS):
            self.generators[label] = value
        elif isinstance(value, FunctionType):
            self._visit_function(value, label, names)
        elif isinstance(value, MethodType):
            own = _names_in(getattr(value.__func__, "__code__", None))
            self._waiting += [(value.__func__, label, names), (value.__self__, "self", own)]
        elif isinstance(value, functools.partial):
            own = _names_in(getattr(value.func, "__code__", None))
            self._waiting += [(p, label, own) for p in (value.func, value.args, value.keywords)]
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value, label, names)
        else:
            self._visit_object(value, label, names)

    def _visit_function(self, function: FunctionType, label: str, names: frozenset[str]) -> None:
        code = function.__code__
        if wrapped := getattr(function, "__wrapped__", None):
            self._waiting.append((wrapped, label, names))
        own = _names_in(code)
        self._waiting.append((self._model, "model", own))  # it may be an argument
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if own:
                self._follow(cell, "cell_contents", name, own)
            elif isinstance(inner := _content(cell), FunctionType | list):  # a library's wrapper
                self._waiting.append((inner, name, own))
        for name in sorted(own & function.__globals__.keys()):
            self._follow(function.__globals__, name, name, own)
        self._waiting += [(each, label, own) for each in (function.__defaults__ or ()) if own]

    def _visit_container(self, container: Any, label: str, names: frozenset[str]) -> None:
        if len(container) > _MOST_ITEMS and not label.endswith("."):
            self._long[label] = container
            for key in sorted(names & container.keys()) if isinstance(container, dict) else ():
                self._follow(container, key, f"{label}[{key!r}]", names)
            return
        self._tables.setdefault(id(container), (container, label))
        items = container.values() if isinstance(container, dict) else container
        for key, item in zip(_keys(container), items, strict=True):
            self._waiting.append((item, _member(container, label, key), names))

    def _visit_object(self, value: Any, label: str, names: frozenset[str]) -> None:
        is_scope = isinstance(value, type | ModuleType)
        if isinstance(value, ModuleType) and not is_users(
            getattr(value, "__file__", None) or "<frozen"
        ):
            return
        for kind in [] if is_scope else type(value).__mro__[:-1]:
            for name in sorted((names | {"forward", "__call__"}) & vars(kind).keys()):
                member = vars(kind)[name]
                if isinstance(method := getattr(member, "fget", member), FunctionType):
                    self._waiting.append((MethodType(method, value), label, frozenset()))
        if isinstance(value, nn.Module):
            self._visit_module(value, label, names)
        slots = {name for kind in type(value).__mro__ for name in vars(kind)}
        for name in sorted(names & (getattr(value, "__dict__", {}).keys() | slots)):
            static = getattr(type(value), name, None)
            if not callable(static) and not isinstance(
                static, property | functools.cached_property
            ):
                self._follow(value, name, f"{label}.{name}", names)

    def _visit_module(self, module: nn.Module, label: str, names: frozenset[str]) -> None:
        """A library's code may read any attribute, and any of an object such as a config."""
        for name in sorted(names.intersection(dict(module.named_children()))):
            self._waiting.append((getattr(module, name), f"{label}.{name}", names))
        if id(vars(module)) in self._tables:
            return
        self._tables[id(vars(module))] = vars(module), f"{label}."
        for name, value in vars(module).items():
            is_registry = name in ("_modules", "_parameters", "_buffers")
            if "state_dict" not in name:
                self._waiting.append((value, f"{label}.{'' if is_registry else name}", frozenset()))
            if (
                hasattr(value, "__dict__")
                and not callable(value)
                and not isinstance(value, (Tensor, ModuleType, *_CONTAINERS))
            ):
                self._tables.setdefault(id(vars(value)), (vars(value), f"{label}.{name}."))

    def _follow(self, owner: Any, name: str, label: str, names: frozenset[str]) -> None:
        self._named.setdefault((id(owner), name), (owner, name, label))
        try:
            value = owner[name] if isinstance(owner, dict) else getattr(owner, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            del self._named[id(owner), name]
        else:
            self._waiting.append((value, label, names))


def _identity(value: object) -> Any:
    if isinstance(value, SIMPLE):
        return type(value), value
    # A container's items are among the values.
    return len(value) if isinstance(value, _CONTAINERS) else id(value)


def _keys(container: Any) -> Any:
    return container if isinstance(container, dict) else range(len(container))


def _member(container: Any, label: str, key: object) -> str:
    return f"{label}{key}" if label.endswith(".") else f"{label}[{key!r}]"


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType | None) -> frozenset[str]:
    """The attributes, globals and keys that the user's code names. A library's code has none."""
    if code is None or not is_users(code.co_filename):
        return frozenset()
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str))
    return frozenset(("", *code.co_names, *texts)).union(*inner)
