"""Checkpoints on a schedule, written in the background, and resumed from on start."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from evtrain import CheckpointError, ConfigError, Pack, Trainer, on
from evtrain.concerns import Resumable
from evtrain.errors import RunMismatchError, best_mode, printable, require_count, unknown
from evtrain.events import CheckpointEvent, EvalEvent, Event, ExceptionEvent, FitEvent, TurnEvent
from evtrain.toolkit import Folder, Lock, Reader, Saved, manifest, prepare_to_save, runs
from evtrain_plugins.checkpoint.settings import Settings

logger = logging.getLogger("evtrain")


class Checkpoint(Pack):
    """Save on a schedule, at the end of a fit and on SIGTERM, and resume from the newest.

    Args:
        dir: The run's folder: a path, or an fsspec URL.
        every: Steps, or a `timedelta`, between saves. By default, after each epoch.
        keep: How many of the newest to keep, or None for all.
        best: A validation metric, such as "val/loss". Its best checkpoint is kept too.
        mode: Whether that metric is best at its "min" or its "max". Only a loss needs none.
        resume: If false, begin a new run. The checkpoints that are in the folder stay there, and
            neither this job nor a later one prunes them.
        keep_schedule: If this run's learning rates or schedulers differ from those that the
            checkpoint's run began with, use this run's. Otherwise that is an error.
        restart_data: If the stored position cannot be found in the data, begin the epoch again.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        every: int | timedelta | None = None,
        keep: int | None = 3,
        *,
        best: str | None = None,
        mode: Literal["min", "max"] | None = None,
        resume: bool = True,
        keep_schedule: bool = False,
        restart_data: bool = False,
    ) -> None:
        if every is not None and not isinstance(every, timedelta):
            require_count("Checkpoint's every", every)
        if keep is not None:
            require_count("Checkpoint's keep", keep)
        self._run, self._every, self._keep = Folder(dir), every, keep
        self._given = os.fspath(dir).rstrip("/") or "/"
        self._metric = best
        self._sign = 1 if best_mode("Checkpoint", best or "loss", mode) == "min" else -1
        self._keep_schedule, self._restart_data = keep_schedule, restart_data
        self._resume = resume
        self._rejected: set[Saved] = set()
        # Checkpoints with lower numbers are an earlier run's.
        self._first = 0

    def __repr__(self) -> str:
        return f"Checkpoint({self._given!r})"

    @property
    def best(self) -> str | None:
        """The path of the checkpoint with the best metric so far."""
        best = self._best_of(dict(self._sound()))
        return None if best is None else str(self._run / str(best))

    @property
    def latest(self) -> str | None:
        """The path of the newest whole checkpoint."""
        return next((str(self._run / str(saved)) for saved, _ in self._sound()), None)

    def declarations(self) -> list[object]:
        return [Resumable()]

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._settings.by_name}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The settings are read before a load, by `_changed_settings`."""

    def setup(self, trainer: Trainer) -> None:
        self._settings = Settings(trainer)
        self._lock: Lock | None = None
        self._started = self._rolled_back = self._has_buffers = False
        self._rejected, self._first = set(), 0
        # While the lock is held, the folder need not be listed again to know these.
        self._number: int | None = None
        self._is_tidy = False
        self._scored: dict[str, float] = {}
        self._best_score = math.inf

    @on("on_load")
    def notice_rollback(self, event: CheckpointEvent) -> None:
        self._rolled_back |= os.path.dirname(Folder(event.path).path()) == self._run.path()  # noqa: PTH120
        # The schedule counts from here, and what the folder has last is no longer this run's state.
        self._saved_at, self._scored, self._is_saved = event.trainer.state.moment, {}, False

    @on("pre_train")
    def resume(self, event: TurnEvent) -> None:
        trainer = event.trainer
        if self._metric is not None and not event.in_fit:
            raise ConfigError(f"{self!r} finds the best among fit()'s validations. Call fit().")
        self._take_lock(trainer)
        if not self._started:
            if not self._resume:
                self._first = self._on_rank_zero(trainer, partial(runs.next_number, self._run))
            elif not self._rolled_back:
                self._load_newest(trainer)
            if self._metric is not None:
                self._best_score = self._on_rank_zero(
                    trainer,
                    lambda: min((self._score(c) for _, c in self._sound()), default=math.inf),
                )
            self._saved_at, self._is_saved = trainer.state.moment, True
        self._started, self._saved_when = True, time.monotonic()
        if not event.in_fit:
            self._release()

    @on("on_eval_end")
    def note_score(self, event: EvalEvent) -> None:
        if self._metric is not None and event.validating:
            metrics = {f"val/{name}": value for name, value in event.metrics.items()}
            if self._metric not in metrics:
                raise unknown("metric", self._metric, metrics, f"{self!r} keeps the best by it.")
            self._scored = metrics

    @on("on_fit_start")
    def require_validation(self, event: FitEvent) -> None:
        if self._metric is not None and not event.validates:
            raise ConfigError(f"{self!r} keeps the best by {self._metric!r}. Pass validation data.")

    @on("between_steps")
    def save_if_due(self, event: TurnEvent) -> None:
        trainer, every = event.trainer, self._every
        if isinstance(every, timedelta):
            due = trainer.world.any(time.monotonic() - self._saved_when >= every.total_seconds())
        elif every is None:
            due = event.epoch > self._saved_at[1]
        else:
            due = event.step % every == 0 and event.step != self._saved_at[0]
        if not due and not self._improves():
            self._scored = {}
            if not self._has_buffers and event.in_fit and trainer.state.updates:
                self._has_buffers = True
                prepare_to_save(trainer)
        elif event.in_fit:
            self._save(trainer, wait=False)
        else:
            # A loop of the user's own has no end at which to wait, or to give the folder up.
            self._take_lock(trainer)
            try:
                self._save(trainer, wait=True)
            finally:
                self._release()

    @on("on_fit_end")
    def save_last(self, event: Event) -> None:
        trainer = event.trainer
        if trainer.state.moment != self._saved_at or not self._is_saved or self._improves():
            self._save(trainer, wait=True)
        trainer.wait_for_save()
        self._release()

    @on("on_exception")
    def give_up_folder(self, event: ExceptionEvent) -> None:
        self._is_tidy = False
        self._release()

    def _improves(self) -> bool:
        return self._sign * self._scored.get(self._metric or "", math.nan) < self._best_score

    def _save(self, trainer: Trainer, wait: bool) -> None:
        trainer.wait_for_save()
        number = self._on_rank_zero(trainer, self._next_number)
        saved, scored, improves = Saved(number, trainer.state.step), self._scored, self._improves()
        folder = self._run / str(saved)
        if trainer.save(folder, wait=wait, metrics=scored, then=partial(self._prune, folder)):
            self._saved_at, self._is_saved = trainer.state.moment, True
            self._number = number + 1
            if improves:
                self._best_score = self._sign * scored[self._metric or ""]
        self._saved_when, self._scored = time.monotonic(), {}

    def _next_number(self) -> int:
        assert self._lock is not None
        if not self._lock.check() or self._number is None:
            self._number = max(runs.next_number(self._run), self._first)
        if self._number == self._first > 1:
            runs.begin_new_run(self._run, self._first)
        return self._number

    def _load_newest(self, trainer: Trainer) -> None:
        first_fault = None
        candidates = runs.finished_in(self._run)  # lazy, so only rank 0 lists
        while saved := self._on_rank_zero(trainer, lambda: next(candidates, None)):
            try:
                folder = self._run / str(saved)
                changed = self._on_rank_zero(trainer, partial(self._changed_settings, folder))
                if changed and not self._keep_schedule:
                    raise RunMismatchError(
                        f"The script has changed since the run in {self._run} began: "
                        f"{'; '.join(changed[:3])}. Put that back to go on as before, or pass "
                        "keep_schedule=True to use the script's settings and begin its schedule."
                    )
                trainer.load(folder, keep_schedule=bool(changed), restart_data=self._restart_data)
            except manifest.DamagedError as error:  # for any other, going back only loses progress
                first_fault = first_fault or error
                self._rejected.add(saved)
                self._say(trainer, f"{error} Trying the one before it.")
            else:
                self._say(trainer, f"Resumed from {self._run / str(saved)}, at step {saved.step}.")
                return
        if first_fault is not None:
            raise CheckpointError(
                f"No checkpoint in {self._run} can be loaded. The newest: {first_fault} To start "
                "afresh, choose another folder."
            ) from first_fault

    def _changed_settings(self, folder: Folder) -> list[str]:
        """A job that is merely restarted must go on with its schedule, not begin it again."""
        with manifest.reading(folder):
            stored = Reader(folder).document(0)["common"]["packs"].get(self.name, {})
        return self._settings.changes_from(stored, self._keep_schedule)

    def _sound(self) -> Iterator[tuple[Saved, manifest.Manifest]]:
        """The whole checkpoints, newest first. Any other is never counted or removed."""
        for saved in reversed(runs.saved_in(self._run)):
            try:
                if saved not in self._rejected and saved.number >= self._first:
                    yield saved, manifest.read(self._run / str(saved))
            except manifest.UnreachableError:
                raise
            except CheckpointError:
                continue

    def _score(self, contents: manifest.Manifest) -> float:
        score = self._sign * float(contents["metrics"].get(self._metric, "nan"))
        return math.inf if math.isnan(score) else score

    def _best_of(self, sound: dict[Saved, manifest.Manifest]) -> Saved | None:
        scored = sorted(saved for saved in sound if self._score(sound[saved]) < math.inf)
        return min(scored, key=lambda saved: self._score(sound[saved]), default=None)

    def _prune(self, newest: Folder) -> None:
        """Runs in the writer, once a new checkpoint is whole. A later save makes up for faults."""
        if (self._keep is None and self._is_tidy) or (lock := self._lock) is None:
            return
        try:
            if not lock.is_ours():
                return
            for saved in () if self._is_tidy else runs.saved_in(self._run):
                if manifest.is_unfinished(self._run / str(saved)):
                    manifest.remove(self._run / str(saved))
            if self._keep is not None:
                sound = dict(self._sound())
                best = self._best_of(sound)
                for saved in list(sound)[self._keep :]:
                    if saved != best:
                        manifest.remove(self._run / str(saved))
            manifest.remove_unused(self._run, newest)
            self._is_tidy = True
        except (OSError, CheckpointError) as error:
            self._is_tidy = False
            logger.warning("%s", printable(f"{newest} is saved, but pruning failed: {error}"))

    def _take_lock(self, trainer: Trainer) -> None:
        def take() -> None:
            self._lock = self._lock or Lock(self._run)

        self._on_rank_zero(trainer, take)

    def _release(self) -> None:
        lock, self._lock, self._number = self._lock, None, None
        if lock is not None:
            lock.release()

    def _on_rank_zero(self, trainer: Trainer, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0, and return its result or raise its failure on every rank."""
        outcome = None
        try:
            outcome = work() if trainer.world.rank == 0 else None
        except CheckpointError as error:
            outcome = error
        except OSError as error:
            outcome = CheckpointError(
                f"Cannot use {self._run}: {error}. Check the storage, or choose another folder."
            )
        outcome = trainer.world.broadcast(outcome)
        if isinstance(outcome, CheckpointError):
            raise outcome
        return outcome

    def _say(self, trainer: Trainer, message: str) -> None:
        if trainer.world.rank == 0:
            logger.warning("%s", printable(message))
