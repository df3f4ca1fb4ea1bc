"""The Python values that a pass may read, and that a replay would not see change."""

import functools
import os
import sys
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import attrgetter, call, iadd, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from evtrain import torch_internals
from evtrain.toolkit import GENERATORS
from evtrain_plugins.capture.source import Calls, is_framework, is_users

SIMPLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range)
# Of a longer list or dictionary, only the length and the keys that the code names are compared.
_MOST_ITEMS = 256
# A larger array would take too long to compare before each replay.
_MOST_ARRAY_BYTES = 2**18
_CONTAINERS = (dict, list, tuple, set, deque)
_DEFINITIONS = (ModuleType, property, classmethod)
_requires_grad = attrgetter("requires_grad")
_MISSING = object()


class Surroundings:
    """A snapshot of the model's attributes, and of all that the pass's code can reach by name.

    The search begins at the model, the loss function, and the globals of each function in `calls`.
    It enters every container, and those attributes of an object that any of the functions names.
    """

    def __init__(self, model: nn.Module, function: Any, calls: Calls) -> None:
        self._calls, self._tensors = calls, list[Tensor]()
        self._names = frozenset(("forward", "__call__")).union(*map(_names_in, calls.code))
        self._users_names = frozenset[str]().union(
            *(_names_in(code) for code in calls.code if is_users(code.co_filename))
        )
        self.generators: dict[str, Any] = {}
        # Each of these has a label for messages. All items of a table are compared by identity,
        # and so is what a read gives. What a measure gives is compared by equality.
        self._tables: dict[int, tuple[Any, str]] = {}
        self._reads: dict[tuple[int, str], tuple[Callable[[], Any], str]] = {}
        self._measures: list[tuple[Callable[[], Any], str]] = [
            (partial(os.environ.get, name), f"os.environ[{name!r}]") for name in calls.variables
        ]
        self._waiting: deque[tuple[Any, str]] = deque([(model, "model"), (function, "the loss")])
        self._search()
        # Most are a module's tables of hooks, and it is quick to see that they are still empty.
        self._empty = [table for table, _ in self._tables.values() if not table]
        self._views = [_items(table) for table, _ in self._tables.values() if table]
        self._readers = [read for read, _ in self._reads.values()]
        self._measurers = [measure for measure, _ in self._measures]
        self.values, self._numbers = self._read(), self._measure()

    def are_unchanged(self) -> bool:
        values = self._read()
        is_same = len(values) == len(self.values) and all(map(is_, values, self.values))
        return is_same and not any(self._empty) and self._measure() == self._numbers

    def update(self) -> bool:
        """Take in new numbers and flags. Returns False if an object has been replaced."""
        values = self._read()
        if any(self._empty) or len(values) != len(self.values):
            return False
        for now, before in zip(values, self.values, strict=True):
            if now is not before and not (isinstance(now, SIMPLE) and isinstance(before, SIMPLE)):
                return False
        self.values, self._numbers = values, self._measure()
        return True

    def key(self) -> tuple[Hashable, ...]:
        """Equal for equal surroundings, as long as `values` is kept alive."""
        return *map(_identity, self.values), *self._numbers

    def change(self) -> str:
        """The name of something that has changed."""
        if filled := set(map(id, filter(None, self._empty))):
            return next(label for key, (_, label) in self._tables.items() if key in filled)
        now = chain(map(_identity, self._read()), self._measure())
        rows = zip(self._labels(), self.key(), now, strict=False)
        return next((label for label, old, new in rows if old != new), "a list or dictionary")

    def _read(self) -> list[Any]:
        return functools.reduce(iadd, self._views, list(map(call, self._readers)))

    def _measure(self) -> list[Any]:
        tensors = self._tensors
        return [
            *map(Tensor.data_ptr, tensors),
            *map(_requires_grad, tensors),
            *map(call, self._measurers),
        ]

    def _labels(self) -> Iterator[str]:
        yield from (label for _, label in self._reads.values())
        for table, label in self._tables.values():
            yield from _item_labels(table, label)
        yield from ["a tensor's memory"] * len(self._tensors)
        yield from ["a tensor's requires_grad"] * len(self._tensors)
        yield from (label for _, label in self._measures)

    def _search(self) -> None:
        for table in torch_internals.global_module_hooks():
            self._waiting.append((table, "the hooks of all modules"))
        for code, namespace in self._calls.code.items():
            self._follow_names(namespace, _names_in(code), "", code.co_filename)
        visited = {}  # it keeps the values, so that Python cannot reuse their ids
        while self._waiting:
            value, label = self._waiting.popleft()
            if not isinstance(value, SIMPLE) and id(value) not in visited:
                visited[id(value)] = value
                self._visit(value, label)

    def _visit(self, value: Any, label: str) -> None:
        if isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                self._tensors.append(value)
        elif isinstance(value, numpy.ndarray):
            if value.nbytes <= _MOST_ARRAY_BYTES:
                self._measures.append((value.tobytes, label))
        elif isinstance(value, GENERATORS):
            self.generators[label] = value
        elif isinstance(value, FunctionType):
            self._visit_function(value, label)
            self._follow_names(vars(value), self._names, f"{label}.")
        elif isinstance(value, MethodType):
            self._waiting += [(value.__func__, label), (value.__self__, "self")]
        elif isinstance(value, staticmethod | classmethod):
            self._waiting.append((value.__func__, label))
        elif isinstance(value, property):
            self._waiting.append((value.fget, label))
        elif isinstance(value, partial):
            self._waiting += [(part, label) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value, label)
            if type(value) not in (*_CONTAINERS, OrderedDict):  # a subclass may have attributes
                self._visit_object(value, label)
        elif isinstance(value, UserDict | UserList | ChainMap):
            self._waiting.append((value.maps if isinstance(value, ChainMap) else value.data, label))
            self._visit_object(value, label)
        elif isinstance(value, ContextVar):
            self._follow(value, "", partial(value.get, None), label)
        elif isinstance(value, nn.Module):
            self._visit_module(value, label)
        else:
            self._visit_object(value, label)

    def _visit_function(self, function: FunctionType, label: str) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._waiting.append((getattr(function, "__wrapped__", None), label))
        # The user's count even before they are seen to run, which compiled ones never are.
        if code in self._calls.code or is_users(code.co_filename):
            self._follow_names(function.__globals__, _names_in(code), "", code.co_filename)
            self._waiting += [(function.__defaults__, label), (function.__kwdefaults__, label)]
            for name, cell in cells:
                self._follow(cell, "", partial(_content, cell), name)
            return
        for name, cell in cells:  # a library's wrapper may hold the user's functions
            if isinstance(inner := _content(cell), FunctionType | list):
                self._waiting.append((inner, name))

    def _visit_container(self, container: Any, label: str) -> None:
        if len(container) <= _MOST_ITEMS or label.endswith("."):
            self._tables[id(container)] = container, label
            items = zip(_items(container), _item_labels(container, label), strict=True)
            # A library's registry may list hundreds of classes that the pass does not use.
            self._waiting += (item for item in items if not isinstance(item[0], type))
            return
        self._measures.append((container.__len__, label))
        if isinstance(container, dict):
            self._follow_names(container, self._names, f"{label}.")

    def _visit_module(self, module: nn.Module, label: str) -> None:
        """torch's own code may read any attribute, so all of them count."""
        self._tables[id(vars(module))] = vars(module), f"{label}."
        self._waiting.append((type(module), type(module).__name__))
        for name, value in vars(module).items():
            is_registry = name in ("_modules", "_parameters", "_buffers")
            if "state_dict" not in name:
                self._waiting.append((value, f"{label}.{'' if is_registry else name}"))
            is_config = hasattr(value, "__dict__") and not callable(value)
            if is_config and not isinstance(value, (Tensor, ModuleType, *_CONTAINERS)):
                self._tables[id(vars(value))] = vars(value), f"{label}.{name}."

    def _visit_object(self, value: Any, label: str) -> None:
        if isinstance(value, type | ModuleType):
            if not is_framework(file := _file_of(value)):
                self._follow_names(vars(value), self._names, f"{label}.", file, value)
                bases = value.__bases__ if isinstance(value, type) else ()
                self._waiting += [(base, base.__name__) for base in bases]
            return
        # A library's words, such as "state" and "items", do not mean the trainer's attributes.
        kind = type(value)
        names = self._users_names if kind.__module__.startswith("evtrain") else self._names
        self._waiting.append((kind, kind.__name__))
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._follow_names(attributes, names, f"{label}.")
            if names is self._names:  # a new attribute may hide a default
                self._measures.append((attributes.__len__, f"the attributes of {label}"))
        for base in kind.__mro__:
            for name in sorted(names & vars(base).keys()):
                if isinstance(vars(base)[name], MemberDescriptorType):  # a slot
                    self._follow(
                        value, name, partial(getattr, value, name, None), f"{label}.{name}"
                    )

    def _follow_names(
        self, namespace: Any, names: frozenset[str], prefix: str, file: str = "", owner: Any = None
    ) -> None:
        """`file` defines the namespace. Nobody replaces a library's functions during a run."""
        is_librarys = bool(file) and not is_users(file)
        for name in sorted(name for name in names if name in namespace):
            read, label = partial(namespace.get, name, _MISSING), f"{prefix}{name}"
            if is_librarys and (callable(read()) or isinstance(read(), _DEFINITIONS)):
                self._waiting.append((read(), label))
            else:
                self._follow(namespace if owner is None else owner, name, read, label)

    def _follow(self, owner: Any, name: str, read: Callable[[], Any], label: str) -> None:
        self._reads.setdefault((id(owner), name), (read, label))
        self._waiting.append((read(), label))


def _file_of(scope: type | ModuleType) -> str:
    """Where it is defined. That is empty for what was typed into a notebook."""
    module = scope if isinstance(scope, ModuleType) else sys.modules.get(scope.__module__)
    if module is None:
        return ""
    is_built_in = module.__name__ in sys.stdlib_module_names
    return vars(module).get("__file__") or (os.__file__ if is_built_in else "")


def _identity(value: object) -> Any:
    if isinstance(value, SIMPLE):
        return type(value), value
    # A container's items are among the values.
    return len(value) if isinstance(value, _CONTAINERS) else id(value)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _item_labels(container: Any, label: str) -> Iterator[str]:
    for key in container if isinstance(container, dict) else range(len(container)):
        yield f"{label}{key}" if label.endswith(".") else f"{label}[{key!r}]"


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """The code's own name, and the attributes, globals and keys that it names."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str))
    names = (name for name in (*code.co_names, *texts) if not name.startswith("__"))
    return frozenset((code.co_name, *names)).union(*inner)
