"""Logs for TensorBoard, through torch's own writer."""

import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evtrain.errors import printable, require_extra
from evtrain_plugins.loggers.base import EVERY, Logger, Row
from evtrain_plugins.loggers.files import local_path


class TensorBoard(Logger):
    """Log scalars to `dir`, a row `every` steps. `dir` is then the folder in use.

    A fresh run that finds an earlier one's events takes a subfolder, and so a curve of its own.
    """

    def __init__(self, dir: str | os.PathLike[str], every: int = EVERY) -> None:
        super().__init__(every)
        require_extra("tensorboard", "tensorboard")
        self.dir = self._asked = local_path(self.name, dir)

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._asked)!r})"

    def label(self, name: str) -> str:
        return printable(name)

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        from torch.utils.tensorboard import SummaryWriter

        self.dir = self._asked / self.place.get("folder", "")
        earlier = _event_files(self.dir)
        if self.place.get("first") in earlier:
            # Files are read in the order of their names, which begin with the second.
            if any(f".{int(time.time())}." in name for name in earlier):
                time.sleep(1 - time.time() % 1)
            purge_step = step + 1 if rewind and step is not None else None
        else:
            # TensorBoard ignores a run's first mark of a start, so a fresh run sets one too.
            self.dir, purge_step, self.place = self._free_folder(), 0, {}
        self.dir.mkdir(parents=True, exist_ok=True)
        self._writer: Any = SummaryWriter(str(self.dir), purge_step=purge_step, flush_secs=5)
        self.place = self.place or {
            "folder": str(self.dir.relative_to(self._asked)),
            "first": min(_event_files(self.dir)),
        }
        return []

    def write(self, row: Row) -> None:
        for name, value in {"epoch": row.epoch, **row.values}.items():
            self._writer.add_scalar(name, value, row.step, row.time)

    def sync(self) -> None:
        self._writer.flush()

    def release(self, failed: bool) -> None:
        self._writer.close()

    def _free_folder(self) -> Path:
        if not _event_files(self._asked):
            return self._asked
        folders = (self._asked / f"run-{number}" for number in itertools.count(2))
        free = next(folder for folder in folders if not _event_files(folder))
        self.say(f"{self._asked} has an earlier run's events, so this one logs to {free}.")
        return free


def _event_files(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*tfevents*")]
