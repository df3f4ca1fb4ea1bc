"""The learning-rate finder: train briefly at a rising rate, then put everything back."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy

from evtrain.checkpoint.storage import Folder
from evtrain.data.feed import Feed
from evtrain.errors import ConfigError, positive, require_count
from evtrain.loop.feeding import TrainingData, fetch, new_feed
from evtrain.loop.history import line_plot
from evtrain.loop.job import Job
from evtrain.loop.metrics import means
from evtrain.loop.modes import OptimizerModes
from evtrain.loop.persistence import Persistence
from evtrain.loop.rates import set_rate
from evtrain.loop.reporting import Reporter
from evtrain.loop.step import Step
from evtrain.loop.training import Training

# The weight of earlier steps in the smoothed loss, which also keeps one bad batch from ending it.
_SMOOTHING = 0.8
# The sweep ends when the smoothed loss is above its start by this many times its size there.
_DIVERGED = 3
_NOT_UNDONE = "evtrain: find_lr's steps are not undone. To undo them, call trainer.load({!r})."


@dataclass(frozen=True)
class RateSweep:
    """What `find_lr` returns: the smoothed loss after an update at each of the `rates`."""

    rates: list[float]
    losses: list[float]

    def __repr__(self) -> str:
        return f"RateSweep({len(self.rates)} rates, suggestion={self.suggestion:.2g})"

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at which the loss was lowest, since that one is about to diverge."""
        return self.rates[self.losses.index(min(self.losses))] / 10

    def plot(self) -> Any:
        """A plotly figure of the loss over the rate, with the suggestion marked."""
        figure = line_plot({"loss": (self.rates, self.losses)}, "learning rate")
        return figure.update_xaxes(type="log", exponentformat="e").add_vline(self.suggestion)


@dataclass
class Sweep:
    """Runs `find_lr`. Its windows are real ones, and a checkpoint leads back to before them."""

    trainer: Job
    training: Training
    step: Step
    data: TrainingData
    reporter: Reporter
    modes: OptimizerModes
    persistence: Persistence

    def __call__(
        self, data: Iterable[Any], low: float, high: float, steps: int, scratch: Any
    ) -> RateSweep:
        self.training.require_idle()
        require_count("find_lr's steps", steps, least=2)
        if not positive("find_lr's low", low) < positive("find_lr's high", high) < math.inf:
            raise ConfigError(f"find_lr was given low={low} and high={high}. Give a higher high.")
        if len(self.trainer.phases) > 1:
            raise ConfigError("find_lr follows one loss. Use a trainer with a single phase for it.")
        feed, last = new_feed(self.trainer, data, evaluating=False), self.data.feed
        if feed.source.one_shot or (last and last.in_epoch and last.source.one_shot):
            raise ConfigError(
                "find_lr cannot put back what it takes from a one-shot iterator. Train from "
                "something that can be iterated again, such as a DataLoader or a list."
            )
        rates: list[float] = numpy.geomspace(low, high, steps).tolist()
        with self._undone(feed, scratch):
            losses = list(_until_diverged(self._losses(feed, rates)))
        if len(losses) < 2:
            raise ConfigError(
                f"The loss or its gradient is not finite, even at a rate of {low}. Check the model "
                "and the data, or give find_lr a lower low."
            )
        # A window's loss shows what the update before it has done.
        return RateSweep(rates[: len(losses) - 1], losses[1:])

    def _losses(self, feed: Feed, rates: list[float]) -> Iterator[float]:
        trainer, count = self.trainer, self.trainer.accumulate
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        # A warm-up may have set them to zero.
        bases = [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
        if not bases[0]:
            raise ConfigError("find_lr scales the optimizer's rate, and it has none. Give it one.")
        for rate in rates:
            for group, base in zip(groups, bases, strict=True):
                set_rate(group, rate * base / bases[0])
            if feed.finished or not feed.in_epoch:
                feed.begin(trainer.state.epoch)
            fetched, _ = fetch(trainer, feed, count, training=True)
            window = self.training.form_window("find_lr()", fetched, feed.ends_within(count))
            if not window.fetched and not trainer.world.any(feed.position):
                raise feed.empty_error("data of find_lr()")
            feed.advance(count, window.fetched, window.flags.last)
            if window.weight:
                logged = means(self.step.run(window, lambda: None), trainer.mesh)
                yield logged.get(f"{trainer.phases[0].prefix}loss", math.nan)

    @contextmanager
    def _undone(self, feed: Feed, scratch: Any) -> Iterator[None]:
        trainer, schedules = self.trainer, self.trainer.schedules
        order, mode = feed.source.random_state(), self.modes.training
        path, can_load = self._save(scratch), True
        scheduled, schedules.all, self.reporter.silent = schedules.all, [], True
        try:
            self.training.begin()
            self.modes.set(training=True)
            yield
        except Exception as error:
            if trainer.world.size > 1:  # the others may be elsewhere, and a load needs all
                can_load = False
                error.add_note(_NOT_UNDONE.format(path))
            raise
        finally:
            self.training.end()
            schedules.all, self.reporter.silent = scheduled, False
            feed.end()
            feed.source.abandon()
            feed.source.rewind(order)
            trainer.layout.drop_gradients()
            if can_load:
                self._load(path)
                self.modes.training = mode

    def _load(self, path: str) -> None:
        """Until it has been loaded, the checkpoint is the only copy of the weights."""
        try:
            self.persistence.load(path, False, False, False)
        except BaseException as error:
            error.add_note(_NOT_UNDONE.format(path))
            raise
        if self.trainer.world.rank == 0:
            shutil.rmtree(path)

    def _save(self, scratch: Any) -> str:
        world, path = self.trainer.world, ""
        if world.rank == 0:
            if scratch is not None:
                Folder(scratch).make()
            path = tempfile.mkdtemp(prefix="find-lr-", dir=scratch)
        try:
            if not self.persistence.save(path := world.broadcast(path), True, {}, None):
                raise ConfigError("A guard vetoed the save that find_lr needs to undo its steps.")
        except BaseException:
            if world.rank == 0:
                shutil.rmtree(path)
            raise
        return path


def _until_diverged(losses: Iterator[float]) -> Iterator[float]:
    average, limit = 0.0, math.inf
    for count, loss in enumerate(losses, 1):
        if not math.isfinite(loss):
            return
        average = _SMOOTHING * average + (1 - _SMOOTHING) * loss
        smoothed = average / (1 - _SMOOTHING**count)
        yield smoothed
        if count == 1:
            limit = loss + _DIVERGED * (abs(loss) or 1)
        elif smoothed > limit:
            return
