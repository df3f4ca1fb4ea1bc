"""What an optimizer remembers besides tensors and numbers in `state[parameter]`."""

import enum
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from evtrain.parallel.optimizers import with_wrapped
from evtrain.parallel.shards import Shard
from evtrain.torch_internals import local

_TORCHS_OWN = re.compile(r"state|param_groups|defaults|.*_(hooks|opt_called|profile_name)")
_KIND = "evtrain.kind"
_CONTAINERS = (list, tuple, deque, set)


def extras_of(optimizer: Any) -> tuple[bool, Any]:
    """Whether its `state_dict` has torch's usual form; and the rest of it, or else all of it."""
    state = optimizer.state_dict()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not isinstance(state, Mapping) or not {"state", "param_groups"} <= state.keys():
        return False, state
    numbered = {index: optimizer.state.get(p) for index, p in enumerate(parameters)}
    given = {key: entry for key, entry in state["state"].items() if key in numbered}
    if not all(_holds_the_same(given.get(i) or {}, own or {}) for i, own in numbered.items()):
        return False, state
    rest = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
    if general := {key: entry for key, entry in state["state"].items() if key not in given}:
        rest["state"] = general
    return True, rest


def _holds_the_same(first: Any, second: Any) -> bool:
    return first is second or (
        first.keys() == second.keys() and all(first[key] is second[key] for key in first)
    )


def attributes_of(optimizer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Counters and the like, which many a `state_dict` forgets. Inner optimizers' come too."""
    for name, value in vars(optimizer).items():
        if hasattr(value, "param_groups"):
            yield from attributes_of(value, f"{path}{name}.")
        elif not (callable(value) or _TORCHS_OWN.fullmatch(name)):
            yield path + name, value


def set_attribute(optimizer: Any, path: str, value: Any) -> None:
    *inner, name = path.split(".")
    for part in inner:
        optimizer = getattr(optimizer, part)
    if name in vars(optimizer) or not hasattr(optimizer, name):
        vars(optimizer)[name] = value


class Converter:
    """Between an optimizer's values and plain data.

    Parameters and their ids go by name. An object of the optimizer's own package goes as its
    attributes, and is rebuilt without running any of its code.
    """

    def __init__(self, optimizer: Any, shards: Mapping[str, Shard]) -> None:
        self._optimizer, self._shards = optimizer, shards
        self._names = {id(s.held): name for name, s in shards.items() if s.held is not None}
        classes = [cls for each in with_wrapped(optimizer) for cls in type(each).__mro__]
        self._packages = {_package(cls) for cls in classes} - {"builtins", "abc", "torch"}

    def to_plain(self, value: Any, depth: int = 0) -> Any:
        def inner(item: Any) -> Any:
            return self.to_plain(item, depth + 1)

        if id(value) in self._names:
            return {_KIND: "parameter", "name": self._names[id(value)]}
        if type(value) is int and value in self._names:
            return {_KIND: "id", "name": self._names[value]}
        if isinstance(value, Tensor) and local(value) is not value:
            return self._distributed(value)
        if depth > 16 or value is self._optimizer:
            return value  # which the checkpoint then reports as left out
        if isinstance(value, Mapping):
            if all(type(key) is str for key in value):
                return {key: inner(item) for key, item in value.items()}
            return {_KIND: "mapping", "pairs": [inner(list(pair)) for pair in value.items()]}
        if type(value) in _CONTAINERS:
            return _rebuilt(value, inner)
        cls = type(value)
        if _package(cls) in self._packages and hasattr(value, "__dict__") and not callable(value):
            state = value.name if isinstance(value, enum.Enum) else inner(vars(value))
            return {_KIND: "object", "class": [cls.__module__, cls.__name__], "state": state}
        return value

    def from_plain(self, value: Any) -> Any:
        if type(value) in _CONTAINERS:
            return _rebuilt(value, self.from_plain)
        if not isinstance(value, dict):
            return value
        match value.get(_KIND):
            case None:
                return {key: self.from_plain(item) for key, item in value.items()}
            case "parameter":
                return self._shards[value["name"]].held
            case "id":
                return id(self._shards[value["name"]].held)
            case "like":
                return self._shards[value["name"]].state_from(value["piece"], value["piece"].dtype)
            case "distributed":
                return self._distributed_again(value)
            case "mapping":
                return dict(self.from_plain(value["pairs"]))
        module, name = value["class"]
        cls = vars(sys.modules[module])[name]
        if not isinstance(cls, type) or _package(cls) not in self._packages:
            raise ValueError(f"{module}.{name} does not belong to the optimizer")
        if issubclass(cls, enum.Enum):
            return cls[value["state"]]
        rebuilt: Any = object.__new__(cls)
        vars(rebuilt).update(self.from_plain(value["state"]))
        return rebuilt

    def _distributed(self, tensor: Any) -> Any:
        if not tensor.ndim:
            return local(tensor)
        for name, shard in self._shards.items():
            held: Any = shard.held
            if shard.mirrors("", tensor) and getattr(held, "placements", None) == tensor.placements:
                return {_KIND: "like", "name": name, "piece": local(tensor)}
        if any(placement.is_partial() for placement in tensor.placements):
            return tensor
        return {
            _KIND: "distributed",
            "piece": local(tensor),
            "shape": list(tensor.shape),
            "divided_along": [getattr(placement, "dim", None) for placement in tensor.placements],
            # Where a model group and then its data group divide the same dimension.
            "strides": [
                getattr(placement, "split_factor", None) for placement in tensor.placements
            ],
        }

    def _distributed_again(self, stored: dict[str, Any]) -> Any:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        held = [shard.held for shard in self._shards.values() if isinstance(shard.held, DTensor)]
        if not held:  # only a replicated one is offered to another layout
            return stored["piece"]
        placements = [Replicate() if d is None else Shard(d) for d in stored["divided_along"]]
        held = [each for each in held if len(each.placements) == len(placements)] or held
        for index, factor in enumerate(stored["strides"]):
            if factor is not None:
                kinds: Any = (each.placements[index] for each in held)
                strided = type(next(each for each in kinds if hasattr(each, "split_factor")))
                placements[index] = strided(stored["divided_along"][index], split_factor=factor)
        whole = torch.empty(stored["shape"], device="meta")
        piece, mesh = stored["piece"].contiguous(), held[0].device_mesh
        return DTensor.from_local(piece, mesh, placements, shape=whole.shape, stride=whole.stride())


def _rebuilt(container: Any, convert: Callable[[Any], Any]) -> Any:
    items = [convert(item) for item in container]
    return deque(items, container.maxlen) if type(container) is deque else type(container)(items)


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
