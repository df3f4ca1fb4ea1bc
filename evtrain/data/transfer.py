"""Moving batches to the device."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from evtrain.data.batches import map_tensors


def to_device(value: Any, device: torch.device | str) -> Any:
    """Move the tensors in `value`, and whatever else in it has a `to` method."""
    return map_tensors(lambda tensor: tensor.to(device), value, lambda leaf: _move(leaf, device))


def _move(leaf: Any, device: torch.device | str) -> Any:
    return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf


class Transfer:
    """On CUDA, copies each batch from pinned memory on a side stream, one ahead of its use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batches: Sequence[Any]) -> Iterable[Any]:
        if self._on_cpu:
            return batches
        if self._stream is None:
            return (to_device(batch, self._device) for batch in batches)
        return self._one_ahead(batches, self._stream)

    def _one_ahead(self, batches: Sequence[Any], stream: torch.cuda.Stream) -> Iterator[Any]:
        copies = ((self._start(batch, stream), stream.record_event()) for batch in batches)
        current = next(copies, None)
        while current is not None:
            following = next(copies, None)
            batch, copied = current
            torch.cuda.current_stream(self._device).wait_event(copied)
            yield batch
            current = following

    def _start(self, batch: Any, stream: torch.cuda.Stream) -> Any:
        compute = torch.cuda.current_stream(self._device)

        def start_copy(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
                return tensor.to(self._device)
            # torch's host allocator keeps the pinned block until the copy has finished.
            pinned = tensor.pin_memory() if tensor.is_contiguous() else _staged(tensor)
            with torch.cuda.stream(stream):
                moved = pinned.to(self._device, non_blocking=True)
            # The block belongs to the side stream, which must not reuse it during compute.
            moved.record_stream(compute)
            return moved

        return map_tensors(start_copy, batch, lambda leaf: _move(leaf, self._device))


def _staged(tensor: Tensor) -> Tensor:
    """A pinned copy. `pin_memory()` keeps strides, and so fails on an expanded tensor."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
