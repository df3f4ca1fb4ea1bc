"""The thread that makes a logger's calls, in order, and tries each again until it succeeds."""

import errno
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evtrain.errors import printable

logger = logging.getLogger("evtrain")
MOST_WAITING = 10_000
# The longest that anything waits for a logger. A call that takes longer has stalled.
PATIENCE_SECONDS = 30.0
# What a log that works is given to take a row, before the trainer goes on without it.
MOMENT_SECONDS = 1.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30.0
# A log that comes and goes is not reported each time.
_QUIET_SECONDS = 600
_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE}


class Row(NamedTuple):
    """Values by name, after `step` windows and `epoch` epochs. `time` is Unix time."""

    step: int
    epoch: int
    time: float
    values: dict[str, float]

    def flat(self) -> dict[str, float]:
        """The axes and the values in one mapping."""
        return {"step": self.step, "epoch": self.epoch, "time": self.time, **self.values}


@dataclass(eq=False)
class Task:
    """Something to be done to a log."""

    done: bool = field(default=False, init=False)
    # While the trainer waits for it, an error that will not pass ends the task, and is kept here.
    may_fail: bool = field(default=False, init=False)
    error: BaseException | None = field(default=None, init=False)


@dataclass(eq=False)
class Open(Task):
    step: int | None
    rewind: bool
    # The first step of the rows that came in a checkpoint, which the log may have got since.
    unsure_from: int | None = None


@dataclass(eq=False)
class Write(Task):
    row: Row
    # How many of its values are metrics. The rest, such as speeds, differ when a step is repeated.
    metrics: int


@dataclass(eq=False)
class Adopt(Task):
    place: dict[str, Any]


@dataclass(eq=False)
class Release(Task):
    failed: bool


class Sync(Task):
    pass


class Delivery:
    """A queue of tasks. `do` gets one at a time, or up to `most_rows` writes together."""

    def __init__(self, name: str, do: Callable[[list[Task]], None], most_rows: int) -> None:
        self._name, self._do, self._most_rows = name, do, most_rows
        self._changed = threading.Condition()
        self._tasks: deque[Task] = deque()
        self._running = self._failing = self._reported = self._dropping = False
        self._last_unfinished: Task | None = None
        self._call_began: float | None = None
        self._next_try = self._quiet_until = 0.0

    def waiting(self) -> list[Task]:
        """The tasks that are not done, with those under way."""
        with self._changed:
            return list(self._tasks)

    def is_behind(self, seconds: float) -> bool:
        """Whether the last call failed, or the one under way has taken that long."""
        began = self._call_began
        return self._failing or (began is not None and time.monotonic() - began >= seconds)

    def put(self, task: Task) -> Task:
        with self._changed:
            if self.is_behind(PATIENCE_SECONDS):
                self._report(f"has not answered for {PATIENCE_SECONDS:.0f} s")
            if isinstance(task, Write) and not self._has_room():
                if not self._dropping:
                    self._say(f"has {MOST_WAITING:,} rows waiting, and loses those that follow.")
                self._dropping = task.done = True
                return task
            self._tasks.append(task)
            self._changed.notify_all()
            if not self._running:
                self._running = True
                # A daemon, so that a call that never returns cannot keep the process alive.
                threading.Thread(target=self._serve, name="evtrain-logger", daemon=True).start()
        return task

    def wait(self, task: Task, seconds: float) -> None:
        """Until the task is done or the log is behind, and for that long at most."""
        with self._changed:
            try:
                self._changed.wait_for(lambda: task.done or self.is_behind(seconds), seconds)
            finally:
                task.may_fail = False

    def finish(self, seconds: float, insist: bool) -> None:
        """Try at once to do all that is left. Unless told to `insist`, give up at a failure."""
        with self._changed:
            self._next_try, self._failing = 0.0, False
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: not self._tasks or (not insist and self.is_behind(seconds)), seconds
            )
        if (tasks := self.waiting()) and tasks[-1] is not self._last_unfinished:
            self._last_unfinished = tasks[-1]
            rows = sum(isinstance(task, Write) for task in tasks)
            self._say(
                f"has not finished, and has {rows:,} rows waiting. It tries until the process "
                "ends. A run that resumes from a checkpoint sends the rows that were waiting then."
            )

    def _has_room(self) -> bool:
        """A log that works, but more slowly than the steps come, sets their pace."""
        self._changed.wait_for(
            lambda: len(self._tasks) < MOST_WAITING or self.is_behind(MOMENT_SECONDS),
            MOMENT_SECONDS,
        )
        return len(self._tasks) < MOST_WAITING

    def _serve(self) -> None:
        """One thread lasts from `open` to `release`, since a connection may belong to it."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            tasks, error = self._take(), None
            try:
                self._do(tasks)
            except BaseException as raised:
                error = raised
            with self._changed:
                self._call_began = None
                self._changed.notify_all()
                first = tasks[0]
                if error is not None and first.may_fail and not _will_pass(error):
                    first.error = error
                elif error is not None:
                    self._report(f"failed with {error!r}")
                    # A log that cannot be closed must not keep the next fit from opening it.
                    if not isinstance(first, Release) or len(self._tasks) == 1:
                        self._failing, self._next_try = True, time.monotonic() + pause
                        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
                        continue
                self._failing, pause = False, FIRST_PAUSE_SECONDS
                for _ in tasks:
                    self._tasks.popleft().done = True
                if self._tasks:
                    continue
                if self._reported:
                    self._say("has caught up.")
                self._reported = self._dropping = False
                if isinstance(first, Release | Adopt) or first.error is not None:
                    self._running = False
                    return

    def _take(self) -> list[Task]:
        with self._changed:
            self._changed.wait_for(lambda: self._tasks)
            while (seconds := self._next_try - time.monotonic()) > 0:
                self._changed.wait(seconds)
            self._call_began = time.monotonic()
            writes = itertools.takewhile(lambda task: isinstance(task, Write), self._tasks)
            return list(itertools.islice(writes, self._most_rows)) or [self._tasks[0]]

    def _report(self, trouble: str) -> None:
        if not self._reported and time.monotonic() >= self._quiet_until:
            self._reported, self._quiet_until = True, time.monotonic() + _QUIET_SECONDS
            self._say(f"{trouble}. Training goes on, and the rows are kept until it works again.")

    def _say(self, message: str) -> None:
        logger.warning("%s", printable(f"{self._name} {message}"))


def _will_pass(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and error.errno in _PASSING
    )
