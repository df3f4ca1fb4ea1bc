"""The trace's thread, which writes the file out regularly and records where the loop is stuck."""

import logging
import os
import threading
import traceback
from pathlib import Path

from evtrain.distributed.watchdog import stack_of
from evtrain.errors import printable
from evtrain.trace.recorder import Recorder
from evtrain.trace.sink import clipped
from evtrain.trace.spans import describe_hang

logger = logging.getLogger("evtrain")
_TICK_SECONDS = 0.25
_MOST_FRAMES = 40
_PLUMBING = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("bus", "trace"))


class Monitor:
    """It looks at this rank only. The job's `Watchdog` finds the rank that the others wait for."""

    def __init__(self, recorder: Recorder, rank: int) -> None:
        self._recorder, self._rank = recorder, rank
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evtrain-trace", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, which closes the file."""
        self._stopped.set()
        # The garbage collector may call this in that very thread, in the middle of a flush.
        if threading.current_thread() is not self._thread:
            self._recorder.sink.flush()
            self._thread.join(10)

    def _run(self) -> None:
        recorder, reported = self._recorder, None
        while not self._stopped.wait(min(_TICK_SECONDS, recorder.timeout / 4)):
            recorder.sink.flush()
            moved = recorder.moved
            seconds = (recorder.now() - moved) / 1e9
            # Outside the trainer's calls, standing still is no hang.
            if seconds >= recorder.timeout and moved != reported and (path := recorder.path()):
                reported = moved
                self._report(path, round(seconds, 1))
        recorder.sink.close()

    def _report(self, path: str, seconds: float) -> None:
        recorder = self._recorder
        step, stack = recorder.step, stack_lines(stack_of(recorder.thread))
        recorder.sink.note_now(hang=path, step=step, t=recorder.now(), seconds=seconds, stack=stack)
        heading = describe_hang(self._rank, step, path, seconds)
        logger.warning("%s", "\n".join(map(printable, [heading, *stack])))


def stack_lines(frames: list[traceback.FrameSummary]) -> list[str]:
    """The innermost frames, one a line, without those of the bus and the trace."""
    kept = [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]
    return [
        clipped(f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}", 300)
        for frame in kept[-_MOST_FRAMES:]
    ]
