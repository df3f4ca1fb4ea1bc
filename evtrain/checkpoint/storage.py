"""A folder on a disk or behind an fsspec URL, with durable writes, retries and a time limit."""

import contextlib
import errno
import io
import logging
import math
import os
import posixpath
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, TypeVar, cast

from evtrain.checkpoint import stalls
from evtrain.errors import CheckpointError, printable, require_extra

logger = logging.getLogger("evtrain")
T = TypeVar("T")
# The seconds before each new try.
WAITS = (0.25, 0.5, 1, 2, 4, 8, 16)
# Another try would not help with these.
_LASTING = (
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
    stalls.StalledError,
)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)
_BUFFER_BYTES = 2**20


class Folder:
    """A folder on a disk or at a URL. Its methods take files' bare names, and raise OSError."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        import fsspec  # slow to import
        from fsspec.implementations.local import LocalFileSystem

        self.location = os.fspath(location).rstrip("/") or "/"
        if not os.fspath(location):
            raise CheckpointError("The checkpoint's path is empty. Give a folder or a URL.")
        if self.location.startswith("s3://"):
            require_extra("s3fs", "s3")
        try:
            self.system, self._root = fsspec.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise CheckpointError(f"Cannot reach {self.location}: {error}") from None
        self.is_local = isinstance(self.system, LocalFileSystem)
        if self.is_local:  # a relative path must not follow the working directory
            self.location = self._root

    def __str__(self) -> str:
        return self.location

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.location,)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(posixpath.join(self.location, name))

    @property
    def parent(self) -> "Folder":
        return Folder(posixpath.dirname(self.location))

    def path(self, name: str = "") -> str:
        return str(posixpath.join(self._root, name) if name else self._root)

    def retrying(self, work: Callable[[], T]) -> T:
        """Run a short call, again after an error that may pass, within the time limit."""
        return self._limited(lambda: self._retry(work))

    def listing(self) -> dict[str, int]:
        """The size of each entry by name. A missing folder has none."""
        try:
            entries = self.retrying(lambda: self.system.ls(self._root, detail=True))
        except FileNotFoundError:
            return {}
        return {posixpath.basename(e["name"].rstrip("/")): e.get("size") or 0 for e in entries}

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        try:
            return int(self.retrying(lambda: self.system.size(self.path(name))))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def stamp(self, name: str) -> str | None:
        """A text that changes whenever an object's contents do. A disk has none."""
        return None if self.is_local else self.retrying(lambda: self.system.ukey(self.path(name)))

    def make(self) -> None:
        """An object store has no folders, and its buckets are not ours to create."""
        if self.is_local and not self.retrying(lambda: self.system.isdir(self._root)):
            self.retrying(lambda: self.system.makedirs(self._root, exist_ok=True))
            self.retrying(lambda: _sync_folder(posixpath.dirname(self._root)))

    def open(self, name: str, size: int | None = None) -> Any:
        """Giving the size spares an object store a request."""
        options = {} if self.is_local else {"cache_type": "none", "size": size}
        return self.system.open(self.path(name), "rb", **options)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(
            self.retrying(lambda: self.system.cat_file(self.path(name), start=start, end=end))
        )

    def write(self, name: str, fill: Callable[[IO[bytes]], T], replace: bool = False) -> T:
        """Call `fill` in `writing` or `replacing`, and again after an error that may pass."""

        def attempt() -> T:
            try:
                with (self.replacing if replace else self.writing)(name) as file:
                    return fill(file)
            except FileNotFoundError as error:
                if self.is_local:
                    raise
                # An upload is unknown to the store if the answer to its completion was lost.
                raise OSError(str(error)) from error

        return self._retry(attempt)

    def create(self, name: str, data: bytes) -> bool:
        """Write a small file, unless there is one. Of two that try at once, one gets True."""

        def attempt() -> None:
            if not self.is_local:
                self.system.pipe_file(self.path(name), data, mode="create")
                return
            with open(self.path(name), "xb") as file:  # noqa: PTH123
                file.write(data)

        try:
            self.retrying(attempt)
        except FileExistsError:
            return False
        return True

    def overwrite(self, name: str, data: bytes) -> None:
        """Write over a small file with no fewer bytes than it has. It works on a full disk too."""

        def attempt() -> None:
            with self.system.open(self.path(name), "r+b" if self.is_local else "wb") as file:
                file.write(data)

        self.retrying(attempt)

    def link(self, name: str, source: "Folder") -> None:
        """Make a hard link to the file of that name in `source`, or else a copy."""

        def copy(file: IO[bytes]) -> None:
            with source.open(name) as original:
                shutil.copyfileobj(original, file)

        try:
            self._limited(os.link, source.path(name), self.path(name))
        except FileExistsError:
            pass
        except OSError:  # a file system without hard links, or a file that has too many
            self.write(name, copy, replace=True)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A new file to `write` to, which is on the disk once the context has ended."""
        file = self._limited(self.system.open, self.path(name), "wb")
        try:
            buffered = _Buffered(partial(self._limited, file.write))
            yield cast(IO[bytes], buffered)
            buffered.flush()
            if self.is_local:
                self._limited(_sync_file, file)
        finally:
            self._limited(file.close)
        if self.is_local:
            self._limited(_sync_folder, self._root)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[IO[bytes]]:
        """Like `writing`, but readers see the old file or the whole new one, whatever fails.

        An object store cannot rename, so there the file is kept in memory and sent in one piece.
        """
        from fsspec import AbstractFileSystem

        if type(self.system).mv is AbstractFileSystem.mv:
            yield (contents := io.BytesIO())
            self._limited(self.system.pipe_file, self.path(name), contents.getvalue())
            return
        try:
            with self.writing(draft := f"{name}.draft") as file:
                yield file
            # fsspec's own would copy over the old file if the renaming failed.
            rename = os.replace if self.is_local else self.system.mv
            self._limited(rename, self.path(draft), self.path(name))
        except BaseException:
            self.remove(draft)
            raise
        if self.is_local:
            self._limited(_sync_folder, self._root)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.retrying(lambda: self.system.rm_file(self.path(name)))

    def remove_if_empty(self) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):
                self._limited(self.system.rmdir, self._root)

    def _limited(self, function: Callable[..., T], *arguments: Any) -> T:
        return stalls.within_limit(self.location, partial(function, *arguments))

    def _retry(self, work: Callable[[], T]) -> T:
        deadline = time.monotonic() + stalls.limit_seconds()
        for tries, wait in enumerate([*WAITS, math.inf], 1):
            self.system.invalidate_cache()
            try:
                return work()
            except Exception as error:
                if not _may_pass(error):
                    raise
                if time.monotonic() + wait >= deadline:
                    raise OSError(f"{error}, at each of {tries} tries") from error
                if wait >= 1:
                    logger.warning("%s", printable(f"{self}: {error}. Trying again in {wait} s."))
                time.sleep(wait)
        raise AssertionError("the last wait passes any deadline")


class _Buffered:
    """Joins small writes, since each call to the storage goes through another thread."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write, self._buffer = write, bytearray()

    def write(self, data: Any) -> int:
        if len(self._buffer) + len(data) > _BUFFER_BYTES:
            self.flush()
        if len(data) > _BUFFER_BYTES:
            self._write(data)
        else:
            self._buffer += data
        return len(data)

    def flush(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        if data:
            self._write(data)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING) and error.errno not in _LASTING_CODES
    # A store's client raises classes of its own for a broken connection.
    return type(error).__module__.partition(".")[0] not in ("builtins", "evtrain", "torch")


def _sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
