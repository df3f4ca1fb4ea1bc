"""Logs for TensorBoard, through torch's own writer."""

import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evtrain.errors import printable, require_extra
from evtrain_plugins.loggers.base import EVERY, Logger
from evtrain_plugins.loggers.files import local_path
from evtrain_plugins.loggers.tasks import Row


class TensorBoard(Logger):
    """Log scalars to `dir`, a row `every` steps. `dir` is then the folder in use.

    A fresh run that finds an earlier one's events takes a subfolder, and so a curve of its own.
    """

    background = _is_local = True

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
        self._writer: Any = SummaryWriter(str(self.dir), purge_step=purge_step)
        self._writer.flush()
        self.place = self.place or {
            "folder": str(self.dir.relative_to(self._asked)),
            "first": min(_event_files(self.dir)),
        }
        return []

    def reopen(self, step: int) -> Iterable[Row]:
        from tensorboard.backend.event_processing import event_file_loader  # type: ignore[import-untyped]

        super().reopen(step)
        rows: list[Row] = []
        for name in sorted(_event_files(self.dir)):
            for event in event_file_loader.LegacyEventFileLoader(str(self.dir / name)).Load():
                if event.HasField("session_log"):
                    rows = [row for row in rows if row.step < event.step]
                elif event.step >= step:
                    values = {value.tag: value.simple_value for value in event.summary.value}
                    rows.append(Row(event.step, 0, event.wall_time, values))
        return rows

    def write(self, row: Row) -> None:
        from torch.utils.tensorboard.summary import scalar

        # One event, so that a row is in the file whole or not at all.
        summary = scalar("epoch", row.epoch)
        for name, value in row.values.items():
            summary.value.add(tag=name, simple_value=value)
        self._writer.file_writer.add_summary(summary, row.step, row.time)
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
