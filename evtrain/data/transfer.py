"""Moving batches to the device, and numbers back, without making the device wait."""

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
    """Copies batches to an accelerator. On CUDA that overlaps with the work already queued."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.needed = device.type != "cpu"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # By the id of a host tensor: its copy, and itself, so that the id is not reused.
        self._ahead: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, batch: Any) -> Any:
        if not self.needed:
            return batch
        moved = map_tensors(self._take, batch, lambda leaf: _move(leaf, self._device))
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return moved

    def copy_ahead(self, batch: Any) -> None:
        """Start copying a batch that will be asked for soon."""

        def start(tensor: Tensor) -> Tensor:
            if _is_plain(tensor):
                self._ahead[id(tensor)] = self.copy(tensor), tensor
            return tensor

        self.forget()
        map_tensors(start, batch)

    def forget(self) -> None:
        """Drop what was copied ahead."""
        self._ahead.clear()

    def wait(self) -> None:
        """Wait for the copies alone, before the host writes over what they read."""
        if self._stream is not None:
            self._stream.synchronize()

    def copy(self, tensor: Tensor) -> Tensor:
        """Start copying one tensor."""
        if self._stream is None or not _is_plain(tensor):
            return tensor.to(self._device)
        # torch's host allocator keeps the pinned block until the copy has finished.
        pinned = tensor.pin_memory() if tensor.is_contiguous() else _staged(tensor)
        with torch.cuda.stream(self._stream):
            moved = pinned.to(self._device, non_blocking=True)
        # The block belongs to the side stream, which must not reuse it during compute.
        moved.record_stream(torch.cuda.current_stream(self._device))
        return moved

    def _take(self, tensor: Tensor) -> Tensor:
        ahead = self._ahead.pop(id(tensor), None)
        return self.copy(tensor) if ahead is None else ahead[0]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.is_cpu and is_dense and not tensor.requires_grad


def _staged(tensor: Tensor) -> Tensor:
    """A pinned copy. `pin_memory()` keeps strides, and so fails on an expanded tensor."""
    if tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class Readback:
    """One number on the device, which the host reads at most once."""

    __slots__ = ("_copied", "_source", "known", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = self._source = tensor
        self.known: float | None = None
        self._copied: Any = None

    def start(self) -> None:
        """Queue the copy to the host now, so that `read` waits for nothing that is queued later."""
        if self._source.is_cuda and self.known is None:
            host = torch.empty((), dtype=self.tensor.dtype, device="cpu", pin_memory=True)
            self._source = host.copy_(self.tensor, non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(self.tensor.device))

    def read(self) -> float:
        if self.known is None:
            if self._copied is not None:
                self._copied.synchronize()
            self.known = self._source.item()
        return self.known
