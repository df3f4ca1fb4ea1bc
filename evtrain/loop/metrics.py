"""Named values, kept on their device until someone reads them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Real
from operator import add
from typing import Any, TypeVar

import torch
from torch import Tensor

from evtrain.distributed.mesh import Mesh
from evtrain.errors import ConfigError

Samples = list[tuple[Tensor | float, float]]
_FOLD_AT = 1024
Key = TypeVar("Key")


class _NoBatch(float):
    """The weight of a value that was logged outside any batch. It is known by its identity."""


NO_BATCH: float = _NoBatch(1)


class Meter:
    """Weighted values by name, on this rank."""

    __slots__ = ("samples", "weight")

    def __init__(self) -> None:
        self.samples: dict[str, Samples] = {}
        # The weight of the batch at hand. It is zero in a filler, whose values do not count.
        self.weight = NO_BATCH

    def add(self, name: str, value: Tensor | float) -> None:
        if not self.weight:
            return
        samples = self.samples.setdefault(name, [])
        samples.append((value, self.weight))
        if len(samples) == _FOLD_AT:
            samples[:] = _folded(samples)

    def snapshot(self) -> dict[str, Samples]:
        samples = self.samples
        return {name: list(entries) for name, entries in samples.items()} if samples else {}

    def restore(self, snapshot: dict[str, Samples]) -> None:
        self.samples.clear()
        self.samples.update({name: list(entries) for name, entries in snapshot.items()})

    def log(self, name: str, value: Any) -> None:
        """Add a user's value, which may be anything, and may change in place later."""
        if not isinstance(name, str):
            raise ConfigError(f"The name of a metric must be a string, not {name!r}.")
        if isinstance(value, Tensor) and value.numel() == 1:
            self.add(name, value.detach().clone().reshape(()))
        elif isinstance(value, Real) or getattr(value, "ndim", None) == 0:  # as from NumPy
            self.add(name, float(value))
        else:
            raise ConfigError(
                f"The metric {name!r} is {describe(value)}. Log one number, such as its mean."
            )

    def log_output(self, output: Any, prefix: str = "") -> None:
        """Add a loss, or the scalars of a mapping, passing over logits and the like."""
        if isinstance(output, Tensor) and not output.ndim:
            self.add(f"{prefix}loss", output.detach())
        elif isinstance(output, Mapping):
            for name, value in scalars_of(output):
                self.log(f"{prefix}{name}", value)
        else:
            self.log(f"{prefix}loss", output)


def scalars_of(output: Any) -> list[tuple[str, Any]]:
    """A loss function's loss, and the other single numbers in its mapping, by name."""
    if not isinstance(output, Mapping):
        return [("loss", output)]
    return [
        (name, value)
        for name, value in output.items()
        if name == "loss" or isinstance(value, Real) or getattr(value, "ndim", None) == 0
    ]


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _folded(samples: Samples) -> Samples:
    """The same weighted mean from two entries at most, without reading the device."""
    folded: Samples = []
    if numbers := [(v, w) for v, w in samples if not isinstance(v, Tensor)]:
        weight = sum(w for _, w in numbers)
        folded.append((sum(v * w for v, w in numbers) / weight, weight))
    if tensors := [(v, w) for v, w in samples if isinstance(v, Tensor)]:
        device = tensors[0][0].device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        values = torch.stack([value.to(device, dtype) for value, _ in tensors])
        weights = [w for _, w in tensors]
        total = values @ torch.tensor(weights, dtype=dtype, device=device)
        folded.append((total / sum(weights), sum(weights)))
    return folded


def _totals(samples: Mapping[Key, Samples]) -> dict[Key, list[float]]:
    """Each name's weighted sum and total weight, from one read for each dtype on a device."""
    sums = {name: [0.0, 0.0] for name in samples}
    unread = defaultdict(list)
    for name, entries in samples.items():
        for value, weight in entries:
            sums[name][1] += weight
            if isinstance(value, Tensor):
                unread[value.device, value.dtype].append((name, value, weight))
            else:
                sums[name][0] += value * weight
    for group in unread.values():
        values = torch.stack([value for _, value, _ in group]).tolist()
        for (name, _, weight), number in zip(group, values, strict=True):
            sums[name][0] += number * weight
    return sums


def sums(samples: Mapping[Key, Samples], mesh: Mesh | None = None) -> dict[Key, list[float]]:
    """Each key's weighted sum and total weight: over the ranks of `mesh`, or on this rank."""
    own = _totals(samples)
    return own if mesh is None else mesh.fold("reducing metrics", own, _added)


def _added(lower: dict[Key, list[float]], higher: dict[Key, list[float]]) -> dict[Key, list[float]]:
    both = lower.keys() & higher.keys()
    return lower | higher | {key: list(map(add, lower[key], higher[key])) for key in both}


def means(samples: Mapping[str, Samples], mesh: Mesh | None = None) -> dict[str, float]:
    """Weighted means by name: over the data-parallel ranks, or on this one."""
    return {name: total / weight for name, (total, weight) in sums(samples, mesh).items()}


class LazyMeans(Mapping[str, float]):
    """This rank's means. The device is read when the first one is asked for."""

    def __init__(self, samples: Mapping[str, Samples]) -> None:
        self._samples = samples

    @cached_property
    def _means(self) -> dict[str, float]:
        return means(self._samples)

    def __getitem__(self, name: str) -> float:
        return self._means[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __repr__(self) -> str:
        return repr(self._means)
