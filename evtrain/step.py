"""One training step, from a window of batches to an update."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from evtrain import needs, signals
from evtrain.buffers import Snapshot, buffer_slots, share_buffers
from evtrain.bus import Plan
from evtrain.checks import check_loss, needs_closure
from evtrain.events import BackwardEvent, BatchEvent, StepEvent, UpdateEvent
from evtrain.gradients import Gradients
from evtrain.metrics import Meter, Samples, means
from evtrain.window import Window, as_filler

if TYPE_CHECKING:
    from evtrain.runtime import Runtime

ZERO_WEIGHT = "the window's total weight is zero"


class Step:
    """The loop's inner part. Its public methods are the default handlers of their stages."""

    window: Window
    _plan: Plan
    _filler_plan: Plan

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._trainer = runtime.trainer
        self._state = runtime.trainer.state
        self._world = runtime.trainer.world
        self._veto: str | None = None
        self._slots: list[Any] = []
        self._undoable = False
        self._judging = True
        self.under_way = False

    def __call__(
        self, window: Window, own: needs.Needs, use_up: Callable[[], None]
    ) -> dict[str, Samples]:
        """Run a window, and return what was logged in it. `use_up` moves the data past it."""
        state, reporter, plan = self._state, self._runtime.reporter, own.plan
        self.window, self._plan, self._filler_plan = window, plan, own.filler_plan
        self._logged_before: dict[str, Samples] | None = None
        logged, updates = reporter.meter.samples, state.updates
        event = StepEvent(
            self._trainer, state.step, state.epoch, window.batches, window.weight, logged
        )
        self.under_way = True
        try:
            plan.emit[signals.pre_step](event)
            event.reason = self._agreed(plan.judge[signals.pre_step](event), needs.STEP_VERDICT)
            if not event.reason and not window.weight:
                event.reason = ZERO_WEIGHT
            if not event.reason:
                plan.run[signals.step](event)
            if event.reason:
                self._undo()
                plan.emit[signals.on_skip](event)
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
        trainer, plan = self._trainer, self._plan
        update = self._begin(event)
        event.reason = self._accumulate(update) or self._judge(update)
        if event.reason:
            return
        self._clip(update)
        self._runtime.interrupts.holding = True
        for update.optimizer in trainer.optimizers:
            plan.run[signals.optimizer_step](update)
        for scheduler in trainer.schedules.per_update:
            scheduler.step()
        self._state.updates += 1
        if self._slots and self._world.size > 1:
            share_buffers(self._slots, self._world, self.window.leader)
        plan.emit[signals.post_optimizer_step](update)

    def forward_and_backward(self, event: BatchEvent) -> None:
        """One micro-batch."""
        plan = self._filler_plan if event.filler else self._plan
        plan.run[signals.forward](event)
        plan.emit[signals.pre_backward](event)
        loss = check_loss(event.loss, event.output)
        self._runtime.reporter.meter.log_output(event.output)
        if self._judging and (veto := plan.judge[signals.pre_backward](event)):
            self._veto, plan = veto, self._filler_plan
            # Other ranks go on until the window's end, and wait for this one's backward pass.
            if self._world.size == 1:
                return
        # Backends average over the ranks, so each rank's share counts that many times.
        scale = event.share * self._world.size * event.loss_scale
        plan.run[signals.backward](
            BackwardEvent(
                event.trainer,
                event.step,
                event.epoch,
                loss if scale == 1 else loss * scale,
                event.batch,
                event.last,
                event.filler,
                event.retain_graph,
                event.create_graph,
            )
        )
        plan.emit[signals.post_backward](event)

    def step_optimizer(self, event: UpdateEvent) -> None:
        if not needs_closure(event.optimizer):
            event.optimizer.step()
            return
        # The optimizer's first evaluation is the one that the window has just had.
        first = [self._window_loss(self._runtime.reporter.meter.samples)]
        event.optimizer.step(lambda: first.pop() if first else event.closure())  # type: ignore[arg-type,return-value]

    def track_buffers(self) -> None:
        self._slots = buffer_slots(self._trainer.model)
        self._before_window = Snapshot(self._slots)
        self._before_filler = Snapshot(self._slots)

    def _begin(self, event: StepEvent) -> UpdateEvent:
        trainer, layout = self._trainer, self._runtime.layout
        self._forget_earlier_attempt()
        if layout.outdated():
            layout.refresh()
            self.track_buffers()
        layout.drop_gradients()
        if self._slots and self.window.needs & needs.UNDO:
            self._before_window.take()
            self._undoable = True
        gradients = Gradients(trainer, layout, self._plan)
        return UpdateEvent(
            trainer, event.step, event.epoch, gradients, trainer.optimizers[0], self._evaluate_again
        )

    def _forget_earlier_attempt(self) -> None:
        """A wrapper may call the stage again after an error."""
        meter = self._runtime.reporter.meter
        if self._logged_before is None:
            self._logged_before = {name: list(each) for name, each in meter.samples.items()}
            return
        meter.samples.clear()
        meter.samples.update({name: list(each) for name, each in self._logged_before.items()})
        self._undo()

    def _accumulate(self, update: UpdateEvent, judging: bool = True) -> str | None:
        window, meter = self.window, self._runtime.reporter.meter
        batches, real = [*window.batches, *window.fillers], len(window.weights)
        self._veto, self._judging = None, judging
        for index, batch in enumerate(self._runtime.transfer(batches)):
            filler = index >= real or self._veto is not None
            meter.weight = weight = 0.0 if filler else window.weights[index]
            event = BatchEvent(
                update.trainer,
                update.step,
                update.epoch,
                batch,
                update.trainer.loss,
                weight,
                weight / window.weight,
                index,
                index == len(batches) - 1,
                filler,
            )
            if not filler:
                self._plan.run[signals.micro_batch](event)
            elif self._world.size > 1:
                self._run_filler(event)
        meter.weight = 1.0
        if reason := self._agreed(self._veto, needs.BATCH_VERDICT):
            return reason
        self._plan.run[signals.finish_gradients](update)
        return None

    def _run_filler(self, event: BatchEvent) -> None:
        self._before_filler.take()
        with as_filler(self._trainer):
            self._filler_plan.run[signals.micro_batch](event)
        self._before_filler.restore()

    def _judge(self, update: UpdateEvent) -> str | None:
        gradients, needed = update.gradients, self.window.needs
        if needed & needs.EDITS:
            gradients.allow_edits()
        self._plan.emit[signals.pre_optimizer_step](update)
        if needed & needs.EDITS:
            gradients.end_edits()
            gradients.forget_norm()
        if needed & needs.NORM:
            gradients.norm()
        reason = self._plan.judge[signals.pre_optimizer_step](update)
        self._log_norm(gradients)
        return self._agreed(reason, needs.UPDATE_VERDICT)

    def _clip(self, update: UpdateEvent) -> None:
        gradients = update.gradients
        if self.window.needs & needs.CLIP_EDITS:
            gradients.allow_edits()
        self._plan.run[signals.clip](update)
        gradients.end_edits()
        self._log_norm(gradients)

    def _log_norm(self, gradients: Gradients) -> None:
        if gradients.known_norm is not None:
            self._runtime.reporter.meter.samples["grad_norm"] = [(gradients.known_norm, 1.0)]

    def _agreed(self, reason: str | None, need: int) -> str | None:
        """A veto on one rank is a veto on all."""
        if self.window.needs & need:
            return self._runtime.agreed_veto(reason)
        return reason

    def _evaluate_again(self) -> Tensor:
        trainer, reporter, layout = self._trainer, self._runtime.reporter, self._runtime.layout
        state, gradients = self._state, Gradients(trainer, layout, self._plan)
        update = UpdateEvent(
            trainer, state.step, state.epoch, gradients, trainer.optimizers[0], self._evaluate_again
        )
        first, reporter.meter = reporter.meter, Meter()
        try:
            layout.drop_gradients()
            with torch.enable_grad():
                self._accumulate(update, judging=False)
            self._clip(update)
            return self._window_loss(reporter.meter.samples)
        finally:
            reporter.meter = first

    def _window_loss(self, samples: Mapping[str, Samples]) -> Tensor:
        own = {"loss": samples["loss"]} if "loss" in samples else {}
        return torch.tensor(means(own, self._world)["loss"], dtype=torch.float64)

    def _undo(self) -> None:
        self._runtime.layout.drop_gradients()
        if self._undoable:
            self._undoable = False
            self._before_window.restore()

    def _count(self, use_up: Callable[[], None]) -> None:
        self._runtime.interrupts.holding = True
        self._undoable = self.under_way = False
        self._state.step += 1
        self._state.micro_steps += self.window.fetched
        self._state.items += self.window.weight
        use_up()

    def _abandon(self) -> None:
        self._runtime.interrupts.holding = self.under_way = False
        self._runtime.reporter.meter = Meter()
        self._undo()
