"""What sharding packs have in common, so that each brings only its backend's own part."""

from evtrain.sharding.blocks import Selector, find_blocks
from evtrain.sharding.layout import Objective, ShardedLayout
from evtrain.sharding.optimizers import Idle, require_divisible, require_runnable, take_over
from evtrain.sharding.placement import place

__all__ = [
    "Idle",
    "Objective",
    "Selector",
    "ShardedLayout",
    "find_blocks",
    "place",
    "require_divisible",
    "require_runnable",
    "take_over",
]
