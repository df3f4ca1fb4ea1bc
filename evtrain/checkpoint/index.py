"""Which ranks stored which pieces, so that a loading rank reads only the documents that it needs.

An index is JSON. Its size grows with the number of ranks only for each distinct way of dividing
a tensor, and most tensors of a model are divided alike.
"""

import base64
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import xxhash

from evtrain.checkpoint.tensors import Entry
from evtrain.distributed.regions import Box, Region

# The sections that only a rank's own document has. The index repeats all the others.
LARGE_SECTIONS = ("tensors", "own", "common")
Index = dict[str, Any]


class Summary(NamedTuple):
    """One rank's part. `pieces` has a row for each: its key's hash, its span and its size."""

    sections: dict[str, Any]
    pieces: Any


def region_of(entry: Entry, total: int) -> Region:
    """Where a piece lies in its tensor, which has `total` entries."""
    if "start" in entry:  # version 1
        return Region.run(total, entry["start"], math.prod(entry["shape"]))
    return Region(tuple(entry["view"]), tuple(Box(*map(tuple, box)) for box in entry["boxes"]))


def summarize(document: dict[str, Any]) -> Summary:
    rows = []
    for key, entry in document["tensors"].items():
        if "boxes" in entry or "start" in entry:
            span = region_of(entry, 0).span
            rows.append((_hash(key), span.start, span.stop, math.prod(entry["shape"])))
    sections = {name: part for name, part in document.items() if name not in LARGE_SECTIONS}
    return Summary(sections, numpy.array(rows, "<i8").reshape(-1, 4))


def combine(ranks: Iterable[Summary]) -> Index:
    sections, tables = zip(*ranks, strict=True)
    table = numpy.concatenate(tables)
    owners = numpy.repeat(numpy.arange(len(tables)), list(map(len, tables)))
    order = numpy.argsort(table[:, 0], kind="stable")
    hashes, starts = numpy.unique(table[order, 0], return_index=True)
    keys, divisions = {}, dict[bytes, int]()
    for hashed, rows in zip(hashes.tolist(), numpy.split(order, starts)[1:], strict=True):
        division = numpy.column_stack([owners[rows], table[rows, 1:]]).astype("<i8").tobytes()
        keys[str(hashed)] = divisions.setdefault(division, len(divisions))
    encoded = [base64.b64encode(division).decode() for division in divisions]
    return {"sections": list(sections), "keys": keys, "divisions": encoded}


def pieces_of(index: Index, key: str) -> Any:
    """A row for each piece of that tensor: its rank, the start and end of its span, its size."""
    number = index["keys"].get(str(_hash(key)))
    data = b"" if number is None else base64.b64decode(index["divisions"][number])
    return numpy.frombuffer(data, "<i8").reshape(-1, 4)


def _hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode()) >> 1
