"""How several ranks share an iterable."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Marked(Generic[T]):
    """An iterable, and whether each rank sees all of it or only its own part."""

    data: Iterable[T]
    sharing: Literal["split", "per_rank"]

    def __iter__(self) -> Iterator[T]:
        return iter(self.data)


def split(data: Iterable[T]) -> Marked[T]:
    """Mark a stream that all ranks read alike. Rank r of N then keeps batches r, r+N, ..."""
    return Marked(data, "split")


def per_rank(data: Iterable[T]) -> Marked[T]:
    """Mark a stream as this rank's own, to be used whole. The lengths may differ."""
    return Marked(data, "per_rank")
