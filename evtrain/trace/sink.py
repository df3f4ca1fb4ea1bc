"""A buffer of lines for a rank's file, which keeps the file within a limit on its size."""

import contextlib
import json
import logging
import math
import threading
from typing import Any, BinaryIO

logger = logging.getLogger("evtrain")

LEAST_BYTES = 2**16
MOST_CHARACTERS = 2000


class Sink:
    """Any thread may append a line to `pending`, and any may `flush`.

    The last part of the room is kept for errors and hangs, which come late and matter most.
    """

    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self.pending: list[str] = []
        self.full = False
        self._file: BinaryIO | None = file
        self._room = max_bytes
        self._reserve = min(max_bytes // 4, 2**20)
        self._lock = threading.RLock()

    def note(self, **record: Any) -> None:
        """Add a record."""
        if not self.full:
            self.pending.append(_line(record))

    def note_now(self, **record: Any) -> None:
        """Write a record at once, even into a trace that is full."""
        with self._lock:
            self.flush()
            self._write(_line(record).encode())

    def flush(self) -> None:
        """Hand the pending lines to the system, where they outlive the process."""
        with self._lock:
            lines = self.pending[:]
            data, room = "".join(lines).encode(), max(self._room - self._reserve, 0)
            # Only now, so that Ctrl-C during the join loses no line.
            del self.pending[: len(lines)]
            if self.full or not lines:
                return
            if len(data) <= room:
                self._write(data)
                return
            self.full = True
            self._write(data[: data.rfind(b"\n", 0, room) + 1] + _line({"full": True}).encode())
            logger.warning(
                "The trace is full, and records only errors and hangs from here on. Raise "
                "max_bytes, or choose steps."
            )

    def close(self) -> None:
        """Write what is left, and let go of the file."""
        with self._lock:
            self.flush()
            self._release()

    def _write(self, data: bytes) -> None:
        if self._file is None or len(data) > self._room:
            return
        self._room -= len(data)
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            logger.warning("The trace ends here, and training goes on: %s", error)
            self._release()

    def _release(self) -> None:
        file, self._file, self.full = self._file, None, True
        if file is not None:
            # Closing tries a failed write once more.
            with contextlib.suppress(OSError):
                file.close()


def clipped(text: str, most: int = MOST_CHARACTERS) -> str:
    """Users' text, with its middle cut out if it is long."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-(most // 2) :]}"


def number(value: float) -> float | str:
    """JSON has no NaN or infinity, so those are written as "nan", "inf" and "-inf"."""
    return value if math.isfinite(value) else str(value)


_encode = json.JSONEncoder(separators=(",", ":")).encode


def _line(record: dict[str, Any]) -> str:
    return _encode(record) + "\n"
