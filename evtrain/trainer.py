"""The trainer's public face."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain import ranks, signals
from evtrain.bus import Bus, Point, Signal, Stage, Verbs
from evtrain.bus.subscription import pack_names
from evtrain.checks import (
    check_function,
    check_model,
    check_optimizers,
    check_shardable,
    micro_batches,
)
from evtrain.concerns import Resumable, Sharding
from evtrain.data.batches import default_weight
from evtrain.errors import ConfigError, Terminated, require_count
from evtrain.evaluation import plain_call
from evtrain.events import LossFunction
from evtrain.fit import Fit
from evtrain.layout import Layout
from evtrain.metrics import LazyMeans, means
from evtrain.packs import DEFAULT_PACKS, Pack, choose
from evtrain.phases import Paced, all_losses, form_phases
from evtrain.runtime import Runtime
from evtrain.schedules import Schedules
from evtrain.trace import with_trace_from_environment

T = TypeVar("T")
Optimizers = Optimizer | Sequence[Optimizer]


@dataclass(slots=True)
class State:
    """The counters: windows finished, updates applied, and epochs finished.

    `micro_steps` counts the batches in those windows, and `items` their weights, over all ranks.
    With phases, `updates` is the sum of `phase_updates`.
    """

    step: int = 0
    updates: int = 0
    epoch: int = 0
    phase_updates: dict[str, int] = field(default_factory=dict)
    micro_steps: int = 0
    items: float = 0
    epoch_began: int = 0  # the step at which this epoch began
    validated: int = 0  # the step after which `fit` last validated

    @property
    def moment(self) -> tuple[int, int]:
        return self.step, self.epoch


class Trainer(Verbs):
    """Trains a plain `nn.Module`, on one process or many.

    Args:
        model: The module. It is moved, cast and sharded in place, when first used.
        loss: `loss(model, batch)` returns a scalar, or a mapping with `"loss"` whose other
            scalars are logged.
        optimizer: A torch optimizer, or a list of them that step together. With `loss` and
            `optimizer` as mappings, each key is a phase, and they run in turn on every window.
        scheduler: One or a list, stepped per update. See `per_epoch` and `on_metric`.
        packs: Packs, their names, and functions or modules with marked handlers.
        without: Names from `DEFAULT_PACKS` to leave out.
        accumulate: Micro-batches in a window, on each rank.
        weight: `weight(batch)` says how many items the loss is a mean over.
        device: By default this rank's accelerator, else the CPU.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | Mapping[str, LossFunction | Paced],
        optimizer: Optimizers | Mapping[str, Optimizers] | None,
        *,
        scheduler: Any = None,
        packs: Any = (),
        without: str | Iterable[str] = (),
        accumulate: int = 1,
        weight: Callable[[Any], float] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(Bus(signals.ALL))
        check_model(model)
        require_count("accumulate", accumulate)
        self.phases = form_phases(loss, optimizer)
        self.model, self.loss, self.accumulate = model, all_losses(self.phases), accumulate
        self.weight = default_weight if weight is None else weight
        check_function("weight", self.weight, "batch")
        listed = [each for phase in self.phases for each in phase.optimizers]
        # With one phase it is the same list, to which a pack may add the optimizer that it builds.
        self.optimizers = (
            self.phases[0].optimizers if len(self.phases) == 1 else [*dict.fromkeys(listed)]
        )
        self.schedules = Schedules(scheduler, self.optimizers)
        self.state = State()
        self.world = ranks.world()
        self.device = self.world.resolve_device(device)
        self.declarations: dict[type, object] = {}
        self._runtime = Runtime(self)
        self.packs: list[Pack] = []
        self._declarers: dict[type, Pack] = {}
        self.bus.known_names.update(DEFAULT_PACKS)
        self._install(with_trace_from_environment(choose(packs, without)))
        if self.world.size > 1 and Sharding not in self.declarations:
            raise ConfigError(
                f"The job has {self.world.size} ranks, and no pack that keeps their weights equal. "
                'Take "ddp" out of without=, or add DDP() or another sharding pack.'
            )
        if Sharding in self.declarations:
            self.world.require_own(self.device)
            check_shardable(model)
        check_optimizers(model, self.phases)

    def fit(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        val_every: int | None = None,
    ) -> None:
        """Train until a limit is met, or `stop` is called. With no limit, one more epoch.

        Limits are totals over all calls, and a call with the same data goes on where the last
        one ended. It validates after each epoch, or every `val_every` steps.
        """
        if self._runtime.guarded(self._fit, train, val, epochs, steps, val_every):
            raise Terminated

    def train_step(self, batches: Iterable[Any]) -> Mapping[str, float]:
        """Train on one window, a list of this rank's micro-batches, and return its metrics."""
        return self._runtime.guarded(self._train_step, batches)

    def evaluate(self, data: Iterable[Any], fn: LossFunction | None = None) -> dict[str, float]:
        """Weighted means by name, over all ranks. `fn(model, batch)` stands in for the loss."""
        evaluation = self._runtime.evaluation
        if fn is not None:
            check_function("fn", fn, "model", "batch")
        feed = evaluation.feed(data)
        return self._runtime.guarded(evaluation.evaluate, feed, fn or self.loss, False)[0]

    def predict(self, data: Iterable[Any], fn: LossFunction | None = None) -> list[Any]:
        """The model's output for each batch, in the data's order, on the CPU of every rank."""
        evaluation = self._runtime.evaluation
        if fn is not None:
            check_function("fn", fn, "model", "batch")
        feed = evaluation.feed(data)
        return self._runtime.guarded(evaluation.predict, feed, fn or plain_call(self.model))

    def save(
        self,
        path: Any,
        *,
        wait: bool = True,
        metrics: Mapping[str, float] | None = None,
        then: Callable[[], None] | None = None,
    ) -> bool:
        """Write a checkpoint to a folder or URL, on all ranks. Returns False if it was vetoed.

        It is durable on return, unless `wait` is false: it is then written in the background from
        a snapshot. `metrics` go in its manifest, and `then` runs on rank 0 once it is whole.
        """
        return self._runtime.checkpoints.save(path, wait, metrics or {}, then)

    def wait_for_save(self) -> None:
        """Wait for a background save, and raise if it failed."""
        self._runtime.checkpoints.wait()

    def load(
        self,
        path: Any,
        *,
        weights_only: bool = False,
        keep_schedule: bool = False,
        restart_data: bool = False,
    ) -> None:
        """Go on from a checkpoint, or from the newest in a run's folder, on all ranks.

        Args:
            path: A folder or URL, written under any backend and by any number of ranks.
            weights_only: Take the parameters and buffers, and nothing else.
            keep_schedule: Keep this run's learning rates, other group settings and schedulers.
            restart_data: If the stored place cannot be found in this run's data, begin the epoch
                again. Otherwise that is an error.
        """
        self._runtime.checkpoints.load(path, weights_only, keep_schedule, restart_data)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number for `on_metrics`. A tensor stays on its device until then."""
        self._runtime.reporter.meter.log(name, value)

    def freeze(self, *patterns: str) -> None:
        """Stop training the parameters or modules that match these globs, or all of them.

        From a handler, this and `unfreeze` and `set_lr` take effect at the next window.
        """
        self._runtime.changes.freeze(patterns)

    def unfreeze(self, *patterns: str) -> None:
        """Train what matches these globs again. With none, only what `freeze` has frozen."""
        self._runtime.changes.unfreeze(patterns)

    def set_lr(self, value: float, phase: str | None = None) -> None:
        """Set the first group's learning rate. Other groups and the schedule scale with it."""
        self._runtime.changes.set_lr(value, phase)

    def stop(self) -> None:
        """End the running `fit` after this window, on every rank."""
        self._runtime.stop_requested = True

    def explain(self) -> str:
        """The plan that runs: each signal and stage with its handlers, in order."""
        processes = f"{self.world.size} process{'es' * (self.world.size > 1)}"
        heading = [
            f"{processes} on {self.device.type}, accumulate={self.accumulate}",
            f"packs: {', '.join(map(repr, self.packs)) or 'none'}",
        ]
        return "\n".join([*heading, *self.bus.plan.describe()])

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the whole weights on the CPU, under the model's own names, on every rank."""
        layout = self.layout
        if layout.sharded:
            self.world.exchange("full_state_dict()", None)
        self._runtime.reconcile_weights()
        return layout.full_state_dict()

    @property
    def layout(self) -> Layout:
        """Where the parameters live. The first use runs the `prepare` stage, on all ranks."""
        self._runtime.prepare()
        return self._runtime.layout

    def use(self, *packs: Any) -> None:
        """Add packs, as a pack may in its `setup`. It must come before the trainer's first use."""
        if self._runtime.prepared:
            raise ConfigError("The trainer has been used already. Give the pack in packs=.")
        self._install(choose(packs, DEFAULT_PACKS))

    def declared(self, kind: type[T]) -> T | None:
        """What a pack has declared of this kind. See `evtrain.concerns`."""
        return cast(T | None, self.declarations.get(kind))

    def claim(self, kind: type[T], pack: Pack) -> T | None:
        """Take a concern over: its generic handlers step aside. Returns the declaration."""
        self.bus.claim(kind, repr(pack))
        return self.declared(kind)

    def declare(self, *points: Point[Any]) -> None:
        """Add your own signals and stages, so that handlers can name them."""
        self.bus.declare(*points)

    def emit(self, signal: Signal[Any] | str, **fields: Any) -> str | None:
        """Announce a signal. A vetoable one needs all ranks, and returns any reason given."""
        point = self.bus.resolve(signal)
        if not isinstance(point, Signal):
            raise ConfigError(f"{point.name} is a stage. Call run() for it.")
        event, plan = point.event(self, *self.state.moment, **fields), self.bus.plan
        plan.emit[point](event)
        return self._runtime.agreed_veto(plan.judge[point](event)) if point.vetoable else None

    def run(self, stage: Stage[Any] | str, **fields: Any) -> Any:
        """Run a stage with its wrappers, and return its result."""
        point = self.bus.resolve(stage)
        if not isinstance(point, Stage):
            raise ConfigError(f"{point.name} is a signal. Call emit() for it.")
        return self.bus.plan.run[point](point.event(self, *self.state.moment, **fields))

    def _install(self, given: list[Pack]) -> None:
        bus = self.bus
        bus.known_names.update(*map(pack_names, given))
        packs = [pack for pack in given if pack not in self.packs and pack.applies(self)]
        for pack in packs:
            bus.declare(*pack.signals)
            for declaration in pack.declarations():
                kind = type(declaration)
                if self._declarers.setdefault(kind, pack) is not pack and kind is not Resumable:
                    raise ConfigError(
                        f"{self._declarers[kind]!r} and {pack!r} both declare {kind.__name__}. "
                        "Keep one."
                    )
                self.declarations[kind] = declaration
        self.packs += packs
        for pack in packs:
            for handler, (verb, point, options) in pack.handlers():
                bus.attach(verb, bus.resolve(point), options, handler, pack)
        for pack in packs:
            pack.setup(self)

    def _fit(self, *arguments: Any) -> bool:
        runtime = self._runtime
        runtime.require_idle()
        fit = Fit(runtime, *arguments)
        runtime.enter_training()
        runtime.stop_requested, runtime.fitting = False, True
        try:
            with runtime.interrupts.caught():
                fit.run()
        except BaseException as error:
            if runtime.feed is not None:
                runtime.feed.interrupt(error)
            raise
        finally:
            runtime.training = runtime.fitting = False
        return fit.terminated

    def _train_step(self, batches: Iterable[Any]) -> Mapping[str, float]:
        runtime, world = self._runtime, self.world
        batches = micro_batches(batches)
        runtime.require_idle()
        runtime.enter_training()
        try:
            if not runtime.has_trained:
                runtime.emit_turn(signals.pre_train, in_fit=False)
            runtime.set_optimizer_mode(True)
            window = runtime.training_window("train_step()", batches)
            if not window.fetched:
                raise ConfigError("train_step was given no batch. Pass a list of at least one.")
            logged = runtime.step(window, lambda: None)
            runtime.emit_turn(signals.between_steps, in_fit=False)
        finally:
            runtime.training = False
        return LazyMeans(logged) if world.size == 1 else means(logged, world)
