"""What waits in a logger's queue, and how a long queue is kept out of memory."""

import json
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Self


class Row(NamedTuple):
    """One row of a log: values by name, after `step` steps and `epoch` epochs, at a Unix `time`."""

    step: int
    epoch: int
    time: float
    values: dict[str, float]

    def flat(self) -> dict[str, float]:
        """The step, the epoch, the time and the values in one mapping."""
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
class Packed(Task):
    """`count` writes, compressed, of which the earliest is at `first_step`."""

    count: int
    first_step: int
    read: Callable[[], bytes]

    @classmethod
    def of(cls, writes: list[Write]) -> Self:
        rows = [(write.metrics, *write.row) for write in writes]
        data = zlib.compress(json.dumps(rows).encode())
        return cls(len(writes), min(write.row.step for write in writes), lambda: data)

    def writes(self) -> list[Write]:
        rows = json.loads(zlib.decompress(self.read()))
        return [Write(Row(*row), metrics) for metrics, *row in rows]


@dataclass(eq=False)
class Adopt(Task):
    """Go on with the log that a checkpoint names."""

    place: dict[str, Any]


@dataclass(eq=False)
class Release(Task):
    failed: bool


class Sync(Task):
    pass


class Overflow:
    """A temporary file for packed rows. It is removed once none of them is needed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="evtrain-log-", buffering=0)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close).atexit = False  # the last rows are sent at exit

    def take(self, packed: Packed) -> None:
        """Move the rows out of memory. On a full disk they stay there."""
        data = packed.read()
        if os.pwrite(self._file.fileno(), data, self._size) == len(data):
            packed.read = partial(self._read, len(data), self._size)
            self._size += len(data)

    def _read(self, length: int, offset: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)


def outstanding(tasks: Iterable[Task]) -> tuple[int | None, list[Packed]]:
    """What these tasks come to: a step to rewind the log to, if any, and the rows to write then."""
    rewind_to, rows = None, list[Packed]()
    for task in _with_writes_packed(tasks):
        if isinstance(task, Packed):
            rows.append(task)
        elif isinstance(task, Open) and task.rewind and (step := task.step) is not None:
            rewind_to = step if rewind_to is None else min(rewind_to, step)
            kept = ([w for w in packed.writes() if w.row.step <= step] for packed in rows)
            rows = [Packed.of(writes) for writes in kept if writes]
    return rewind_to, rows


def _with_writes_packed(tasks: Iterable[Task]) -> Iterator[Task]:
    for kind, run in groupby(tasks, type):
        alike: list[Any] = list(run)
        yield from [Packed.of(alike)] if kind is Write else alike
