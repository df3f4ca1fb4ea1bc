"""Recording the loss function's passes once for each shape, and replaying them."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from evtrain import ConfigError, Layout, Pack, Signal, Trainer, on, replace, signals, veto, wrap
from evtrain.concerns import Replays
from evtrain.errors import printable, require_count
from evtrain.events import BackwardEvent, BatchEvent, Event, NormEvent
from evtrain.torch_internals import has_gradient_hooks
from evtrain_plugins.capture.cache import RecordingCache
from evtrain_plugins.capture.hooks import Hooks, OutputHooks, register
from evtrain_plugins.capture.passes import Outcome, as_when_recorded, outputs_of
from evtrain_plugins.capture.recorder import LOOKED_INTO, WARMING_UP, Recorder, WarmUp
from evtrain_plugins.capture.recording import Recording
from evtrain_plugins.capture.replay import AutogradReplay, DirectReplay
from evtrain_plugins.capture.update import Updates

logger = logging.getLogger("evtrain")
pre_replay = Signal("pre_replay", BatchEvent, vetoable=True, depth=5)
# A guard's reasons may all differ.
_MOST_REASONS = 100
# Handlers at these may differentiate a pass's outputs, or hook them.
_IN_A_PASS = (
    signals.micro_batch,
    signals.forward,
    signals.pre_backward,
    signals.backward,
    signals.post_backward,
)
# Wrappers of these may change how the loss function runs.
_AROUND_A_PASS = (signals.step, signals.micro_batch, signals.forward)


class Capture(Pack):
    """Replay the loss function from CUDA graphs, which spares the host its kernel launches.

    On a CPU it replays torch's operations on fixed memory. What cannot be replayed runs eagerly.

    Args:
        shapes: The most shapes that are recorded of each function. Further ones run eagerly.
        max_bytes: The most memory that the graphs hold. By default half of the device's.
    """

    name = "capture"
    signals = (pre_replay,)

    def __init__(self, shapes: int = 8, max_bytes: int | None = None) -> None:
        require_count("Capture's shapes", shapes)
        if max_bytes is not None:
            require_count("Capture's max_bytes", max_bytes)
        self._most_shapes, self._max_bytes = shapes, max_bytes
        # How many passes were replayed, and how many ran eagerly for each reason.
        self.replayed = 0
        self.eager: Counter[str] = Counter()

    def declarations(self) -> list[object]:
        return [Replays(self._replay_update, self.check_replays)]

    def setup(self, trainer: Trainer) -> None:
        device = trainer.device
        if device.type not in ("cpu", "cuda"):
            raise ConfigError(f"Capture runs on CUDA and on CPUs, not on {device}. Leave it out.")
        self._trainer = trainer
        self._recorder = recorder = Recorder(trainer, self._most_shapes, self._max_bytes)
        self.updates = Updates(trainer, recorder.graphs, recorder.buffers)
        # What the coming backward pass does in the place of plain autograd.
        self._backward: Callable[[Tensor, Callable[[], Any]], None] | None = None
        # The copies of outputs that handlers may hook, and the function that takes such hooks over.
        self._hookable: tuple[dict[int, Tensor], Callable[[Hooks], None]] | None = None
        self._reason: str | None = None
        self._plan: Any = None
        if self.updates.wanted:
            trainer.replace(signals.grad_norm, self._measure, fallback=True, name="capture")

    def explain(self) -> list[str]:
        """Its lines in `trainer.explain()`."""
        recordings = self._recorder.recordings()
        size = sum(each.nbytes for each in recordings) / 2**20
        return [
            f"{self.replayed} passes were replayed, of {len(recordings)} shapes in {size:.0f} MiB",
            *(f"{count} ran eagerly, because {why}" for why, count in self.eager.items()),
        ]

    @veto(pre_replay)
    def unreplayable(self, event: BatchEvent) -> str | None:
        return self._reason

    @replace("forward", fallback=True)
    def forward(self, event: BatchEvent) -> Any:
        layout = self._trainer.layout
        if event.training:
            self._backward = None
        if event.filler:
            return layout.call(event.fn, event.batch)
        output = layout.call(partial(self._run, event, layout), event.batch)
        if self._hookable is not None:
            (copies, take_over), self._hookable = self._hookable, None
            self._backward = partial(_backward_with_hooks, OutputHooks(copies), take_over)
        return output

    @wrap("backward", fillers=True, innermost=True)
    def backward(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        backward, self._backward = self._backward, None
        if backward is None:
            proceed()
        else:
            backward(event.loss, proceed)

    @on("on_save")
    @on("on_fit_end")
    def check_replays(self, event: Event | None = None) -> None:
        """A save, an export and the end of a fit each check the replays behind their weights."""
        self._recorder.check_between_steps(self._has_users_handlers(_AROUND_A_PASS))

    def _run(self, event: BatchEvent, layout: Layout, model: Any, batch: Any) -> Any:
        if backend := getattr(layout, "lockstep", None):
            self._judge(event, f"{backend} talks to other ranks in the middle of each pass")
            return event.fn(model, batch)
        cache, tensors = self._recorder.cache_for(event.fn, event.training), list[Tensor]()
        choice = self._recorder.choose(event, cache, batch, tensors)
        if isinstance(choice, Recording):
            if self._judge(event, None) is None:
                return self._logged(self._replay(event, layout, choice, tensors))
        elif isinstance(choice, str):
            self._judge(event, choice)
        elif self._judge(event, WARMING_UP) == WARMING_UP:
            return self._warm_up(event, cache, choice, batch)
        with as_when_recorded():
            return event.fn(model, batch)

    def _judge(self, event: BatchEvent, reason: str | None) -> str | None:
        """Let the guards of `pre_replay` add their reasons to run eagerly, and count the pass."""
        if (plan := self._trainer.bus.plan) is not self._plan:
            self._plan, self._is_private = plan, not self._has_users_handlers(_IN_A_PASS)
            self._is_heard = len(plan.handlers(pre_replay)) > 1 or bool(self._trainer.bus.observer)
        self._reason = reason
        if self._is_heard:
            plan.emit[pre_replay](event)
            reason = plan.judge[pre_replay](event)
        if event.training:
            self.updates.is_steady = reason is None
        if reason is None:
            self.replayed += 1
        else:
            self._count_eager(reason)
        return reason

    def _replay(
        self, event: BatchEvent, layout: Layout, recording: Recording, tensors: list[Tensor]
    ) -> Outcome:
        replay: DirectReplay | AutogradReplay
        is_direct = event.training and self._is_private and type(layout) is Layout
        if is_direct and not any(map(has_gradient_hooks, recording.parameters)):
            self._recorder.take_pool(replay := DirectReplay(recording, tensors))
            self._backward = replay.backward
            return recording.outcome_with(replay.outputs())
        self._recorder.take_pool(replay := AutogradReplay(recording, tensors))
        outputs = replay.outputs()
        # If the backward pass begins at one output alone, its hooks work where they are.
        others = [index for index in recording.differentiable if [index] != recording.reached]
        if others and event.training:
            self._hookable = {index: outputs[index] for index in others}, replay.add_hooks
        return recording.outcome_with(outputs)

    def _warm_up(self, event: BatchEvent, cache: RecordingCache, step: WarmUp, batch: Any) -> Any:
        if step.is_first:
            return cache.run_first(batch)
        watched = cache.watch(step.key, batch)
        outcome, originals = watched.take_outcome()
        if event.training and watched.fault is None:
            copies = dict(enumerate(outputs_of(outcome)))
            self._hookable = copies, partial(register, outputs=originals)
        return self._logged(outcome)

    def _logged(self, outcome: Outcome) -> Any:
        output, logs = outcome
        for name, value in logs:
            self._trainer.log(name, value)
        return output

    def _has_users_handlers(self, points: Iterable[Any]) -> bool:
        """Whether anything runs there besides evtrain's own machinery, such as for precision."""
        return not all(
            each.verb == "default" or _is_machinery(each.pack, each.options)
            for point in points
            for each in self._trainer.bus.plan.handlers(point)
        )

    def _count_eager(self, reason: str) -> None:
        is_news = reason not in self.eager and reason == self._reason
        if is_news and reason not in (WARMING_UP, LOOKED_INTO) and self._trainer.world.rank == 0:
            logger.warning("%s", printable(f"Capture runs passes eagerly, because {reason}."))
        if reason in self.eager or len(self.eager) < _MOST_REASONS:
            self.eager[reason] += 1

    def _measure(self, event: NormEvent) -> Tensor:
        layout, order = self._trainer.layout, event.norm_type
        if layout.sharded:
            return layout.norm(order)
        norm: Tensor = self.updates.run(order, partial(layout.norm, order), layout.gradients(), [])
        return norm

    def _replay_update(self, *arguments: Any) -> Any:
        return self.updates.run(*arguments)


def _is_machinery(pack: object, options: Any) -> bool:
    is_shipped = type(pack).__module__.startswith("evtrain_plugins.")
    return is_shipped and bool(options.get("fillers") or options.get("fallback"))


def _backward_with_hooks(
    hooks: OutputHooks, take_over: Callable[[Hooks], None], loss: Tensor, proceed: Callable[[], Any]
) -> None:
    take_over(hooks.take())
    proceed()
