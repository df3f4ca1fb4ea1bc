"""Smaller micro-batches when memory runs out."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch

from evtrain import Pack, Trainer, on, wrap
from evtrain.events import BackwardEvent, BatchEvent, CheckpointEvent, StepEvent
from evtrain.sharding import ShardedLayout
from evtrain.toolkit import Snapshot, batch_size, buffer_slots, map_tensors, randomness

logger = logging.getLogger("evtrain")
_PIECES = "evtrain/pieces"


class AutoMicrobatch(Pack):
    """On out-of-memory, run the window again with its batches cut in twice as many pieces.

    The update is the same unless a batch's samples affect each other, as they do in BatchNorm and
    in a contrastive loss. With several ranks it can only retry under DDP, before a window's last
    backward pass. Otherwise the error is raised at once.
    """

    def setup(self, trainer: Trainer) -> None:
        self.pieces = 1
        self._buffers = Snapshot(buffer_slots(trainer.model))
        self._in_batch = self._reducing = False

    @wrap("step", fillers=True)
    def retry(self, event: StepEvent, proceed: Callable[[], Any]) -> None:
        exchanges = event.trainer.world.exchanges
        self._buffers.take()
        generators = randomness.capture(event.trainer.device)
        while True:
            event.pieces, self._in_batch, self._reducing = self.pieces, False, False
            try:
                proceed()
                return
            except RuntimeError as error:
                if not self._in_batch or not _is_out_of_memory(error):
                    raise
                if obstacle := self._obstacle(event, exchanges):
                    error.add_note(f"AutoMicrobatch cannot retry: {obstacle}.")
                    raise
            # Outside the except block, where the error no longer holds the failed pass's tensors.
            self.pieces *= 2
            self._buffers.restore()
            randomness.restore(generators, event.trainer.device)
            gc.collect()
            logger.warning(
                "Out of memory at step %d: batches now run in %d pieces.", event.count, self.pieces
            )

    @wrap("micro_batch", fillers=True)
    def note_batch(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        self._in_batch = True
        # New containers, since the loss function may take apart a batch that a retry will need.
        event.batch = map_tensors(lambda tensor: tensor, event.batch)
        proceed()
        self._in_batch = False

    @wrap("backward", fillers=True)
    def note_backward(self, event: BackwardEvent, proceed: Callable[[], Any]) -> None:
        is_sharded = isinstance(event.trainer.layout, ShardedLayout)
        self._reducing = is_sharded or (event.last and event.trainer.world.size > 1)
        proceed()
        self._reducing &= event.last

    # Not in a state_dict, of which only rank 0's is kept: each rank has its own number.
    @on("on_save")
    def save(self, event: CheckpointEvent) -> None:
        event.checkpoint.per_rank[_PIECES] = self.pieces

    @on("on_load")
    def load(self, event: CheckpointEvent) -> None:
        self.pieces = event.checkpoint.per_rank.get(_PIECES, self.pieces)

    def _obstacle(self, event: StepEvent, exchanges: int) -> str | None:
        world = event.trainer.world
        has_talked = isinstance(event.trainer.layout, ShardedLayout) or world.exchanges != exchanges
        if self._reducing or (world.size > 1 and has_talked):
            return "the backend is partway through the window. Use smaller batches, and accumulate"
        if all((batch_size(batch) or 1) <= self.pieces for batch in event.batches):
            return "a single item does not fit"
        return None


def _is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
