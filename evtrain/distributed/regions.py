"""Which entries of a tensor a rank holds."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Box(NamedTuple):
    """For each dimension, where a block of entries begins and how long it is."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class Region(NamedTuple):
    """Boxes over a tensor that is viewed in the shape `view`.

    A piece of the tensor holds the entries of each box in turn, in row-major order.
    """

    view: tuple[int, ...]
    boxes: tuple[Box, ...]

    @classmethod
    def run(cls, total: int, start: int, size: int) -> Self:
        """`size` entries from `start`, of a flattened tensor that has `total`."""
        return cls((total,), (Box((start,), (size,)),))

    @property
    def numel(self) -> int:
        return sum(math.prod(box.sizes) for box in self.boxes)

    @property
    def span(self) -> range:
        """The shortest run of the flattened tensor that has all these entries in it."""
        boxes = [box for box in self.boxes if all(box.sizes)]
        firsts = [self._flat_index(box.offsets) for box in boxes]
        lasts = [self._flat_index([o + n - 1 for o, n in zip(*box, strict=True)]) for box in boxes]
        return range(min(firsts), max(lasts) + 1) if boxes else range(0)

    def cut(self, whole: Tensor) -> Tensor:
        """The piece, flat. For a run of a contiguous tensor it is a view, and otherwise a copy."""
        parts = [part.reshape(-1) for part in self._parts(whole.reshape(self.view))]
        return parts[0] if len(parts) == 1 else torch.cat([whole.new_empty(0), *parts])

    def paste(self, piece: Tensor, whole: Tensor) -> None:
        """Copy the piece into its place in a contiguous tensor."""
        sources = piece.reshape(-1).split([math.prod(box.sizes) for box in self.boxes])
        for part, source in zip(self._parts(whole.view(self.view)), sources, strict=True):
            part.copy_(source.view(part.shape))

    def _parts(self, viewed: Tensor) -> Iterator[Tensor]:
        for box in self.boxes:
            part = viewed
            for dimension, (offset, size) in enumerate(zip(*box, strict=True)):
                part = part.narrow(dimension, offset, size)
            yield part

    def _flat_index(self, index: tuple[int, ...] | list[int]) -> int:
        flat = 0
        for position, length in zip(index, self.view, strict=True):
            flat = flat * length + position
        return flat
