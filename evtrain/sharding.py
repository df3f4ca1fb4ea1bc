"""What sharding packs have in common, so that each brings only its backend's own part."""

from collections.abc import Callable
from typing import Any

from evtrain.bus import Bus, wrap
from evtrain.data.batches import map_tensors
from evtrain.distributed.mesh import MODEL_DIMENSION
from evtrain.distributed.regions import Box, Region
from evtrain.events import UpdateEvent
from evtrain.parallel.blocks import Selector, find_blocks
from evtrain.parallel.containers import containers_hidden, outputs_in, replace_tensors
from evtrain.parallel.divided import Copies, DividedLayout, require_runnable_divided, shard_of
from evtrain.parallel.drift import Drift
from evtrain.parallel.frozen import FrozenShards
from evtrain.parallel.gathered import DATA, Watched, may_be_edited
from evtrain.parallel.gathering import GatheringLayout, gather_pieces
from evtrain.parallel.initializing import reset_module
from evtrain.parallel.layout import own_name
from evtrain.parallel.meta import on_meta
from evtrain.parallel.narrowing import Narrowing, round_again_in_backward, used_outside_products
from evtrain.parallel.optimizers import Idle, require_divisible, require_runnable, take_over
from evtrain.parallel.placement import copy_first_ranks, place
from evtrain.parallel.sharded import DataWatch, Objective, ShardedLayout
from evtrain.parallel.shards import Shard
from evtrain.parallel.slices import SlicedParameter
from evtrain.parallel.turns import outside_inference_mode
from evtrain.trainer.packs import Pack

__all__ = [
    "DATA",
    "MODEL_DIMENSION",
    "Box",
    "Bus",
    "Copies",
    "DataWatch",
    "DividedLayout",
    "Drift",
    "FrozenShards",
    "GatheringLayout",
    "Idle",
    "Narrowing",
    "Objective",
    "Region",
    "Selector",
    "Shard",
    "ShardedLayout",
    "ShardingPack",
    "SlicedParameter",
    "Watched",
    "containers_hidden",
    "copy_first_ranks",
    "find_blocks",
    "gather_pieces",
    "map_tensors",
    "may_be_edited",
    "on_meta",
    "outputs_in",
    "outside_inference_mode",
    "own_name",
    "place",
    "replace_tensors",
    "require_divisible",
    "require_runnable",
    "require_runnable_divided",
    "reset_module",
    "round_again_in_backward",
    "shard_of",
    "take_over",
    "used_outside_products",
]


class ShardingPack(Pack):
    """The base of a pack whose layout must take in changes to the model before each update."""

    @wrap("optimizer_step", fillers=True, queued=True, innermost=True)
    def adopt_edits(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        event.trainer.layout.adopt_edits()
        proceed()
