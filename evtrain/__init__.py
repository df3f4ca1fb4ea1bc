"""A PyTorch trainer whose loop emits named signals on a bus."""

from evtrain import concerns, events, signals
from evtrain.bus import Handle, Signal, Stage, VetoIf, on, replace, veto, wrap
from evtrain.checkpoint.values import ByShard
from evtrain.data.batches import map_tensors
from evtrain.data.marks import per_rank, split
from evtrain.distributed.launch import launch
from evtrain.distributed.randomness import seed
from evtrain.distributed.world import World, world
from evtrain.errors import CheckpointError, ConfigError, NonFiniteError, Terminated
from evtrain.events import Event
from evtrain.loop.evaluation import plain_call
from evtrain.loop.history import History
from evtrain.loop.phases import every
from evtrain.loop.schedules import on_metric, per_epoch
from evtrain.loop.sweep import RateSweep
from evtrain.parallel.layout import Layout
from evtrain.parallel.optimizers import needs_closure
from evtrain.trace import Trace
from evtrain.trainer.packs import DEFAULT_PACKS, Bundle, Pack
from evtrain.trainer.trainer import Trainer

__all__ = [
    "DEFAULT_PACKS",
    "Bundle",
    "ByShard",
    "CheckpointError",
    "ConfigError",
    "Event",
    "Handle",
    "History",
    "Layout",
    "NonFiniteError",
    "Pack",
    "RateSweep",
    "Signal",
    "Stage",
    "Terminated",
    "Trace",
    "Trainer",
    "VetoIf",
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
    "seed",
    "signals",
    "split",
    "veto",
    "world",
    "wrap",
]
