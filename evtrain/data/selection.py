"""Telling that a dataset's samples have been drawn anew, as by a split without a seed."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy
import torch
from torch import Tensor

from evtrain.data.sources import fingerprint
from evtrain.torch_internals import selected_rows

_PICKS = 64
_SEARCHED = 4096


class Selection:
    """A few rows of each list or array in the data that has a row for each sample.

    Those are a Subset's indices, a TensorDataset's tensors, a list of files, and so on. The dataset
    is never asked for a sample, which may be slow or random.
    """

    def __init__(self, objects: Mapping[str, Any], sized: Iterable[Any]) -> None:
        lengths = set()
        for each in sized:
            with suppress(Exception):  # a stream has many ways to say that it has no length
                lengths.add(len(each))
        columns = ((path, _column(value)) for path, value in objects.items())
        self._columns = {
            f"{path}:{len(rows)}": rows for path, rows in columns if len(rows) in lengths - {0, 1}
        }
        # Picked at once, since some datasets shuffle themselves in place as they run.
        self._picked = {key: _pick(rows) for key, rows in self._columns.items()}

    @cached_property
    def checksums(self) -> dict[str, list[int]]:
        """Those of the picked rows, in columns that tell samples apart, which labels do not."""
        sums = {key: list(map(_checksum, rows)) for key, rows in self._picked.items()}
        return {key: own for key, own in sums.items() if len(set(own)) > 0.8 * len(own)}

    def is_redrawn(self, checksums: Mapping[str, list[int]]) -> bool:
        """Whether rows of another selection are in other places here.

        Data that shares no row with it is simply other data, or has its files in another folder.
        """
        for key in checksums.keys() & self.checksums.keys():
            pairs = zip(checksums[key], self.checksums[key], strict=True)
            moved = {theirs for theirs, ours in pairs if theirs != ours}
            rows = self._columns[key]
            searched = islice(range(len(rows)), max(_SEARCHED, len(rows) // 8))
            if moved and any(_checksum(rows[index]) in moved for index in searched):
                return True
        return False


def _column(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_plain = value.is_cpu and value.layout == torch.strided and not value.is_nested
        return value if is_plain and value.ndim else ()
    if isinstance(value, numpy.ndarray):
        return value if value.ndim else ()
    if hasattr(type(value), "iloc") and value.size:  # pandas
        if not value.index.is_monotonic_increasing:
            return value.index
        return (value if value.ndim == 1 else value.iloc[:, 0]).array
    return value if type(value) in (list, tuple) else selected_rows(value)


def _pick(rows: Any) -> Any:
    picked = rows[:: -(-len(rows) // _PICKS)]
    # A slice of an array is a view. Only indices and names are small enough to copy.
    if getattr(picked, "ndim", 0) == 1:
        picked = picked.clone() if isinstance(picked, Tensor) else picked.copy()
    return picked


def _checksum(row: Any) -> int:
    try:
        return fingerprint(row)
    except Exception:  # a sample need not be anything that a batch could hold
        return 0
