"""Passes over data without gradients: evaluate and predict."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from evtrain import signals
from evtrain.data.feed import Feed
from evtrain.data.transfer import to_device
from evtrain.errors import ConfigError
from evtrain.events import BatchEvent, EvalEvent, LossFunction
from evtrain.metrics import Meter, means
from evtrain.window import Window, as_filler, form_window

if TYPE_CHECKING:
    from evtrain.runtime import Runtime

_ABSENT = object()


@dataclass
class _Pass:
    feed: Feed
    fn: LossFunction
    predicting: bool
    validating: bool = False
    outputs: list[Any] = field(default_factory=list)
    logged_at_the_end: dict[str, float] = field(default_factory=dict)


class Evaluation:
    """Ranks go through the data in step, since a sharded forward pass needs them all."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._trainer = runtime.trainer
        self._passes: list[_Pass] = []  # a handler may evaluate inside an evaluation
        self._feed: Feed | None = None

    @property
    def running(self) -> bool:
        return bool(self._passes)

    def feed(self, data: Iterable[Any]) -> Feed:
        """The last feed is kept, and with it any persistent workers."""
        self._trainer.world.exchange("evaluate() or predict()", None)
        if self._feed is None or self._feed.in_epoch or not self._feed.reads(data):
            self._feed = self._runtime.new_feed(data, evaluating=True)
        return self._feed

    def evaluate(
        self, feed: Feed, fn: LossFunction, validating: bool = True
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The means by their own names, and all that `on_metrics` was given."""
        work = _Pass(feed, fn, predicting=False, validating=validating)
        metrics = self._run(work).metrics
        published = work.logged_at_the_end | {f"val/{name}": v for name, v in metrics.items()}
        self._runtime.reporter.publish(published)
        return metrics, published

    def predict(self, feed: Feed, fn: LossFunction) -> list[Any]:
        work = _Pass(feed, fn, predicting=True)
        self._run(work)
        ranks = self._trainer.world.exchange("gathering predictions", work.outputs)
        rounds = zip_longest(*ranks, fillvalue=_ABSENT)
        return [output for outputs in rounds for output in outputs if output is not _ABSENT]

    def run_batches(self, event: EvalEvent) -> None:
        """The default handler of the `evaluation` stage."""
        work, reporter, world = self._passes[-1], self._runtime.reporter, self._trainer.world
        emit = self._trainer.bus.plan.emit
        if not work.predicting:
            emit[signals.on_eval_start](event)
        outside, reporter.meter = reporter.meter, Meter()
        try:
            self._run_feed(work)
            if not work.predicting:
                event.metrics.update(means(reporter.meter.samples, world))
                self._trainer.bus.plan.run[signals.finish_evaluation](event)
                reporter.meter = Meter()
                emit[signals.on_eval_end](event)
                work.logged_at_the_end = reporter.flush()
        finally:
            reporter.meter = outside

    def _run(self, work: _Pass) -> EvalEvent:
        trainer = self._trainer
        self._runtime.prepare()
        event = EvalEvent(trainer, *trainer.state.moment, work.predicting, work.validating, {})
        self._passes.append(work)
        try:
            self._runtime.reconcile_weights()
            was_training = self._runtime.set_optimizer_mode(False)
            with _in_eval_mode(trainer.model), torch.no_grad():
                trainer.bus.plan.run[signals.evaluation](event)
            self._runtime.set_optimizer_mode(was_training)
        finally:
            self._passes.pop()
            work.feed.end()
        return event

    def _run_feed(self, work: _Pass) -> None:
        runtime, trainer, feed = self._runtime, self._trainer, work.feed
        weigh = (lambda batch: 1) if work.predicting else trainer.weight
        purpose = "predict()" if work.predicting else "evaluate()"
        feed.begin(None)
        batches, weight = 0, 0.0
        for index in count():
            fetched, last = runtime.fetch(feed, 1, training=False)
            window = form_window(trainer.world, purpose, fetched, weigh, runtime.needs(), last=last)
            self._run_window(work, window, index)
            feed.advance(1, window.fetched, window.last)
            batches, weight = batches + window.fetched, weight + window.weight
            if window.last:
                break
        if not batches:
            raise feed.empty_error(f"data of {purpose}")
        if not weight:
            raise ConfigError(
                "Every batch to evaluate has weight zero, so there is no mean. Check that its "
                "labels are not all -100, and what weight(batch) gives."
            )

    def _run_window(self, work: _Pass, window: Window, index: int) -> None:
        runtime, trainer = self._runtime, self._trainer
        needs, meter = runtime.needs(), runtime.reporter.meter
        for batch in runtime.transfer(window.batches or window.fillers):
            meter.weight = sum(window.weights)
            event = BatchEvent(trainer, *trainer.state.moment, batch, work.fn, meter.weight)
            event.index, event.filler, event.training = index, not window.batches, False
            if event.filler:
                with as_filler(trainer):
                    needs.filler_plan.run[signals.forward](event)
            elif work.predicting:
                work.outputs.append(to_device(needs.plan.run[signals.forward](event), "cpu"))
            else:
                meter.log_output(needs.plan.run[signals.forward](event))
                needs.plan.emit[signals.on_eval_batch](event)


def plain_call(model: nn.Module) -> LossFunction:
    """How `predict` calls this model when it is given no function."""
    signature = inspect.signature(getattr(model, "_orig_mod", model).forward)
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


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Parents come first, and `train` is called because modules may override it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
