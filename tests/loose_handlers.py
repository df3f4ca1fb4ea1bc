"""Handlers in a module of their own, defined before any trainer exists."""

from evtrain import on, veto


@veto("pre_step", once=2)
def skip_the_second(event):
    return "second"


@on("on_skip")
def note_reason(event):
    event.model.reasons = [event.reason]
