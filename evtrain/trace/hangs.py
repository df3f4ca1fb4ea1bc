"""The thread that keeps a trace on disk, and speaks up when the loop stands still."""

import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evtrain.distributed.world import World
from evtrain.errors import printable
from evtrain.trace.recorder import Recorder
from evtrain.trace.sink import clipped
from evtrain.trace.spans import path_of

logger = logging.getLogger("evtrain")

Report = dict[str, Any]
_TICK_SECONDS = 0.25
# Ranks come to a halt at different times, so the first waits this long for the others' reports.
_GRACE_SECONDS = 10.0
_MOST_FRAMES = 40
_MOST_NAMED = 8
_ALARMS = "evtrain/hang/alarms"


class Watchdog:
    """Only reports: it never ends a job. Ranks compare notes in the store, with no collective."""

    def __init__(self, recorder: Recorder, world: World, timeout: float) -> None:
        self._recorder = recorder
        self._world = world
        self._timeout = timeout
        self._tick = min(_TICK_SECONDS, timeout / 4)
        self._store = world.open_store() if world.size > 1 else None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evtrain-trace", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, which closes the file."""
        self._stopped.set()
        # The garbage collector may call this in that very thread, in the middle of a flush.
        if threading.current_thread() is not self._thread:
            self._recorder.sink.flush()
            self._thread.join(_GRACE_SECONDS)

    def _run(self) -> None:
        recorder = self._recorder
        while not self._stopped.wait(self._tick):
            recorder.sink.flush()
            moved = recorder.moved
            if recorder.now() - moved < self._timeout * 1e9:
                continue
            try:
                if recorder.stack or self._is_missed():
                    self._report_until_moved(moved)
            except RuntimeError:  # the store went with the rank that held it
                self._store = None
        recorder.sink.close()

    def _is_missed(self) -> bool:
        """Outside the trainer, standing still is no hang unless another rank waits."""
        is_current = self._world.observer == self._recorder.on_exchange
        return is_current and self._store is not None and self._store.add(_ALARMS, 0) > 0

    def _report_until_moved(self, moved: int) -> None:
        store, report = self._store, self._report(moved)
        if store is None:
            self._sleep_while_still(moved, float("inf"))
            return
        alarm = bool(self._recorder.stack)
        store.set(_key(self._world.rank), json.dumps(report))
        store.add(_ALARMS, int(alarm))
        try:
            pause, said = min(self._timeout, _GRACE_SECONDS), ""
            # A rank that was silent may report later, and so change the verdict.
            while self._sleep_while_still(moved, pause):
                pause, said = 2 * pause, self._name_the_missing(store, said)
        finally:
            store.add(_ALARMS, -int(alarm))
            store.set(_key(self._world.rank), "null")

    def _name_the_missing(self, store: Any, said: str) -> str:
        reports = {
            rank: json.loads(store.get(_key(rank))) if store.check([_key(rank)]) else None
            for rank in range(self._world.size)
        }
        missing, verdict = find_missing(reports)
        if verdict != said:
            self._recorder.sink.note_now(missing=missing, verdict=verdict)
            logger.warning("%s", printable(verdict))
        return verdict

    def _sleep_while_still(self, moved: int, seconds: float) -> bool:
        """Whether the loop still stands where it did, after that long."""
        while seconds > 0:
            if self._stopped.wait(self._tick) or self._recorder.moved != moved:
                return False
            self._recorder.sink.flush()
            seconds -= self._tick
        return True

    def _report(self, moved: int) -> Report:
        """Record and print where the loop is, and return what the other ranks need of it."""
        recorder = self._recorder
        where = clipped(path_of(recorder.stack[:])) or "code outside the trainer"
        step, now = recorder.step, recorder.now()
        seconds = round((now - moved) / 1e9, 1)
        frame = sys._current_frames().get(recorder.thread)
        stack = [] if frame is None else stack_lines(traceback.extract_stack(frame))
        recorder.sink.note_now(hang=where, step=step, t=now, seconds=seconds, stack=stack)
        heading = describe(self._world.rank, step, where, seconds)
        logger.warning("%s", "\n".join(map(printable, [heading, *stack])))
        return {"where": where, "step": step, "progress": [self._world.exchanges, recorder.stages]}


def stack_lines(frames: list[traceback.FrameSummary]) -> list[str]:
    """The innermost frames, one a line, without the bus's and the trace's own."""
    plumbing = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("bus", "trace"))
    kept = [frame for frame in frames if not frame.filename.startswith(plumbing)]
    return [
        clipped(f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}", 300)
        for frame in kept[-_MOST_FRAMES:]
    ]


def describe(rank: int, step: int, where: str, seconds: float) -> str:
    """The first line of a rank's report."""
    return f"Rank {rank} has stood still for {seconds:g} s, at step {step}, in {where}:"


def find_missing(reports: Mapping[int, Report | None]) -> tuple[list[int], str]:
    """The ranks that others wait for: those that have come least far, and the silent ones."""
    heard = {rank: report for rank, report in reports.items() if report is not None}
    least, most = (pick(report["progress"] for report in heard.values()) for pick in (min, max))
    missing = {
        rank: f"Rank {rank} is missing: it is at step {report['step']}, in {report['where']}."
        for rank, report in heard.items()
        if report["progress"] == least < most
    }
    for rank in sorted(reports.keys() - heard):
        missing[rank] = f"Rank {rank} gave no report: it is missing, unless it is just not traced."
    sentences = list(missing.values())[:_MOST_NAMED]
    if len(missing) > _MOST_NAMED:
        sentences.append(f"The same goes for {len(missing) - _MOST_NAMED} more.")
    return sorted(missing), " ".join(sentences) or "No rank is behind. Compare their stacks."


def _key(rank: int) -> str:
    return f"evtrain/hang/{rank}"
