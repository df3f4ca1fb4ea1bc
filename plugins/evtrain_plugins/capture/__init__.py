"""Recording the loss function's passes once for each shape, and replaying them."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evtrain import ConfigError, Layout, Pack, Signal, Trainer, on, replace, signals, veto, wrap
from evtrain.concerns import Replays
from evtrain.errors import printable, require_count
from evtrain.events import BackwardEvent, BatchEvent, FitEvent, NormEvent
from evtrain.torch_internals import has_gradient_hooks, in_dispatch_mode
from evtrain_plugins.capture.buffers import Buffer
from evtrain_plugins.capture.cpu import CpuGraphs
from evtrain_plugins.capture.cuda import CudaGraphs
from evtrain_plugins.capture.passes import Outcome, Watched, as_when_recorded, outline
from evtrain_plugins.capture.recording import Graphs, Recording
from evtrain_plugins.capture.replay import Replay
from evtrain_plugins.capture.shapes import WARMING_UP, Shapes, is_check_due
from evtrain_plugins.capture.source import failed_line
from evtrain_plugins.capture.tape import Unreplayable
from evtrain_plugins.capture.update import Updates

logger = logging.getLogger("evtrain")
pre_replay = Signal("pre_replay", BatchEvent, vetoable=True, depth=5)
# As many functions keep their graphs.
_MOST_FUNCTIONS = 16
_LOOKED_INTO = "the loop or a pack looks into this pass"
_NEW_FUNCTION = "a handler gives each pass a new function"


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
        return [Replays(self._replay_update)]

    def setup(self, trainer: Trainer) -> None:
        device = trainer.device
        if device.type not in ("cpu", "cuda"):
            raise ConfigError(f"Capture runs on CUDA and on CPUs, not on {device}. Leave it out.")
        self._trainer, self._kind = trainer, device.type
        self._graphs: Graphs = CpuGraphs(device) if device.type == "cpu" else CudaGraphs(device)
        self._room = self._max_bytes or self._graphs.capacity // 2
        self._functions: dict[tuple[int, int, bool], Shapes] = {}
        self._buffers: dict[Tensor, Buffer] = {}
        self.updates = Updates(trainer, self._graphs, self._buffers)
        self._replay: Replay | None = None  # the last, whose activations are in the graphs' pool
        self._awaiting: Replay | None = None  # a direct one, before its backward pass
        self._reason: str | None = None
        self._plan: object = None
        self._last_step: int | None = None
        self._new_functions, self._is_full = 0, False
        if self.updates.wanted:
            trainer.replace(signals.grad_norm, self._measure, fallback=True, name="capture")

    def explain(self) -> list[str]:
        """Its lines in `trainer.explain()`."""
        recordings = self._recordings()
        held = (
            f"{len(recordings)} shapes in {sum(each.nbytes for each in recordings) / 2**20:.0f} MiB"
        )
        eager = (f"{count} ran eagerly, because {why}" for why, count in self.eager.items())
        return [f"{self.replayed} passes were replayed, of {held}", *eager]

    @on("on_fit_start")
    def note_end(self, event: FitEvent) -> None:
        self._last_step = event.last_step

    @veto(pre_replay)
    def unreplayable(self, event: BatchEvent) -> str | None:
        return self._reason

    @replace("forward", fallback=True)
    def forward(self, event: BatchEvent) -> Any:
        layout = self._trainer.layout
        if event.filler:
            self._awaiting = None if event.training else self._awaiting
            return layout.call(event.fn, event.batch)
        return layout.call(partial(self._call, event, layout), event.batch)

    @wrap("backward", fillers=True, innermost=True)
    def backward(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        replay, self._awaiting = self._awaiting, None
        if replay is None:
            proceed()
        else:
            replay.finish_directly(event.loss, proceed)

    def _call(self, event: BatchEvent, layout: Layout, model: Any, batch: Any) -> Any:
        shapes, tensors = self._shapes_of(event), list[Tensor]()
        if event.training:
            self._awaiting, self.updates.is_steady = None, False
        recording, key, self._reason = self._find(event, layout, shapes, batch, tensors)
        plan = self._trainer.bus.plan
        plan.emit[pre_replay](event)
        reason = plan.judge[pre_replay](event)
        if recording is not None and reason is None:
            return self._logged(self._run_replay(event, layout, recording, tensors))
        self._count_eager(reason or WARMING_UP)
        if key is not None and reason == WARMING_UP:
            return self._logged(shapes.watch(key, batch))
        if shapes.refusal:
            return event.fn(model, batch)
        with as_when_recorded():
            return event.fn(model, batch)

    def _find(
        self, event: BatchEvent, layout: Layout, shapes: Shapes, batch: Any, tensors: list[Tensor]
    ) -> tuple[Recording | None, Hashable, str | None]:
        """The recording, or else the key under which to watch this pass, and why it is eager."""
        is_watched = event.eager or in_dispatch_mode()
        if reason := shapes.refusal or (is_watched and _LOOKED_INTO) or shapes.unrest():
            return None, None, reason
        autocast = torch.is_autocast_enabled(self._kind) and torch.get_autocast_dtype(self._kind)
        modes = autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        try:
            key = outline(batch, tensors), modes
            if (recording := shapes.recordings.get(key)) is None:
                return self._approach(layout, shapes, key, batch, tensors)
        except Unreplayable as error:
            shapes.refuse(str(error))
            return None, None, shapes.refusal
        except RuntimeError as error:
            # A failed recording has changed nothing, so an eager pass can take over.
            cause = str(error).partition("\n")[0]
            shapes.refuse(f"recording {failed_line(error) or shapes.line} failed ({cause})")
            if isinstance(error, torch.AcceleratorError):
                # The generator has a new state, from which the other graphs would not draw.
                for other in self._functions.values():
                    other.recordings.clear()
            return None, None, shapes.refusal
        if recording.has_missed:
            shapes.start_again(f"handlers keep changing how {shapes.line} is differentiated")
            return None, None, WARMING_UP
        is_last = event.training and event.last and event.step + 1 == self._last_step
        if is_check_due(recording.replays) or (is_last and recording.replays):
            self._spoil_replay()
            shapes.check(recording, batch, tensors)
        return recording, None, None

    def _approach(
        self, layout: Layout, shapes: Shapes, key: Hashable, batch: Any, tensors: list[Tensor]
    ) -> tuple[Recording | None, Hashable, str | None]:
        if backend := getattr(layout, "lockstep", None):
            raise Unreplayable(f"{backend} talks to other ranks in the middle of each pass")
        if not (recordings := self._recordings()):
            self._is_full = False
        if len(shapes.recordings) >= self._most_shapes:
            return None, None, f"its limit of shapes={self._most_shapes} is reached"
        if self._is_full:
            return None, None, f"its limit of max_bytes={self._room} is reached"
        if not shapes.is_familiar(key):
            is_endless = self._new_functions > 4 * _MOST_FUNCTIONS
            return None, None, _NEW_FUNCTION if is_endless else WARMING_UP

        def make(watched: Watched) -> Recording:
            self._spoil_replay()
            if not recordings:
                self._forget_old_buffers(layout)
            return Recording(self._trainer, self._graphs, self._buffers, shapes.fn, batch, watched)

        if (recording := shapes.record(key, tensors, make)) is None:
            return None, key, WARMING_UP
        if sum(each.nbytes for each in (*recordings, recording)) > self._room:
            why = f"its limit of max_bytes={self._room} is reached"
            if not recordings:
                raise Unreplayable(why)
            del shapes.recordings[key]
            self._is_full = True
            return None, None, why
        return recording, None, None

    def _run_replay(
        self, event: BatchEvent, layout: Layout, recording: Recording, tensors: list[Tensor]
    ) -> Outcome:
        if self._trainer.bus.plan is not self._plan:
            self._plan, self._loop_alone = self._trainer.bus.plan, self._only_loop_differentiates()
        direct = (
            event.training
            and self._loop_alone
            and type(layout) is Layout
            and not event.create_graph
        )
        direct = direct and not any(map(has_gradient_hooks, recording.parameters))
        self._spoil_replay()
        self._replay = replay = Replay(recording, tensors, direct)
        if event.training:
            self._awaiting, self.updates.is_steady = replay if direct else None, True
        self.replayed += 1
        outputs, replay.outputs = replay.outputs, []  # or they would hold their own graph
        return recording.outcome_with(outputs)

    def _only_loop_differentiates(self) -> bool:
        """Whether all that runs around the two passes is machinery, such as that of precision."""
        points = (signals.micro_batch, signals.forward, signals.backward)
        return all(
            each.verb == "default" or each.options.get("fillers") or each.options.get("fallback")
            for point in (*points, signals.pre_backward, signals.post_backward)
            for each in self._trainer.bus.plan.handlers(point)
        )

    def _spoil_replay(self) -> None:
        if self._replay is not None:
            self._replay.is_fresh, self._replay = False, None

    def _shapes_of(self, event: BatchEvent) -> Shapes:
        fn: Any = event.fn
        # A bound method is a new object each time.
        key = id(getattr(fn, "__func__", fn)), id(getattr(fn, "__self__", None)), event.training
        if (shapes := self._functions.pop(key, None)) is None:
            shapes, self._new_functions = Shapes(self._trainer, fn), self._new_functions + 1
            self._make_way_for(shapes, event.training)
        else:
            self._new_functions = 0
        self._functions[key] = shapes  # the latest come last
        return shapes

    def _make_way_for(self, new: Shapes, training: bool) -> None:
        """Each `evaluate(data, lambda ...)` brings a new function, and the last is of no use."""
        for key, old in list(self._functions.items()):
            is_replaced = not (training or key[-1]) and old.line == new.line
            if is_replaced or len(self._functions) >= _MOST_FUNCTIONS:
                del self._functions[key]

    def _recordings(self) -> list[Recording]:
        return [each for shapes in self._functions.values() for each in shapes.recordings.values()]

    def _forget_old_buffers(self, layout: Layout) -> None:
        for parameter in self._buffers.keys() - set(layout.parameters.values()):
            del self._buffers[parameter]

    def _logged(self, outcome: Outcome) -> Any:
        for name, value in outcome[1]:
            self._trainer.log(name, value)
        return outcome[0]

    def _count_eager(self, reason: str) -> None:
        is_news = reason not in self.eager and reason == self._reason
        if is_news and reason not in (WARMING_UP, _LOOKED_INTO) and self._trainer.world.rank == 0:
            logger.warning("%s", printable(f"Capture runs passes eagerly, because {reason}."))
        if reason in self.eager or len(self.eager) < 100:  # a guard's reasons may all differ
            self.eager[reason] += 1

    def _measure(self, event: NormEvent) -> Tensor:
        layout, order = self._trainer.layout, event.norm_type
        if layout.sharded:
            return layout.norm(order)
        norm: Tensor = self.updates.run(order, partial(layout.norm, order), layout.gradients(), [])
        return norm

    def _replay_update(self, *arguments: Any) -> Any:
        return self.updates.run(*arguments)
