"""The host memory that a background save copies its tensors into."""

import contextlib
import mmap
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class _Kind(NamedTuple):
    numel: int
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> Tensor:
        if self.device.type != "cuda":
            return torch.empty(self.numel, dtype=self.dtype, device="cpu")
        with torch.cuda.device(self.device):  # or a new thread would open GPU 0
            return torch.empty(self.numel, dtype=self.dtype, device="cpu", pin_memory=True)


def _kind(tensor: Tensor) -> _Kind:
    return _Kind(tensor.numel(), tensor.dtype, tensor.device)


class Buffers:
    """Buffers that are kept from save to save, since fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[_Kind, list[Tensor]] = defaultdict(list)
        self._reserving: threading.Thread | None = None

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        """Before the first save, get the memory for tensors like these in the background."""
        if self._buffers or self._reserving is not None:
            return
        kinds = list(map(_kind, tensors))

        def allocate() -> None:
            # If memory is short, the save will say so.
            with contextlib.suppress(RuntimeError):
                for kind in kinds:
                    buffer = kind.allocate()
                    # The system provides a page only when it is first written to.
                    buffer.view(torch.uint8).numpy()[:: mmap.PAGESIZE] = 0
                    self._buffers[kind].append(buffer)

        self._reserving = threading.Thread(target=allocate, name="evtrain-buffers")
        self._reserving.start()

    def wait(self) -> None:
        if self._reserving is not None:
            self._reserving.join()

    def snapshot(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies that hold until the next call. Buffers that are not needed now are freed."""
        self.wait()
        spare, self._buffers = self._buffers, defaultdict(list)
        kinds = {key: _kind(tensor) for key, tensor in tensors.items()}
        reused = {key: spare[kind].pop() for key, kind in kinds.items() if spare[kind]}
        spare.clear()
        copies = {}
        for key, tensor in tensors.items():
            buffer = reused[key] if key in reused else kinds[key].allocate()
            self._buffers[kinds[key]].append(buffer)
            copies[key] = buffer.view(tensor.shape).copy_(tensor, non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return copies
