"""What all loggers share: when a row is due, what is in it, and how a log is taken up again."""

import atexit
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from evtrain import ConfigError, Pack, Trainer, on, wrap
from evtrain.errors import printable, require_count
from evtrain.events import CheckpointEvent, EvalEvent, Event, MetricsEvent, StepEvent, UpdateEvent
from evtrain.toolkit import Folder, random_state_kept
from evtrain_plugins.loggers import delivery
from evtrain_plugins.loggers.delivery import Delivery
from evtrain_plugins.loggers.log import Log
from evtrain_plugins.loggers.tasks import (
    Adopt,
    Open,
    Packed,
    Release,
    Row,
    Sync,
    Task,
    Write,
    outstanding,
)
from evtrain_plugins.loggers.vitals import Vitals

logger = logging.getLogger("evtrain")
EVERY = 10
_FLOPS, _RATES, _BACKLOG = "evtrain/flops", "evtrain/rates", "evtrain/backlog"
# An empty file beside a fit's last checkpoint: the log has since got the rows that wait in it.
_RECEIPT = ".logged-{}-{}"
AXES = ("step", "epoch", "time")


class Logger(Log, Pack):
    """The base of the loggers: rank 0 writes a row `every` steps, and one for each evaluation.

    A subclass defines `open` and `write`, which run in a thread of its own. What it puts in `place`
    is kept in checkpoints, and is there again when a resumed run calls `open`.

    Training waits for those calls, so that their random draws cannot change it. A class that draws
    from no global generator may set `background = True`, which its subclasses do not inherit.
    """

    background = False
    # Whether a row that is logged outside a fit is waited for, so that it can be read at once.
    _is_local = False

    def __init__(self, every: int = EVERY) -> None:
        super().__init__()
        require_count(f"{self.name}'s every", every)
        self.every = every
        self._is_open = self._has_opened = self._must_rewind = self._in_fit = False
        self._loaded_step: int | None = None
        # A checkpoint's backlog, until training goes on.
        self._restored: list[Task] = []
        self.__token = secrets.token_hex(8)
        self._ending: Any = None
        # The checkpoint that is being saved, and the last one to keep rows that were waiting.
        self._saving: tuple[str, int] | None = None
        self._kept_in: tuple[str, int] | None = None
        self._restored_by: str | None = None

    @cached_property
    def _delivery(self) -> Delivery:
        # Made late, since a logger may be copied to another process before its first use.
        background = vars(type(self)).get("background", False)
        return Delivery(repr(self), self._carry_out, self.rows_per_call, background)

    def close(self, failed: bool = False) -> None:
        """Finish the log, as the end of a fit or of the process does. A later row reopens it."""
        self.__release(failed)
        self._delivery.finish(at_exit=False)
        if not self._delivery.waiting():
            atexit.unregister(self._close_at_exit)

    def say(self, message: str) -> None:
        """Tell the user where the rows go."""
        logger.warning("%s", printable(message))

    def applies(self, trainer: Trainer) -> bool:
        return trainer.world.rank == 0

    def setup(self, trainer: Trainer) -> None:
        self._vitals, self._delivery.device = Vitals(trainer), trainer.device
        if trainer.world.size > 1:
            # The other ranks wait for as long as this one does, and for each of its loggers.
            share = 2 * max(sum(isinstance(pack, Logger) for pack in trainer.packs), 2)
            seconds = trainer.world.timeout.total_seconds() / share
            self._delivery.patience = min(delivery.PATIENCE_SECONDS, seconds)

    def handlers(self) -> Iterator[tuple[Any, Any]]:
        yield from super().handlers()
        yield self.record, ("on", "on_metrics", {"every": self.every})

    def state_dict(self) -> dict[str, Any]:
        with self._delivery.changed:  # or a row that the thread moves on meanwhile could be missed
            waiting = self._delivery.waiting()
            tasks = dict.fromkeys([*self._unsynced, *waiting, *self._restored])
        place = next((t.place for t in reversed(waiting) if isinstance(t, Adopt)), self.place)
        state = {**place, _FLOPS: self._vitals.flops.per_entry, _RATES: self._vitals.rates()}
        rewind_to, packs = outstanding(tasks)
        if packs or rewind_to is not None:
            rows = [(packed.count, packed.first_step, packed.read()) for packed in packs]
            self._kept_in = self._saving
            state[_BACKLOG] = {"by": self.__token, "rewind_to": rewind_to, "rows": rows}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__release()
        self._vitals.flops.per_entry = dict(state.get(_FLOPS, {}))
        self._vitals.load_rates(state.get(_RATES, {}))
        if place := {k: v for k, v in state.items() if k not in (_FLOPS, _RATES, _BACKLOG)}:
            self._delivery.wait(self._delivery.put(Adopt(place)), delivery.MOMENT_SECONDS)
        backlog = state.get(_BACKLOG)
        # After a rollback, this logger's own rows are on their way already.
        if backlog and backlog["by"] != self.__token:
            self._restored_by = backlog["by"]
            self._restored = [
                Packed(n, step, partial(bytes, data)) for n, step, data in backlog["rows"]
            ]
            if backlog["rewind_to"] is not None:
                self._restored.insert(0, Open(backlog["rewind_to"], rewind=True))
        elif not backlog:
            self._restored = []

    @on("on_load")
    def note_load(self, event: CheckpointEvent) -> None:
        receipt = _RECEIPT.format(self._restored_by, event.step)
        if self._restored and Folder(event.path).parent.size(receipt) is not None:
            self._restored = []
        # Nothing is undone until training goes on: an old checkpoint may only be evaluated.
        self.__release()
        self._loaded_step, self._must_rewind = event.step, True
        self._vitals.restart()

    @on("pre_train")
    def start_clock(self, event: Event) -> None:
        self._vitals.restart()

    @on("on_fit_start")
    def start(self, event: Event) -> None:
        self._ensure_open(training=True)
        self._in_fit = True
        # Subscribed this late to be the last, so that whatever saves there has no log to wait for.
        if self._ending is not None:
            self._ending.remove()
        self._ending = event.trainer.on("on_fit_end", self.finish)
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
        self._ensure_open(training=event.step != self._loaded_step)
        metrics = self._labelled(event.metrics)
        values = metrics | {k: v for k, v in self._labelled(vitals).items() if k not in metrics}
        row = Row(event.step, event.epoch, time.time(), values)
        write = self._delivery.put(Write(row, len(metrics)))
        if not self._delivery.background or (self._is_local and not self._in_fit):
            self._delivery.wait(write, delivery.MOMENT_SECONDS)

    @on("on_save")
    def sync_before_save(self, event: CheckpointEvent) -> None:
        self._saving = event.path, event.step
        if self._is_open and not self._delivery.is_behind(delivery.MOMENT_SECONDS):
            self._delivery.wait(self._delivery.put(Sync()), delivery.MOMENT_SECONDS)

    def finish(self, event: Event) -> None:
        """The `on_fit_end` listener."""
        self._in_fit = False
        self.close()
        path, step = self._kept_in or ("", None)
        if step == event.step and not (self._delivery.waiting() or self._restored):
            with suppress(OSError):  # a resumed run then sends the rows that `open` does not return
                Folder(path).parent.create(_RECEIPT.format(self.__token, step), b"")

    @on("on_exception")
    def finish_early(self, event: Event) -> None:
        # The error is shown first. The rest of the wait comes at the end of the process.
        self._in_fit = False
        if release := self.__release(failed=True):
            self._delivery.wait(release, delivery.MOMENT_SECONDS)

    def _labelled(self, values: dict[str, float]) -> dict[str, float]:
        return {self.label(f"metric/{k}" if k in AXES else k): v for k, v in values.items()}

    def __release(self, failed: bool = False) -> Task | None:
        was_open, self._is_open = self._is_open, False
        return self._delivery.put(Release(failed)) if was_open else None

    def _close_at_exit(self) -> None:
        self.__release()
        self._delivery.finish(at_exit=True)

    def _ensure_open(self, training: bool) -> None:
        rewind = self._must_rewind and training
        if self._is_open and not rewind:
            return
        self.__release()
        restored = self._restored if rewind else []
        rows = [task for task in restored if isinstance(task, Packed)]
        # The run that saved may not have got as far as undoing the rows of the one before it.
        step = next((task.step for task in restored if isinstance(task, Open)), self._loaded_step)
        first = min((packed.first_step for packed in rows), default=None)
        task = Open(step if self._must_rewind else None, rewind, first)
        task.may_fail = not self._has_opened
        # Clients draw random numbers as they start, which must not change the training.
        with random_state_kept():
            self._delivery.wait(self._delivery.put(task), self._delivery.patience)
        if isinstance(error := task.error, OSError):
            raise ConfigError(f"{self!r} cannot write: {error}. Choose another place.") from error
        if error is not None:
            raise error
        self._is_open = self._has_opened = True
        if rewind:
            self._must_rewind, self._restored = False, []
        for packed in rows:
            self._delivery.put(packed)
        # Again each time, so that it runs before the handlers that a client has just registered.
        atexit.unregister(self._close_at_exit)
        atexit.register(self._close_at_exit)
