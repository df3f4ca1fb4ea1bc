"""Tensors that have not changed are written once, to files that later checkpoints use too.

On a disk, each checkpoint has a hard link to such a file, so its folder is whole by itself. An
object store has no links. There the files lie in a folder of the run, beside its checkpoints.
"""

import contextlib
import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from evtrain.checkpoint import manifest, runs
from evtrain.checkpoint.digest import digest
from evtrain.checkpoint.payload import Payload
from evtrain.checkpoint.reader import Reader, is_intact
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Entry, Outline, outline_of, write_tensors
from evtrain.errors import CheckpointError, printable

logger = logging.getLogger("evtrain")
# A file is not worth making for less than this, or less than this part of what a rank writes.
_LEAST_BYTES, _LEAST_PART = 2**16, 0.05
_OF_A_PIECE = ("view", "boxes")


@dataclasses.dataclass(eq=False)
class SharedFile:
    """`record` is its line in a manifest, and `entries` are its tensors by their digests."""

    folder: Folder
    record: dict[str, Any]
    entries: dict[str, Entry]
    # What an object store called its contents when they were last known to be sound.
    stamp: str | None = None


@dataclasses.dataclass
class Plan:
    """What one save shares. `fresh` goes into a new file, and `kept` is in one already."""

    home: Folder
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    fresh: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    kept: dict[SharedFile, dict[str, Tensor]] = dataclasses.field(default_factory=dict)


def home_of(folder: Folder) -> Folder | None:
    """Where this checkpoint's shared files go, if it can have any."""
    if folder.is_local:
        return folder
    return folder.parent / manifest.SHARED if runs.is_in_a_run(folder) else None


class Sharing:
    """One rank's shared files. Only checkpoints that lie side by side share any."""

    def __init__(self) -> None:
        self._files: dict[str, list[SharedFile]] = {}
        # From the last save, by key. They only say which tensors are worth a digest or a file.
        self._digests: dict[str, str] = {}
        self._checksums: dict[str, int] = {}
        self._settled: set[str] = set()

    def adopt(self, reader: Reader, rank: int) -> None:
        """After a load, go on with the files of that checkpoint."""
        self._digests = {}
        if rank not in reader.ranks or (home := home_of(reader.folder)) is None:
            return
        records = manifest.shared_files(reader.manifest["ranks"][rank])
        entries = reader.document(rank)["tensors"].values() if records else ()
        files = [
            SharedFile(
                reader.folder_of(record["name"]),
                record,
                {e["digest"]: e for e in entries if e.get("file") == record["name"]},
            )
            for record in records
        ]
        usable = [file for file in files if home.is_local or str(file.folder) == str(home)]
        self._files[str(reader.folder.parent)] = usable

    def plan(self, folder: Folder, payload: Payload) -> Plan:
        """Take the tensors to share out of the payload. Training must stand still meanwhile."""
        if (home := home_of(folder)) is None:
            return Plan(folder)
        tensors = payload.tensors
        likely = payload.steady | self._settled
        digests = {key: digest(tensor) for key, tensor in tensors.items() if key in likely}
        plan, left = Plan(home, digests), dict(digests)
        for file in self._files.get(str(folder.parent), ()):
            keys = [key for key, value in left.items() if value in file.entries]
            # A file that is mostly out of date is let go, so that its space comes back.
            in_use = 2 * sum(tensors[key].nbytes for key in keys) >= file.record["bytes"]
            if in_use and (not home.is_local or _exists(file)):
                plan.kept[file] = {key: tensors.pop(key) for key in keys}
                left = {key: value for key, value in left.items() if key in tensors}
        # One that has just changed may well change again.
        fresh = [key for key, value in left.items() if self._digests.get(key, value) == value]
        least = max(_LEAST_BYTES, _LEAST_PART * sum(tensor.nbytes for tensor in tensors.values()))
        if sum(tensors[key].nbytes for key in fresh) >= least:
            plan.fresh = {key: tensors.pop(key) for key in fresh}
        self._digests = digests
        return plan

    def write(
        self, plan: Plan, stem: str, folder: Folder
    ) -> tuple[list[SharedFile], dict[str, Entry]]:
        """Returns the files that the checkpoint uses, and each tensor's place in them."""
        files: dict[SharedFile, list[str]] = defaultdict(list)
        lost: dict[str, Tensor] = {}
        for file, tensors in plan.kept.items():
            if (sound := _carry_over(file, plan.home)) is not None:
                files[sound] += tensors
                continue
            lost |= tensors
            self._files[str(folder.parent)].remove(file)
            message = (
                f"{file.folder}/{file.record['name']} is damaged or gone, and so the checkpoints "
                f"that share it cannot be loaded. {folder} gets a new copy of those weights."
            )
            logger.warning("%s", printable(message))

        def fetch(key: str) -> Tensor:
            if key in plan.fresh:
                return plan.fresh[key]
            # No snapshot was taken of it, and training has gone on.
            if digest(copy := lost[key].clone()) != plan.digests[key]:
                raise CheckpointError(
                    f"{folder} cannot be written: the stored copy of {key} is damaged, and the "
                    "tensor has changed since this save began. Save again."
                )
            return copy

        if new := plan.fresh | lost:
            name = f"{stem}.shared.safetensors"
            record, entries = write_file(plan.home, name, new, fetch)
            by_digest = {
                plan.digests[key]: entry | {"file": name, "digest": plan.digests[key]}
                for key, entry in entries.items()
            }
            files[SharedFile(plan.home, record, by_digest, plan.home.stamp(name))] += new
        places = {
            key: {k: v for k, v in file.entries[plan.digests[key]].items() if k not in _OF_A_PIECE}
            for file, keys in files.items()
            for key in keys
        }
        return list(files), places

    def remember(
        self, folder: Folder, files: list[SharedFile], entries: Mapping[str, Entry]
    ) -> None:
        """Note what a checkpoint holds, once it is whole, for the next save to share."""
        if home_of(folder) is not None:
            self._files[str(folder.parent)] = files
        before, self._checksums = self._checksums, {k: e["crc32"] for k, e in entries.items()}
        self._settled = {
            key
            for key, entry in entries.items()
            if before.get(key) == entry["crc32"] and outline_of(entry).nbytes
        }


def write_file(
    folder: Folder, name: str, tensors: Mapping[str, Tensor], fetch: Callable[[str], Tensor]
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Returns the file's line for the manifest, and each tensor's place in it."""
    outlines = {key: Outline(tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
    record, entries = folder.write(name, lambda file: write_tensors(file, outlines, fetch))
    return {"name": name, **record}, entries


def _exists(file: SharedFile) -> bool:
    with contextlib.suppress(OSError):
        return file.folder.size(file.record["name"]) is not None
    return False


def _carry_over(file: SharedFile, home: Folder) -> SharedFile | None:
    """The file as the new checkpoint has it, or None if it is not sound."""
    name = file.record["name"]
    try:
        if home.is_local:
            home.link(name, file.folder)
        stamp = home.stamp(name)
        # An object is read again only if it was replaced. A disk gives no such promise.
        is_known = stamp is not None and stamp == file.stamp
        if is_known or (
            home.size(name) == file.record["bytes"]
            and is_intact(home, file.record, file.entries.values())
        ):
            return SharedFile(home, file.record, file.entries, stamp)
    except FileNotFoundError:
        pass
    return None
