"""What a logger's thread calls, and how it keeps a row from being written twice."""

import importlib.util
import math
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from evtrain_plugins.loggers.tasks import Adopt, Open, Release, Row, Task, Write

_MOST_UNSYNCED = 1000


class Log:
    """The methods that a logger defines. All but `label` run in the logger's own thread."""

    # Packages that draw from Python's `random` as they send, mostly to spread their retries.
    clients: tuple[str, ...] = ("urllib3", "botocore")
    # How many waiting rows `write_all` gets at a time.
    rows_per_call = 1

    def __init__(self) -> None:
        self.place: dict[str, Any] = {}
        # Rows that `write` has taken, and that `sync` has not yet made safe.
        self._unsynced: list[Write] = []
        # What the log has of the steps that a resumed run repeats, and of the rows sent before.
        self._repeated: set[tuple[int, str, str]] = set()
        self._arrived: set[tuple[int, str, str]] = set()
        self._is_broken = False

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        """Go on with the log that `place` names, or begin one.

        After a load, `step` is the checkpoint's, and `rewind` asks to undo the rows after it.
        Returns the rows from that step on which the log still has: they are not written again.
        """
        raise NotImplementedError

    def reopen(self, step: int) -> Iterable[Row]:
        """Recover from a failure, and return the rows from `step` on that the log has."""
        with suppress(Exception):
            self.release(failed=False)
        return self.open(step, rewind=False)

    def write(self, row: Row) -> None:
        """Add a row to the open log. If this raises, the row comes again after `reopen`."""
        raise NotImplementedError

    def write_all(self, rows: list[Row]) -> None:
        """Add up to `rows_per_call` rows."""
        for row in rows:
            self.write(row)

    def sync(self) -> None:
        """Make the rows so far outlast the process. Until it has, checkpoints keep them."""

    def release(self, failed: bool) -> None:
        """Give up what `open` took."""

    def label(self, name: str) -> str:
        """A metric's name as the log can hold it."""
        return name

    def _carry_out(self, tasks: list[Task]) -> None:
        task = tasks[0]
        keep_off_global_random(self.clients)
        if isinstance(task, Open):
            self.__open(task)
        elif isinstance(task, Adopt):
            self.place = task.place
        elif isinstance(task, Release):
            self.__sync()
            self.release(task.failed)
        elif isinstance(task, Write):
            self.__write([each for each in tasks if isinstance(each, Write)])
        else:
            self.__sync()

    def __open(self, task: Open) -> None:
        rows = list(self.open(task.step, task.rewind))
        if task.step is not None:
            kept = task.step if task.rewind else math.inf
            self._unsynced = [write for write in self._unsynced if write.row.step <= kept]
            self._repeated = {entry for row in rows for entry in _by_value(row)}
        self._arrived, self._is_broken = set(), False
        if task.unsure_from is not None:
            self._find_arrivals(task.unsure_from)

    def __write(self, writes: list[Write]) -> None:
        if len(self._unsynced) >= _MOST_UNSYNCED:
            self.__sync()
        if self._is_broken:
            self._find_arrivals(writes[0].row.step)
        self._is_broken = True
        if rows := [write.row for write in writes if not self.__has(write)]:
            self.write_all(rows)
        self._is_broken = False
        if type(self).sync is not Log.sync:
            self._unsynced += writes

    def __sync(self) -> None:
        if not self._unsynced:
            return
        if self._is_broken:
            self._find_arrivals(self._unsynced[-1].row.step)
        self._is_broken = True
        self.sync()
        self._unsynced, self._is_broken = [], False

    def _find_arrivals(self, step: int) -> None:
        """A call that failed, or that a kill cut short, may have reached the log all the same."""
        rows = self.reopen(step)
        self._arrived = {entry for row in rows for entry in (*_by_value(row), *_by_time(row))}

    def __has(self, write: Write) -> bool:
        row = write.row
        if self._repeated and self._repeated.issuperset(list(_by_value(row))[: write.metrics]):
            return True
        # A log may round the values, or keep no times.
        return bool(self._arrived) and any(
            self._arrived.issuperset(entries) for entries in (_by_value(row), _by_time(row))
        )


def _by_value(row: Row) -> Iterator[tuple[int, str, str]]:
    # As text, so that NaN equals NaN.
    return ((row.step, name, repr(float(value))) for name, value in row.values.items())


def _by_time(row: Row) -> Iterator[tuple[int, str, str]]:
    return ((row.step, name, f"at {round(row.time * 1000)}") for name in row.values)


def keep_off_global_random(packages: tuple[str, ...]) -> None:
    """Give the loaded modules of these packages a `random` of their own.

    Their draws in another thread would change the training's, and could not be taken back.
    """
    _rebind_random(packages, len(sys.modules))


@cache
def _rebind_random(packages: tuple[str, ...], modules_loaded: int) -> None:
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in packages and isinstance(module, ModuleType):
            names = vars(module)
            if names.get("random") is random:
                names["random"] = _second_random()


@cache
def _second_random() -> ModuleType:
    spec: Any = random.__spec__
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
