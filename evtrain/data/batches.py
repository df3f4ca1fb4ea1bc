"""Looking inside a batch, whatever holds its tensors."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from evtrain.errors import ConfigError

IGNORED_LABEL = -100
_SEQUENCES = (tuple, list)


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] = lambda leaf: leaf
) -> Any:
    """A copy of `value`, of the same types, with `function` applied to each tensor in it.

    It enters tuples, lists, mappings and dataclasses. Anything else goes through `other`.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):
        # Its batch sizes must stay on the CPU.
        return PackedSequence(
            function(value.data), value.batch_sizes, *map_tensors(function, value[2:])
        )
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item, other) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item, other)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_tensors(function, getattr(value, field.name), other)
            object.__setattr__(clone, field.name, item)  # it may be frozen
        return clone
    return other(value)


def tensors_of(value: Any) -> list[Tensor]:
    """Those that `map_tensors` would meet, in its order."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def first_tensor_size(batch: Any) -> int:
    return next((tensor.numel() for tensor in tensors_of(batch)), 1)


def cut_batch(batch: Any, pieces: int) -> list[Any]:
    """Up to so many smaller batches. A tensor of another length goes whole into each."""
    size = batch_size(batch) or 1
    length = -(-size // pieces)

    def piece(start: int) -> Any:
        def cut(tensor: Tensor) -> Tensor:
            return tensor[start : start + length] if tensor.shape[:1] == (size,) else tensor

        return map_tensors(cut, batch)

    return [piece(start) for start in range(0, size, length)]


class Count(NamedTuple):
    """A way to count tokens: the entries of `batch[key]`, other than those that are `ignored`."""

    key: Any
    ignored: int
    shifted: bool  # a causal model shifts its labels, so nothing predicts the first

    @property
    def is_of_labels(self) -> bool:
        return self.key == "labels" and self.ignored == IGNORED_LABEL

    def __call__(self, batch: Any) -> int | None:
        if (tokens := _integers(batch).get(self.key)) is None:
            return None
        return int(_counted(tokens[..., 1:] if self.shifted else tokens, self.ignored).sum())


def token_counts(batch: Any) -> list[Count]:
    """The ways to count this batch's labels, token ids and masks."""
    return [
        Count(key, ignored, shifted)
        for key, tensor in _integers(batch).items()
        if tensor.ndim >= 2 or key == "labels"
        for ignored in (IGNORED_LABEL, 0)[: tensor.ndim]
        for shifted in (False, True)[: tensor.ndim]
    ]


def count_rows(batch: Any) -> int:
    size = batch_size(batch)
    return 1 if size is None else size


def default_weight(batch: Any) -> int:
    """How many items a loss is likely to be a mean over: the labels that count, else the rows."""
    is_mapping = not isinstance(batch, _SEQUENCES) and isinstance(batch, Mapping)
    if is_mapping and "labels" in batch and "labels" in _integers(batch):
        return token_weight(batch)
    size = batch_size(batch)
    return 1 if size is None else size


def token_weight(batch: Any) -> int:
    """The labels that count, less each row's first if they repeat the batch's token ids."""
    if not (others := _integers(batch)):
        raise ConfigError(
            'weight="tokens" found no tensor of integers in the batch. Give a function '
            "weight(batch) that counts them."
        )
    labels = others.pop("labels") if "labels" in others else others.popitem()[1]
    counted = _counted(labels, IGNORED_LABEL)
    count = counted.sum()
    alike = [ids for ids in others.values() if ids.shape == labels.shape and labels.ndim >= 2]
    if alike := [ids for ids in alike if ids.device == labels.device]:
        # Labels may equal a mask by chance, and that has only zeros and ones.
        repeats = [((labels == ids) | ~counted).all() & (ids > 1).any() for ids in alike]
        causal = torch.stack(repeats).any()
        count = count - causal * counted[..., :1].sum()
    return int(count)


def _counted(tokens: Tensor, ignored: int) -> Tensor:
    if ignored < 0 and not tokens.dtype.is_signed:
        return torch.ones_like(tokens, dtype=torch.bool)
    return tokens != ignored


def _integers(batch: Any) -> dict[Any, Tensor]:
    """The batch's own tensors of integers and booleans, by key or position."""
    if isinstance(batch, Mapping):
        parts: Any = batch.items()
    elif dataclasses.is_dataclass(batch):
        parts = ((field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch))
    else:
        parts = enumerate(batch if isinstance(batch, _SEQUENCES) else [batch])
    return {
        key: part
        for key, part in parts
        if isinstance(part, Tensor) and part.layout == torch.strided and not part.is_nested
        if not (part.is_floating_point() or part.is_complex())
    }


def batch_size(batch: Any) -> int | None:
    """The length of the first array, or list of texts, in the batch."""
    if type(batch) is Tensor:
        return shape[0] if (shape := batch.shape) else None
    if isinstance(batch, _SEQUENCES):
        if isinstance(batch, PackedSequence):
            return int(batch.batch_sizes[0])
        if batch and isinstance(first := batch[0], Tensor) and (shape := first.shape):
            return shape[0]
        if batch and all(isinstance(part, str) for part in batch):
            return len(batch)
        parts: Any = batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = (getattr(batch, field.name) for field in dataclasses.fields(batch))
    else:
        return int(batch.shape[0]) if getattr(batch, "shape", None) else None
    return _size_of_parts(list(parts))


def _size_of_parts(parts: list[Any]) -> int | None:
    for part in parts:
        if isinstance(part, Tensor) and part.ndim:
            return part.shape[0]
    lists = {len(part) if isinstance(part, tuple | list) else None for part in parts}
    if len(lists) == 1 and None not in lists:
        # Lists of samples, as a detection model takes, unless their tensors are all one batch.
        leading: set[tuple[int, ...]] = set()
        map_tensors(lambda tensor: leading.add(tensor.shape[:1]), parts)
        if len(leading) > 1 or () in leading:
            return lists.pop()
    return next((size for part in parts if (size := batch_size(part)) is not None), None)
