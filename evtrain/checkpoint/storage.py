"""A folder on a disk or behind an fsspec URL, with durable writes."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from evtrain.errors import CheckpointError, require_extra

T = TypeVar("T")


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

    def __truediv__(self, name: str) -> "Folder":
        return Folder(posixpath.join(self.location, name))

    @property
    def parent(self) -> "Folder":
        return Folder(posixpath.dirname(self.location))

    def path(self, name: str = "") -> str:
        return str(posixpath.join(self._root, name) if name else self._root)

    def listing(self) -> dict[str, int]:
        """The size of each entry by name. A missing folder has none."""
        self.system.invalidate_cache()
        try:
            entries = self.system.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(e["name"].rstrip("/")): e.get("size") or 0 for e in entries}

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        self.system.invalidate_cache()
        try:
            return int(self.system.size(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def stamp(self, name: str) -> str | None:
        """A text that changes whenever an object's contents do. A disk has none."""
        self.system.invalidate_cache()
        return None if self.is_local else str(self.system.ukey(self.path(name)))

    def make(self) -> None:
        """An object store has no folders, and its buckets are not ours to create."""
        if self.is_local and not os.path.isdir(self._root):  # noqa: PTH112
            self.system.makedirs(self._root, exist_ok=True)
            _sync_folder(posixpath.dirname(self._root))

    def open(self, name: str, size: int | None = None) -> Any:
        """Giving the size spares an object store a request."""
        options = {} if self.is_local else {"cache_type": "none", "size": size}
        return self.system.open(self.path(name), "rb", **options)

    def read(self, name: str) -> bytes:
        self.system.invalidate_cache()
        return bytes(self.system.cat_file(self.path(name)))

    def write(self, name: str, fill: Callable[[IO[bytes]], T]) -> T:
        """A new file, which `fill` writes."""
        with self.writing(name) as file:
            return fill(file)

    def link(self, name: str, source: "Folder") -> None:
        """Give this folder on a disk the file that `source` has, without using space."""
        try:
            os.link(source.path(name), self.path(name))
        except FileExistsError:
            pass
        except OSError:  # a file system without hard links, or a file that has too many
            with source.open(name) as original:
                self.write(name, lambda file: shutil.copyfileobj(original, file))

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
            self.system.rm_file(self.path(name))

    def remove_if_empty(self) -> None:
        if self.is_local and not self.listing():
            with contextlib.suppress(FileNotFoundError):
                self.system.rmdir(self._root)


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
