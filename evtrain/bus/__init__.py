"""Signals, stages and who handles them. Nothing here knows about torch."""

from evtrain.bus.bus import Bus, Handle
from evtrain.bus.dispatch import VetoIf
from evtrain.bus.observer import Observer
from evtrain.bus.plan import Plan
from evtrain.bus.points import BaseEvent, Point, Signal, Stage
from evtrain.bus.subscription import Subscription
from evtrain.bus.verbs import Verbs, marked_handlers, on, replace, veto, wrap

__all__ = [
    "BaseEvent",
    "Bus",
    "Handle",
    "Observer",
    "Plan",
    "Point",
    "Signal",
    "Stage",
    "Subscription",
    "Verbs",
    "VetoIf",
    "marked_handlers",
    "on",
    "replace",
    "veto",
    "wrap",
]
