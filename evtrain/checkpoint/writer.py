"""Writing a checkpoint: each rank its own two files, then rank 0 the manifest."""

import contextlib
import functools
import json
import secrets
import sys
import threading
import zlib
from collections.abc import Callable
from typing import Any

from evtrain.checkpoint import index, manifest, stalls
from evtrain.checkpoint.buffers import Buffers
from evtrain.checkpoint.lock import Lock
from evtrain.checkpoint.payload import Payload
from evtrain.checkpoint.sharing import Plan, Sharing, write_file
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Entry
from evtrain.distributed.channel import Channel
from evtrain.distributed.world import World
from evtrain.errors import CheckpointError


@functools.cache
def _writers_channel(world: World) -> Channel:
    """A writer runs beside training, so its messages need a channel of their own."""
    return world.new_channel()


class Writer:
    """Writes one checkpoint at a time. All ranks reach the same verdict on it."""

    def __init__(self, world: World) -> None:
        self._world = world
        stalls.follow(world)
        self.sharing = Sharing()
        self.buffers = Buffers()
        # An event, since a thread whose `join` was interrupted may pass for finished.
        self._done: threading.Event | None = None
        self._error: BaseException | None = None

    @property
    def busy(self) -> bool:
        """Whether a background write has yet to be waited for."""
        return self._done is not None

    def poll(self) -> None:
        """Raise if the background write has failed, on all ranks at the same step."""
        if self._world.any(self._done is None or self._done.is_set()):
            self.wait()

    def write(
        self, folder: Folder, payload: Payload, background: bool, then: Callable[[], None] | None
    ) -> None:
        """`then` runs on rank 0, once the checkpoint is whole."""
        self._channel = _writers_channel(self._world) if self._world.size > 1 else None
        then = then or (lambda: None)
        plan = self.sharing.plan(folder, payload)
        if not background:
            self._write(folder, payload, plan, then)
            return
        # These are written once, so their copies are not kept.
        plan.fresh = {key: tensor.to("cpu", copy=True) for key, tensor in plan.fresh.items()}
        payload.tensors = self.buffers.snapshot(payload.tensors)

        def work() -> None:
            try:
                self._write(folder, payload, plan, then)
            except BaseException as error:
                self._error = error
            finally:
                done.set()

        done = threading.Event()
        threading.Thread(target=work, name="evtrain-checkpoint").start()
        self._done = done

    def wait(self) -> None:
        """Wait for the background write, and raise if it failed."""
        is_interrupted = isinstance(sys.exception(), KeyboardInterrupt)
        try:
            if self._done is not None:
                self._done.wait()
        except KeyboardInterrupt:
            if not is_interrupted:
                raise
            # A second Ctrl-C ends the wait. It must not cut short the tidying up after the first.
            raise CheckpointError("Ctrl-C ended the wait for it. It may yet finish.") from None
        error, self._error, self._done = self._error, None, None
        if error is not None:
            raise error

    def _write(
        self, folder: Folder, payload: Payload, plan: Plan, then: Callable[[], None]
    ) -> None:
        """The ranks report to rank 0, and hear only its verdicts."""
        draft = _Draft(folder)

        def commit() -> None:
            if any(failures):
                raise failure or CheckpointError(next(filter(None, failures)))
            ranks = [files for files, _ in parts]
            if len(ranks) > 1:
                combined = index.combine(summary for _, summary in parts)
                ranks[0]["index"] = _write_json(folder, f"{stem}.index.json", combined)
            _require_visible(folder, plan.home, ranks)
            draft.commit({**payload.summary, "ranks": ranks})
            then()

        def write() -> Any:
            folder.make()
            shared, entries = self.sharing.write(plan, stem, folder)
            files, document = _write_files(folder, stem, payload, entries)
            files |= {f"shared-{n}": file.record for n, file in enumerate(shared)}
            written.extend([shared, document["tensors"]])
            return files, self._world.size > 1 and index.summarize(document)

        written: list[Any] = []
        try:
            stem = f"rank-{self._world.rank}.{self._on_rank_zero(folder, draft.begin)}"
            part, failure = self._attempt(folder, write)
            parts, failures = zip(*self._gather((part, failure and str(failure))), strict=True)
            self._on_rank_zero(folder, commit)
        finally:
            draft.close()
        self.sharing.remember(folder, *written)

    def _attempt(
        self, folder: Folder, work: Callable[[], Any]
    ) -> tuple[Any, CheckpointError | None]:
        try:
            return work(), None
        except CheckpointError as error:
            return None, error
        except Exception as error:
            failure = CheckpointError(
                f"Rank {self._world.rank} could not write {folder}: {error}. Earlier checkpoints "
                "are untouched. Check the storage, or choose another folder."
            )
            failure.__cause__ = error
            return None, failure

    def _gather(self, report: Any) -> list[Any]:
        """On rank 0, every rank's. The others keep their own."""
        return (self._channel and self._channel.gather(report)) or [report]

    def _on_rank_zero(self, folder: Folder, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0, and return its result or raise its failure on every rank."""
        result, failure = self._attempt(folder, work) if self._world.rank == 0 else (None, None)
        verdict = [result, failure and str(failure)]
        if self._channel is not None:
            verdict = self._channel.broadcast(verdict)
        if verdict[1] is not None:
            raise failure or CheckpointError(verdict[1])
        return verdict[0]


class _Draft:
    """Rank 0's hold on a checkpoint's folder, until the checkpoint is whole or given up."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock: Lock | None = None
        self._before: set[str] | None = None

    def begin(self) -> str:
        """Returns the token for the files' names."""
        self._lock = Lock(self._folder)
        self._before = set(self._folder.listing())
        return secrets.token_hex(4)

    def commit(self, contents: manifest.Manifest) -> None:
        assert self._lock is not None
        lock, self._lock = self._lock, None
        # From here nothing is taken back, since a write that seems to fail may have taken effect.
        with lock:
            lock.check()
            manifest.write(self._folder, contents)
            names = {file["name"] for rank in contents["ranks"] for file in rank.values()}
            manifest.remove_data(self._folder, names)

    def close(self) -> None:
        """Give the space of a failed save back. What remains is marked as unfinished."""
        if self._lock is not None:
            with contextlib.suppress(OSError), self._lock:
                # Another job's files are not ours to remove.
                if self._before is not None and self._lock.is_ours():
                    manifest.remove_data(self._folder, self._before)
            self._folder.remove_if_empty()


def _write_files(
    folder: Folder, stem: str, payload: Payload, shared: dict[str, Entry]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns this rank's lines for the manifest, and its document."""
    tensors = payload.tensors
    tensor_file, entries = write_file(folder, f"{stem}.safetensors", tensors, tensors.__getitem__)
    entries |= shared
    for key, region in payload.regions.items():
        entries[key] |= {"view": region.view, "boxes": region.boxes}
    document = {**payload.document, "tensors": entries}
    state_file = _write_json(folder, f"{stem}.json", document)
    return {"state": state_file, "tensors": tensor_file}, document


def _write_json(folder: Folder, name: str, document: Any) -> dict[str, Any]:
    text = json.dumps(document, allow_nan=False).encode()
    folder.write(name, lambda file: file.write(text))
    return {"name": name, "bytes": len(text), "crc32": zlib.crc32(text)}


def _require_visible(folder: Folder, home: Folder, ranks: list[dict[str, Any]]) -> None:
    sizes = folder.listing()
    if not folder.is_local and any(map(manifest.shared_files, ranks)):
        sizes |= home.listing()
    for rank, files in enumerate(ranks):
        # A shared file system's listing may lag behind what another machine has written.
        unlisted = (file["name"] for file in files.values() if file["name"] not in sizes)
        if any(folder.size(name) is None for name in unlisted):
            raise CheckpointError(
                f"Rank 0 cannot see the files that rank {rank} wrote to {folder}. Give a folder "
                "that all machines share, or a URL."
            )
