"""A time limit on calls to storage, which may never return: NFS waits for its server for ever."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import PurePosixPath
from typing import TypeVar

from evtrain.errors import printable

logger = logging.getLogger("evtrain")
T = TypeVar("T")
_WARNING_SECONDS = 60
seconds = 27 * 60.0
# The calls that were given up on and have not returned, with their folders.
_stalled: dict[threading.Thread, str] = {}


class StalledError(TimeoutError):
    """The call may still be under way, so it must not be tried again."""


def follow(timeout: timedelta) -> None:
    """Give up a little before the job's timeout, so that the other ranks still hear why."""
    global seconds
    seconds = 0.9 * timeout.total_seconds()


def within_limit(folder: str, call: Callable[[], T]) -> T:
    """Run `call` in a thread, since a system call cannot be broken off, and wait for it."""
    for thread, stalled in list(_stalled.items()):
        if not thread.is_alive():
            _stalled.pop(thread, None)
        # Tidying up would wait as long again, and a late call could undo a newer one.
        elif _is_inside(stalled, folder) or _is_inside(folder, stalled):
            raise StalledError(f"the storage has still not answered a call about {stalled}")
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="evtrain-storage", daemon=True)
    thread.start()
    thread.join(first := min(_WARNING_SECONDS, seconds / 3))
    if thread.is_alive():
        logger.warning("%s", printable(f"{folder} has not answered for {first:.0f} s."))
        thread.join(seconds - first)
    if thread.is_alive():
        _stalled[thread] = folder
        raise StalledError(f"the storage has not answered for {seconds:.3g} s")
    if errors:
        raise errors.pop()  # left in the list, it would keep its callers' tensors alive in a cycle
    return results[0]


def _is_inside(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)
