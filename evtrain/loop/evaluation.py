"""Passes over data without gradients: evaluate and predict."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count, zip_longest
from typing import Any

import torch
from torch import nn

from evtrain import signals
from evtrain.bus.plan import Plan
from evtrain.data.feed import Feed
from evtrain.data.transfer import Transfer, to_device
from evtrain.errors import ConfigError
from evtrain.events import BatchEvent, EvalEvent, EvalMetrics, LossFunction
from evtrain.loop.agenda import agenda_of
from evtrain.loop.feeding import fetch, new_feed
from evtrain.loop.interrupts import Abandoned, Interrupts
from evtrain.loop.job import Job, event_fields
from evtrain.loop.metrics import means
from evtrain.loop.modes import OptimizerModes, in_eval_mode
from evtrain.loop.reporting import Reporter
from evtrain.loop.weighing import MetricWeights, Weigher, Weight
from evtrain.loop.window import Flags, Window, as_filler, form_window
from evtrain.parallel.buffers import WindowBuffers
from evtrain.torch_internals import COMPILED_CHILD

_ABSENT = object()


@dataclass
class _Pass:
    feed: Feed
    fn: LossFunction
    predicting: bool
    weights: MetricWeights
    validating: bool = False
    outputs: list[Any] = field(default_factory=list)
    logged_at_the_end: dict[str, float] = field(default_factory=dict)


class Evaluation:
    """Ranks go through the data in step, since a sharded forward pass needs them all."""

    def __init__(
        self,
        trainer: Job,
        reporter: Reporter,
        modes: OptimizerModes,
        transfer: Transfer,
        weigher: Weigher,
        buffers: WindowBuffers,
        interrupts: Interrupts,
    ) -> None:
        self._of_the_loss, self._buffers = MetricWeights(weigher, is_loss=True), buffers
        self._trainer, self._reporter = trainer, reporter
        self._modes, self._transfer, self._interrupts = modes, transfer, interrupts
        self._passes: list[_Pass] = []  # a handler may evaluate inside an evaluation
        self._feed: Feed | None = None

    @property
    def running(self) -> bool:
        return bool(self._passes)

    def feed(self, data: Iterable[Any]) -> Feed:
        """The last feed is kept, and with it any persistent workers."""
        self._trainer.world.distinct("evaluate() or predict()", None)
        if self._feed is None or self._feed.in_epoch or not self._feed.reads(data):
            self._feed = new_feed(self._trainer, data, evaluating=True)
        return self._feed

    def evaluate(
        self, feed: Feed, fn: LossFunction, validating: bool = True, weight: Weight = None
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The means by their own names, and all that `on_metrics` was given."""
        weights = self._of_the_loss
        if weight is not None or fn is not self._trainer.loss:
            given = weights.weigher.given if weight is None else weight
            weights = MetricWeights(Weigher(given), is_loss=False)
        work = _Pass(feed, fn, predicting=False, weights=weights, validating=validating)
        metrics = dict(self._run(work).metrics)
        published = work.logged_at_the_end | {f"val/{name}": v for name, v in metrics.items()}
        self._reporter.publish(published, of_fit=validating)
        return metrics, published

    def predict(self, feed: Feed, fn: LossFunction) -> list[Any]:
        work = _Pass(
            feed, fn, predicting=True, weights=MetricWeights(Weigher(lambda batch: 1), False)
        )
        self._run(work)
        ranks = self._trainer.mesh.exchange("gathering predictions", work.outputs)
        rounds = zip_longest(*ranks, fillvalue=_ABSENT)
        return [output for outputs in rounds for output in outputs if output is not _ABSENT]

    def run_batches(self, event: EvalEvent) -> None:
        """The default handler of the `evaluation` stage."""
        work, reporter, plan = self._passes[-1], self._reporter, self._trainer.bus.plan
        if not work.predicting:
            plan.emit[signals.on_eval_start](event)
        with reporter.apart():
            self._run_feed(work)
            if work.predicting:
                return
            found = means(reporter.meter.samples, self._trainer.mesh)
            event.metrics.update(work.weights.decided(found))
            self._trainer.bus.plan.run[signals.finish_evaluation](event)
            reporter.discard()
            plan.emit[signals.on_eval_end](event)
            work.logged_at_the_end = reporter.flush()

    def _run(self, work: _Pass) -> EvalEvent:
        trainer = self._trainer
        trainer.layout.catch_up()
        self._buffers.agree(trainer.mesh)
        event = EvalEvent(
            **event_fields(trainer),
            predicting=work.predicting,
            validating=work.validating,
            metrics=EvalMetrics(),
        )
        self._passes.append(work)
        try:
            was_training = self._modes.set(training=False)
            with in_eval_mode(trainer.model), torch.no_grad():
                trainer.bus.plan.run[signals.evaluation](event)
            self._modes.set(was_training)
        finally:
            self._passes.pop()
            work.feed.end()
        return event

    def _run_feed(self, work: _Pass) -> None:
        trainer, feed = self._trainer, work.feed
        weigh = work.weights.weigher.weigh
        purpose = "predict()" if work.predicting else "evaluate()"
        feed.begin(None)
        batches, weight = 0, 0.0
        for index in count():
            if feed.source.refills:
                self._transfer.wait()
            stalled = None
            try:
                fetched, _ = fetch(trainer, feed, 1, training=False)
            except Abandoned as error:
                fetched, stalled = [], error
            stop = stalled is not None or (work.validating and self._interrupts.terminated)
            agenda, flags = agenda_of(trainer.bus), Flags(last=feed.ends_within(1), stop=stop)
            window = form_window(
                trainer.mesh, purpose, fetched, weigh, agenda, flags, feed.source.agreed
            )
            if window.flags.stop:
                raise stalled or Abandoned
            self._run_window(work, window, index)
            feed.advance(1, window.fetched, window.flags.last)
            batches, weight = batches + window.fetched, weight + window.weight
            if window.flags.last:
                break
        if not batches:
            raise feed.empty_error(f"data of {purpose}")
        if not weight:
            raise ConfigError(
                "Every batch to evaluate has weight zero, so there is no mean. Check that its "
                "labels are not all -100, and what weight(batch) gives."
            )

    def _run_window(self, work: _Pass, window: Window, index: int) -> None:
        trainer, meter = self._trainer, self._reporter.meter
        agenda = agenda_of(trainer.bus)
        for batch in window.batches or window.fillers:
            meter.weight = sum(window.weights)
            event = BatchEvent(
                trainer=trainer,
                step=trainer.state.step,
                epoch=trainer.state.epoch,
                batch=self._transfer(batch),
                fn=work.fn,
                weight=meter.weight,
                index=index,
                filler=not window.batches,
                training=False,
            )
            if event.filler:
                with as_filler(trainer):
                    agenda.filler_plan.run[signals.forward](event)
            elif work.predicting:
                work.outputs.append(to_device(agenda.plan.run[signals.forward](event), "cpu"))
            else:
                work.weights.log(meter, batch, partial(_forward, agenda.plan, event))
                agenda.plan.emit[signals.on_eval_batch](event)


def _forward(plan: Plan, event: BatchEvent, watched: bool) -> Any:
    event.eager = watched
    return plan.run[signals.forward](event)


def plain_call(model: nn.Module) -> LossFunction:
    """Return the `fn(model, batch)` that `predict` uses for this model by default."""
    signature = inspect.signature(getattr(model, COMPILED_CHILD, model).forward)
    parameters = signature.parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [p.name for p in parameters if p.kind in positional and p.default is p.empty]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    # A transformers model would return its keys and values, and they would stay on the device.
    no_cache = {"use_cache": False} if "use_cache" in signature.parameters else {}

    def call(model: nn.Module, batch: Any) -> Any:
        if isinstance(batch, Mapping) and all(name in batch for name in required):
            given = {k: v for k, v in batch.items() if takes_any or k in signature.parameters}
            return model(**no_cache | given)
        if type(batch) in (tuple, list) or (isinstance(batch, tuple) and len(required) > 1):
            return model(*batch[: len(required) or 1])
        return model(batch)

    return call
