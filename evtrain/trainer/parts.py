"""Building the loop's parts, and handing each the others that it needs."""

from collections.abc import Callable
from typing import Any

from evtrain import signals
from evtrain.bus import Stage
from evtrain.checkpoint.writer import Writer
from evtrain.data.transfer import Transfer
from evtrain.loop.changes import Changes
from evtrain.loop.evaluation import Evaluation
from evtrain.loop.feeding import TrainingData, read_batches
from evtrain.loop.fit import Fit
from evtrain.loop.interrupts import Interrupts
from evtrain.loop.job import Job
from evtrain.loop.modes import OptimizerModes
from evtrain.loop.persistence import Persistence
from evtrain.loop.preparing import initialize_module, place_model
from evtrain.loop.reporting import Reporter
from evtrain.loop.step import Step
from evtrain.loop.sweep import Sweep
from evtrain.loop.training import Training
from evtrain.loop.weighing import Weigher


class Parts:
    """One trainer's loop. Only the `Trainer` holds this, so no part can reach through it."""

    def __init__(self, trainer: Job, weigher: Weigher) -> None:
        transfer = Transfer(trainer.device)
        data = TrainingData(trainer, transfer)
        self.modes = modes = OptimizerModes(trainer)
        self.reporter = reporter = Reporter(trainer)
        self.changes = changes = Changes(trainer)
        self.interrupts = interrupts = Interrupts(trainer.world)
        self.writer = writer = Writer(trainer.world)
        self.step = step = Step(trainer, reporter, changes, interrupts, transfer, weigher)
        self.evaluation = evaluation = Evaluation(
            trainer, reporter, modes, transfer, weigher, step.buffers, interrupts
        )
        self.training = training = Training(trainer, step, changes, modes, writer)
        self.persistence = Persistence(trainer, writer, data, changes, modes, reporter)
        self.fit = Fit(trainer, training, step, evaluation, data, reporter, modes, interrupts)
        self.sweep = Sweep(trainer, training, step, data, reporter, modes, self.persistence)

    def default_handlers(self) -> dict[Stage[Any], Callable[[Any], Any]]:
        """What each stage does unless a pack or the user replaces it."""
        return {
            signals.prepare: place_model,
            signals.initialize: initialize_module,
            signals.fetch: read_batches,
            signals.step: self.step.train,
            signals.micro_batch: self.step.forward_and_backward,
            signals.forward: self.step.call_model,
            signals.backward: self.step.differentiate,
            signals.finish_gradients: self.step.finish_gradients,
            signals.grad_norm: self.step.measure_norm,
            signals.optimizer_step: self.step.step_optimizer,
            signals.evaluation: self.evaluation.run_batches,
            signals.write_checkpoint: self.persistence.write,
        }
