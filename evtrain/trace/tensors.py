"""Looking at tensors without changing them, and without a collective."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.checkpoint.tensors import bytes_of


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The plain, dense tensors in nested containers. Reading a subclass might take other ranks."""
    if isinstance(value, Tensor):
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        if plain and not value.is_nested and _has_memory(value):
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(member)


def has_nan(value: Any) -> bool:
    """Whether any tensor in `value` holds a NaN."""
    return any(tensor.detach().isnan().any() for tensor in tensors_in(value))


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of a tensor's entries. Version counters would miss edits through `.data`."""
    return zlib.crc32(bytes_of(tensor.cpu()).numpy().data)


def norm(tensors: Iterable[Tensor]) -> float:
    """The 2-norm over all entries. It is NaN if any of them is."""
    wide = (t.detach().to(torch.promote_types(t.dtype, torch.float32)) for t in tensors)
    norms = [torch.linalg.vector_norm(tensor).item() for tensor in wide]
    return math.sqrt(sum(each * each for each in norms))


def _has_memory(tensor: Tensor) -> bool:
    """A sharding backend frees a tensor's storage in place, and those under vmap have none."""
    try:
        return not tensor.is_meta and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())
    except RuntimeError:
        return False
