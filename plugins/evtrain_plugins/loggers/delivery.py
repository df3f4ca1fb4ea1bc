"""The thread that makes a logger's calls, in order, and tries each again until it succeeds."""

import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, takewhile

import torch

from evtrain.errors import printable
from evtrain.toolkit import moved_generators, random_state_kept
from evtrain_plugins.loggers.tasks import Adopt, Overflow, Packed, Release, Sync, Task, Write

logger = logging.getLogger("evtrain")
# Rows beyond the first number wait in a temporary file, packed by the second number.
MOST_IN_MEMORY, ROWS_PER_PACK = 10_000, 1000
# The longest that anything waits for a logger. A call that takes longer has stalled.
PATIENCE_SECONDS = 30.0
# What a log that works is given to take a row, before the trainer goes on without it.
MOMENT_SECONDS = 1.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30.0
# A log that comes and goes is not reported each time.
_QUIET_SECONDS = 600
_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE}


class Delivery:
    """A queue of tasks. `do` gets one at a time, or up to `most_rows` writes together.

    Threads share the global random generators. So unless it runs in the `background`, the thread
    takes turns with training: it begins calls only while the trainer is in `wait` or `finish`,
    which put the generators back afterwards.
    """

    def __init__(
        self, name: str, do: Callable[[list[Task]], None], most_rows: int, background: bool
    ) -> None:
        self._name, self._do, self._most_rows = name, do, most_rows
        self.background = self._may_call = background
        self.patience = PATIENCE_SECONDS
        self.device: torch.device | None = None
        self.changed = threading.Condition()
        self._tasks: deque[Task] = deque()
        self._overflow: Overflow | None = None
        self._running = self._failing = self._reported = self._draws = False
        self._last_unfinished: Task | None = None
        self._call_began: float | None = None
        self._next_try = self._quiet_until = 0.0

    def waiting(self) -> list[Task]:
        """The tasks that are not done, with those under way."""
        with self.changed:
            return list(self._tasks)

    def is_behind(self, seconds: float) -> bool:
        """Whether the last call failed, or the one under way has taken that long."""
        began = self._call_began
        return self._failing or (began is not None and time.monotonic() - began >= seconds)

    def put(self, task: Task) -> Task:
        """Add a task to the end of the queue, and return it."""
        with self.changed:
            if self.is_behind(self.patience):
                self._report(f"has not answered for {self.patience:.0f} s")
            is_long = len(self._tasks) >= MOST_IN_MEMORY
            if is_long and isinstance(task, Sync):  # it would come too late, and split the packs
                task.done = True
                return task
            self._tasks.append(task)
            if is_long or isinstance(task, Packed):
                self._move_to_disk()
            self.changed.notify_all()
            if not self._running:
                self._running = True
                # A daemon, so that a call that never returns cannot keep the process alive.
                threading.Thread(target=self._serve, name="evtrain-logger", daemon=True).start()
        return task

    def wait(self, task: Task, seconds: float) -> None:
        """Wait until the task is done or the log is behind, and for that long at most."""
        with self.changed:
            try:
                with self._turn():
                    self.changed.wait_for(lambda: task.done or self.is_behind(seconds), seconds)
            finally:
                task.may_fail = False

    def finish(self, at_exit: bool) -> None:
        """Try at once to do all that is left. At exit, wait for as long as the log works."""
        with self.changed, self._turn():
            self._next_try, self._failing = 0.0, False
            self.changed.notify_all()
            if not at_exit:
                self.changed.wait_for(lambda: not self._tasks, self.patience)
            while at_exit and self._tasks and not self.is_behind(self.patience):
                self.changed.wait(MOMENT_SECONDS)
        if (tasks := self.waiting()) and tasks[-1] is not self._last_unfinished:
            self._last_unfinished = tasks[-1]
            rows = sum(t.count if isinstance(t, Packed) else isinstance(t, Write) for t in tasks)
            self._say(
                f"has not finished, and has {rows:,} rows waiting. It tries until the process "
                "ends. A run that resumes from a checkpoint sends the rows that were waiting then."
            )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self.background:
            yield
            return
        with random_state_kept(self.device):
            moved = moved_generators(torch.device("meta"), {})  # leaves none of the three out
            self._failing &= time.monotonic() < self._next_try
            self._may_call = True
            self.changed.notify_all()
            try:
                yield
            finally:
                self._may_call = False
            if (began := self._call_began) is not None:
                left = began + self.patience - time.monotonic()
                self.changed.wait_for(lambda: self._call_began is None, left)
            self._draws = self._draws or bool(moved())
            if self._draws and self._call_began is not None:
                self._say("has stalled. Training waits for it, since it draws random numbers.")
                self.changed.wait_for(lambda: self._call_began is None)

    def _move_to_disk(self) -> None:
        tasks = self._tasks
        if len(tasks) >= MOST_IN_MEMORY + ROWS_PER_PACK:
            newest = _leading_writes(reversed(tasks), ROWS_PER_PACK)
            if len(newest) == ROWS_PER_PACK:
                packed = Packed.of(newest[::-1])
                for _ in newest:
                    tasks.pop()
                tasks.append(packed)
                self._report(f"is over {MOST_IN_MEMORY:,} rows behind")
        if isinstance(last := tasks[-1], Packed):
            with suppress(OSError):  # the rows then stay in memory
                self._overflow = self._overflow or Overflow()
                self._overflow.take(last)

    def _serve(self) -> None:
        """One thread lasts from `open` to `release`, since a connection may belong to it."""
        pause = FIRST_PAUSE_SECONDS
        while True:
            tasks, error = self._take(), None
            began = time.monotonic()
            try:
                self._carry_out(tasks)
            except BaseException as raised:
                error = raised
            with self.changed:
                self._call_began = None
                self.changed.notify_all()
                if error is not None and self._must_repeat(tasks[0], error):
                    now = time.monotonic()
                    # Tries that training waits for may take a tenth of its time.
                    rest = pause if self.background else max(pause, 10 * (now - began))
                    self._failing, self._next_try = True, now + rest
                    pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
                    continue
                self._failing, pause = False, FIRST_PAUSE_SECONDS
                for task in tasks:
                    task.done = True
                    if not isinstance(task, Packed):  # its writes have taken its place
                        self._tasks.popleft()
                if self._tasks:
                    continue
                if self._reported:
                    self._say("has caught up.")
                self._reported, self._overflow = False, None
                if isinstance(tasks[0], Release | Adopt) or tasks[0].error is not None:
                    self._running = False
                    return

    def _take(self) -> list[Task]:
        with self.changed:
            while True:
                self.changed.wait_for(lambda: self._tasks and self._may_call)
                if (seconds := self._next_try - time.monotonic()) <= 0:
                    break
                self.changed.wait(seconds)
            self._call_began = time.monotonic()
            return [*_leading_writes(iter(self._tasks), self._most_rows)] or [self._tasks[0]]

    def _carry_out(self, tasks: list[Task]) -> None:
        if not isinstance(tasks[0], Packed):
            self._do(tasks)
            return
        writes = tasks[0].writes()
        with self.changed:
            self._tasks.popleft()
            self._tasks.extendleft(reversed(writes))

    def _must_repeat(self, task: Task, error: BaseException) -> bool:
        if task.may_fail and not _will_pass(error):
            task.error = error
            return False
        self._report(f"failed with {error!r}")
        # A log that cannot be closed must not keep the next fit from opening it.
        return not isinstance(task, Release) or len(self._tasks) == 1

    def _report(self, trouble: str) -> None:
        if not self._reported and time.monotonic() >= self._quiet_until:
            self._reported, self._quiet_until = True, time.monotonic() + _QUIET_SECONDS
            self._say(f"{trouble}. Training goes on, and the rows are kept until it takes them.")

    def _say(self, message: str) -> None:
        logger.warning("%s", printable(f"{self._name} {message}"))


def _leading_writes(tasks: Iterator[Task], most: int) -> list[Write]:
    leading = islice(takewhile(lambda task: isinstance(task, Write), tasks), most)
    return [task for task in leading if isinstance(task, Write)]


def _will_pass(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and error.errno in _PASSING
    )
