"""A time limit on calls to storage, which may never return: NFS waits for its server for ever."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import PurePosixPath
from queue import SimpleQueue
from typing import TypeVar

from evtrain.distributed.world import DEFAULT_TIMEOUT, World
from evtrain.errors import printable

logger = logging.getLogger("evtrain")
T = TypeVar("T")
_WARNING_SECONDS = 60
_followed: list[World] = []
# The calls that were given up on and have not returned, with their folders.
_stalled: dict[threading.Event, str] = {}
_Inbox = SimpleQueue[tuple[Callable[[], None], threading.Event]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_stalled.clear)


class StalledError(TimeoutError):
    """The call may still be under way, so it must not be tried again."""


def follow(world: World) -> None:
    """Take the limit from this job's timeout, whatever it is when a call is made."""
    _followed[:] = [world]


def limit_seconds() -> float:
    """Give up a little before the job's timeout, so that the other ranks still hear why."""
    return 0.9 * (_followed[0].timeout if _followed else DEFAULT_TIMEOUT).total_seconds()


def within_limit(folder: str, call: Callable[[], T]) -> T:
    """Run `call` in another thread, since a system call cannot be broken off, and wait for it."""
    for done, stalled in list(_stalled.items()):
        if done.is_set():
            _stalled.pop(done, None)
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

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="evtrain-storage", daemon=True).start()
    inbox.put((run, done := threading.Event()))
    seconds = limit_seconds()
    if not done.wait(first := min(_WARNING_SECONDS, seconds / 3)):
        logger.warning("%s", printable(f"{folder} has not answered for {first:.0f} s."))
        if not done.wait(seconds - first):
            _stalled[done] = folder
            raise StalledError(f"the storage has not answered for {seconds:.3g} s")
    if errors:
        raise errors.pop()  # left in the list, it would keep its callers' tensors alive in a cycle
    return results[0]


def _serve(inbox: _Inbox) -> None:
    """Threads are kept, since starting one takes longer than reading a small tensor."""
    while True:
        run, done = inbox.get()
        run()
        del run
        _idle.append(inbox)
        done.set()


def _is_inside(path: str, folder: str) -> bool:
    return PurePosixPath(path).is_relative_to(folder)
