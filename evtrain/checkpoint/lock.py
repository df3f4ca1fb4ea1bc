"""One writer to a folder at a time, by a lease: a file that its holder keeps renewing.

The operating system's locks would not do. Object stores and some mounts of Lustre have none, NFS
may keep a dead client's, and a process loses its own by closing any copy of the file.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Self

from evtrain.checkpoint.storage import Folder
from evtrain.errors import CheckpointError, printable

logger = logging.getLogger("evtrain")
LOCK = ".evtrain-lock"
# A holder renews its lease this often, and loses it after five missed renewals.
RENEW_SECONDS = 4.0
_held_here: set[str] = set()


class Lock:
    """Making one takes the folder's lease. As a context, it is abandoned if the body raises."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        path = folder.path(LOCK)
        self._key = (
            folder.retrying(lambda: os.path.realpath(path)) if folder.is_local else f"{folder}"
        )
        if self._key in _held_here:
            raise self._busy()
        self._holder = f"{uuid.uuid4().hex} {_process('self')[0]}"
        if (lease := self._lease()) is not None:
            self._outwait(lease)
        self._create()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True, name="evtrain-lease")
        _held_here.add(self._key)
        self._renewer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.release() if kind is None else self.abandon()

    def check(self) -> bool:
        """Raise if another job has the lease now. Returns False if it had to be taken anew."""
        if self.is_ours():
            return True
        self._create()
        return False

    def release(self) -> None:
        self.abandon()
        with contextlib.suppress(OSError):  # it will lapse
            if self.is_ours():
                self._folder.remove(LOCK)

    def abandon(self) -> None:
        """Stop renewing the lease. Its file stays, and shows that the work was broken off."""
        self._released.set()
        _held_here.discard(self._key)
        self._renewer.join()

    def _busy(self) -> CheckpointError:
        return CheckpointError(
            f"Another job is writing to {self._folder}. Stop it, or give this one its own folder."
        )

    def _lease(self) -> str | None:
        try:
            return self._folder.read(LOCK).decode(errors="replace")
        except FileNotFoundError:
            return None

    def is_ours(self) -> bool:
        return (self._lease() or "").startswith(self._holder)

    def _create(self) -> None:
        self._folder.make()
        # If the answer to a first try was lost, the second finds our own file.
        if not self._folder.create(LOCK, self._holder.encode()) and not self.is_ours():
            raise self._busy()

    def _outwait(self, lease: str) -> None:
        """Remove a lease once its holder is seen to be gone. No clocks are compared."""
        # An empty one is being written this instant, or its writer was killed.
        for poll in range(80 if lease else 4):
            if (state := _state_of_holder(lease)) == "gone":
                break
            if poll == 20:
                message = f"Waiting for the lock on {self._folder} to lapse. Its job seems gone."
                logger.warning("%s", printable(message))
            time.sleep(RENEW_SECONDS / 16)
            if (now := self._lease()) is None:
                return
            if now != lease or state == "suspended":
                raise self._busy()
        self._folder.remove(LOCK)

    def _renew(self) -> None:
        for beat in itertools.count():
            if self._released.wait(RENEW_SECONDS):
                return
            # A renewal that fails is tried again. `check` has the last word before a commit.
            with contextlib.suppress(OSError):
                if self.is_ours():
                    self._folder.overwrite(LOCK, f"{self._holder} {beat}".encode())


def _process(pid: str) -> tuple[str, str]:
    """A name that no other process anywhere has, and its state. Only Linux can tell them."""
    try:
        number, _, rest = Path("/proc", pid, "stat").read_text(errors="replace").partition(" ")
        fields = rest.rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        container = Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return "unknown", ""
    machine = f"{socket.gethostname()}/{boot}/{container}/{os.getuid()}"
    return f"{machine}/{fields[19]}/{number}", fields[0]


def _state_of_holder(lease: str) -> str | None:
    """Whether it is "gone" or "suspended", where this machine can see that."""
    ours, theirs = _process("self")[0], [*lease.split(), "", ""][1]
    if ours == "unknown" or theirs.split("/")[:-2] != ours.split("/")[:-2]:
        return None
    name, state = _process(theirs.rpartition("/")[2])
    # This process knows which leases it holds, so one more of its own is a copy or was abandoned.
    if theirs == ours or name != theirs or state in "ZX":
        return "gone"
    return "suspended" if state in "Tt" else None
