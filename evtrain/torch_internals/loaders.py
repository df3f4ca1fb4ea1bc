"""torch's DataLoader, and Hugging Face's `datasets`."""

from typing import Any


def forget_persistent_workers(loader: Any) -> None:
    """The next pass over this DataLoader starts new workers."""
    loader._iterator = None


def selected_rows(dataset: Any) -> Any:
    """The rows that `train_test_split`, `shuffle` or `select` has chosen, or none."""
    is_theirs = hasattr(type(dataset), "train_test_split")
    indices = getattr(dataset, "_indices", None) if is_theirs else None
    return () if indices is None else indices.column(0).to_numpy()


def is_shuffle_buffer(part: Any) -> bool:
    """Whether it is the part of a shuffled stream that holds samples, and saves none of them."""
    return type(part).__name__ == "BufferShuffledExamplesIterable"
