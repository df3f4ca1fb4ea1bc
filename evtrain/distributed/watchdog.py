"""A thread on each rank, which says for whom the job is waiting. It never ends a job."""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from evtrain.errors import printable

logger = logging.getLogger("evtrain")
_OURS = str(Path(__file__).parents[1])  # the packs' folder begins alike once it is installed
_PACKS = f"{os.sep}evtrain_plugins{os.sep}"
_COLLECTIVES = tuple(os.path.join(torch.__path__[0], each) for each in ("distributed", "autograd"))  # noqa: PTH118
_MOST_NAMED = 8


class Watchdog:
    """Ranks compare notes in the job's store, and only once they have stood still for `seconds`.

    `progress()` counts the exchanges that this rank has entered, or is None while a trace reports.
    """

    def __init__(
        self, rank: int, size: int, store: Any, progress: Callable[[], int | None], seconds: float
    ) -> None:
        self._rank, self._size, self._store, self._progress = rank, size, store, progress
        self.seconds, self._thread = seconds, threading.get_ident()
        self.verdict = ""  # on the wait that is going on
        threading.Thread(target=self._run, name="evtrain-watchdog", daemon=True).start()

    def _run(self) -> None:
        try:
            while True:
                before = self._progress()
                if self._stands_still(before, self.seconds) and before is not None:
                    self._report(before)
        except RuntimeError:  # the store went with the rank that held it
            return

    def _stands_still(self, before: int | None, seconds: float) -> bool:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            time.sleep(min(self.seconds / 8, 1.0))
            if self._progress() != before:
                return False
        return True

    def _report(self, progress: int) -> None:
        began, pause = time.monotonic() - self.seconds, min(self.seconds / 2, 5.0)
        while True:
            is_waiting, line = self._position()
            self._store.set(_key(self._rank), json.dumps([progress, is_waiting, line]))
            # The others have come to a halt a little earlier or later.
            if not self._stands_still(progress, pause):
                break
            if is_waiting and not self.verdict and (missing := self._missing(progress)):
                self.verdict = missing
                if self._store.add(f"evtrain/waiting/speaker/{progress}", 1) == 1:
                    waited = f"Rank {self._rank} has waited {time.monotonic() - began:.0f} s"
                    logger.warning("%s", printable(f"{waited}. {missing}"))
            pause *= 2
        self.verdict = ""
        self._store.set(_key(self._rank), "null")

    def _position(self) -> tuple[bool, str]:
        """Whether the trainer is inside a collective, and the user's innermost line."""
        frame = sys._current_frames().get(self._thread)
        stack = (
            [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)]
            if frame
            else []
        )
        ours = [name.startswith(_OURS) or _PACKS in name for name, _ in stack]
        is_waiting = any(ours) and (ours[0] or stack[0][0].startswith(_COLLECTIVES))
        libraries = (sys.prefix, sys.base_prefix, "<")
        users = [
            at
            for at, own in zip(stack, ours, strict=True)
            if not own and not at[0].startswith(libraries)
        ]
        return is_waiting, "{}:{}".format(*(users or stack or [("?", 0)])[0])

    def _missing(self, progress: int) -> str:
        sentences = []
        for rank in range(self._size):
            report = self._store.check([_key(rank)]) and json.loads(self._store.get(_key(rank)))
            if not report:
                sentences.append(
                    f"Rank {rank} gives no sign of life: it may be stopped or cut off."
                )
            elif report[0] < progress or not report[1]:
                sentences.append(f"Rank {rank} is missing: it is at {report[2]}.")
        more = len(sentences) - _MOST_NAMED
        return " ".join(sentences[:_MOST_NAMED] + [f"So are {more} more."] * (more > 0))


def _key(rank: int) -> str:
    return f"evtrain/waiting/{rank}"
