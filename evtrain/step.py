"""One training step, from a window of batches to an update."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from evtrain import needs, signals
from evtrain.accumulation import Accumulation
from evtrain.bus import Plan
from evtrain.checks import needs_closure
from evtrain.events import StepEvent, UpdateEvent
from evtrain.gradients import Gradients
from evtrain.metrics import Meter, Samples
from evtrain.phases import Phase
from evtrain.window import Window

if TYPE_CHECKING:
    from evtrain.runtime import Runtime

ZERO_WEIGHT = "the window's total weight is zero"


class Step:
    """The loop's inner part. `train` and `step_optimizer` are their stages' default handlers."""

    window: Window
    phase: Phase
    plan: Plan
    own_needs: needs.Needs

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._trainer = runtime.trainer
        self._state = runtime.trainer.state
        self.accumulation = Accumulation(runtime, self)
        self.under_way = False

    def __call__(self, window: Window, use_up: Callable[[], None]) -> dict[str, Samples]:
        """Run a window, and return what was logged in it. `use_up` moves the data past it."""
        own = self._runtime.needs()
        state, reporter, plan = self._state, self._runtime.reporter, own.plan
        self.window, self.plan, self.own_needs = window, plan, own
        if window.needs & needs.CHANGES:
            self._runtime.changes.apply()
        logged, updates = reporter.meter.samples, state.updates
        event = StepEvent(
            self._trainer, state.step, state.epoch, window.batches, window.weight, logged
        )
        self.under_way = True
        try:
            plan.emit[signals.pre_step](event)
            event.reason = self.agreed(plan.judge[signals.pre_step](event), needs.STEP_VERDICT)
            if event.reason or not window.weight:
                event.reason = event.reason or ZERO_WEIGHT
                plan.emit[signals.on_skip](event)
            else:
                self._run_phases(event)
        except BaseException:
            # The window has either happened or not, so that another fit can follow.
            if state.updates > updates:
                self._count(use_up)
            self._abandon()
            raise
        self._count(use_up)
        self._runtime.interrupts.release()
        plan.emit[signals.post_step](event)
        reporter.take()
        if window.needs & needs.METRICS:
            reporter.after_window(logged, window.metrics_span)
        return logged

    def train(self, event: StepEvent) -> None:
        """Accumulate, judge, clip and update."""
        phase, state = self.phase, self._state
        self.accumulation.begin(event.pieces)
        update = self.new_update()
        event.reason = self.accumulation(update) or self._judge(update)
        if event.reason:
            self.accumulation.drop()
            return
        self.clip(update, late=len(phase.optimizers) == 1)
        self._apply(update)
        self._trainer.schedules.after_update(phase)
        state.updates += 1
        if phase.name is not None:
            state.phase_updates[phase.name] = state.phase_updates.get(phase.name, 0) + 1
        self.accumulation.keep()
        self.plan.emit[signals.post_optimizer_step](update)
        if self.window.needs & needs.LATE_WEIGHT_EDITS:
            self._runtime.layout.adopt_edits()

    def step_optimizer(self, event: UpdateEvent) -> None:
        event.gradients.divide()
        if not needs_closure(event.optimizer):
            event.optimizer.step()
            return
        # The optimizer's first evaluation is the one that the window has just had.
        first = [self.accumulation.loss()]
        event.optimizer.step(lambda: first.pop() if first else event.closure())  # type: ignore[arg-type,return-value]

    def new_update(self) -> UpdateEvent:
        trainer, state, phase = self._trainer, self._state, self.phase
        gradients = Gradients(trainer, self._runtime.layout, self.own_needs, phase.name)
        optimizers = phase.optimizers
        return UpdateEvent(
            trainer,
            state.step,
            state.epoch,
            gradients,
            optimizers[0],
            optimizers,
            self._again,
            phase.name,
        )

    def clip(self, update: UpdateEvent, late: bool = False) -> None:
        gradients = update.gradients
        if self.window.needs & needs.CLIP_EDITS:
            gradients.allow_edits()
        self.plan.run[signals.clip](update)
        gradients.end_edits()
        if not late:
            gradients.divide()
        self._log_norm(gradients)

    def agreed(self, reason: str | None, need: int) -> str | None:
        """A veto on one rank is a veto on all."""
        return self._runtime.agreed_veto(reason) if self.window.needs & need else reason

    def _run_phases(self, event: StepEvent) -> None:
        dropped = None
        for phase in self._trainer.phases:
            if (event.step + 1) % phase.every:
                continue
            self.phase, event.phase, event.reason = phase, phase.name, None
            self.accumulation.attempts = 0
            self.plan.run[signals.step](event)
            if event.reason:
                dropped = dropped or event.reason
                self.accumulation.undo()
                self.plan.emit[signals.on_skip](event)
        event.phase, event.reason = None, dropped

    def _judge(self, update: UpdateEvent) -> str | None:
        gradients, needed = update.gradients, self.window.needs
        if needed & needs.EDITS:
            gradients.allow_edits()
        self.plan.emit[signals.pre_optimizer_step](update)
        if needed & needs.EDITS:
            gradients.end_edits()
            gradients.forget_norm()
        if needed & needs.NORM:
            gradients.norm()
        reason = self.plan.judge[signals.pre_optimizer_step](update)
        self._log_norm(gradients)
        return self.agreed(reason, needs.UPDATE_VERDICT)

    def _apply(self, update: UpdateEvent) -> None:
        layout, needed = self._runtime.layout, self.window.needs
        if needed & needs.EARLY_WEIGHT_EDITS:
            layout.adopt_edits()
        if needed & needs.UPDATE_EDITS:
            layout.expose_gradients()
        self._runtime.interrupts.holding = True
        for update.optimizer in self.phase.optimizers:
            self.plan.run[signals.optimizer_step](update)
        update.gradients.divisor = None
        if needed & needs.UPDATE_EDITS:
            layout.collect_gradients()

    def _log_norm(self, gradients: Gradients) -> None:
        if gradients.known_norm is not None:
            samples = self._runtime.reporter.meter.samples
            samples[f"{self.phase.prefix}grad_norm"] = [(gradients.known_norm, 1.0)]

    def _again(self) -> Tensor:
        """What `event.closure` is. Nothing that it logs is kept."""
        reporter, update = self._runtime.reporter, self.new_update()
        first, reporter.meter = reporter.meter, Meter()
        try:
            self.accumulation.again(update)
            self.clip(update)
            return self.accumulation.loss()
        finally:
            reporter.meter = first

    def _count(self, use_up: Callable[[], None]) -> None:
        state, window = self._state, self.window
        self._runtime.interrupts.holding, self.under_way = True, False
        state.step += 1
        state.micro_steps += window.fetched
        state.items += window.weight
        use_up()

    def _abandon(self) -> None:
        self._runtime.interrupts.holding = self.under_way = False
        self._runtime.reporter.meter = Meter()
        self.accumulation.undo()
