"""What a plan asks of the loop, so that work which no handler needs is never done."""

import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from evtrain import signals
from evtrain.bus import Bus, Point, Stage, Subscription

# Bits, so that the ranks' needs combine with `|`.
UNDO = 1  # a guard can drop a window that has run
STEP_VERDICT = 2  # the ranks may differ at pre_step
BATCH_VERDICT = 4  # ... at pre_backward
UPDATE_VERDICT = 8  # ... at pre_optimizer_step
EDITS = 16  # listeners may change gradients before the guards see them
CLIP_EDITS = 32  # a handler of clip may change them
NORM = 64  # a handler may read the norm on one rank alone, or after clipping
METRICS = 128  # someone listens to on_metrics
LATE_GRADIENTS = 256  # a listener may run a backward pass of its own
STOPS = 512  # a handler may call stop()
CHANGES = 1024  # freeze, unfreeze or set_lr has been called
FINISH_EDITS = 2048  # a wrapper of finish_gradients may change gradients
UPDATE_EDITS = 4096  # a wrapper of optimizer_step may change gradients or weights
WEIGHT_EDITS = 8192  # a handler may change weights between windows
EARLY_WEIGHT_EDITS = 16384  # ... in a window, before its update
LATE_WEIGHT_EDITS = 32768  # ... in a window, from its update on
WINDOW_WEIGHT_EDITS = EARLY_WEIGHT_EDITS | LATE_WEIGHT_EDITS


def _points(first: Point[Any], end: Point[Any]) -> tuple[Point[Any], ...]:
    return signals.ALL[signals.ALL.index(first) : signals.ALL.index(end)]


_IN_A_STEP = _points(signals.fetch, signals.on_fit_end)
_BEFORE_UPDATE = _points(signals.micro_batch, signals.optimizer_step)
_FROM_UPDATE = _points(signals.optimizer_step, signals.on_skip)
_BETWEEN_WINDOWS = (
    *_points(signals.on_epoch_start, signals.micro_batch),
    *_points(signals.on_skip, signals.on_fit_end),
    *_points(signals.evaluation, signals.on_exception),
)
# Options that mark a handler as part of the machinery, and no user's.
_MACHINERY = {"pure", "fillers", "fallback", "concern"}


class Needs:
    """One rank's needs under one plan."""

    def __init__(self, bus: Bus) -> None:
        self.plan = plan = bus.plan
        self.filler_plan = bus.compile(_runs_for_fillers)

        def impure(point: Point[Any], *verbs: Any) -> bool:
            return any(not s.options.get("pure") for s in plan.handlers(point, *verbs))

        def editing(points: Iterable[Point[Any]], *verbs: Any) -> bool:
            return any(_may_edit(s) for point in points for s in plan.handlers(point, *verbs))

        edits = impure(signals.pre_optimizer_step, "on")
        update_verdict = edits or impure(signals.pre_optimizer_step, "veto")
        self._intervals = {
            s.options.get("every", 1) for s in plan.handlers(signals.on_metrics, "on")
        }
        wanted = {
            UNDO: plan.handlers(signals.pre_backward, "veto")
            or plan.handlers(signals.pre_optimizer_step, "veto"),
            STEP_VERDICT: impure(signals.pre_step, "veto"),
            BATCH_VERDICT: plan.handlers(signals.pre_backward, "veto"),
            UPDATE_VERDICT: update_verdict,
            EDITS: edits,
            CLIP_EDITS: plan.handlers(signals.clip, "wrap") or editing([signals.clip]),
            FINISH_EDITS: editing([signals.finish_gradients], "wrap"),
            UPDATE_EDITS: editing([signals.optimizer_step], "wrap"),
            NORM: update_verdict
            or impure(signals.post_optimizer_step)
            or any(
                not (s.options.get("fillers") or s.options.get("fallback"))
                for s in plan.handlers(signals.optimizer_step, "wrap", "replace")
            ),
            METRICS: self._intervals,
            WEIGHT_EDITS: editing(_BETWEEN_WINDOWS),
            EARLY_WEIGHT_EDITS: editing(_BEFORE_UPDATE),
            LATE_WEIGHT_EDITS: editing(_FROM_UPDATE),
            LATE_GRADIENTS: impure(signals.post_backward),
            STOPS: self._intervals
            or any(
                s.verb != "default" and not any(map(s.options.get, _MACHINERY))
                for point in _IN_A_STEP
                for s in plan.handlers(point)
            ),
        }
        self.bits = sum(bit for bit, needed in wanted.items() if needed)
        # Whether clipping is a division, and whether it can be left to the optimizer's kernel.
        # Both ways round alike, so a trace or a wrapper on one rank changes no result.
        steppers = plan.handlers(signals.optimizer_step)
        self.divides = any(s.options.get("divides") for s in steppers)
        self.divides_late = len(steppers) == 1 and not wanted[CLIP_EDITS] and bus.observer is None

    def metrics_span(self, step: int) -> int:
        """The longest interval of the `on_metrics` listeners that are due after `step`, or 0."""
        if not self._intervals:
            return 0
        return max((every for every in self._intervals if step % every == 0), default=0)

    @cached_property
    def structure(self) -> list[str]:
        """The handlers that may run collectives, and so must be the same on all ranks."""
        return [
            f"{s.verb} {point.name} by {s.label}"
            for point in signals.ALL
            if isinstance(point, Stage)
            for s in self.filler_plan.handlers(point)
        ]

    @cached_property
    def digest(self) -> int:
        return zlib.crc32("\n".join(self.structure).encode())


def _runs_for_fillers(subscription: Subscription) -> bool:
    return subscription.verb in ("replace", "default") or bool(subscription.options.get("fillers"))


def _may_edit(subscription: Subscription) -> bool:
    """Whether it may change the model's own tensors, of which a backend may keep copies."""
    options = subscription.options
    is_exempt = options.get("pure") or options.get("on_shards")
    return subscription.verb not in ("default", "veto") and not is_exempt
