"""Python values as JSON and tensors, and back, with no pickle."""

import base64
import collections
import datetime
import math
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

_TAG = "$"
_DEEPEST = 64
_SEQUENCES: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict}
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float)}
# For each tag: the type, how to write it as JSON, and how to read it back.
_SIMPLE: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda dtype: dtype_name(dtype), lambda name: dtype_named(name)),
}


class ByShard(dict[str, Tensor]):
    """A tensor for each parameter, by name, of which this rank has the piece that its shard has.

    In a checkpoint it is divided anew for whichever layout loads it.
    """


class _Unstorable(Exception):
    pass


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


class Encoder:
    """Collects the `tensors` and `sharded` values that it meets, and the keys it had to skip."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.tensors: dict[str, Tensor] = {}
        self.sharded: dict[str, ByShard] = {}
        self.skipped: list[str] = []

    def encode(self, value: Any, path: tuple[Any, ...] = (), parents: tuple[int, ...] = ()) -> Any:
        if isinstance(value, numpy.ndarray | numpy.generic):
            return self._array(value)
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, Tensor):
            return {_TAG: "tensor", "key": self._keep(value), "on_device": not value.is_cpu}
        if isinstance(value, ByShard):
            key = "/".join(map(str, path))
            self.sharded[key] = value
            return {_TAG: "sharded", "key": key, "names": list(value)}
        for tag, (kind, write, _) in _SIMPLE.items():
            if isinstance(value, kind):
                return {_TAG: tag, "value": write(value)}
        if id(value) in parents or len(parents) > _DEEPEST:
            raise _Unstorable
        if isinstance(value, Mapping):
            return self._mapping(value, path, (*parents, id(value)))
        return self._sequence(value, path, (*parents, id(value)))

    def _keep(self, tensor: Tensor) -> str:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise _Unstorable
        key = f"{self._prefix}/{len(self.tensors)}"
        self.tensors[key] = tensor.detach()
        return key

    def _array(self, value: Any) -> Any:
        if value.dtype.hasobject or value.dtype.names:
            raise _Unstorable
        data = numpy.frombuffer(bytearray(value.tobytes()), numpy.uint8)
        return {
            _TAG: "array" if isinstance(value, numpy.ndarray) else "scalar",
            "key": self._keep(torch.from_numpy(data)),
            "dtype": value.dtype.str,
            "shape": list(value.shape),
        }

    def _sequence(self, value: Any, path: tuple[Any, ...], parents: tuple[int, ...]) -> Any:
        if not isinstance(value, list | tuple | set | frozenset | collections.deque):
            raise _Unstorable
        items = [
            item if type(item) is int else self.encode(item, (*path, index), parents)
            for index, item in enumerate(value)
        ]
        if isinstance(value, collections.deque):
            return {_TAG: "deque", "items": items, "maxlen": value.maxlen}
        tag = next((tag for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), None)
        return items if tag is None else {_TAG: tag, "items": items}

    def _mapping(
        self, value: Mapping[Any, Any], path: tuple[Any, ...], parents: tuple[int, ...]
    ) -> Any:
        pairs = []
        for key, item in value.items():
            try:
                pairs.append(
                    [self.encode(key, path, parents), self.encode(item, (*path, key), parents)]
                )
            except _Unstorable:
                self.skipped.append("/".join(map(str, (*path, key))))
        if (
            isinstance(value, collections.defaultdict)
            and value.default_factory in _FACTORIES.values()
        ):
            return {_TAG: "default", "pairs": pairs, "factory": value.default_factory.__name__}  # type: ignore[union-attr]
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), None)
        if tag is None and all(isinstance(key, str) and key != _TAG for key, _ in pairs):
            return dict(pairs)
        return {_TAG: tag or "dict", "pairs": pairs}


class Decoder:
    """`tensor(key)` and `sharded(key, names)` fetch what the JSON only points to."""

    def __init__(
        self,
        tensor: Callable[[str], Tensor],
        sharded: Callable[[str, list[str]], Any],
        device: torch.device | str = "cpu",
    ) -> None:
        self._tensor, self._sharded, self._device = tensor, sharded, device

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self.decode(item) for item in data]
        if not isinstance(data, dict):
            return data
        tag = data.get(_TAG)
        if tag is None:
            return {key: self.decode(item) for key, item in data.items()}
        if tag in _SIMPLE:
            return _SIMPLE[tag][2](data["value"])
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.decode(data["items"]))
        if "pairs" in data:
            plain = dict(self.decode(data["pairs"]))
            if tag == "default":
                return collections.defaultdict(_FACTORIES[data["factory"]], plain)
            return plain if tag == "dict" else _MAPPINGS[tag](plain)
        if tag == "deque":
            return collections.deque(self.decode(data["items"]), data["maxlen"])
        if tag == "sharded":
            return self._sharded(data["key"], data["names"])
        tensor = self._tensor(data["key"])
        if tag == "tensor":
            return tensor.to(self._device) if data["on_device"] else tensor
        # frombuffer refuses dtypes that hold objects.
        array = numpy.frombuffer(tensor.numpy().data, data["dtype"]).reshape(data["shape"])
        return {"array": array, "scalar": array[()]}[tag]
