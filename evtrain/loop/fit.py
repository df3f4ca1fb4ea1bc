"""The loop's outer part: epochs, limits, validation and stopping."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from evtrain import signals
from evtrain.data.feed import one_shot_error
from evtrain.distributed.randomness import capture, random_state_kept, restore
from evtrain.errors import ConfigError, OutOfStep, require_count
from evtrain.events import EpochEvent, FitEvent
from evtrain.loop.evaluation import Evaluation
from evtrain.loop.feeding import TrainingData
from evtrain.loop.interrupts import Abandoned, Interrupts
from evtrain.loop.job import Job, event_fields
from evtrain.loop.modes import OptimizerModes
from evtrain.loop.reporting import Reporter
from evtrain.loop.step import Step
from evtrain.loop.training import Training
from evtrain.loop.window import Window

logger = logging.getLogger("evtrain")


class Fit:
    """Runs `fit`. What comes next follows from the counters, so it can start anywhere."""

    def __init__(
        self,
        trainer: Job,
        training: Training,
        step: Step,
        evaluation: Evaluation,
        data: TrainingData,
        reporter: Reporter,
        modes: OptimizerModes,
        interrupts: Interrupts,
    ) -> None:
        self._trainer, self._state, self._step = trainer, trainer.state, step
        self._training, self._evaluation, self._data = training, evaluation, data
        self._reporter, self._modes, self._interrupts = reporter, modes, interrupts

    def __call__(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None,
        epochs: int | None,
        steps: int | None,
        val_every: int | None,
    ) -> bool:
        """Returns whether any rank got SIGTERM."""
        self._training.require_idle()
        self._epochs, self._steps, self._val_every = epochs, steps, val_every
        self._stopped = self._validated = self._terminated = False
        # At this (step, epoch), the ranks may agree on stopping in the next window's message.
        self._stop_deferred_at: tuple[int, int] | None = None
        # Kept because its traceback holds a stalled loader, whose shutdown would delay the save.
        self._abandoned: BaseException | None = None
        self._check_arguments(val is not None)
        self._feed = self._data.choose(train)
        self._val = None if val is None else self._evaluation.feed(val)
        self._check_data()
        self._training.begin()
        self._data.in_fit = True
        try:
            with self._interrupts.caught():
                self._run()
        except BaseException as error:
            self._feed.interrupt(error)
            raise
        finally:
            self._training.end()
            self._data.in_fit = False
            # Or their workers would outlive a change of data.
            del self._feed, self._val, self._abandoned
        return self._terminated

    def _run(self) -> None:
        self._start()
        first_step = self._state.step
        try:
            self._train()
        except Abandoned as error:
            self._abandoned, self._stopped = error, True
        self._finish(trained=self._state.step > first_step)
        if self._abandoned is not None:
            self._feed.interrupt(self._abandoned)

    def _train(self) -> None:
        state, feed = self._state, self._feed
        settled = state.moment, state.validated
        while True:
            if self._val_every and state.step % self._val_every == 0:
                self._validate()
            if feed.finished:
                self._end_epoch()
            if (state.moment, state.validated) != settled:
                settled = state.moment, state.validated
                self._training.announce(signals.between_steps, in_fit=True)
            if self._limit_met() or self._should_stop():
                break
            if not feed.in_epoch:
                self._begin_epoch()
            self._train_window()

    def _start(self) -> None:
        trainer, state = self._trainer, self._state
        self._training.announce(signals.pre_train, in_fit=True)
        self._data.seek(self._feed)
        if self._val and state.validated:
            self._val.source.assume_used()
        if self._epochs is None and self._steps is None:
            self._epochs = state.epoch + 1
        self._modes.set(training=True)
        event = self._fit_event()
        if trainer.schedules.planned and not self._limit_met():
            trainer.schedules.plan(state.step, self._last_step(event))
        trainer.bus.plan.emit[signals.on_fit_start](event)
        trainer.layout.catch_up()
        self._say_if_met()

    def _finish(self, trained: bool) -> None:
        state = self._state
        self._agree_to_stop()
        unseen = state.validated < state.step and not (self._val_every and self._validated)
        if self._val and unseen and trained and not self._stopped:
            # A longer fit would not validate here, so this validation must not change the run.
            with random_state_kept(self._trainer.device), suppress(Abandoned):
                self._evaluation.evaluate(self._val, self._trainer.loss)
            if not state.validated:
                self._val.source.abandon()  # or persistent workers would have their seeds already
        self._training.finish()
        self._trainer.bus.plan.emit[signals.on_fit_end](self._fit_event())
        self._reporter.catch_up()
        self._reporter.publish(self._reporter.flush())
        self._training.wait_for_save()
        self._agree_to_stop()

    def _train_window(self) -> None:
        trainer, feed = self._trainer, self._feed
        if self._data.unconfirmed is not None:
            self._data.confirm(feed)
        count = trainer.accumulate
        may_stop = self._stop_deferred_at or feed.source.resumable
        take_back = feed.bookmark() if may_stop else None
        try:
            window = self._next_window(count)
        except OutOfStep:  # a rank has given up its data where the others compare theirs
            if not self._interrupts.any_rank_terminated():
                raise
            window = None
        if window is None or window.flags.stop:
            self._stopped = True
            if take_back:
                take_back()
            return
        flags = window.flags
        if window.fetched:
            self._step.run(window, lambda: feed.advance(count, window.fetched, flags.last))
            self._stop_deferred_at = self._state.moment if flags.next_can_wait else None
        elif trainer.world.any(feed.position):
            feed.advance(0, 0, last=True)
        else:
            feed.end()
            raise feed.empty_error("training data")

    def _next_window(self, count: int) -> Window:
        feed, interrupts = self._feed, self._interrupts
        try:
            fetched, following = self._data.fetch(feed)
        except Abandoned as error:
            fetched, following, stop, self._abandoned = [], None, True, error
        else:
            is_asked = interrupts.stop_requested or interrupts.terminated
            stop = is_asked and self._stop_deferred_at is not None
        can_wait = self._trainer.world.size > 1 and feed.can_take_back(count + 1)
        window = self._training.form_window(
            "fit()", fetched, feed.ends_within(count), stop, can_wait, feed.source.agreed
        )
        window.following = following
        return window

    def _begin_epoch(self) -> None:
        if self._feed.source.one_shot and self._feed.passes:
            raise one_shot_error("training data")
        event = EpochEvent(**event_fields(self._trainer))
        self._trainer.bus.plan.emit[signals.on_epoch_start](event)
        self._feed.begin(self._state.epoch)
        self._state.epoch_began = self._state.step

    def _end_epoch(self) -> None:
        trainer, state, reporter = self._trainer, self._state, self._reporter
        if self._val_every is None:
            self._validate()
        event = EpochEvent(**event_fields(trainer))
        trainer.schedules.after_epoch()
        self._feed.end()
        state.epoch, state.epoch_began = state.epoch + 1, state.step
        trainer.bus.plan.emit[signals.on_epoch_end](event)
        reporter.publish(reporter.flush())

    def _validate(self) -> None:
        if self._val is None or self._state.validated >= self._state.step:
            return
        generators = capture(self._trainer.device)
        try:
            _, metrics = self._evaluation.evaluate(self._val, self._trainer.loss)
        except Abandoned:  # a resumed run begins this validation again
            restore(generators, self._trainer.device)
            raise
        self._trainer.schedules.after_validation(metrics)
        self._state.validated, self._validated = self._state.step, True

    def _limit_met(self) -> bool:
        state, steps, epochs = self._state, self._steps, self._epochs
        return (steps is not None and state.step >= steps) or (
            epochs is not None and state.epoch >= epochs
        )

    def _should_stop(self) -> bool:
        """One rank alone may have asked, so all agree before a fetch that cannot be undone."""
        if self._trainer.world.size == 1:
            return self._interrupts.stop_requested or self._interrupts.terminated
        if self._stop_deferred_at != self._state.moment:
            self._stop_deferred_at = None
            self._agree_to_stop()
        return self._stopped

    def _agree_to_stop(self) -> None:
        own = (self._interrupts.stop_requested, self._interrupts.terminated)
        for requested, terminated in self._trainer.world.distinct("fit(), between windows", own):
            self._stopped |= requested or terminated
            self._terminated |= terminated

    def _fit_event(self) -> FitEvent:
        trainer, source = self._trainer, self._feed.source
        length = source.length()
        batches_per_step = trainer.accumulate * source.stride
        per_epoch = None if length is None else math.ceil(length / batches_per_step)
        return FitEvent(
            **event_fields(trainer),
            epochs=self._epochs,
            steps=self._steps,
            steps_per_epoch=per_epoch,
            data=source.data,
            validates=bool(self._val),
        )

    def _last_step(self, event: FitEvent) -> int:
        """If each rank has its own data, all go on until the longest data has ended."""
        ends = self._trainer.world.distinct("planning the schedule", event.last_step)
        if None in ends:
            raise ConfigError(
                "The scheduler's factory must be told the number of updates, and the data has no "
                "length. Pass steps= to fit()."
            )
        return max(filter(None, ends), default=0)

    def _say_if_met(self) -> None:
        if self._limit_met() and self._trainer.world.rank == 0:
            limits = {"epochs": self._epochs, "steps": self._steps}
            logger.warning(
                "fit(%s) has nothing to do: %d epochs and %d steps are already done. Limits are "
                "totals, so raise them to train on.",
                ", ".join(f"{name}={limit}" for name, limit in limits.items() if limit is not None),
                self._state.epoch,
                self._state.step,
            )

    def _check_arguments(self, validating: bool) -> None:
        limits = {"epochs": self._epochs, "steps": self._steps, "val_every": self._val_every}
        for name, limit in limits.items():
            if limit is not None:
                require_count(name, limit, least=1 if name == "val_every" else 0)
        if not validating:
            if self._val_every is not None:
                raise ConfigError("val_every is set, but there is no validation data. Pass val.")
            self._trainer.schedules.require_no_metric()
        settings = [f"{name}={value}" for name, value in {**limits, "val": validating}.items()]
        self._trainer.world.require_equal("arguments to fit()", settings)

    def _check_data(self) -> None:
        """Refuse now what would otherwise fail an epoch later."""
        several_epochs = self._steps is None and (self._epochs or 0) > self._state.epoch + 1
        if self._feed.source.one_shot and several_epochs:
            raise one_shot_error("training data")
        if self._val is None:
            return
        if self._val.source.one_shot and (several_epochs or self._val_every):
            raise one_shot_error("validation data")
        if not self._trainer.world.any(self._val.source.length() != 0):
            raise self._val.empty_error("validation data")
