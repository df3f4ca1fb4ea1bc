"""Writing a checkpoint: each rank its own two files, then rank 0 the manifest."""

import functools
import json
import secrets
import threading
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.checkpoint import manifest
from evtrain.checkpoint.lock import Lock
from evtrain.checkpoint.payload import Payload
from evtrain.checkpoint.sharing import Plan, SharedFile, Sharing, write_file
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Entry
from evtrain.distributed.world import World
from evtrain.errors import CheckpointError


@functools.cache
def _writers_group(world: World) -> Any:
    """Writers run beside training, whose groups they must not touch."""
    return dist.new_group(backend="gloo")


class Writer:
    """Writes one checkpoint at a time. All ranks reach the same verdict on it."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.sharing = Sharing()
        self._buffers: dict[str, Tensor] = {}
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def busy(self) -> bool:
        """Whether a background write has yet to be waited for."""
        return self._thread is not None

    def poll(self) -> None:
        """Hear of a failed background write soon, and on all ranks at the same step."""
        if self._world.any(self._thread is None or not self._thread.is_alive()):
            self.wait()

    def write(
        self, folder: Folder, payload: Payload, background: bool, then: Callable[[], None] | None
    ) -> None:
        """`then` runs on rank 0, once the checkpoint is whole."""
        self._group = _writers_group(self._world) if self._world.size > 1 else None
        then = then or (lambda: None)
        plan = self.sharing.plan(folder, payload)
        if not background:
            self._write(folder, payload, plan, then)
            return
        # These are written once, so their copies are not kept.
        plan.fresh = {key: tensor.to("cpu", copy=True) for key, tensor in plan.fresh.items()}
        self._snapshot(payload)

        def work() -> None:
            try:
                self._write(folder, payload, plan, then)
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=work, name="evtrain-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Wait for the background write, and raise if it failed."""
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def _snapshot(self, payload: Payload) -> None:
        """Copy into buffers that are kept, since fresh memory costs more than the copy."""
        buffers = {}
        for key, tensor in payload.tensors.items():
            buffer = self._buffers.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = torch.empty(
                    tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
                )
            buffers[key] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensor in payload.tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        payload.tensors = self._buffers = buffers

    def _write(
        self, folder: Folder, payload: Payload, plan: Plan, then: Callable[[], None]
    ) -> None:
        leads, locks = self._world.rank == 0, []
        before: set[str] | None = None
        shared: list[SharedFile] = []
        entries: dict[str, Entry] = {}

        def begin() -> str:
            nonlocal before
            locks.append(Lock(folder))
            before = set(folder.listing())
            return secrets.token_hex(4)

        def write() -> dict[str, Any]:
            nonlocal shared, entries
            folder.make()
            shared, entries = self.sharing.write(plan, stem, folder)
            files = _write_files(folder, stem, payload, entries)
            return files | {f"shared-{n}": file.record for n, file in enumerate(shared)}

        def commit() -> None:
            nonlocal before
            _require_visible(folder, plan.home, ranks)
            locks[0].check()
            before = None
            manifest.write(folder, {**payload.summary, "ranks": ranks})
            manifest.remove_data(folder, {file["name"] for rank in ranks for file in rank.values()})
            locks.pop().release()
            then()

        try:
            stem = f"rank-{self._world.rank}.{self._on_all(folder, begin if leads else None)[0]}"
            ranks = self._on_all(folder, write)
            self._on_all(folder, commit if leads else None)
            self.sharing.remember(folder, shared, entries)
        finally:
            for lock in locks:
                if before is not None:  # give the space back
                    manifest.remove_data(folder, before)
                lock.release()
                folder.remove_if_empty()

    def _on_all(self, folder: Folder, work: Callable[[], Any] | None) -> list[Any]:
        """Each rank's result. If any rank failed, all raise."""
        result, failure = None, None
        try:
            result = work and work()
        except Exception as error:
            failure = error
        reports: list[Any] = [
            (result, failure and (isinstance(failure, CheckpointError), str(failure)))
        ]
        if self._group is not None:
            own, reports = reports[0], [None] * self._world.size
            dist.all_gather_object(reports, own, self._group)
        for rank, (_, report) in enumerate(reports):
            if report:
                is_explained, message = report
                general = (
                    f"Rank {rank} could not write {folder}: {message}. Earlier checkpoints are "
                    "untouched. Make room, or choose another folder."
                )
                raise CheckpointError(message if is_explained else general) from failure
        return [result for result, _ in reports]


def _write_files(
    folder: Folder, stem: str, payload: Payload, entries: dict[str, Entry]
) -> dict[str, Any]:
    """`entries` has the shared tensors, and gets the rest."""
    tensors = payload.tensors
    tensor_file, own = write_file(folder, f"{stem}.safetensors", tensors, tensors.__getitem__)
    entries |= own
    for key, region in payload.regions.items():
        entries[key] |= {"view": region.view, "boxes": region.boxes}
    text = json.dumps({**payload.document, "tensors": entries}, allow_nan=False).encode()
    folder.write(f"{stem}.json", lambda file: file.write(text))
    return {
        "state": {"name": f"{stem}.json", "bytes": len(text), "crc32": zlib.crc32(text)},
        "tensors": tensor_file,
    }


def _require_visible(folder: Folder, home: Folder, ranks: list[dict[str, Any]]) -> None:
    sizes = folder.listing() | ({} if home is folder else home.listing())
    for rank, files in enumerate(ranks):
        if any(file["name"] not in sizes for file in files.values()):
            raise CheckpointError(
                f"Rank 0 cannot see the files that rank {rank} wrote to {folder}. Give a folder "
                "that all machines share, or a URL."
            )
