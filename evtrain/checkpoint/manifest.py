"""The manifest: written last, it makes a folder a checkpoint, and vouches for its files."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from evtrain.checkpoint.lock import LOCK, Lock
from evtrain.checkpoint.storage import Folder
from evtrain.errors import CheckpointError

NAME = "evtrain-checkpoint.json"
VERSION = 2
MOST_BYTES = 4 * 2**20
# A save has a token of its own, so that it never writes over the files of the one before.
DATA_FILE = re.compile(r"rank-\d+\.[0-9a-f]{8}\.((index\.)?json|(shared\.)?safetensors(\.draft)?)")
# Beside a run's checkpoints, the folder of those files that they share and have no link to.
SHARED = "shared"
# Bytes can also be spoilt on their way, so a file is damaged only if it fails this many reads.
READS = 3
Manifest = dict[str, Any]
_NONSENSE = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


class DamagedError(CheckpointError):
    """A checkpoint is not as it was written. Only this makes a run use an older one."""


class UnreachableError(CheckpointError):
    """The storage fails, which says nothing about the checkpoint."""


@contextlib.contextmanager
def reading(folder: Folder) -> Iterator[None]:
    """Whatever goes wrong inside becomes a `CheckpointError`."""
    try:
        yield
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {folder}: {error}") from error
    except OSError as error:
        raise UnreachableError(
            f"Cannot read {folder}: {error}. Try again when the storage is back."
        ) from error
    except _NONSENSE as error:
        raise CheckpointError(
            f"The contents of {folder} make no sense ({error!r}). If it is damaged, remove it."
        ) from error


def damaged(folder: Folder, fault: str) -> DamagedError:
    return DamagedError(f"The checkpoint {folder} is damaged: {fault}. Use an earlier one.")


def _checksum(contents: Manifest) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def write(folder: Folder, contents: Manifest) -> None:
    document = {"version": VERSION, "crc32": _checksum(contents), "contents": contents}
    text = json.dumps(document, indent=1).encode()
    folder.write(NAME, lambda file: file.write(text), replace=True)


def is_shared(name: str) -> bool:
    return name.endswith(".shared.safetensors") and bool(DATA_FILE.fullmatch(name))


def shared_files(rank: dict[str, Any]) -> list[dict[str, Any]]:
    return [file for file in rank.values() if is_shared(file["name"])]


def read(folder: Folder) -> Manifest:
    """The manifest's contents, once it is known to be sound and its files to be all there.

    "beside" is added: the names of those files that are in the run's shared folder.
    """
    with reading(folder):
        sizes = folder.listing()
        # A listing can be out of date on a shared file system, so a file is asked for by name too.
        if (size := sizes.get(NAME) or folder.size(NAME)) is None:
            raise DamagedError(
                f"{folder} is no whole checkpoint: it has no {NAME}. Check the path."
            )
        contents = read_alone(folder, size)
        files = {file["name"]: file for rank in contents["ranks"] for file in rank.values()}
        absent = {name for name in files if is_shared(name) and name not in sizes}
        beside = (folder.parent / SHARED).listing() if absent else {}
        beside = {name: size for name, size in beside.items() if name in absent}
        for name, file in files.items():
            if not DATA_FILE.fullmatch(name):
                raise damaged(folder, f"{NAME} points to {name!r}, which is not a file of its own")
            size = beside.get(name, sizes.get(name))
            if size != file["bytes"] and name not in beside:
                size = folder.size(name)
            if size is None and is_shared(name):
                raise DamagedError(
                    f"The checkpoint {folder} lacks {name}, which has the weights that it shares "
                    f"with others of its run. Copy that file into it from the run's folder "
                    f"{SHARED!r}, or from another of those checkpoints. Or copy the whole run."
                )
            if size is None:
                raise damaged(folder, f"{name} is missing")
            if size != file["bytes"]:
                raise damaged(folder, f"{name} has {size} bytes, not {file['bytes']}")
        return contents | {"beside": list(beside)}


def read_alone(folder: Folder, size: int) -> Manifest:
    """The contents of a manifest of `size` bytes, without checking that its files are there."""
    if size > MOST_BYTES:
        raise damaged(folder, f"{NAME} is over {MOST_BYTES >> 20} MiB")
    for _ in range(READS):
        text = folder.read(NAME)
        with contextlib.suppress(*_NONSENSE):
            document = json.loads(text)
            if document["version"] not in (1, VERSION):
                raise CheckpointError(
                    f"{folder} has format version {document['version']!r}, and this evtrain reads "
                    f"versions up to {VERSION}. Upgrade evtrain."
                )
            contents: Manifest = document["contents"]
            if document["crc32"] == _checksum(contents):
                return contents | {"version": document["version"]}
    raise damaged(folder, f"{NAME} fails its checksum")


def is_unfinished(folder: Folder) -> bool:
    """Whether a save, or a removal, began here and did not end."""
    with reading(folder):
        names = folder.listing()
        return NAME not in names and (LOCK in names or not names) and folder.size(NAME) is None


def remove_data(folder: Folder, keep: set[str]) -> None:
    """Remove the data files that evtrain wrote here, except those in `keep`."""
    for name in folder.listing():
        if name not in keep and (DATA_FILE.fullmatch(name) or name == f"{NAME}.draft"):
            folder.remove(name)


def remove(folder: Folder) -> None:
    """Remove a checkpoint, and nothing that someone else has put beside it."""
    with Lock(folder):
        folder.remove(NAME)
        remove_data(folder, keep=set())
    folder.remove_if_empty()


def remove_unused(run: Folder, newest: Folder) -> None:
    """Remove the shared files that no checkpoint uses. Only the holder of the run's lock may."""
    shared = run / SHARED
    if not (unused := set(filter(is_shared, shared.listing()))):
        return

    def folders() -> Iterator[Folder]:
        yield newest  # which mostly settles it
        # Whatever its name, since a user may have renamed a checkpoint to keep it.
        yield from (run / name for name in run.listing())

    for folder in folders():
        if (size := folder.size(NAME)) is not None:
            try:
                ranks = read_alone(folder, size)["ranks"]
            except CheckpointError:
                return  # it may use any of them
            unused -= {file["name"] for rank in ranks for file in rank.values()}
        if not unused:
            return
    for name in unused:
        shared.remove(name)
    shared.remove_if_empty()
