"""What a plan asks of the loop, so that work which no handler needs is never done."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from evtrain import signals
from evtrain.bus import Bus, Stage, Subscription

_AFTER_BACKWARD = (
    signals.backward,
    signals.post_backward,
    signals.micro_batch,
    signals.finish_gradients,
)


class Needs(NamedTuple):
    """The optional work in a step. Ranks may have different handlers, and all do what any needs."""

    # The ranks' guards may differ in their verdict at pre_step, pre_backward, pre_optimizer_step.
    step_verdict: bool
    batch_verdict: bool
    update_verdict: bool
    undo: bool  # a guard can drop a window that has run
    norm: bool  # a handler may read the norm on one rank alone, or after clipping
    metrics: bool  # someone listens to on_metrics
    backward_handlers: bool  # a user's, between a backward pass and the finished gradients
    gradient_listeners: bool  # someone listens to pre_optimizer_step
    clip_handlers: bool  # a user's, on clip
    clip_in_kernel: bool  # nobody would see that the clip is left to the optimizer's kernel
    queued_update: bool  # nobody would see that the update is queued before the verdict

    @classmethod
    def of_all(cls, ranks: Sequence[tuple[bool, ...]]) -> "Needs":
        *work, clip_in_kernel, queued_update = zip(*ranks, strict=True)
        return cls._make((*map(any, work), all(clip_in_kernel), all(queued_update)))


class Agenda:
    """One rank's plan, with its needs."""

    def __init__(self, bus: Bus) -> None:
        self.plan = plan = bus.plan
        self.filler_plan = bus.compile(_runs_for_fillers)
        handlers, update = plan.handlers, signals.pre_optimizer_step
        self.intervals = {s.options.get("every", 1) for s in handlers(signals.on_metrics)}
        clippers, steppers = handlers(signals.clip), handlers(signals.optimizer_step)
        waiting = [s for s in (*clippers, *steppers) if not s.options.get("queued")]
        # Those that may look at the gradients around the clip, or change them.
        watching = [s for s in waiting if s.verb == "wrap" or s in clippers]
        # Whether clipping divides, as the fused kernel does, so that both round alike.
        self.divides = any(s.options.get("divides") for s in steppers)
        self.fetch_is_plain = all(s.verb == "default" for s in handlers(signals.fetch))
        self.norm_is_heard = bool(handlers(signals.grad_norm, "wrap", "replace") or bus.observer)
        # Why the host must read the verdict before it queues the update.
        self.reads_first = next((f"{s.label} runs on {s.point}" for s in waiting), None)
        if bus.observer is not None:
            self.reads_first = "a trace records each verdict as it is given"
        self.needs = Needs(
            step_verdict=_may_differ(handlers(signals.pre_step, "veto")),
            batch_verdict=bool(handlers(signals.pre_backward, "veto")),
            update_verdict=_may_differ(handlers(update)),
            undo=bool(handlers(signals.pre_backward, "veto") or handlers(update, "veto")),
            norm=bool(handlers(update) or handlers(signals.post_optimizer_step))
            or any(s in waiting for s in clippers)
            or any(not _belongs_to_a_backend(s) for s in steppers),
            metrics=bool(self.intervals),
            backward_handlers=any(
                not _belongs_to_a_backend(s) and s.verb != "replace"
                for point in _AFTER_BACKWARD
                for s in handlers(point)
            ),
            gradient_listeners=bool(handlers(update, "on")),
            clip_handlers=any(s in clippers for s in watching),
            clip_in_kernel=bus.observer is None and not watching,
            queued_update=self.reads_first is None,
        )

    def metrics_due(self, step: int) -> bool:
        """Whether a listener of `on_metrics` is due after `step`."""
        return any(step % every == 0 for every in self.intervals)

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


def agenda_of(bus: Bus) -> Agenda:
    """The agenda of the bus's current plan. It is computed once for each plan."""
    plan = bus.plan
    agenda: Agenda = plan.derived or Agenda(bus)
    plan.derived = agenda
    return agenda


def _runs_for_fillers(subscription: Subscription) -> bool:
    return subscription.verb in ("replace", "default") or bool(subscription.options.get("fillers"))


def _may_differ(subscriptions: list[Subscription]) -> bool:
    return any(not each.options.get("pure") for each in subscriptions)


def _belongs_to_a_backend(subscription: Subscription) -> bool:
    options = subscription.options
    return subscription.verb == "default" or bool(options.get("fillers") or options.get("fallback"))
