"""The loop's outer part: epochs, limits, validation and stopping."""

import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from evtrain import signals
from evtrain.data.feed import Feed, one_shot_error
from evtrain.errors import ConfigError, require_count
from evtrain.events import EpochEvent, FitEvent
from evtrain.needs import STOPS
from evtrain.randomness import random_state_kept
from evtrain.window import require_equal

if TYPE_CHECKING:
    from evtrain.runtime import Runtime

logger = logging.getLogger("evtrain")


class Fit:
    """One call of `fit`. What comes next follows from the counters, so it can start anywhere."""

    def __init__(
        self,
        runtime: "Runtime",
        train: Iterable[Any],
        val: Iterable[Any] | None,
        epochs: int | None,
        steps: int | None,
        val_every: int | None,
    ) -> None:
        self._runtime = runtime
        self._trainer = trainer = runtime.trainer
        self._state = trainer.state
        self._epochs, self._steps, self._val_every = epochs, steps, val_every
        self._stopped = self._validated = self.terminated = False
        self._may_stop = True
        self._check_arguments(val is not None)
        self._feed = runtime.feed = self._feed_for(train, runtime.feed)
        self._val = None if val is None else runtime.evaluation.feed(val)
        self._check_data()

    def run(self) -> None:
        runtime, state, feed = self._runtime, self._state, self._feed
        self._start()
        first_step, settled = state.step, state.moment
        while True:
            if self._val_every and state.step % self._val_every == 0:
                self._validate()
            if feed.finished:
                self._end_epoch()
            if state.moment != settled:
                settled = state.moment
                runtime.emit_turn(signals.between_steps, in_fit=True)
            if self._limit_met() or self._should_stop():
                break
            if not feed.in_epoch:
                self._begin_epoch()
            self._train_window()
        self._finish(trained=state.step > first_step)

    def _start(self) -> None:
        runtime, state = self._runtime, self._state
        runtime.emit_turn(signals.pre_train, in_fit=True)
        runtime.take_up_data(self._feed)
        if self._val and state.validated:
            self._val.source.assume_used()
        if self._epochs is None and self._steps is None:
            self._epochs = state.epoch + 1
        runtime.set_optimizer_mode(True)
        self._emit_fit(signals.on_fit_start)
        runtime.reconcile_weights()
        self._say_if_met()

    def _finish(self, trained: bool) -> None:
        runtime, state = self._runtime, self._state
        self._agree_to_stop()
        unseen = state.validated < state.step and not (self._val_every and self._validated)
        if self._val and unseen and trained and not self._stopped:
            # The last weights deserve it, but a longer fit would not validate here: leave no mark.
            with random_state_kept(self._trainer.device):
                runtime.evaluation.evaluate(self._val, self._trainer.loss)
            if not state.validated:
                self._val.source.abandon()  # or persistent workers would have their seeds already
        runtime.layout.drop_gradients()
        runtime.changes.apply()
        runtime.set_optimizer_mode(False)
        self._emit_fit(signals.on_fit_end)
        runtime.reporter.publish(runtime.reporter.flush())
        runtime.checkpoints.wait()
        self._agree_to_stop()

    def _feed_for(self, data: Iterable[Any], last: Feed | None) -> Feed:
        if last is not None and last.reads(data):
            return last
        feed = self._runtime.new_feed(data, evaluating=False)
        if last is not None and last.in_epoch and feed.resembles(last):
            feed.load_state_dict(last.state_dict(), self._state.epoch)
        elif last is not None and last.position and self._trainer.world.rank == 0:
            logger.warning(
                "fit() has new data, so the epoch begins again, %d batches in. To go on where the "
                "last call ended, pass the same object.",
                last.position,
            )
        return feed

    def _train_window(self) -> None:
        runtime, trainer, feed = self._runtime, self._trainer, self._feed
        fetched, last = runtime.fetch(feed, trainer.accumulate, training=True)
        stop = runtime.stop_requested or runtime.interrupts.terminated
        window = runtime.training_window("fit()", fetched, last, stop)
        self._stopped, self._may_stop = window.stop, bool(window.needs & STOPS)
        if window.fetched:
            runtime.step(
                window, lambda: feed.advance(trainer.accumulate, window.fetched, window.last)
            )
        elif trainer.world.any(feed.position):
            feed.advance(0, 0, last=True)
        else:
            feed.end()
            raise feed.empty_error("training data")

    def _begin_epoch(self) -> None:
        if self._feed.source.one_shot and self._feed.passes:
            raise one_shot_error("training data")
        event = EpochEvent(self._trainer, *self._state.moment)
        self._trainer.bus.plan.emit[signals.on_epoch_start](event)
        self._feed.begin(self._state.epoch)
        self._state.epoch_began = self._state.step

    def _end_epoch(self) -> None:
        trainer, state, reporter = self._trainer, self._state, self._runtime.reporter
        if self._val_every is None:
            self._validate()
        event = EpochEvent(trainer, *state.moment)
        trainer.schedules.after_epoch()
        self._feed.end()
        state.epoch, state.epoch_began = state.epoch + 1, state.step
        trainer.bus.plan.emit[signals.on_epoch_end](event)
        reporter.publish(reporter.flush())

    def _validate(self) -> None:
        if self._val is None or self._state.validated >= self._state.step:
            return
        _, metrics = self._runtime.evaluation.evaluate(self._val, self._trainer.loss)
        self._trainer.schedules.after_validation(metrics)
        self._state.validated, self._validated, self._may_stop = self._state.step, True, True

    def _limit_met(self) -> bool:
        state, steps, epochs = self._state, self._steps, self._epochs
        return (steps is not None and state.step >= steps) or (
            epochs is not None and state.epoch >= epochs
        )

    def _should_stop(self) -> bool:
        if self._trainer.world.size == 1:
            return self._runtime.stop_requested or self._runtime.interrupts.terminated
        # With no handler to ask for a stop, SIGTERM can wait for the next window's own collective.
        if self._may_stop or not self._feed.in_epoch:
            self._agree_to_stop()
        return self._stopped

    def _agree_to_stop(self) -> None:
        runtime = self._runtime
        own = (runtime.stop_requested, runtime.interrupts.terminated)
        for requested, terminated in self._trainer.world.exchange("fit(), between windows", own):
            self._stopped |= requested or terminated
            self.terminated |= terminated

    def _emit_fit(self, signal: Any) -> None:
        trainer, source = self._trainer, self._feed.source
        length = source.length()
        batches_per_step = trainer.accumulate * (trainer.world.size if source.shared else 1)
        per_epoch = None if length is None else math.ceil(length / batches_per_step)
        event = FitEvent(
            trainer,
            *self._state.moment,
            self._epochs,
            self._steps,
            per_epoch,
            source.data,
            bool(self._val),
        )
        trainer.bus.plan.emit[signal](event)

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
        require_equal(self._trainer.world, "arguments to fit()", settings)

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
