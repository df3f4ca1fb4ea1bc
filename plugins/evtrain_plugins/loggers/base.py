"""What all loggers share: when a row is due, what is in it, and how a log is taken up again."""

import atexit
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from evtrain import ConfigError, Pack, Trainer, on, wrap
from evtrain.errors import printable, require_count
from evtrain.events import (
    EvalEvent,
    Event,
    ExceptionEvent,
    MetricsEvent,
    StepEvent,
    UpdateEvent,
)
from evtrain.toolkit import random_state_kept
from evtrain_plugins.loggers.vitals import Vitals

logger = logging.getLogger("evtrain")
EVERY = 10
_FLOPS = "evtrain/flops"
AXES = ("step", "epoch", "time")


class Row(NamedTuple):
    """Values by name, after `step` windows and `epoch` epochs. `time` is Unix time."""

    step: int
    epoch: int
    time: float
    values: dict[str, float]

    def flat(self) -> dict[str, float]:
        """The axes and the values in one mapping."""
        return {"step": self.step, "epoch": self.epoch, "time": self.time, **self.values}


class Logger(Pack):
    """The base of the loggers: rank 0 writes a row `every` steps, and one for each evaluation.

    A subclass defines `open` and `write`. What it puts in `place` is kept in checkpoints, and is
    there again when a resumed run calls `open`.
    """

    def __init__(self, every: int = EVERY) -> None:
        require_count(f"{self.name}'s every", every)
        self.every = every
        self.place: dict[str, Any] = {}
        self._is_open = self._must_rewind = False
        self._loaded_step: int | None = None
        self._present: set[tuple[int, str, str]] = set()

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        """Go on with the log that `place` names, or begin one.

        After a load, `step` is the checkpoint's, and `rewind` asks to undo the rows after it.
        Returns the rows from that step on which the log still has: they are not written again.
        """
        raise NotImplementedError

    def write(self, row: Row) -> None:
        """Add a row to the open log."""
        raise NotImplementedError

    def sync(self) -> None:
        """Make the rows so far outlast the process. A checkpoint is about to be written."""

    def release(self, failed: bool) -> None:
        """Give up what `open` took."""

    def label(self, name: str) -> str:
        """A metric's name as the log can hold it."""
        return name

    def close(self, failed: bool = False) -> None:
        """Finish the log, as the end of a fit or of the process does. A later row reopens it."""
        if self._is_open:
            self._is_open = False
            atexit.unregister(self.close)
            self.release(failed)

    def say(self, message: str) -> None:
        """Tell the user where the rows go."""
        logger.warning("%s", printable(message))

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.rank == 0

    def setup(self, trainer: Trainer) -> None:
        self._vitals = Vitals(trainer)

    def handlers(self) -> Iterator[tuple[Any, Any]]:
        yield from super().handlers()
        yield self.record, ("on", "on_metrics", {"every": self.every})

    def state_dict(self) -> dict[str, Any]:
        return {**self.place, _FLOPS: self._vitals.flops.per_entry}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._vitals.flops.per_entry = dict(state.get(_FLOPS, {}))
        self.place = {key: value for key, value in state.items() if key != _FLOPS} or self.place

    @on("on_load")
    def note_load(self, event: Event) -> None:
        # Nothing is undone until training goes on: an old checkpoint may only be evaluated.
        self.close()
        self._loaded_step, self._must_rewind = event.step, True
        self._vitals.restart()

    @on("pre_train")
    def start_clock(self, event: Event) -> None:
        self._vitals.restart()

    @on("on_fit_start")
    def start(self, event: Event) -> None:
        self._ensure_open(event, training=True)
        self._vitals.restart()

    @wrap("step")
    def count_flops(self, event: StepEvent, proceed: Callable[[], Any]) -> None:
        self._vitals.flops.around_step(event, proceed)

    @wrap("optimizer_step", queued=True)
    def note_rates(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        self._vitals.note_rates(event)
        self._vitals.flops.pause()
        proceed()

    # A listener here also has the loop measure the gradient norm, on all ranks and on the device.
    @on("post_optimizer_step")
    def keep_rates(self, event: UpdateEvent) -> None:
        self._vitals.keep_rates(event.phase)

    @wrap("evaluation")
    def pause_clock(self, event: EvalEvent, proceed: Callable[[], Any]) -> None:
        began = time.perf_counter()
        proceed()
        self._vitals.leave_out(time.perf_counter() - began)

    def record(self, event: MetricsEvent) -> None:
        """The `on_metrics` listener."""
        vitals = self._vitals.take() if event.step % self.every == 0 else {}
        self._ensure_open(event, training=event.step != self._loaded_step)
        values = self._labelled(event.metrics)
        if self._present and self._present.issuperset(_entries(event.step, values)):
            return
        values |= {name: v for name, v in self._labelled(vitals).items() if name not in values}
        self.write(Row(event.step, event.epoch, time.time(), values))

    @on("on_save")
    def keep_pace_with_checkpoint(self, event: Event) -> None:
        if self._is_open:
            self.sync()

    @on("on_fit_end")
    @on("on_exception")
    def finish(self, event: Event) -> None:
        self.close(failed=isinstance(event, ExceptionEvent))

    def _labelled(self, values: dict[str, float]) -> dict[str, float]:
        return {self.label(f"metric/{k}" if k in AXES else k): v for k, v in values.items()}

    def _ensure_open(self, event: Event, training: bool) -> None:
        rewind = self._must_rewind and training
        if self._is_open and not rewind:
            return
        self.close()
        step = self._loaded_step if self._must_rewind else None
        try:
            # Clients draw random numbers as they start, which must not change the training.
            with random_state_kept():
                rows = list(self.open(step, rewind))
        except OSError as error:
            raise ConfigError(f"{self!r} cannot write: {error}. Choose another place.") from error
        if self._must_rewind:
            self._present = {entry for row in rows for entry in _entries(row.step, row.values)}
        self._is_open, self._must_rewind = True, self._must_rewind and not rewind
        atexit.register(self.close)


def _entries(step: int, values: dict[str, float]) -> Iterator[tuple[int, str, str]]:
    # As text, so that NaN equals NaN.
    return ((step, name, repr(float(value))) for name, value in values.items())
