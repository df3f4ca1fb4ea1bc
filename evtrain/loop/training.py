"""What `fit` and `train_step` both do around their windows."""

from collections.abc import Iterable, Mapping
from typing import Any

from evtrain import signals
from evtrain.bus import Signal
from evtrain.bus.dispatch import nobody
from evtrain.checkpoint.writer import Writer
from evtrain.distributed.randomness import seed_each_rank
from evtrain.errors import ConfigError
from evtrain.events import ExceptionEvent, TurnEvent
from evtrain.loop.agenda import agenda_of
from evtrain.loop.changes import Changes
from evtrain.loop.checks import micro_batches
from evtrain.loop.job import Job, event_fields
from evtrain.loop.metrics import LazyMeans, means
from evtrain.loop.modes import OptimizerModes, enter_training_mode
from evtrain.loop.step import Step
from evtrain.loop.window import Flags, Window, form_window


class Training:
    """One call that trains at a time, between `begin` and `end`."""

    def __init__(
        self,
        trainer: Job,
        step: Step,
        changes: Changes,
        modes: OptimizerModes,
        writer: Writer,
    ) -> None:
        self._trainer, self._step, self._changes = trainer, step, changes
        self._modes, self._writer = modes, writer
        self._has_begun = False

    def require_idle(self) -> None:
        if self._changes.training:
            raise ConfigError("The trainer is already training. Call this outside its handlers.")

    def begin(self) -> None:
        self._trainer.layout.catch_up()
        seed_each_rank(self._trainer.mesh.data_rank, self._trainer.device)
        self._changes.training = True
        enter_training_mode(self._trainer.model)
        self._changes.modes.enter_training_mode(self._step.pretrained)

    def end(self) -> None:
        self._changes.training = False

    def announce(self, signal: Signal[TurnEvent], in_fit: bool) -> None:
        """Emit `pre_train` or `between_steps`, and hear of a background save that has failed."""
        self._has_begun = True
        if self._writer.busy:
            self._writer.poll()
        if (emit := self._trainer.bus.plan.emit[signal]) is not nobody:
            emit(TurnEvent(**event_fields(self._trainer), in_fit=in_fit))

    def form_window(
        self,
        purpose: str,
        fetched: list[Any],
        last: bool = False,
        stop: bool = False,
        next_can_wait: bool = False,
        same_samples: bool = False,
    ) -> Window:
        trainer = self._trainer
        agenda = agenda_of(trainer.bus)
        changes = bool(self._changes.pending)
        due = agenda.needs.metrics and agenda.metrics_due(trainer.state.step + 1)
        flags = Flags(last, changes, due, stop, next_can_wait and agenda.fetch_is_plain)
        weigher = self._step.weigher
        flags.weights = weigher.wants_check(fetched)
        flags.buffers = trainer.mesh.data_size > 1 and self._step.buffers.unagreed()
        return form_window(
            trainer.mesh, purpose, fetched, weigher.weigh, agenda, flags, same_samples
        )

    def train_step(self, batches: Iterable[Any]) -> Mapping[str, float]:
        batches, mesh = micro_batches(batches), self._trainer.mesh
        self.require_idle()
        self.begin()
        try:
            if not self._has_begun:
                self.announce(signals.pre_train, in_fit=False)
            self._trainer.schedules.plan(self._trainer.state.step)
            self._modes.set(training=True)
            window = self.form_window("train_step()", batches)
            if not window.fetched:
                raise ConfigError("train_step was given no batch. Pass a list of at least one.")
            logged = self._step.run(window, lambda: None)
            self.announce(signals.between_steps, in_fit=False)
        finally:
            self.end()
        return LazyMeans(logged) if mesh.world.size == 1 else means(logged, mesh)

    def finish(self) -> None:
        """At the end of a fit, leave the model ready for use."""
        self._trainer.layout.drop_gradients()
        self._step.buffers.agree(self._trainer.mesh)
        self._changes.apply()
        self._modes.set(training=False)

    def wait_for_save(self) -> None:
        self._writer.wait()


def announce_error(trainer: Job, writer: Writer, error: BaseException) -> None:
    """Run every listener of `on_exception`. Their own errors become notes on this one."""
    event = ExceptionEvent(**event_fields(trainer), error=error)
    try:
        writer.wait()
    except Exception as second:
        error.add_note(f"evtrain: the last checkpoint also failed: {second}")
    try:
        listeners = trainer.bus.plan.handlers(signals.on_exception)
    except ConfigError:  # the plan itself is at fault
        listeners = trainer.bus.subscriptions(signals.on_exception)
    for listener in listeners:
        try:
            listener(event)
        except Exception as second:
            error.add_note(f"evtrain: on_exception handler {listener} also failed: {second!r}")
