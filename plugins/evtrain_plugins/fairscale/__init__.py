"""Sharding with fairscale. The library is imported when a trainer first needs it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from evtrain import ConfigError, Layout, Pack, Trainer, replace, wrap
from evtrain.concerns import Sharding
from evtrain.errors import require_extra, unknown
from evtrain.events import BackwardEvent, BatchEvent, PrepareEvent, UpdateEvent
from evtrain.sharding import Selector, ShardingPack, require_divisible


class FairScale(Pack):
    """Shard optimizer state ("oss"), gradients too ("sddp"), or parameters too ("fsdp").

    "fsdp" needs CUDA. Its `blocks` are classes, or a test of a module, for the units that are
    gathered one at a time; by default the model's repeated blocks.
    """

    def __init__(self, mode: str, blocks: Selector = None) -> None:
        modes: dict[str, Callable[[], list[Any]]] = {
            # OSS divides the optimizer alone, and leaves the gradients to DDP.
            "oss": lambda: [OSS(), "ddp"],
            "sddp": lambda: [ShardedDDP()],
            "fsdp": lambda: [FullyShardedDataParallel(blocks)],
        }
        if not isinstance(mode, str) or mode not in modes:
            raise unknown("FairScale mode", mode, modes)
        if blocks is not None and mode != "fsdp":
            raise ConfigError(f'FairScale("{mode}") does not shard by blocks. Leave them out.')
        self.mode = mode
        self.packs = modes[mode]()

    def __repr__(self) -> str:
        return f"FairScale({self.mode!r})"

    def setup(self, trainer: Trainer) -> None:
        if self.mode == "fsdp" and not has_cuda(trainer.device):
            raise ConfigError(f"{self!r} needs a CUDA device. On the CPU, use FSDP().")
        require_extra("fairscale", "fairscale")
        require_divisible(trainer, repr(self), flat=self.mode == "fsdp")


def has_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


class _SpreadsUpdates(ShardingPack):
    @wrap("optimizer_step", fillers=True)
    def broadcast_weights(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        proceed()
        if event.last:
            event.trainer.layout.publish()


class OSS(_SpreadsUpdates):
    """The part of `FairScale("oss")` that divides the optimizer."""

    @wrap("prepare", fillers=True)
    def divide_optimizer(self, event: PrepareEvent, proceed: Callable[[], Layout]) -> Layout:
        from evtrain_plugins.fairscale.partitioned import OSSLayout

        return OSSLayout(event.trainer, proceed())


class ShardedDDP(_SpreadsUpdates):
    """The handlers of `FairScale("sddp")`."""

    def declarations(self) -> list[object]:
        return [Sharding("FairScale('sddp')")]

    @replace("prepare")
    def shard(self, event: PrepareEvent) -> Layout:
        from evtrain_plugins.fairscale.partitioned import ShardedDDPLayout

        self._layout = ShardedDDPLayout(event.trainer)
        return self._layout

    @wrap("micro_batch", fillers=True)
    def reduce_last(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        self._layout.reducing = event.last
        proceed()


class FullyShardedDataParallel(ShardingPack):
    """The handlers of `FairScale("fsdp")`."""

    def __init__(self, blocks: Selector) -> None:
        self._blocks = blocks

    def declarations(self) -> list[object]:
        return [Sharding("FairScale('fsdp')")]

    @replace("prepare")
    def shard(self, event: PrepareEvent) -> Layout:
        from evtrain_plugins.fairscale.fully_sharded import FullyShardedLayout

        self._layout = FullyShardedLayout(event.trainer, self._blocks)
        return self._layout

    @wrap("backward", fillers=True)
    def check_loss(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        with self._layout.differentiating(event.loss), self._layout.plain_parameters():
            proceed()

    @wrap("optimizer_step", fillers=True, queued=True)
    def step_shards(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        with self._layout.plain_parameters():
            proceed()


oss = partial(FairScale, "oss")
sddp = partial(FairScale, "sddp")
fsdp = partial(FairScale, "fsdp")
