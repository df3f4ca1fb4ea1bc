"""A folder on a disk or behind an fsspec URL, with durable writes, that outlasts passing errors."""

import contextlib
import errno
import logging
import os
import posixpath
import shutil
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from evtrain.errors import CheckpointError, printable, require_extra

logger = logging.getLogger("evtrain")
T = TypeVar("T")
# The seconds before each new try.
WAITS = (0.25, 0.5, 1, 2, 4, 8, 16)
# These are answers, which another try would only repeat.
_LASTING = (
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)


class Folder:
    """Files are given by their bare names."""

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
        """Try `work` again while the storage fails in a way that may pass. It raises OSError."""
        waits = iter(WAITS)
        while True:
            self.system.invalidate_cache()
            try:
                return work()
            except Exception as error:
                if not _may_pass(error):
                    raise
                if (wait := next(waits, None)) is None:
                    raise OSError(f"{error}, at each of {len(WAITS) + 1} tries") from error
                if wait >= 1:
                    logger.warning("%s", printable(f"{self}: {error}. Trying again in {wait} s."))
                time.sleep(wait)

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
        if self.is_local and not os.path.isdir(self._root):  # noqa: PTH112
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
        """As `writing` or `replacing`. After a passing error, `fill` begins again."""

        def attempt() -> T:
            try:
                with (self.replacing if replace else self.writing)(name) as file:
                    return fill(file)
            except FileNotFoundError as error:
                if self.is_local:
                    raise
                # An upload is unknown to the store if the answer to its completion was lost.
                raise OSError(str(error)) from error

        return self.retrying(attempt)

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
        """Give a small file contents that are no shorter. That works on a full disk too."""

        def attempt() -> None:
            with self.system.open(self.path(name), "r+b" if self.is_local else "wb") as file:
                file.write(data)

        self.retrying(attempt)

    def link(self, name: str, source: "Folder") -> None:
        """Give this folder on a disk the file that `source` has, without using space."""

        def copy(file: IO[bytes]) -> None:
            with source.open(name) as original:
                shutil.copyfileobj(original, file)

        try:
            os.link(source.path(name), self.path(name))
        except FileExistsError:
            pass
        except OSError:  # a file system without hard links, or a file that has too many
            self.write(name, copy, replace=True)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A new file, which is on the disk once the context has ended."""
        with self.system.open(self.path(name), "wb") as file:
            yield file
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())
        if self.is_local:
            _sync_folder(self._root)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[IO[bytes]]:
        """The same, and readers see the old file or the new one, never a part.

        If the body raises, the old file stays.
        """
        if self.is_local:
            try:
                with self.writing(draft := f"{name}.draft") as file:
                    yield file
                os.replace(self.path(draft), self.path(name))  # noqa: PTH105
            except BaseException:
                self.remove(draft)
                raise
            _sync_folder(self._root)
            return
        # Left to itself, fsspec commits on closing, even after an exception.
        upload = self.system.open(self.path(name), "wb", autocommit=False)
        try:
            with upload:
                yield upload
            upload.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                upload.discard()
            raise

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.retrying(lambda: self.system.rm_file(self.path(name)))

    def remove_if_empty(self) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):
                self.system.rmdir(self._root)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING) and error.errno not in _LASTING_CODES
    # A store's client raises classes of its own for a broken connection.
    return type(error).__module__.partition(".")[0] not in ("builtins", "evtrain", "torch")


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
