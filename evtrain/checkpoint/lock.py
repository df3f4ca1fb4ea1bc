"""One writer to a folder at a time. A lock does not outlast a killed job."""

import contextlib
import errno
import itertools
import os
import threading
import time
import uuid

from evtrain.checkpoint.storage import Folder
from evtrain.errors import CheckpointError

LOCK = ".evtrain-lock"
# Behind a URL, a holder renews its lease this often, and loses it after five missed renewals.
RENEW_SECONDS = 4.0
# The operating system's locks do not keep a process from itself.
_held_here: set[str] = set()


class Lock:
    """Taken when it is made."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        folder.make()
        path = folder.path(LOCK)
        self._key = os.path.realpath(path) if folder.is_local else f"{folder}/{LOCK}"
        if self._key in _held_here:
            raise self._busy()
        self._lock_file() if folder.is_local else self._take_lease()
        _held_here.add(self._key)

    def check(self) -> None:
        """Raise if a lease was lost, as it is by a job that was suspended for long."""
        if not self._folder.is_local and not self._lease().startswith(self._token):
            raise self._busy()

    def release(self) -> None:
        _held_here.discard(self._key)
        if self._folder.is_local:
            try:
                self._folder.remove(LOCK)
            finally:
                os.close(self._descriptor)
            return
        self._released.set()
        self._renewer.join()
        if self._lease().startswith(self._token):
            self._folder.remove(LOCK)

    def _busy(self) -> CheckpointError:
        return CheckpointError(
            f"Another job is writing to {self._folder}. Stop it, or give this one its own folder."
        )

    def _lock_file(self) -> None:
        import fcntl

        while True:
            self._descriptor = os.open(self._key, os.O_CREAT | os.O_RDWR, 0o666)
            try:
                # Unlike flock, this is not inherited by loader workers, which outlive a kill.
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                os.close(self._descriptor)
                raise (
                    self._busy() if error.errno in (errno.EACCES, errno.EAGAIN) else error
                ) from None
            if os.fstat(self._descriptor).st_nlink:
                return
            os.close(self._descriptor)  # its last holder removed it in between

    def _lease(self) -> str:
        try:
            return self._folder.read(LOCK).decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _take_lease(self) -> None:
        self._token = uuid.uuid4().hex
        if seen := self._lease():
            for _ in range(20):
                time.sleep(RENEW_SECONDS / 4)
                if not (now := self._lease()):
                    break
                if now != seen:
                    raise self._busy()
            else:
                self._folder.remove(LOCK)
        try:
            self._folder.system.pipe_file(
                self._folder.path(LOCK), self._token.encode(), mode="create"
            )
        except FileExistsError:
            raise self._busy() from None
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True, name="evtrain-lease")
        self._renewer.start()

    def _renew(self) -> None:
        for beat in itertools.count():
            if self._released.wait(RENEW_SECONDS):
                return
            # A renewal that fails is tried again. `check` has the last word before a commit.
            with contextlib.suppress(Exception):
                self.check()
                self._folder.system.pipe_file(
                    self._folder.path(LOCK), f"{self._token} {beat}".encode()
                )
