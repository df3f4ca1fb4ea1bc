"""Logs in a local file, a row to a line."""

import csv
import io
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from evtrain import ConfigError
from evtrain.errors import printable
from evtrain_plugins.loggers.base import AXES, EVERY, Logger
from evtrain_plugins.loggers.tasks import Row

# What reading raises for a line that something else has written.
_NO_ROW = (ValueError, KeyError, TypeError, AttributeError, csv.Error)


def local_path(owner: str, path: str | os.PathLike[str]) -> Path:
    """An absolute path, which a later change of directory does not move."""
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise ConfigError(f"{owner} writes to this machine's disk, not to {path!r}. Give a path.")
    return Path(path).expanduser().absolute()


class FileLogger(Logger):
    """Appends to a file that no other run has written. `path` is the one in use."""

    suffix = ""
    _is_local = True
    # Whether the last `open` undid any row.
    rewound = False

    def __init__(self, path: str | os.PathLike[str], every: int = EVERY) -> None:
        super().__init__(every)
        given = local_path(self.name, path)
        # What follows the dot in runs/lr0.001 is no kind of file.
        is_folder = given.is_dir() or not (given.suffix[1:].isalpha() or given.exists())
        self.path = self._asked = given / f"metrics{self.suffix}" if is_folder else given

    def __repr__(self) -> str:
        return f"{self.name}({str(self._asked)!r})"

    def header(self) -> str:
        """What comes before the first row."""
        return ""

    def parse(self, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
        """The flat rows in a file's lines."""
        raise NotImplementedError

    def format(self, row: Row) -> str:
        """A row's line."""
        raise NotImplementedError

    def rows(self) -> Iterator[Row]:
        """The rows in the file, less one that a kill cut short."""
        with self.path.open(encoding="utf-8", errors="replace") as file:
            for flat in self.parse(line for line in file if line.endswith("\n")):
                values = {name: float(value) for name, value in flat.items()}
                step, epoch, time = (values.pop(axis) for axis in AXES)
                yield Row(int(step), int(epoch), time, values)

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        self.rewound = False
        if self._asked.is_dir():  # made since, as by a Checkpoint
            self._asked /= f"metrics{self.suffix}"
        if not self._find_own_file():
            self._begin_file()
            return []
        try:
            present = [] if step is None else self._look_through(step, rewind)
        except _NO_ROW:
            self.say(f"{self.path} has a line that is no row, so it is left as it is.")
            self._begin_file()
            return []
        if self.rewound or self._is_torn():
            self._rewrite(step if self.rewound and step is not None else math.inf)
        self.place.pop("began", None)
        if first := next(self.rows(), None):
            self.place["began"] = first.time
        return present

    def write(self, row: Row) -> None:
        line = self.format(row)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line)
        # It tells this run's file from another's of the same name.
        self.place.setdefault("began", row.time)

    def sync(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    @contextmanager
    def replacing(self) -> Iterator[TextIO]:
        """A file that takes the log's place once it is whole, so that a kill loses nothing."""
        draft = self.path.with_name(f".{self.path.name}.draft")
        try:
            with draft.open("w", encoding="utf-8") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _look_through(self, step: int, rewind: bool) -> list[Row]:
        """The rows from that step on that will stay."""
        present = []
        for row in self.rows():
            self.rewound |= rewind and row.step > step
            if row.step == step or (row.step > step and not rewind):
                present.append(row)
        return present

    def _find_own_file(self) -> bool:
        if self.place.get("asked") != self._asked.name:
            return False
        self.path = self._asked.with_name(self.place["name"])
        try:
            first = next(self.rows(), None)
        except (FileNotFoundError, *_NO_ROW):
            return False
        return "began" not in self.place or (
            first is not None and first.time == self.place["began"]
        )

    def _begin_file(self) -> None:
        asked = self._asked
        asked.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            self.path = asked if number == 1 else asked.with_stem(f"{asked.stem}-{number}")
            try:
                self.path.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        self.place = {"asked": asked.name, "name": self.path.name}
        if self.path != asked:
            self.say(f"{asked} is an earlier run's, so this one logs to {self.path}.")

    def _is_torn(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            return file.read() not in (b"", b"\n")

    def _rewrite(self, last_step: float) -> None:
        undone = self.path.with_name(f"{self.path.name}.undone")
        with self.replacing() as kept:
            kept.write(self.header())
            kept.writelines(self.format(row) for row in self.rows() if row.step <= last_step)
            if self.rewound:
                with undone.open("a", encoding="utf-8") as file:
                    file.writelines(_json_line(row) for row in self.rows() if row.step > last_step)


class JSONLogger(FileLogger):
    """Log to a JSON Lines file, or to metrics.jsonl in a folder, a row `every` steps."""

    suffix, background = ".jsonl", True

    def parse(self, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
        return map(json.loads, lines)

    def format(self, row: Row) -> str:
        return _json_line(row)


class CSVLogger(FileLogger):
    """Log to a CSV file, or to metrics.csv in a folder, a row `every` steps.

    A new name adds a column. One that a spreadsheet might compute gets a `'` in front.
    """

    suffix, background = ".csv", True

    def label(self, name: str) -> str:
        text = printable(name)
        return text if text[:1].isalpha() else f"'{text}"

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        self._columns: dict[str, None] = {}
        present = super().open(step, rewind)
        if not self.path.stat().st_size:
            self._columns = {}
        return present

    def header(self) -> str:
        # In quotes, or a spreadsheet that splits at semicolons could find a formula in a name.
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(self._columns)
        return line.getvalue() if self._columns else ""

    def parse(self, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
        reader = csv.DictReader(lines)
        self._columns = dict.fromkeys(reader.fieldnames or ())
        return ({name: cell for name, cell in flat.items() if cell} for flat in reader)

    def format(self, row: Row) -> str:
        flat = row.flat()
        return ",".join(str(flat.get(name, "")) for name in self._columns) + "\n"

    def write(self, row: Row) -> None:
        if new := [name for name in row.flat() if name not in self._columns]:
            self._columns |= dict.fromkeys(new)
            with self.replacing() as wider, self.path.open(encoding="utf-8") as earlier:
                earlier.readline()
                wider.write(self.header())
                wider.writelines(f"{line[:-1]}{',' * len(new)}\n" for line in earlier)
        super().write(row)


def _json_line(row: Row) -> str:
    # JSON has no NaN or infinity. Python's float() and JavaScript's Number() read these strings.
    flat = {k: v if math.isfinite(v) else json.dumps(v) for k, v in row.flat().items()}
    return json.dumps(flat) + "\n"
