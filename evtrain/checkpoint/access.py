"""What `trainer.save` and `trainer.load` do."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from evtrain import signals
from evtrain.checkpoint import runs
from evtrain.checkpoint.loading import Loading
from evtrain.checkpoint.saving import collect
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.writer import Writer
from evtrain.errors import ConfigError
from evtrain.events import CheckpointEvent, CheckpointValues

if TYPE_CHECKING:
    from evtrain.runtime import Runtime


class Checkpoints:
    """Saves and loads, between windows and on all ranks together."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._trainer = runtime, runtime.trainer
        self.writer = Writer(runtime.trainer.world)

    def save(
        self, path: Any, wait: bool, metrics: Mapping[str, float], then: Callable[[], None] | None
    ) -> bool:
        trainer = self._trainer
        folder = self._begin("save()", path)
        self._runtime.changes.apply()
        event = CheckpointEvent(
            trainer, *trainer.state.moment, str(folder), CheckpointValues(), metrics, wait, then
        )
        plan = trainer.bus.plan
        plan.emit[signals.on_save](event)
        if self._runtime.agreed_veto(plan.judge[signals.on_save](event)):
            return False
        plan.run[signals.write_checkpoint](event)
        return True

    def write(self, event: CheckpointEvent) -> None:
        """The default handler of `write_checkpoint`."""
        share = collect(self._runtime, event)
        self.writer.write(Folder(event.path), share, not event.wait, event.then or (lambda: None))

    def load(self, path: Any, weights_only: bool, keep_schedule: bool, restart_data: bool) -> None:
        folder = runs.find(self._begin("load()", path))
        Loading(self._runtime, folder, weights_only, keep_schedule, restart_data).run()
        if self._runtime.training:
            self._runtime.set_optimizer_mode(True)

    def wait(self) -> None:
        self.writer.wait()

    def poll(self) -> None:
        """Hear of a failed background write soon, and on all ranks at the same step."""
        if self._trainer.world.any(self.writer.done):
            self.writer.wait()

    def _begin(self, purpose: str, path: Any) -> Folder:
        runtime = self._runtime
        if runtime.step.under_way or runtime.evaluation.running:
            raise ConfigError(
                f"{purpose} was called inside a window or an evaluation, where the trainer is "
                "between two states. Call it from post_step, between_steps or on_epoch_end."
            )
        folder = path if isinstance(path, Folder) else Folder(path)
        paths = self._trainer.world.exchange(purpose, str(folder))
        if len(set(paths)) > 1:
            raise ConfigError(f"The ranks gave {purpose} different paths: {paths[:2]}. Give one.")
        runtime.prepare()
        runtime.reconcile_weights()
        self.writer.wait()
        return folder
