"""The `Trace` pack, and the environment variables that turn it on."""

import io
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from evtrain.errors import ConfigError, require_count, unknown
from evtrain.trace import files
from evtrain.trace.recorder import Recorder
from evtrain.trace.sink import LEAST_BYTES, Sink, clipped
from evtrain.trace.spans import Span
from evtrain.trace.steps import ALL_STEPS, parse_steps
from evtrain.trace.tracer import Tracer
from evtrain.trainer.packs import Pack
from evtrain.trainer.trainer import Trainer

_VARIABLE = "EVTRAIN_TRACE"
_DISK_BYTES, _MEMORY_BYTES = 2**30, 2**26


class _Memory(io.BytesIO):
    def close(self) -> None:
        """The records stay readable once the trace has ended."""


class Trace(Pack):
    """Record every signal, stage, handler and wait, for `evtrain trace` to read.

    Args:
        dir: Each run gets a new folder in it, with a file per rank. None records in memory.
        watch: Also find out who changes the loss, gradients, weights, learning rates and random
            state, and what first makes a NaN. It is slow, so choose `steps` in a large job.
        steps: The steps to record, such as `range(100, 110)`. The first step is 1, as in logs.
            Errors and hangs are recorded at any step.
        max_bytes: The most that a rank records: 1 GiB on disk by default, or 64 MiB in memory.
        timeout: After this many seconds in one place, each rank reports where it is.
        device_times: Also time each span on the GPU, with CUDA events.

    Examples:
        >>> trace = Trace()
        >>> Trainer(model, loss, optimizer, packs=[trace]).fit(data)
        >>> [span.step for span in trace.spans() if span.veto]
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        watch: bool = False,
        *,
        steps: range = ALL_STEPS,
        max_bytes: int | None = None,
        timeout: float = 120.0,
        device_times: bool = False,
    ) -> None:
        if dir is not None and (not isinstance(dir, str | os.PathLike) or dir == ""):
            raise ConfigError(f"Trace's dir is {dir!r}. Give a folder, or None for memory.")
        for name, flag in {"watch": watch, "device_times": device_times}.items():
            if not isinstance(flag, bool):
                raise ConfigError(f"Trace's {name} is {flag!r}. Give True or False.")
        if not isinstance(steps, range) or steps.step != 1 or not 0 <= steps.start < steps.stop:
            raise ConfigError(f"Trace's steps is {steps!r}. Give a range such as range(100, 110).")
        if max_bytes is None:
            max_bytes = _MEMORY_BYTES if dir is None else _DISK_BYTES
        require_count("Trace's max_bytes", max_bytes, least=LEAST_BYTES)
        if type(timeout) not in (int, float) or not 0.01 <= timeout <= math.inf:
            raise ConfigError(f"Trace's timeout is {timeout!r}. Give seconds, 0.01 or more.")
        self.dir = None if dir is None else Path(dir).expanduser()
        self.watch, self.steps, self.max_bytes = watch, steps, max_bytes
        self.timeout, self.device_times = timeout, device_times
        # This rank's file, once a trainer has the pack.
        self.path: Path | None = None
        self._memory = _Memory()
        self._tracer: Tracer | None = None

    def __repr__(self) -> str:
        arguments = [repr(str(self.dir))] * (self.dir is not None) + ["watch=True"] * self.watch
        return f"Trace({', '.join(arguments)})"

    def setup(self, trainer: Trainer) -> None:
        """Begin a new run."""
        if sum(isinstance(pack, Trace) for pack in trainer.packs) > 1:
            raise ConfigError("packs= holds two traces. Keep one.")
        if self.device_times and trainer.device.type != "cuda":
            raise ConfigError(
                f"Trace's device_times needs a CUDA device, not {trainer.device}. Leave it out."
            )
        file: BinaryIO
        if self.dir is None:
            file = self._memory = _Memory()
        else:
            path, file = files.create(self.dir, trainer.world)
            self.path = path.absolute()
        sink = Sink(file, self.max_bytes)
        recorder = Recorder(sink, trainer.state, self.steps, self.timeout, unbuffered=self.watch)
        sink.note_now(
            format=files.FORMAT,
            version=files.VERSION,
            rank=trainer.world.rank,
            ranks=trainer.world.size,
            began=time.time_ns() // 1000,
            device=trainer.device.type,
            watch=self.watch,
            steps=[self.steps.start, None if self.steps.stop >= sys.maxsize else self.steps.stop],
            packs=[clipped(repr(pack)) for pack in trainer.packs if pack is not self],
        )
        self._tracer = Tracer(trainer, recorder, watch=self.watch, device_times=self.device_times)

    def records(self) -> list[dict[str, Any]]:
        """This rank's records so far, as docs/trace-format.md describes them."""
        with self._open() as file:
            return [json.loads(line) for line in file]

    def spans(self) -> list[Span]:
        """This rank's signals, stages, handlers and waits so far, in the order that they began."""
        from evtrain.trace.reader import RankTrace

        return RankTrace(str(self.path or self), self._open).spans()

    def close(self) -> None:
        """Stop tracing. Otherwise the trace ends with its trainer, or with the process."""
        if self._tracer is not None:
            self._tracer.close()

    def _open(self) -> BinaryIO:
        if self._tracer is None:
            raise ConfigError("This trace has not begun. Put it in a trainer's packs= first.")
        self._tracer.flush()
        return io.BytesIO(self._memory.getvalue()) if self.path is None else self.path.open("rb")


def _parse_flag(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise ConfigError("Give 1 or 0.")
    return text.lower() in ("1", "true")


_OPTIONS: dict[str, Callable[[str], Any]] = {
    f"{_VARIABLE}_WATCH": _parse_flag,
    f"{_VARIABLE}_STEPS": parse_steps,
    f"{_VARIABLE}_MAX_BYTES": int,
    f"{_VARIABLE}_TIMEOUT": float,
    f"{_VARIABLE}_DEVICE_TIMES": _parse_flag,
}


def from_environment() -> Trace:
    """The pack named "trace": it is set up by EVTRAIN_TRACE and EVTRAIN_TRACE_<OPTION>."""
    options = {}
    for name, text in os.environ.items():
        if name.startswith(f"{_VARIABLE}_") and text:
            if name not in _OPTIONS:
                raise unknown("environment variable", name, _OPTIONS)
            try:
                options[name.removeprefix(f"{_VARIABLE}_").lower()] = _OPTIONS[name](text)
            except ValueError as error:
                remedy = error if isinstance(error, ConfigError) else "Give a number."
                raise ConfigError(f"{name} is {text!r}. {remedy}") from None
    return Trace(os.environ.get(_VARIABLE) or "trace", **options)
