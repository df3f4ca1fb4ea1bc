"""Averages of the weights, each kept on the rank that holds the shard."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain import ByShard, ConfigError, Pack, Trainer, plain_call, wrap
from evtrain.errors import require_count
from evtrain.events import EvalEvent, StepEvent, UpdateEvent
from evtrain.torch_internals import BatchNorm, foreach_lerp_


@dataclass(frozen=True)
class Averaging:
    """Declared so that a second average, which evaluation could not also use, is refused."""


class _Average(Pack):
    """Evaluation, prediction and export use the average.

    Running statistics, as in BatchNorm, are averaged with the weights that they describe.
    """

    _includes_start = False

    def declarations(self) -> list[object]:
        return [Averaging()]

    def setup(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._average = ByShard()
        self._in_place = self._updated = False
        self.reset_state()

    def reset_state(self) -> None:
        """Begin the average again. A load that brings none calls this."""
        self._average.clear()
        self._statistics: dict[str, Tensor] = {}
        self._slots: dict[str, tuple[nn.Module, str]] = {}
        self._count = 0
        self._version: int | None = None
        self._statistics_version: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._average, "buffers": self._statistics, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shards = self._trainer.layout.shards()
        self._average.clear()
        self._average.update(
            {k: v.to(shards[k].weight.device) for k, v in state["weights"].items()}
        )
        stored = state.get("buffers", {})  # version 1 has none
        self._statistics = {name: value.to(self._trainer.device) for name, value in stored.items()}
        self._find_statistics()
        self._count, self._version, self._statistics_version = state["count"], None, None
        self._trainer.layout.follow(self._average)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside. Enter it on all ranks together."""
        if self._in_place or not self._average:
            yield
            return
        shards = self._trainer.layout.shards()
        trained = {name: shards[name].weight.clone() for name in self._average}
        live = {name: statistic.clone() for name, statistic in self._live().items()}
        self._put(self._average, self._statistics)
        self._in_place = True
        try:
            yield
        except BaseException:
            # Other ranks may be gone, so the weights are published only when training goes on.
            self._put(trained, live, publish=self._trainer.world.size == 1)
            raise
        else:
            self._put(trained, live)
        finally:
            self._in_place = False

    def full_state_dict(self) -> dict[str, Any]:
        """The model's whole `state_dict` with the averaged weights. Call it on all ranks."""
        with self.applied():
            return self._trainer.full_state_dict()

    @wrap("evaluation", fillers=True)
    def evaluate_average(self, event: EvalEvent, proceed: Callable[[], Any]) -> None:
        with self.applied():
            proceed()

    # It wraps the stage, so the average has moved before any listener of post_step saves it.
    @wrap("step")
    def update(self, event: StepEvent, proceed: Callable[[], Any]) -> None:
        updates = event.trainer.state.updates
        self.before_step()
        proceed()
        self._updated |= event.trainer.state.updates > updates
        if event.last_phase:
            updated, self._updated = self._updated, False
            if updated:
                self.after_step(event.count)

    # A parameter that is unfrozen late has had its present value in all of the earlier steps.
    @wrap("optimizer_step", fillers=True, queued=True)
    def begin(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        has_begun = self._count or self._includes_start
        if has_begun and self._version != event.trainer.layout.version:
            self._track()
        proceed()

    def before_step(self) -> None:
        """Called before each window's forward passes."""

    def after_step(self, step: int) -> None:
        """Called once for each window in which any update was applied."""
        raise NotImplementedError

    def _put(
        self, pieces: dict[str, Tensor], statistics: dict[str, Tensor], publish: bool = True
    ) -> None:
        for name, buffer in self._live().items():
            buffer.copy_(statistics.get(name, buffer))
        layout = self._trainer.layout
        shards = layout.shards()
        # Offloaded shards may still be on their way to the device.
        torch.get_device_module(layout.device).synchronize()
        for name, piece in pieces.items():
            shards[name].weight.copy_(piece)
        if publish:
            layout.publish()
        else:
            layout.unpublished = True

    def _track(self) -> None:
        """Give each trained parameter that has no average one that starts at its weight."""
        layout = self._trainer.layout
        shards = layout.shards()
        for name in layout.assigned:
            if name not in self._average and layout.parameters[name].requires_grad:
                self._average[name] = _widened(shards[name].weight)
        layout.follow(self._average)
        self._weights = [shards[name].live for name in self._average]
        self._version = layout.version

    def _find_statistics(self) -> None:
        """Find the running statistics, under the names that the model's state dict has."""
        entries = self._trainer.layout.state_entries()
        names = {id(value): name for name, value in entries.items()}
        self._slots = {
            names[id(buffer)]: (module, key)
            for module in self._trainer.model.modules()
            if getattr(module, "track_running_stats", False)
            for key, buffer in module.named_buffers(recurse=False)
            if id(buffer) in names and buffer.is_floating_point() and not is_lazy(buffer)
        }

    def _track_statistics(self) -> None:
        self._statistics_version = self._trainer.layout.version
        self._find_statistics()
        for name, statistic in self._live().items():
            self._statistics.setdefault(name, _widened(statistic))

    def _live(self) -> dict[str, Tensor]:
        return {name: getattr(module, key) for name, (module, key) in self._slots.items()}

    def _move(self, fraction: float) -> None:
        if self._version != self._trainer.layout.version:
            self._track()
        if self._statistics_version != self._trainer.layout.version:
            self._track_statistics()
        self._trainer.layout.adopt_edits()
        self._count += 1
        live = self._live()
        averages = [*self._average.values(), *(self._statistics[name] for name in live)]
        with torch.no_grad():
            weights = [
                w if w.dtype == a.dtype else w.to(a.dtype)
                for w, a in zip([*self._weights, *live.values()], averages, strict=True)
            ]
            if averages:
                foreach_lerp_(averages, weights, fraction)


class EMA(_Average):
    """An exponential moving average, from the initial weights, updated once per applied step."""

    _includes_start = True

    def __init__(self, decay: float = 0.999) -> None:
        if not isinstance(decay, Real) or not 0 <= float(decay) < 1:
            raise ConfigError(
                f"EMA's decay is {decay!r}. Give a number from 0 up to 1, such as 0.999."
            )
        self.decay: float = float(decay)

    def __repr__(self) -> str:
        return f"EMA({self.decay:g})"

    def before_step(self) -> None:
        if self._statistics_version is None:
            self._track_statistics()

    def after_step(self, step: int) -> None:
        self._move(1 - self.decay)


class SWA(_Average):
    """Stochastic weight averaging: the mean over every `every`-th step, from `start` on."""

    def __init__(self, start: int, every: int = 1) -> None:
        require_count("SWA's start", start)
        require_count("SWA's every", every)
        self.start, self.every = start, every

    def __repr__(self) -> str:
        return f"SWA({self.start})"

    def after_step(self, step: int) -> None:
        if step >= self.start and (step - self.start) % self.every == 0:
            self._move(1 / (self._count + 1))

    def finish(
        self, data: Iterable[Any] | None = None, fn: Callable[[Any, Any], Any] | None = None
    ) -> None:
        """Make the average the model's weights, and take BatchNorm's statistics anew over `data`.

        `fn(model, batch)` runs the model, as in `predict`.
        """
        trainer = self._trainer
        norms = [
            m
            for m in trainer.model.modules()
            if isinstance(m, BatchNorm) and m.training and m.track_running_stats
        ]
        if norms and data is None:
            raise ConfigError(
                "The model has BatchNorm, whose statistics the average needs. Pass data."
            )
        self._put(self._average, self._statistics)
        if norms and data is not None:
            # The pass is an evaluation, after which the earlier statistics must not come back.
            self._in_place = True
            try:
                _renew_statistics(trainer, norms, data, fn or plain_call(trainer.model))
            finally:
                self._in_place = False
            self._statistics = {name: _widened(each) for name, each in self._live().items()}


def _widened(tensor: Tensor) -> Tensor:
    """A copy to average in. In 16 bits, a small step would round to nothing."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _renew_statistics(
    trainer: Trainer, norms: list[Any], data: Iterable[Any], fn: Callable[[Any, Any], Any]
) -> None:
    def run(model: Any, batch: Any) -> None:
        for norm in norms:
            norm.train(not trainer.world.filling)
        fn(model, batch)

    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    try:
        trainer.predict(data, run)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
    for norm in norms:
        total = trainer.mesh.reduce(norm.num_batches_tracked)
        for statistic in (norm.running_mean, norm.running_var):
            statistic.copy_(
                trainer.mesh.reduce(statistic * norm.num_batches_tracked) / total.clamp(min=1)
            )
        norm.num_batches_tracked.copy_(total // trainer.mesh.model_size)
