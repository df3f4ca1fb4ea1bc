"""Looking inside a batch, whatever holds its tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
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
    return _map_parts(lambda part: map_tensors(function, part, other), value, other)


def _map_parts(
    function: Callable[[Any], Any], value: Any, other: Callable[[Any], Any] = lambda leaf: leaf
) -> Any:
    """A container of the same type, with `function` applied to each of its own items."""
    if isinstance(value, tuple | list):
        items = list(map(function, value))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = function(item)
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            item = function(getattr(value, field.name))
            object.__setattr__(clone, field.name, item)  # it may be frozen
        return clone
    return other(value)


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in `value`, in the order in which `map_tensors` meets them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def first_tensor_size(batch: Any) -> int:
    return next((tensor.numel() for tensor in tensors_of(batch)), 1)


def cut_batch(batch: Any, pieces: int) -> list[Any]:
    """Cut a batch by rows into at most `pieces`. What has no row for each sample is not cut."""
    size = batch_size(batch) or 1
    length = -(-size // pieces)
    return [_cut(batch, size, slice(start, start + length)) for start in range(0, size, length)]


def _cut(batch: Any, size: int, rows: slice) -> Any:
    """`batch` is the whole batch, or a container or array inside it."""
    if tuple(getattr(batch, "shape", ()))[:1] == (size,) or _is_texts(batch):
        return batch[rows] if len(batch) == size else batch
    if isinstance(batch, PackedSequence):
        return batch
    all_hold_samples = _lists_of_samples(_parts(batch)) == size

    def cut_part(part: Any) -> Any:
        is_as_long = type(part) in _SEQUENCES and len(part) == size
        # If each item has a row for each sample, they are as many as the samples only by chance.
        if is_as_long and (all_hold_samples or _leading_sizes(part) != {(size,)}):
            return part[rows]
        return _cut(part, size, rows)

    return _map_parts(cut_part, batch)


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
    return count_rows(batch)


def token_weight(batch: Any) -> int:
    """The labels that count, less each row's first if they repeat the batch's token ids."""
    if not (others := _integers(batch)):
        raise ConfigError(
            'weight="tokens" found no tensor of integers in the batch. Give a function '
            "weight(batch) that counts them."
        )
    labels = others.pop("labels") if "labels" in others else others.popitem()[1]
    counted = _counted(labels, IGNORED_LABEL)
    is_causal: Any = False
    for ids in others.values():
        if ids.shape == labels.shape and labels.ndim >= 2 and ids.device == labels.device:
            # Labels may equal a mask by chance, and that has only zeros and ones.
            is_repeat = ((_array(labels) == _array(ids)) | ~counted).all()
            is_causal = is_causal | (is_repeat & (_array(ids) > 1).any())
    firsts = counted[..., :1].sum() if labels.ndim >= 2 else 0
    return int(counted.sum() - is_causal * firsts)  # the only read of a device


def _counted(tokens: Tensor, ignored: int) -> Any:
    if ignored < 0 and not tokens.dtype.is_signed:
        return _array(torch.ones_like(tokens, dtype=torch.bool))
    return _array(tokens) != ignored


def _array(tensor: Tensor) -> Any:
    """On the CPU a NumPy view, whose small operations take a fraction of torch's time."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _integers(batch: Any) -> dict[Any, Tensor]:
    """The batch's own tensors of integers and booleans, by key or position."""
    parts = [(0, batch)] if isinstance(batch, Tensor) else _keyed_parts(batch)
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
        if _is_texts(batch):
            return len(batch)
    if not (parts := _parts(batch)):
        return int(batch.shape[0]) if getattr(batch, "shape", None) else None
    for part in parts:
        if isinstance(part, Tensor) and part.ndim:
            return part.shape[0]
    if (size := _lists_of_samples(parts)) is not None:
        return size
    return next((size for part in parts if (size := batch_size(part)) is not None), None)


def _parts(batch: Any) -> list[Any]:
    return [part for _, part in _keyed_parts(batch)]


def _keyed_parts(batch: Any) -> Iterable[tuple[Any, Any]]:
    """A container's own items, by key or position. Anything else has none."""
    if isinstance(batch, _SEQUENCES):
        return enumerate(batch)
    if isinstance(batch, Mapping):
        return batch.items()
    if dataclasses.is_dataclass(batch):
        return ((field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch))
    return ()


def _lists_of_samples(parts: list[Any]) -> int | None:
    """If each part is a list with an entry for each sample, as for detection: their length."""
    lengths = {len(part) if isinstance(part, _SEQUENCES) else None for part in parts}
    if len(lengths) != 1 or None in lengths:
        return None
    # If all tensors are equally long, the lists only group the tensors of one batch.
    leading = _leading_sizes(parts)
    return lengths.pop() if len(leading) > 1 or () in leading else None


def _leading_sizes(value: Any) -> set[tuple[int, ...]]:
    return {tensor.shape[:1] for tensor in tensors_of(value)}


def _is_texts(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) and bool(value) and all(isinstance(v, str) for v in value)
