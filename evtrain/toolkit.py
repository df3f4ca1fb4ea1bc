"""Helpers for those who write packs. docs/packs.md lists all that a pack may import."""

from evtrain.checkpoint import manifest, runs
from evtrain.checkpoint.lock import Lock
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.runs import Saved
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.values import Encoder
from evtrain.data.batches import batch_size, map_tensors, tensors_of
from evtrain.distributed import randomness
from evtrain.distributed.randomness import GENERATORS, moved_generators, random_state_kept
from evtrain.export.libraries import BY_TRAINER
from evtrain.export.own_format import fill, save_in_own_format, saves_itself
from evtrain.export.twin import make_twin, own_class
from evtrain.export.weights import Lazy, Weights, computed_together
from evtrain.loop.averaged import with_visible_means
from evtrain.loop.job import State
from evtrain.loop.metrics import Samples, describe, means
from evtrain.loop.packing import keep_sequences_apart
from evtrain.loop.persistence import prepare_to_save
from evtrain.parallel.buffers import Snapshot, buffer_slots
from evtrain.parallel.casting import cast_forward, cast_model, under_autocast

__all__ = [
    "BY_TRAINER",
    "GENERATORS",
    "Encoder",
    "Folder",
    "Lazy",
    "Lock",
    "Reader",
    "Samples",
    "Saved",
    "Snapshot",
    "State",
    "Weights",
    "batch_size",
    "buffer_slots",
    "cast_forward",
    "cast_model",
    "computed_together",
    "describe",
    "fill",
    "keep_sequences_apart",
    "make_twin",
    "manifest",
    "map_tensors",
    "means",
    "moved_generators",
    "own_class",
    "prepare_to_save",
    "random_state_kept",
    "randomness",
    "runs",
    "save_in_own_format",
    "saves_itself",
    "tensors_of",
    "under_autocast",
    "with_visible_means",
]
