"""A time limit on calls to storage, which may never return: NFS waits for its server for ever."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import PurePosixPath
from typing import TypeVar

from evtrain.errors import printable

logger = logging.getLogger("evtrain")
T = TypeVar("T")
_WARNING_SECONDS = 60
seconds = 27 * 60.0
# The calls that were given up on and have not returned, with their folders.
_stalled: dict[threading.Thread, PurePosixPath] = {}


def follow(timeout: timedelta) -> None:
    """Give up a little before the job's timeout, so that the other ranks still hear why."""
    global seconds
    seconds = 0.9 * timeout.total_seconds()


def within_limit(folder: str, call: Callable[[], T]) -> T:
    """Run `call` in a thread, since a system call cannot be broken off, or raise TimeoutError."""
    for thread, stalled in list(_stalled.items()):
        if not thread.is_alive():
            _stalled.pop(thread, None)
        # Tidying up would wait as long again, and a late call could undo a newer one.
        elif stalled.is_relative_to(folder) or PurePosixPath(folder).is_relative_to(stalled):
            raise StalledError(f"the storage has still not answered a call about {stalled}")
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="evtrain-storage", daemon=True)
    thread.start()
    thread.join(first := min(_WARNING_SECONDS, seconds / 3))
    if not result.done():
        logger.warning("%s", printable(f"{folder} has not answered for {first:.0f} s."))
        thread.join(seconds - first)
    if not result.done():
        _stalled[thread] = PurePosixPath(folder)
        raise StalledError(f"the storage has not answered for {seconds:.3g} s")
    return result.result()


class StalledError(TimeoutError):
    """The call may still be under way, so it must not be tried again."""
