"""A PyTorch trainer whose loop emits named signals on a bus."""

from evtrain import concerns, events, signals
from evtrain.bus import Handle, Signal, Stage, on, replace, veto, wrap
from evtrain.checkpoint.values import ByShard
from evtrain.checks import needs_closure
from evtrain.data.batches import map_tensors
from evtrain.data.marks import per_rank, split
from evtrain.errors import CheckpointError, ConfigError, NonFiniteError, Terminated
from evtrain.evaluation import plain_call
from evtrain.events import Event
from evtrain.launching import launch
from evtrain.layout import Layout
from evtrain.packs import DEFAULT_PACKS, Bundle, Pack
from evtrain.phases import every
from evtrain.ranks import World, world
from evtrain.schedules import on_metric, per_epoch
from evtrain.trace import Trace
from evtrain.trainer import Trainer

__all__ = [
    "DEFAULT_PACKS",
    "Bundle",
    "ByShard",
    "CheckpointError",
    "ConfigError",
    "Event",
    "Handle",
    "Layout",
    "NonFiniteError",
    "Pack",
    "Signal",
    "Stage",
    "Terminated",
    "Trace",
    "Trainer",
    "World",
    "concerns",
    "events",
    "every",
    "launch",
    "map_tensors",
    "needs_closure",
    "on",
    "on_metric",
    "per_epoch",
    "per_rank",
    "plain_call",
    "replace",
    "signals",
    "split",
    "veto",
    "world",
    "wrap",
]
