"""What a plan asks of the loop, so that work which no handler needs is never done."""

import zlib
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
CLIP_EDITS = 32  # wrappers may change them before they are clipped
NORM = 64  # a handler may read the norm on one rank alone, or after clipping
METRICS = 128  # someone listens to on_metrics
LATE_GRADIENTS = 256  # a listener may run a backward pass of its own
STOPS = 512  # a handler may call stop()
CHANGES = 1024  # freeze, unfreeze or set_lr has been called
WEIGHT_EDITS = 2048  # a listener may change weights between updates

_IN_A_STEP = signals.ALL[signals.ALL.index(signals.fetch) : signals.ALL.index(signals.on_fit_end)]
_BETWEEN_UPDATES = (
    *(signals.post_optimizer_step, signals.post_step, signals.pre_step, signals.between_steps),
    *(signals.on_epoch_start, signals.on_epoch_end),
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
            CLIP_EDITS: plan.handlers(signals.clip, "wrap"),
            NORM: update_verdict
            or impure(signals.post_optimizer_step)
            or any(
                not (s.options.get("fillers") or s.options.get("fallback"))
                for s in plan.handlers(signals.optimizer_step, "wrap", "replace")
            ),
            METRICS: self._intervals,
            WEIGHT_EDITS: any(impure(point, "on") for point in _BETWEEN_UPDATES),
            LATE_GRADIENTS: impure(signals.post_backward),
            STOPS: self._intervals
            or any(
                s.verb != "default" and _MACHINERY.isdisjoint(s.options)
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
