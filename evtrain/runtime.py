"""What the loops share behind the trainer's public face."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy

from evtrain import signals
from evtrain.buffers import buffer_slots, share_buffers
from evtrain.bus import Signal
from evtrain.bus.dispatch import nobody
from evtrain.changes import Changes
from evtrain.checkpoint.access import Checkpoints
from evtrain.checks import check_optimizers
from evtrain.concerns import BatchReading, Resumable
from evtrain.data.feed import Feed
from evtrain.data.transfer import Transfer
from evtrain.errors import ConfigError, RunMismatchError
from evtrain.evaluation import Evaluation
from evtrain.events import (
    BackwardEvent,
    BatchEvent,
    ExceptionEvent,
    FetchEvent,
    NormEvent,
    PrepareEvent,
    TurnEvent,
)
from evtrain.interrupts import Interrupts
from evtrain.layout import Layout
from evtrain.needs import Needs
from evtrain.reporting import Reporter
from evtrain.sharding.layout import ShardedLayout
from evtrain.sharding.optimizers import require_free
from evtrain.sharding.placement import place, reset_module
from evtrain.step import Step
from evtrain.window import Window, form_window, require_equal

if TYPE_CHECKING:
    from evtrain.trainer import Trainer

logger = logging.getLogger("evtrain")
T = TypeVar("T")


class Runtime:
    """The trainer's working parts, and the default handlers of the simple stages."""

    layout: Layout

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.prepared = False
        self.training = False
        self.stop_requested = False
        self.feed: Feed | None = None
        self.reporter = Reporter(trainer)
        self.interrupts = Interrupts()
        self.transfer = Transfer(trainer.device)
        self.step = Step(self)
        self.evaluation = Evaluation(self)
        self._needs: Needs | None = None
        self._depth = 0
        self.checkpoints = Checkpoints(self)
        self.changes = Changes(self)
        self.has_trained = False
        # For optimizers with modes. None while theirs is not known, as after a load.
        self.optimizers_training: bool | None = None
        self.first_trainable: dict[str, bool] = {}
        self.warned: set[str] = set()
        # A loaded place in the data, which waits for `fit` to bring the data.
        self._stored_place: dict[str, Any] | None = None
        self.fitting = False
        defaults: dict[Any, Callable[[Any], Any]] = {
            signals.prepare: self.place_model,
            signals.initialize: reset_module,
            signals.finish_gradients: self.step.accumulation.finish_gradients,
            signals.write_checkpoint: self.checkpoints.write,
            signals.fetch: self.read_data,
            signals.step: self.step.train,
            signals.micro_batch: self.step.accumulation.forward_and_backward,
            signals.forward: self.call_model,
            signals.backward: self.differentiate,
            signals.grad_norm: self.measure_norm,
            signals.optimizer_step: self.step.step_optimizer,
            signals.evaluation: self.evaluation.run_batches,
        }
        for stage, handler in defaults.items():
            trainer.bus.attach("default", stage, {}, handler)

    def place_model(self, event: PrepareEvent) -> Layout:
        list(place(self.trainer))
        return Layout(self.trainer)

    def read_data(self, event: FetchEvent) -> list[Any]:
        return event._feed.peek(event.wanted)

    def call_model(self, event: BatchEvent) -> Any:
        return self.layout.call(event.fn, event.batch)

    def differentiate(self, event: BackwardEvent) -> None:
        event.loss.backward(retain_graph=event.retain_graph, create_graph=event.create_graph)

    def measure_norm(self, event: NormEvent) -> Tensor:
        return self.layout.norm(event.norm_type)

    def needs(self) -> Needs:
        if self._needs is None or self._needs.plan is not self.trainer.bus.plan:
            self._needs = Needs(self.trainer.bus)
        return self._needs

    def prepare(self) -> None:
        """Run the `prepare` stage, once."""
        if self.prepared:
            return
        trainer, world = self.trainer, self.trainer.world
        plan = trainer.bus.plan
        require_free(trainer)
        check_optimizers(trainer.model, trainer.phases)
        if world.size > 1:
            require_equal(world, "stage handlers", self.needs().structure)
            require_equal(world, "settings", list(self._settings()))
        layout = plan.run[signals.prepare](PrepareEvent(trainer, *trainer.state.moment))
        if not isinstance(layout, Layout):
            raise ConfigError("The prepare stage gave no Layout. Return one, or call proceed().")
        self.layout, self.prepared = layout, True
        self.first_trainable = {n: layout.parameters[n].requires_grad for n in layout.names}
        for optimizer in trainer.optimizers:
            if optimizer.state and not isinstance(layout, ShardedLayout):
                # Loading casts the state to its parameters' new device and dtype.
                optimizer.load_state_dict(optimizer.state_dict())
        if world.size > 1:
            share_buffers(buffer_slots(trainer.model), world, 0)
        self.step.accumulation.track_buffers()

    def require_idle(self) -> None:
        if self.training:
            raise ConfigError("The trainer is already training. Call this outside its handlers.")

    def enter_training(self) -> None:
        self.prepare()
        self.reconcile_weights()
        self.training = True
        model = self.trainer.model
        if not model.training and not any(module.training for module in model.modules()):
            model.train()

    def reconcile_weights(self) -> None:
        """Make the model and its shards agree, whichever was changed last."""
        if self.layout.unpublished:
            self.layout.unpublished = False
            self.layout.publish()
        else:
            self.layout.adopt_edits()

    def set_optimizer_mode(self, training: bool) -> bool:
        """Schedule-free optimizers keep other weights for evaluation. Returns the earlier mode."""
        before, self.optimizers_training = self.optimizers_training, training
        if before != training:
            switches = [
                getattr(o, "train" if training else "eval", None) for o in self.trainer.optimizers
            ]
            for switch in filter(None, switches):
                switch()
            if any(switches):
                self.layout.publish()
        return bool(before)

    def emit_turn(self, signal: Signal[TurnEvent], in_fit: bool) -> None:
        trainer = self.trainer
        self.has_trained = True
        if self.checkpoints.writer.busy:
            self.checkpoints.poll()
        if (emit := trainer.bus.plan.emit[signal]) is not nobody:
            emit(TurnEvent(trainer, trainer.state.step, trainer.state.epoch, in_fit))

    def new_feed(self, data: Iterable[Any], evaluating: bool) -> Feed:
        feed = Feed(data, self.trainer.world, evaluating=evaluating)
        feed.source.resumable = self.trainer.declared(Resumable) is not None
        feed.source.reading = self.trainer.declared(BatchReading)
        return feed

    def data_place(self) -> dict[str, Any] | None:
        return self._stored_place or (self.feed.state_dict() if self.feed else None)

    def resume_data(self, place: dict[str, Any] | None) -> None:
        """After a load. With no place, the epoch begins again."""
        self._stored_place = place
        if self.feed is not None:
            self.feed.end()
            if self.fitting:
                self.take_up_data(self.feed)

    def take_up_data(self, feed: Feed) -> None:
        if (place := self._stored_place) is None:
            return
        try:
            feed.load_state_dict(place, self.trainer.state.epoch)
        except RunMismatchError:
            if not place.get("optional"):
                raise
            logger.warning("The data has changed since the checkpoint, so the epoch begins again.")
        self._stored_place = None

    def agreed_veto(self, reason: str | None) -> str | None:
        if self.trainer.world.size == 1:
            return reason
        reasons = self.trainer.world.exchange("agreeing a veto", reason)
        return "; ".join(dict.fromkeys(filter(None, reasons))) or None

    def fetch(self, feed: Feed, count: int, training: bool) -> tuple[list[Any], bool]:
        """The next batches, and whether they are known to be the last."""
        state = self.trainer.state
        event = FetchEvent(self.trainer, state.step, state.epoch, count, training, feed)
        return self.trainer.bus.plan.run[signals.fetch](event), feed.ends_within(count)

    def training_window(
        self, purpose: str, fetched: list[Any], last: bool = False, stop: bool = False
    ) -> Window:
        trainer, needs = self.trainer, self.needs()
        return form_window(
            trainer.world,
            purpose,
            fetched,
            trainer.weight,
            needs,
            last=last,
            stop=stop,
            changes=bool(self.changes.pending),
            metrics_span=needs.metrics_span(trainer.state.step + 1),
        )

    def guarded(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run one of the trainer's public calls. The outermost tells `on_exception` of an error."""
        self._depth += 1
        try:
            return work(*arguments)
        except BaseException as error:
            if self._depth == 1:
                self._announce(error)
            raise
        finally:
            self._depth -= 1

    def _announce(self, error: BaseException) -> None:
        event = ExceptionEvent(self.trainer, *self.trainer.state.moment, error)
        try:
            self.checkpoints.writer.wait()
        except Exception as second:
            error.add_note(f"evtrain: the last checkpoint also failed: {second}")
        try:
            listeners = self.trainer.bus.plan.handlers(signals.on_exception)
        except ConfigError:  # the plan itself is at fault
            listeners = self.trainer.bus.subscriptions(signals.on_exception)
        for listener in listeners:
            try:
                listener(event)
            except Exception as second:
                error.add_note(f"evtrain: on_exception handler {listener} also failed: {second!r}")

    def _settings(self) -> Iterable[str]:
        trainer = self.trainer
        yield f"accumulate={trainer.accumulate}"
        yield from sorted(map(repr, trainer.declarations.values()))
        for name, parameter in trainer.model.named_parameters():
            if is_lazy(parameter):
                raise ConfigError(
                    f"{name} is lazy and has no shape yet, so the ranks cannot share it. Run one "
                    "batch through the model before you build the optimizer."
                )
            yield f"{name} {list(parameter.shape)}{'' if parameter.requires_grad else ' frozen'}"
