"""Holding a batch while the next is read, which a plain loop never does."""

import copy
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor, nn, strided
from torch.utils.data import DataLoader, default_collate

from evtrain.data.batches import map_tensors

# Each tensor from a worker keeps a file open, and a process may have only 1,024.
_OPEN_FILES = 128


def is_stateful_loader(data: Any) -> bool:
    """Whether it is torchdata's StatefulDataLoader."""
    return isinstance(data, DataLoader) and hasattr(data, "snapshot_every_n_steps")


def iterates_plainly(data: Any) -> bool:
    """Whether it is a DataLoader that is known to give one batch for each of its sampler's."""
    return type(data).__iter__ is DataLoader.__iter__ or is_stateful_loader(data)


def may_refill(data: Any) -> bool:
    """Whether reading a batch could overwrite the one before it."""
    if iterates_plainly(data):
        stacks = data.collate_fn is default_collate and data.batch_sampler is not None
        return not (stacks or data.num_workers)
    return type(data) not in (list, tuple)


def snapshot(batch: Any) -> Any:
    """A copy that the data cannot overwrite."""
    return map_tensors(_clone, batch, _copy_leaf)


def copy_indices(indices: Any) -> Any:
    """A copy, since a sampler may refill one list for each batch."""
    return indices[:] if type(indices) is list else snapshot(indices)


def unshared(batch: Any, held: int) -> Any:
    """A worker's batch, copied out of shared memory if `held` such would open too many files."""
    leaves: list[Any] = []
    map_tensors(leaves.append, batch, leaves.append)
    if sum(map(_files, leaves)) * held <= _OPEN_FILES:
        return batch
    return map_tensors(_clone, batch, copy.deepcopy)  # it came as a pickle, so it can be copied


def _files(leaf: Any) -> int:
    if isinstance(leaf, Tensor) and leaf.layout == strided:
        return 1 if leaf.is_shared() else 0
    return 8 if hasattr(leaf, "__dict__") else 0  # it may hide several tensors


def _clone(tensor: Tensor) -> Tensor:
    # One that is being trained is meant to be the same in every batch.
    return tensor if tensor.requires_grad else tensor.clone()


def _copy_leaf(leaf: Any) -> Any:
    is_batch = hasattr(leaf, "to") and not isinstance(leaf, nn.Module)
    if is_batch or isinstance(leaf, numpy.ndarray | bytearray | SimpleNamespace):
        with suppress(TypeError, RuntimeError):  # it holds a handle, or part of a graph
            return copy.deepcopy(leaf)
    return leaf
