"""The trainer's public face."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain import signals
from evtrain.bus import Bus, Point, Signal, Stage, Verbs
from evtrain.bus.subscription import pack_names
from evtrain.concerns import ModelParallel, Sharding
from evtrain.distributed.mesh import Mesh
from evtrain.distributed.world import world
from evtrain.errors import ConfigError, Terminated, check_function, printable
from evtrain.events import LossFunction
from evtrain.loop.checks import (
    check_model,
    check_optimizers,
    check_shardable,
    check_window,
    per_rank_count,
    require_optimizers,
)
from evtrain.loop.evaluation import plain_call
from evtrain.loop.exporting import export
from evtrain.loop.history import History
from evtrain.loop.job import State, event_fields
from evtrain.loop.phases import Paced, all_losses, form_phases
from evtrain.loop.preparing import prepare
from evtrain.loop.schedules import Schedules
from evtrain.loop.sweep import RateSweep
from evtrain.loop.training import announce_error
from evtrain.loop.verdict import agreed_veto, explain_order
from evtrain.loop.weighing import Weigher, Weight
from evtrain.parallel.layout import Layout
from evtrain.parallel.state_dicts import full_state_dict
from evtrain.trainer.packs import (
    DEFAULT_PACKS,
    Pack,
    choose,
    declarations_of,
    with_trace_from_environment,
)
from evtrain.trainer.parts import Parts

T = TypeVar("T")
Optimizers = Optimizer | Sequence[Optimizer]


class Trainer(Verbs):
    """Trains a plain `nn.Module`, on one process or many.

    A window is all the micro-batches whose gradients go into one optimizer update.

    Args:
        model: The module. It is moved, cast and sharded in place, when first used.
        loss: `loss(model, batch)` returns a scalar, or a mapping with `"loss"` whose other
            scalars are logged.
        optimizer: A torch optimizer, or a list of them that step together. With `loss` and
            `optimizer` as mappings, each key is a phase, and they run in turn on every window.
        scheduler: One or a list, stepped per update. See `per_epoch` and `on_metric`. A function
            `scheduler(optimizer, steps)` is called when `fit` knows the number of updates.
        packs: Packs, their names, and functions or modules with marked handlers.
        without: Names from `DEFAULT_PACKS` to leave out.
        accumulate: Micro-batches in a window, on each rank. By default one.
        window: In place of `accumulate`, the micro-batches in a window over all ranks, so that the
            same script trains alike on any number of them.
        weight: What the loss is a mean over: "rows", "tokens", or as many items as `weight(batch)`
            gives. By default the trainer finds that out in the first steps.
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
        window: int | None = None,
        weight: Weight = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(Bus(signals.ALL))
        check_model(model)
        check_window(accumulate, window)
        self._window = window
        self.phases = form_phases(loss, optimizer)
        self.model, self.loss, self.accumulate = model, all_losses(self.phases), accumulate
        weigher = Weigher(weight)
        self.weight: Callable[[Any], float] = lambda batch: weigher.weigh(batch)
        listed = [each for phase in self.phases for each in phase.optimizers]
        require_optimizers(listed)
        # With one phase it is the same list, to which a pack may add the optimizer that it builds.
        self.optimizers = (
            self.phases[0].optimizers if len(self.phases) == 1 else [*dict.fromkeys(listed)]
        )
        self.schedules = Schedules(scheduler, self.optimizers, self.phases)
        self.state = State()
        self.world = world()
        self.device = self.world.resolve_device(device)
        self.declarations: dict[type, object] = {}
        self.mesh = Mesh(self.world)
        self.prepared = False
        self._calls = 0  # how many public calls are running, one inside another
        self._collected: list[tuple[str, Any]] | None = None
        self._parts = Parts(self, weigher)
        for stage, handler in self._parts.default_handlers().items():
            self.bus.attach("default", stage, {}, handler)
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
        check_optimizers(model, [phase.optimizers for phase in self.phases])

    def fit(
        self,
        train: Iterable[Any],
        val: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        val_every: int | None = None,
    ) -> History:
        """Train until a limit is met, or `stop` is called. With no limit, one more epoch.

        Limits are totals over all calls, and a call with the same data goes on where the last
        one ended. It validates after each epoch, or every `val_every` steps. It returns the metrics
        of the whole run so far.
        """
        if self._guarded(self._parts.fit, train, val, epochs, steps, val_every):
            raise Terminated
        return self._parts.reporter.recorder.history()

    def find_lr(
        self,
        data: Iterable[Any],
        low: float = 1e-7,
        high: float = 10.0,
        steps: int = 100,
        *,
        scratch: Any = None,
    ) -> RateSweep:
        """Train while the rate rises from `low` to `high`, then put the trainer back as it was.

        It ends early if the loss diverges. The trainer is restored from a checkpoint in the
        system's temporary folder, or in the folder `scratch`, which all ranks must reach.
        """
        return self._guarded(self._parts.sweep, data, low, high, steps, scratch)

    def train_step(self, batches: Iterable[Any]) -> Mapping[str, float]:
        """Train on one window, a list of this rank's micro-batches, and return its metrics."""
        return self._guarded(self._parts.training.train_step, batches)

    def evaluate(
        self, data: Iterable[Any], fn: LossFunction | None = None, *, weight: Weight = None
    ) -> dict[str, float]:
        """Return the weighted mean of each metric over the data, on all ranks.

        If given, `fn(model, batch)` replaces the loss function, and `weight` the trainer's weight.
        """
        evaluation = self._parts.evaluation
        if fn is not None:
            check_function("fn", fn, "model", "batch")
        feed = evaluation.feed(data)
        return self._guarded(evaluation.evaluate, feed, fn or self.loss, False, weight)[0]

    def predict(self, data: Iterable[Any], fn: LossFunction | None = None) -> list[Any]:
        """Return the output for each batch, in the data's order, on the CPU of every rank."""
        evaluation = self._parts.evaluation
        if fn is not None:
            check_function("fn", fn, "model", "batch")
        feed = evaluation.feed(data)
        return self._guarded(evaluation.predict, feed, fn or plain_call(self.model))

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
        self._require_between_windows("save()")
        return self._parts.persistence.save(path, wait, metrics or {}, then)

    def wait_for_save(self) -> None:
        """Wait for a background save, and raise if it failed."""
        self._parts.writer.wait()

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
            restart_data: If the stored position cannot be found in this run's data, begin the epoch
                again. Otherwise that is an error.
        """
        self._require_between_windows("load()")
        self._parts.persistence.load(path, weights_only, keep_schedule, restart_data)

    def export(
        self,
        path: Any,
        *companions: Any,
        merge: bool = False,
        trained: bool = False,
        module: str = "",
    ) -> None:
        """Write the model in its own library's format, or as safetensors. Call it on all ranks.

        Args:
            path: A folder or URL. A name that ends in .safetensors gets the bare state dict.
            companions: Anything with `save_pretrained`, such as a tokenizer.
            merge: For a model with peft adapters, write the merged model and not the adapter.
            trained: Write the trained weights, even if the run keeps an average.
            module: The name of a submodule, to write it alone as if it were the model.
        """
        self._require_between_windows("export()")
        parts = self._parts
        export(self, parts.modes, parts.changes, path, companions, merge, trained, module)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number for `on_metrics`. A tensor stays on its device until then."""
        if self._collected is None:
            self._parts.reporter.meter.log(name, value)
        else:
            self._collected.append((name, value))

    @contextmanager
    def collecting_logs(self) -> Iterator[list[tuple[str, Any]]]:
        """Inside this block, `log` appends its name and value to the list, and records nothing.

        It is for packs that run the loss function themselves.
        """
        outside, self._collected = self._collected, []
        try:
            yield self._collected
        finally:
            self._collected = outside

    def freeze(self, *patterns: str) -> None:
        """Stop training the parameters or modules that match these globs, or all of them.

        From a handler, this and `unfreeze` and `set_lr` take effect at the next window.
        """
        self._parts.changes.freeze(patterns)

    def unfreeze(self, *patterns: str) -> None:
        """Train the parameters that match these globs again, or all that `freeze` has frozen."""
        self._parts.changes.unfreeze(patterns)

    def set_lr(self, value: float, phase: str | None = None) -> None:
        """Set the first group's learning rate. Other groups and the schedule scale with it."""
        self._parts.changes.set_lr(value, phase)

    def stop(self) -> None:
        """End the running `fit` after this window, on every rank."""
        self._parts.interrupts.stop_requested = True

    def explain(self) -> str:
        """Describe what will run: each signal and stage with its handlers, in order."""
        processes = f"{self.world.size} process{'es' * (self.world.size > 1)}"
        heading = [
            f"{processes} on {self.device.type}, accumulate={self.accumulate}",
            f"packs: {', '.join(map(repr, self.packs)) or 'none'}",
            f"update: {explain_order(self, self._parts.step.norm_reader)}",
        ]
        heading += [
            f"{pack!r}: {printable(line)}" for pack in self.packs for line in pack.explain()
        ]
        return "\n".join([*heading, *self.bus.plan.describe()])

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the whole weights on the CPU, under the model's own names, on every rank."""
        layout = self.layout
        if layout.sharded:
            self.world.distinct("full_state_dict()", None)
        layout.catch_up()
        return full_state_dict(layout)

    @property
    def layout(self) -> Layout:
        """This rank's view of the parameters. Its first use prepares the model, on all ranks."""
        if not self.prepared:
            self._layout, self.prepared = prepare(self), True
            self._parts.changes.note_start(self._layout)
        return self._layout

    def use(self, *packs: Any) -> None:
        """Add packs, as a pack may in its `setup`. It must come before the trainer's first use."""
        if self.prepared:
            raise ConfigError("The trainer has been used already. Give the pack in packs=.")
        self._install(choose(packs, DEFAULT_PACKS))

    def declared(self, kind: type[T]) -> T | None:
        """Return what a pack has declared of this kind, or None. See `evtrain.concerns`."""
        return cast(T | None, self.declarations.get(kind))

    def claim(self, kind: type[T], pack: Pack) -> T | None:
        """Turn off the handlers marked `concern=kind`, as `pack` does their job from now on.

        Returns what was declared of that kind.
        """
        self.bus.claim(kind, repr(pack))
        return self.declared(kind)

    def declare(self, *points: Point[Any]) -> None:
        """Add your own signals and stages, so that handlers can name them."""
        self.bus.declare(*points)

    def emit(self, signal: Signal[Any] | str, **fields: Any) -> str | None:
        """Run a signal's handlers, and return any veto's reason. A vetoable one needs all ranks."""
        point = self.bus.resolve(signal)
        if not isinstance(point, Signal):
            raise ConfigError(f"{point.name} is a stage. Call run() for it.")
        event, plan = point.event(**event_fields(self), **fields), self.bus.plan
        plan.emit[point](event)
        return agreed_veto(self.world, plan.judge[point](event)) if point.vetoable else None

    def run(self, stage: Stage[Any] | str, **fields: Any) -> Any:
        """Run a stage with its wrappers, and return its result."""
        point = self.bus.resolve(stage)
        if not isinstance(point, Stage):
            raise ConfigError(f"{point.name} is a signal. Call emit() for it.")
        return self.bus.plan.run[point](point.event(**event_fields(self), **fields))

    def _install(self, given: list[Pack]) -> None:
        bus = self.bus
        bus.known_names.update(*map(pack_names, given))
        packs = [pack for pack in given if pack not in self.packs and pack.applies(self)]
        self.declarations |= declarations_of(packs, self._declarers)
        bus.declare(*(point for pack in packs for point in pack.signals))
        if (divided := self.declared(ModelParallel)) is not None:
            self.mesh = Mesh(self.world, divided.size, divided.divide)
        if self._window is not None:
            self.accumulate = per_rank_count(self._window, self.mesh.data_size)
        self.packs += packs
        for pack in packs:
            for handler, (verb, point, options) in pack.handlers():
                bus.attach(verb, bus.resolve(point), options, handler, pack)
        for pack in packs:
            pack.setup(self)

    def _require_between_windows(self, purpose: str) -> None:
        if self._parts.step.under_way or self._parts.evaluation.running:
            raise ConfigError(
                f"{purpose} was called inside a window or an evaluation, where the trainer is "
                "between two states. Call it from post_step, between_steps or on_epoch_end."
            )

    def _guarded(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run a public call. On an error, only the outermost call emits `on_exception`."""
        self._calls += 1
        outside, self.world.model_size = self.world.model_size, self.mesh.model_size
        try:
            return work(*arguments)
        except BaseException as error:
            if self._calls == 1:
                if isinstance(error, Exception):
                    self.world.report_failure(error)
                announce_error(self, self._parts.writer, error)
            raise
        finally:
            self._calls -= 1
            self.world.model_size = outside
