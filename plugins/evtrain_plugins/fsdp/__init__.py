"""Fully sharded data parallelism, on torch's `fully_shard`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from evtrain import ConfigError, Layout, Trainer, replace, wrap
from evtrain.concerns import Sharding
from evtrain.errors import require_count
from evtrain.events import BackwardEvent, PrepareEvent
from evtrain.sharding import Selector, ShardingPack, on_meta
from evtrain_plugins.fsdp.layout import FSDPLayout


class FSDP(ShardingPack):
    """Each rank holds a slice of every parameter, gradient and optimizer state.

    Args:
        blocks: Classes, or a test of a module, for the units that are gathered one at a time.
            By default the model's repeated blocks.
        shard_size: Shard within groups of this many ranks, such as one machine's, and replicate
            across the groups.
        reshard_after_forward: False keeps each block whole until its backward pass.
        offload: Keep shards and optimizer state in CPU memory.
        gather_float32: Under mixed precision, gather even the weights that autocast rounds in
            float32. That takes more memory and traffic.
    """

    def __init__(
        self,
        blocks: Selector = None,
        *,
        shard_size: int | None = None,
        reshard_after_forward: bool = True,
        offload: bool = False,
        gather_float32: bool = False,
    ) -> None:
        if shard_size is not None:
            require_count("FSDP's shard_size", shard_size)
        self.blocks, self.shard_size, self.gather_float32 = blocks, shard_size, gather_float32
        self.reshard_after_forward, self.offload = reshard_after_forward, offload

    def declarations(self) -> list[object]:
        return [Sharding("FSDP")]

    def init_context(self) -> AbstractContextManager[None]:
        """Modules built inside take no memory until they are initialised, block by block."""
        return on_meta()

    def setup(self, trainer: Trainer) -> None:
        if trainer.mesh.data_size % (self.shard_size or 1):
            raise ConfigError(
                f"FSDP's shard_size={self.shard_size} does not divide the {trainer.mesh.data_size} "
                "ranks that hold different batches into equal groups. Choose one that does."
            )

    @replace("prepare")
    def shard(self, event: PrepareEvent) -> Layout:
        self._layout = FSDPLayout(
            event.trainer,
            self.blocks,
            shard_size=self.shard_size,
            reshard_after_forward=self.reshard_after_forward,
            offload=self.offload,
            gather_float32=self.gather_float32,
        )
        return self._layout

    @wrap("backward", fillers=True)
    def finish_backward(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        with self._layout.differentiating(event.loss):
            self._layout.backward(proceed)
