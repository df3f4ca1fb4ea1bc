"""A thread on each rank, which says for whom the job is waiting. It never ends a job."""

import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from evtrain.errors import printable

logger = logging.getLogger("evtrain")
_OUR_CODE = str(Path(__file__).parents[1])
_COLLECTIVES = tuple(str(Path(torch.__path__[0], each)) for each in ("distributed", "autograd"))
_LIBRARIES = (sys.prefix, sys.base_prefix, "<")
_MOST_NAMED = 8
_SPEAKER, _VERDICT = "evtrain/waiting/speaker", "evtrain/waiting/verdict"


class Traced(Protocol):
    """What a trace adds: a timeout of the user's, and a finer view of where this rank is."""

    timeout: float
    moved: int  # changes whenever the loop moves
    stages: int  # how many have begun since the last exchange

    def position(self) -> str:
        """The step and the handler that is running, or "" outside the trainer."""

    def note_verdict(self, missing: list[int], verdict: str) -> None:
        """Record which ranks the job is waiting for."""


class Report(NamedTuple):
    """Where a rank stands still. `stages` is None if it is not traced."""

    exchanges: int
    stages: int | None
    is_waiting: bool
    position: str


class Watchdog:
    """A rank that has stood still for `seconds` puts a report in the job's key-value store.

    One of the ranks that wait reads all the reports, and names those who are
    missing. `exchanges()` says how many exchanges between the ranks this one has entered.
    """

    def __init__(
        self, rank: int, size: int, store: Any, exchanges: Callable[[], int], seconds: float
    ) -> None:
        self._rank, self._size, self._store, self._exchanges = rank, size, store, exchanges
        self._seconds, self._thread = seconds, threading.get_ident()
        self.trace: Traced | None = None
        # Who is missing from the wait that is going on, in words.
        self.verdict = ""
        threading.Thread(target=self._run, name="evtrain-watchdog", daemon=True).start()

    @property
    def seconds(self) -> float:
        trace = self.trace
        return self._seconds if trace is None else min(self._seconds, trace.timeout)

    def _run(self) -> None:
        try:
            while True:
                progress = self._progress()
                if self._stands_still(progress, lambda: self.seconds):
                    self._report_until_moved(progress)
        except RuntimeError:  # the store went with the rank that held it
            return

    def _progress(self) -> object:
        trace = self.trace
        return self._exchanges(), trace and trace.moved

    def _stands_still(self, progress: object, seconds: Callable[[], float]) -> bool:
        began = time.monotonic()
        while time.monotonic() - began < seconds():
            time.sleep(min(self.seconds / 8, 0.25))
            if self._progress() != progress:
                return False
        return True

    def _report_until_moved(self, progress: object) -> None:
        store, began, own = self._store, time.monotonic() - self.seconds, str(self._rank)
        is_speaker = False
        while True:
            report = self._report()
            store.set(_key(self._rank), json.dumps(report))
            # The other ranks have come to a halt a little earlier or later.
            if not self._stands_still(progress, lambda: min(self.seconds / 2, 5.0)):
                break
            trace = self.trace
            if not is_speaker and (report.is_waiting or (trace and trace.position())):
                is_speaker = store.compare_set(_SPEAKER, "", own).decode() == own
            if is_speaker:
                reports = {rank: self._read(_key(rank)) for rank in range(self._size)}
                found = find_missing({rank: r and Report(*r) for rank, r in reports.items()})
                store.set(_VERDICT, json.dumps(found))
            missing, verdict = self._read(_VERDICT) or ([], "")
            if verdict and verdict != self.verdict:
                if trace is not None:
                    trace.note_verdict(missing, verdict)
                if is_speaker:
                    waited = f"Rank {self._rank} has waited {time.monotonic() - began:.0f} s"
                    logger.warning("%s", printable(f"{waited}. {verdict}"))
                self.verdict = verdict
        self.verdict = ""
        store.set(_key(self._rank), "null")
        if is_speaker:
            store.multi_set([_VERDICT, _SPEAKER], ["null", ""])

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _report(self) -> Report:
        stack, trace = stack_of(self._thread)[::-1], self.trace
        ours = [_is_ours(frame.filename) for frame in stack]
        # A collective is a call into C, so the innermost frame is ours or one of torch's wrappers.
        is_waiting = any(ours) and (ours[0] or stack[0].filename.startswith(_COLLECTIVES))
        users = [
            f for f in stack if not _is_ours(f.filename) and not f.filename.startswith(_LIBRARIES)
        ]
        line = next((f"{frame.filename}:{frame.lineno}" for frame in users + stack), "no line")
        position = "" if trace is None else trace.position()
        stages = None if trace is None else trace.stages
        return Report(self._exchanges(), stages, is_waiting, position or line)


def stack_of(thread: int) -> list[traceback.FrameSummary]:
    """A thread's frames, outermost first."""
    frame = sys._current_frames().get(thread)
    return [] if frame is None else traceback.extract_stack(frame)


def find_missing(reports: Mapping[int, Report | None]) -> tuple[list[int], str]:
    """The ranks that gave no report, are behind, or are not in the others' collective."""
    heard = [report for report in reports.values() if report is not None]
    all_traced = all(report.stages is not None for report in heard)

    def progress(report: Report) -> tuple[int, int]:
        return report.exchanges, (report.stages or 0) if all_traced else 0

    least, most = min(map(progress, heard)), max(map(progress, heard))
    some_wait, missing = any(report.is_waiting for report in heard), {}
    for rank, report in reports.items():
        if report is None:
            missing[rank] = f"Rank {rank} gives no sign of life: it may be stopped or cut off."
        elif progress(report) == least < most or (some_wait and not report.is_waiting):
            missing[rank] = f"Rank {rank} is missing: it is at {report.position}."
    sentences = list(missing.values())[:_MOST_NAMED]
    if len(missing) > _MOST_NAMED:
        sentences.append(f"The same goes for {len(missing) - _MOST_NAMED} more.")
    return list(missing), " ".join(sentences)


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OUR_CODE) or "evtrain_plugins" in Path(filename).parts


def _key(rank: int) -> str:
    return f"evtrain/waiting/{rank}"
