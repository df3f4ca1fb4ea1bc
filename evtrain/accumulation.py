"""A window's micro-batches, from their forward passes to the sum of their gradients."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from evtrain import needs, signals
from evtrain.buffers import Slot, Snapshot, buffer_slots, share_buffers
from evtrain.checks import check_loss
from evtrain.events import BackwardEvent, BatchEvent, UpdateEvent
from evtrain.metrics import Samples, means
from evtrain.window import as_filler, in_pieces

if TYPE_CHECKING:
    from evtrain.runtime import Runtime
    from evtrain.step import Step


class Accumulation:
    """One phase's passes, which can be undone until its update is applied."""

    def __init__(self, runtime: "Runtime", step: "Step") -> None:
        self._runtime, self._step = runtime, step
        self._trainer, self._world = runtime.trainer, runtime.trainer.world
        self._slots: list[Slot] = []
        self._veto: str | None = None
        self._judging = True
        self._last_plan: object = None
        self._undoable = False
        self.attempts = 0

    def __call__(self, update: UpdateEvent, judging: bool = True) -> str | None:
        """Run the micro-batches. Returns the reason if one of them was vetoed."""
        step, meter, total = self._step, self._runtime.reporter.meter, self._step.window.weight
        weights, final = self._weights, len(self._batches) - 1
        self._veto, self._judging = None, judging
        for index, batch in enumerate(self._runtime.transfer(self._batches)):
            filler = index >= len(weights) or self._veto is not None
            meter.weight = weight = 0.0 if filler else weights[index]
            event = BatchEvent(
                update.trainer,
                update.step,
                update.epoch,
                batch,
                step.phase.loss,
                weight,
                weight / total,
                index,
                index == final,
                filler,
                update.phase,
            )
            if not filler:
                step.plan.run[signals.micro_batch](event)
            elif self._world.size > 1:
                self._run_filler(event)
        meter.weight = 1.0
        if reason := step.agreed(self._veto, needs.BATCH_VERDICT):
            return reason
        step.plan.run[signals.finish_gradients](update)
        if step.window.needs & needs.FINISH_EDITS:
            self._runtime.layout.collect_gradients()
        return None

    def forward_and_backward(self, event: BatchEvent) -> None:
        """The default handler of `micro_batch`."""
        step = self._step
        plan = step.own_needs.filler_plan if event.filler else step.plan
        plan.run[signals.forward](event)
        plan.emit[signals.pre_backward](event)
        loss = check_loss(event.loss, event.output)
        self._runtime.reporter.meter.log_output(event.output, step.phase.prefix)
        if self._judging and (veto := plan.judge[signals.pre_backward](event)):
            self._veto, plan = veto, step.own_needs.filler_plan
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
                event.phase,
            )
        )
        plan.emit[signals.post_backward](event)

    def finish_gradients(self, event: UpdateEvent) -> None:
        """The default handler of `finish_gradients`."""
        layout = self._runtime.layout
        layout.finish_gradients(bool(self._step.window.needs & needs.LATE_GRADIENTS))
        if event.phase is not None:
            for name, groups in layout.assigned.items():
                if groups.keys().isdisjoint(event.optimizers):
                    layout.drop_gradient(name)
        if self._step.window.needs & needs.FINISH_EDITS:
            layout.expose_gradients()

    def begin(self, pieces: int) -> None:
        layout, window = self._runtime.layout, self._step.window
        self._forget_earlier_attempt()
        # A handler that has been removed since the last window may have edited before it went.
        if window.needs & needs.WEIGHT_EDITS or self._step.plan is not self._last_plan:
            layout.adopt_edits()
        self._last_plan = self._step.plan
        if layout.outdated():
            layout.refresh()
            self.track_buffers()
        layout.drop_gradients()
        layout.expect_edits(bool(window.needs & needs.WINDOW_WEIGHT_EDITS))
        if self._slots and window.needs & needs.UNDO:
            self._before_window.take()
            self._undoable = True
        self._batches: list[Any] = [*window.batches, *window.fillers]
        self._weights = window.weights
        if pieces > 1:
            self._batches, self._weights = in_pieces(window, pieces, self._trainer.weight)

    def again(self, update: UpdateEvent) -> None:
        """The same passes at the weights as they are now, past no guard."""
        self._runtime.layout.drop_gradients()
        with torch.enable_grad():
            self(update, judging=False)

    def loss(self) -> Tensor:
        """The mean over the window and all ranks."""
        samples = self._runtime.reporter.meter.samples.get(f"{self._step.phase.prefix}loss")
        mean = means({"loss": samples} if samples else {}, self._world)["loss"]
        return torch.tensor(mean, dtype=torch.float64)

    def keep(self) -> None:
        """The update was applied."""
        self._undoable = False
        if self._slots and self._world.size > 1:
            share_buffers(self._slots, self._world, self._step.window.leader)

    def drop(self) -> None:
        """After an agreed veto, leave the model as handlers find it between windows."""
        layout = self._runtime.layout
        edits = self._step.window.needs & (needs.WEIGHT_EDITS | needs.WINDOW_WEIGHT_EDITS)
        if edits:
            layout.adopt_edits()
        self.undo()
        layout.expect_edits(bool(edits))

    def undo(self) -> None:
        """Drop the gradients, and put the buffers back. It runs no collective."""
        self._runtime.layout.drop_gradients()
        if self._undoable:
            self._undoable = False
            self._before_window.restore()

    def track_buffers(self) -> None:
        self._slots = buffer_slots(self._trainer.model)
        self._before_window = Snapshot(self._slots)
        self._before_filler = Snapshot(self._slots)

    def _forget_earlier_attempt(self) -> None:
        """A wrapper may call the `step` stage again after an error."""
        samples = self._runtime.reporter.meter.samples
        self.attempts += 1
        if self.attempts == 1:
            self._logged_before = _copied(samples) if samples else {}
            return
        samples.clear()
        samples.update(_copied(self._logged_before))
        self.undo()

    def _run_filler(self, event: BatchEvent) -> None:
        self._before_filler.take()
        with as_filler(self._trainer):
            self._step.own_needs.filler_plan.run[signals.micro_batch](event)
        self._before_filler.restore()


def _copied(samples: dict[str, Samples]) -> dict[str, Samples]:
    return {name: list(entries) for name, entries in samples.items()}
