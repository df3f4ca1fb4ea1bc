"""All of Capture's calls to CUDA."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from evtrain.torch_internals import clear_cublas_workspaces, foreach_add_, foreach_zero_
from evtrain_plugins.capture.source import no_collection


class CudaGraphs:
    """Records on a stream of its own. The graphs of all passes share one pool of memory."""

    records_compiled_code = True

    def __init__(self, device: torch.device, drop_graphs: Callable[[], None]) -> None:
        """`drop_graphs` is called when a failure has made all earlier graphs unusable."""
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._drop_graphs = drop_graphs
        self.capacity = torch.cuda.get_device_properties(device).total_memory
        self._in_pool: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def allocated(self) -> int:
        """A number of bytes that rises by what a recording takes."""
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self._device)

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """A pass inside runs just as a recorded one does."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def record(
        self, work: Callable[[], Any], shares_pool: bool = True
    ) -> tuple[Any, Callable[[], None]]:
        """Returns the result of `work`, and the function that replays it."""
        graph = torch.cuda.CUDAGraph()
        # A pool cannot be used again once its last graph is gone, or one has failed in it.
        if not (others := list(self._in_pool)):
            self._pool = torch.cuda.graph_pool_handle()
        self._in_pool.clear()
        with no_collection(), self._capturing(graph, self._pool if shares_pool else None):
            result = work()
        self._in_pool.update([*others, graph] if shares_pool else others)
        return result, graph.replay

    def record_backward(
        self, work: Callable[[], list[Tensor]], buffers: list[Tensor]
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """Returns functions that write the gradients from `work` to the buffers, and add them."""
        _, add = self.record(lambda: foreach_add_(buffers, work()))

        def write() -> None:
            foreach_zero_(buffers)
            add()

        return write, add

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
        stream = self._stream
        # A cuBLAS workspace from outside the pool would be baked in, and anyone may free it.
        clear_cublas_workspaces()
        generator = torch.cuda.default_generators[stream.device_index]
        sound, mode = generator.clone_state(), torch.cuda.get_sync_debug_mode()
        try:
            # The outer context restores the stream, which torch.cuda.graph does not after a
            # failure. thread_local lets a loader's pinning thread and a checkpoint's writer go on.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, "thread_local"):
                with warnings.catch_warnings(action="ignore"):  # torch calls this a prototype
                    torch.cuda.set_sync_debug_mode(
                        "error"
                    )  # host reads raise before CUDA sees them
                try:
                    yield
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
        except torch.AcceleratorError:
            # The generator would believe for ever that it is being recorded. It gets a new state,
            # from which the earlier graphs would not draw.
            generator.graphsafe_set_state(sound)
            self._drop_graphs()
            raise
        finally:
            clear_cublas_workspaces()
