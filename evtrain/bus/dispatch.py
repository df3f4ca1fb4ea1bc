"""Ordered subscriptions, turned into one callable per signal or stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from evtrain.bus.points import BaseEvent, Stage
from evtrain.bus.subscription import Handler, Subscription

_NOTE = "evtrain: raised in"


@dataclass(slots=True)
class VetoIf:
    """A guard's answer that gives a reason for a `condition` which may still be on the device.

    A `reason` that is a function is called once, and only if the condition holds.

    Examples:
        >>> trainer.veto("pre_optimizer_step", lambda event: VetoIf(event.norm > 100, "a spike"))
    """

    condition: Any
    reason: str | Callable[[], str]

    def __bool__(self) -> bool:
        return bool(self.condition)


def nobody(event: object) -> None:
    """Stands for a signal without subscribers, or a stage with nothing to do."""


def annotate(error: BaseException, culprit: str, event: BaseEvent) -> None:
    """Note where an error came from. The innermost note is the one that stays."""
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_NOTE} {culprit}, at {event.where()}")


def _blame(error: BaseException, culprit: Subscription, event: BaseEvent) -> None:
    annotate(error, f"{culprit.point.name}, handler {culprit}", event)


def listening(listeners: Sequence[Subscription]) -> Callable[[Any], None]:
    def emit(event: BaseEvent) -> None:
        for listener in listeners:
            try:
                listener.call(event)
            except BaseException as error:
                _blame(error, listener, event)
                raise

    return emit if listeners else nobody


def reason_for(verdict: object, guard: Subscription) -> str:
    """A guard's veto in words."""
    if isinstance(verdict, VetoIf):
        verdict = verdict.reason() if callable(verdict.reason) else verdict.reason
    return verdict if isinstance(verdict, str) and verdict else f"vetoed by {guard.label}"


def guarding(guards: Sequence[Subscription]) -> Callable[[Any], str | None]:
    """Every guard runs, and the reasons are joined."""

    def judge(event: BaseEvent) -> str | None:
        reasons = None
        for guard in guards:
            try:
                verdict = guard.call(event)
                if not event.collects(verdict, guard) and verdict:
                    reason = reason_for(verdict, guard)
                    reasons = reason if reasons is None else f"{reasons}; {reason}"
            except BaseException as error:
                _blame(error, guard, event)
                raise
        return reasons

    return judge if guards else nobody


def staging(
    stage: Stage[Any], work: Subscription | None, wrappers: Sequence[Subscription]
) -> Handler:
    """The stage's work inside its wrappers, the first of which is outermost."""
    run = nobody if work is None else _layer(stage, work, work.work)
    for wrapper in reversed(wrappers):
        run = _layer(stage, wrapper, _around(wrapper, run))
    return run


def _around(wrapper: Subscription, inner: Handler) -> Handler:
    return lambda event: wrapper.call(event, partial(inner, event))


def _layer(stage: Stage[Any], culprit: Subscription, handler: Handler) -> Handler:
    field = stage.result

    def run(event: BaseEvent) -> Any:
        try:
            result = handler(event)
        except BaseException as error:
            _blame(error, culprit, event)
            raise
        if field is None:
            return result
        if result is None:
            return getattr(event, field)
        setattr(event, field, result)
        return result

    return run
