"""One training step, from a window of batches to an update. It reads from top to bottom."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from evtrain import signals
from evtrain.bus import Subscription
from evtrain.data.transfer import Transfer
from evtrain.events import BackwardEvent, BatchEvent, NormEvent, StepEvent, UpdateEvent
from evtrain.loop.agenda import agenda_of
from evtrain.loop.averaged import divisors_in_graph
from evtrain.loop.changes import Changes
from evtrain.loop.checks import check_loss
from evtrain.loop.interrupts import Interrupts
from evtrain.loop.job import Job, event_fields
from evtrain.loop.metrics import NO_BATCH, LazyMeans, Samples
from evtrain.loop.modes import PretrainedParts
from evtrain.loop.preparing import refresh
from evtrain.loop.reporting import Reporter
from evtrain.loop.verdict import Verdict, agreed_veto, reads_freely
from evtrain.loop.weighing import Weigher
from evtrain.loop.window import Window, as_filler, in_pieces
from evtrain.parallel.buffers import WindowBuffers
from evtrain.parallel.gradients import Gradients
from evtrain.parallel.optimizers import needs_closure

ZERO_WEIGHT = "the window's total weight is zero"


class Step:
    """The inner loop. Its public methods, after `run`, are the default handlers of stages."""

    _verdict: Verdict

    def __init__(
        self,
        trainer: Job,
        reporter: Reporter,
        changes: Changes,
        interrupts: Interrupts,
        transfer: Transfer,
        weigher: Weigher,
    ) -> None:
        self._trainer, self._state, self._world = trainer, trainer.state, trainer.world
        self._reporter, self._changes = reporter, changes
        self._interrupts, self._transfer = interrupts, transfer
        self.weigher, self.buffers = weigher, WindowBuffers(trainer.model)
        self.pretrained, self._version = PretrainedParts(trainer.model), 0
        self.under_way = False
        # The handler that last made the host read the norm before the update, for `explain()`.
        self.norm_reader: Subscription | None = None

    def run(self, window: Window, advance: Callable[[], None]) -> dict[str, Samples]:
        """Run a window, and return what was logged in it. `advance` moves the data past it."""
        trainer, state, reporter = self._trainer, self._state, self._reporter
        self._window, self._needs, self._layout = window, window.needs, trainer.layout
        self._agenda = agenda_of(trainer.bus)
        self._plan = plan = self._agenda.plan
        if window.flags.changes:
            self._changes.apply()
        if window.flags.buffers:
            self.buffers.agree(trainer.mesh)
        logged, updates = reporter.meter.samples, state.updates
        event = StepEvent(
            trainer=trainer,
            step=state.step,
            epoch=state.epoch,
            weight=window.weight,
            _batches=window.batches,
            _metrics=partial(LazyMeans, logged),
        )
        self.under_way = True
        try:
            plan.emit[signals.pre_step](event)
            reason = plan.judge[signals.pre_step](event)
            reason = agreed_veto(self._world, reason) if self._needs.step_verdict else reason
            if reason or not window.weight:
                event.reason = reason or ZERO_WEIGHT
                plan.emit[signals.on_skip](event)
            else:
                self._run_phases(event)
        except BaseException:
            # The window counts if its update was applied, so that another fit can follow.
            if state.updates > updates:
                self._count(advance)
            self._interrupts.holding = self.under_way = False
            reporter.discard()
            self._undo()
            raise
        self._count(advance)
        # Free the batches before the next ones are fetched. The event keeps its own list.
        self._batches: list[object] = []
        window.batches, window.fillers = [], ()
        reporter.keep(dropped := event.reason is not None)
        try:
            self._interrupts.release()
            plan.emit[signals.post_step](event)
        except BaseException:
            reporter.discard()
            raise
        reporter.after_window(logged, dropped, window.flags.metrics)
        return logged

    def _run_phases(self, event: StepEvent) -> None:
        dropped = None
        for phase in self._trainer.phases:
            if (event.step + 1) % phase.every:
                continue
            self._phase, event.phase, event.reason = phase, phase.name, None
            self._logged_before: dict[str, Samples] | None = None
            self._plan.run[signals.step](event)
            if event.reason:
                dropped = dropped or event.reason
                self._undo()
                self._plan.emit[signals.on_skip](event)
        event.phase, event.reason, event.weight = None, dropped, self._window.weight

    def train(self, event: StepEvent) -> None:
        """The whole update: forward, backward, the verdict, clipping and the optimizer step."""
        plan, needs, phase, state = self._plan, self._needs, self._phase, self._state
        self._begin(event)
        update = self._new_update()
        reason = self._accumulate(update) or self._judge(update)
        if not reason:
            # The guards may have answered on the device, which then skips the update if they say
            # so. The host reads their answer afterwards, while the device has work to do.
            self._clip(update, in_kernel=needs.clip_in_kernel and len(phase.optimizers) == 1)
            self._interrupts.holding = True
            for update.optimizer in phase.optimizers:
                plan.run[signals.optimizer_step](update)
            update.gradients.divisor = update.gradients.skip = None
            reason = self._verdict.read()
        if (norm := update.gradients.measured) is not None:
            self._reporter.meter.samples[f"{phase.prefix}grad_norm"] = [(norm.tensor, NO_BATCH)]
        event.reason = reason
        if reason:
            self._undo()
            return
        self._trainer.schedules.after_update(phase)
        state.updates += 1
        if phase.name is not None:
            state.phase_updates[phase.name] = state.phase_updates.get(phase.name, 0) + 1
        self.buffers.keep(self._trainer.mesh, self._window.leader)
        plan.emit[signals.post_optimizer_step](update)

    def _begin(self, event: StepEvent) -> None:
        layout, window, meter = self._layout, self._window, self._reporter.meter
        if self._logged_before is None:
            self._logged_before = meter.snapshot()
        else:  # a wrapper has called the stage again, after an error
            meter.restore(self._logged_before)
            self.buffers.undo()
        if layout.outdated():
            refresh(self._trainer)
        if layout.version != self._version:
            self._version = layout.version
            self._changes.note_trained()
            self._changes.modes.enter_training_mode(self.pretrained)
            self._changes.modes.note_start()
            self.buffers.find()
        layout.drop_gradients()
        if self._needs.undo:
            self.buffers.save()
        if event.batches_seen:
            self._transfer.forget()
        self._batches, self._weights = [*window.batches, *window.fillers], window.weights
        if event.pieces > 1:
            self._batches, self._weights = in_pieces(window, event.pieces, self.weigher.weigh)
        if window.flags.weights:
            # Counted now, since the loss function may take its batch apart.
            real = self._batches[: len(self._weights)]
            self._tallies = [list(map(self.weigher.tally, each)) for each in (window.batches, real)]

    def _accumulate(self, update: UpdateEvent, judging: bool = True) -> str | None:
        """Run the micro-batches, and finish their gradients. Returns the reason if vetoed."""
        meter, weights, final = self._reporter.meter, self._weights, len(self._batches) - 1
        self._batch_veto: str | None = None
        self._judging = judging
        for index, batch in enumerate(self._batches):
            filler = index >= len(weights) or self._batch_veto is not None
            if filler and self._world.size == 1:
                break
            meter.weight = weight = 0.0 if filler else weights[index]
            event = BatchEvent(
                trainer=update.trainer,
                step=update.step,
                epoch=update.epoch,
                batch=self._transfer(batch),
                fn=self._phase.loss,
                weight=weight,
                share=weight / self._window.weight,
                index=index,
                last=index == final,
                filler=filler,
                phase=update.phase,
            )
            if filler:
                with as_filler(self._trainer), self.buffers.kept():
                    self._agenda.filler_plan.run[signals.micro_batch](event)
            else:
                self._plan.run[signals.micro_batch](event)
        meter.weight = NO_BATCH
        if self._window.following is not None:
            # The device is busy with the backward pass, and the copy runs beside it.
            self._transfer.copy_ahead(self._window.following)
            self._window.following = None
        if self._needs.batch_verdict and (reason := agreed_veto(self._world, self._batch_veto)):
            return reason
        self._plan.run[signals.finish_gradients](update)
        return None

    def forward_and_backward(self, event: BatchEvent) -> None:
        plan = self._agenda.filler_plan if event.filler else self._plan
        event.eager |= (checking := self._window.flags.weights)
        plan.run[signals.forward](event)
        if checking:
            self._check_weights(event)
        plan.emit[signals.pre_backward](event)
        loss = check_loss(event.loss, event.output)
        self._reporter.meter.log_output(event.output, self._phase.prefix)
        if self._judging and (veto := plan.judge[signals.pre_backward](event)):
            self._batch_veto, plan = veto, self._agenda.filler_plan
            # Other ranks go on until the window's end, and wait for this one's backward pass.
            if self._world.size == 1:
                return
        # Backends average over the data-parallel ranks, so each share counts that many times.
        scale = event.share * self._trainer.mesh.data_size * event.loss_scale
        backward = BackwardEvent(
            trainer=event.trainer,
            step=event.step,
            epoch=event.epoch,
            loss=loss if scale == 1 else loss * scale,
            batch=event.batch,
            last=event.last,
            final=event.last and not self._needs.backward_handlers,
            filler=event.filler,
            retain_graph=event.retain_graph,
            create_graph=event.create_graph,
            phase=event.phase,
        )
        plan.run[signals.backward](backward)
        plan.emit[signals.post_backward](event)

    def call_model(self, event: BatchEvent) -> object:
        return self._trainer.layout.call(event.fn, event.batch)

    def differentiate(self, event: BackwardEvent) -> None:
        event.loss.backward(retain_graph=event.retain_graph, create_graph=event.create_graph)

    def finish_gradients(self, event: UpdateEvent) -> None:
        self._layout.finish_gradients()
        if event.phase is not None:
            for name, groups in self._layout.assigned.items():
                if groups.keys().isdisjoint(event.optimizers):
                    self._layout.drop_gradient(name)

    def measure_norm(self, event: NormEvent) -> Tensor:
        return self._trainer.layout.norm(event.norm_type)

    def _check_weights(self, event: BatchEvent) -> None:
        """Before a window's first backward pass, weigh it by what its loss has averaged."""
        window, meter, (whole, pieces) = self._window, self._reporter.meter, self._tallies
        window.flags.weights = False
        divisors = divisors_in_graph(check_loss(event.loss, event.output))
        watched = {} if event.filler else pieces[event.index]
        if not (change := self.weigher.settle(self._trainer.mesh, watched, divisors, whole)):
            return
        way, window.weight = change
        window.weights[:] = [tally[way] for tally in whole]
        self._weights[:] = [tally[way] for tally in pieces]
        if not event.filler:
            meter.weight = event.weight = self._weights[event.index]
            event.share = event.weight / window.weight
            for name, samples in meter.samples.items():
                start = len((self._logged_before or {}).get(name, ()))
                samples[start:] = [(value, event.weight) for value, _ in samples[start:]]

    def _judge(self, update: UpdateEvent) -> str | None:
        """Listeners, then guards. Returns the reason if the host already knows of a veto."""
        plan, needs, gradients = self._plan, self._needs, update.gradients
        if needs.gradient_listeners:
            gradients.lend(plan.emit[signals.pre_optimizer_step], update)
            gradients.measured = None
        else:
            plan.emit[signals.pre_optimizer_step](update)
        if needs.norm:
            gradients.norm()
        plan.judge[signals.pre_optimizer_step](update)
        self.norm_reader = self._verdict.reader
        return self._verdict.close(
            agree=needs.update_verdict,
            may_wait=needs.queued_update and not self._on_host,
            norms_agree=self._layout.sharded or not needs.gradient_listeners,
        )

    def _clip(self, update: UpdateEvent, in_kernel: bool) -> None:
        gradients, clip = update.gradients, self._plan.run[signals.clip]
        gradients.leaves_clip = in_kernel
        if self._needs.clip_handlers:
            gradients.lend(clip, update)
        else:
            clip(update)

    def step_optimizer(self, event: UpdateEvent) -> None:
        if self._verdict.read():  # `optimizer.step` takes no skip flag
            return
        event.gradients.divide()
        if not needs_closure(event.optimizer):
            self._layout.step_optimizer(event.optimizer)
            return
        # The optimizer's first evaluation is the one that the window has just had.
        first = [self._reporter.mean_loss(self._phase.prefix)]
        self._layout.step_optimizer(
            event.optimizer, lambda: first.pop() if first else event.closure()
        )

    def _closure(self) -> Tensor:
        """Run the window again at the current weights, without guards and without logging."""
        verdict, update = self._verdict, self._new_update()
        self._verdict = verdict
        with self._reporter.apart():
            self._layout.drop_gradients()
            with torch.enable_grad():
                self._accumulate(update, judging=False)
            self._clip(update, in_kernel=False)
            return self._reporter.mean_loss(self._phase.prefix)

    def _new_update(self) -> UpdateEvent:
        phase = self._phase
        divides, on_host = self._agenda.divides, self._on_host
        gradients = Gradients(self._layout, phase.name, self._measure, divides, on_host)
        self._verdict = Verdict(gradients, self._world)
        return UpdateEvent(
            trainer=self._trainer,
            step=self._state.step,
            epoch=self._state.epoch,
            gradients=gradients,
            optimizer=phase.optimizers[0],
            optimizers=phase.optimizers,
            closure=self._closure,
            phase=phase.name,
            _add_answer=self._verdict.add,
            _default_step=self.step_optimizer,
        )

    @cached_property
    def _on_host(self) -> bool:
        return reads_freely(self._trainer)

    def _measure(self, norm_type: float) -> Tensor:
        if not self._agenda.norm_is_heard:
            return self._layout.norm(norm_type)
        event = NormEvent(**event_fields(self._trainer), norm_type=norm_type)
        norm: Tensor = self._plan.run[signals.grad_norm](event)
        return norm

    def _undo(self) -> None:
        """Drop the gradients, and put the buffers back. It runs no collective."""
        self._layout.drop_gradients()
        self.buffers.undo()

    def _count(self, advance: Callable[[], None]) -> None:
        state, window = self._state, self._window
        self._interrupts.holding, self.under_way = True, False
        state.step += 1
        state.micro_steps += window.fetched
        state.items += window.weight
        advance()
