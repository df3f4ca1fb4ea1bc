"""What a rank does after an error that the other ranks may not have had."""

import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from evtrain.distributed.channel import Channel
from evtrain.errors import printable

logger = logging.getLogger("evtrain")
# How long the other ranks get to fail too, and then to join this rank's next call.
_FAILING_SECONDS, _JOINING_SECONDS = 2, 10


def log_failure(rank: int, error: Exception) -> str:
    """Show the error now, and return its summary. A user's `finally` may yet wait for others."""
    summary = traceback.format_exception_only(error)[0].strip()
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"Rank {rank} has failed at {frame.filename}:{frame.lineno}: {summary}"
    logger.error("%s", printable(message))
    return summary


class Failure:
    """An error on this rank. The job's store counts the ranks that had one at the same point."""

    def __init__(self, summary: str, rank: int, size: int, store: Any, exchanges: int) -> None:
        self._summary, self._rank, self._size = summary, rank, size
        self._store, self._key = store, f"evtrain/failed/{exchanges}"
        store.add(self._key, 1)

    @contextmanager
    def next_call(self, purpose: str, channel: Channel, timeout: timedelta) -> Iterator[None]:
        """Unless all ranks have failed, give up soon: the others may wait in a backend for ever."""
        if self._all_have_failed():
            yield
            return
        channel.patience = min(timedelta(seconds=_JOINING_SECONDS), timeout)
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"{purpose} needs all ranks, and the others are still at the work in which rank "
                f"{self._rank} failed with {self._summary}. Go on from the last checkpoint."
            ) from error
        finally:
            channel.patience = None

    def _all_have_failed(self) -> bool:
        deadline = time.monotonic() + _FAILING_SECONDS
        while self._store.add(self._key, 0) % self._size:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True
