"""Deciding which passes are recorded, within the limits on shapes and memory, and checking them."""

import logging
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtrain import Trainer
from evtrain.errors import printable
from evtrain.events import BatchEvent, LossFunction
from evtrain.torch_internals import in_dispatch_mode
from evtrain_plugins.capture.buffers import Buffer
from evtrain_plugins.capture.cache import RecordingCache
from evtrain_plugins.capture.cpu import CpuGraphs
from evtrain_plugins.capture.cuda import CudaGraphs
from evtrain_plugins.capture.passes import Watched, outline
from evtrain_plugins.capture.recording import Graphs, Recording
from evtrain_plugins.capture.replay import Replay
from evtrain_plugins.capture.source import failed_line
from evtrain_plugins.capture.tape import Unreplayable

logger = logging.getLogger("evtrain")
WARMING_UP = "it is warming up"
LOOKED_INTO = "the loop or a pack looks into this pass"
# So many functions keep their graphs.
_MOST_FUNCTIONS = 16


class WarmUp(NamedTuple):
    """A pass that leads to a recording under this key. All but a shape's first are watched."""

    key: Hashable
    is_first: bool


class Recorder:
    """Holds the recordings of all functions."""

    def __init__(self, trainer: Trainer, most_shapes: int, max_bytes: int | None) -> None:
        device = trainer.device
        self._trainer, self._kind, self._most_shapes = trainer, device.type, most_shapes
        self.graphs: Graphs = (
            CpuGraphs(device) if device.type == "cpu" else CudaGraphs(device, self._drop_recordings)
        )
        self._max_bytes = max_bytes or self.graphs.capacity // 2
        self.buffers: dict[Tensor, Buffer] = {}
        self._caches: dict[tuple[int, int, bool], RecordingCache] = {}
        self._replay: Replay | None = None  # the last, whose activations are in the graphs' pool
        self._new_functions, self._is_full = 0, False

    def recordings(self) -> list[Recording]:
        return [each for cache in self._caches.values() for each in cache.recordings.values()]

    def cache_for(self, fn: LossFunction, training: bool) -> RecordingCache:
        """The function's own, which is made if it has none."""
        # A bound method is a new object each time.
        key = id(getattr(fn, "__func__", fn)), id(getattr(fn, "__self__", None)), training
        if (cache := self._caches.pop(key, None)) is None:
            cache, self._new_functions = RecordingCache(self._trainer, fn), self._new_functions + 1
            self._make_way_for(cache, training)
        else:
            self._new_functions = 0
        self._caches[key] = cache  # the latest come last
        return cache

    def choose(
        self, event: BatchEvent, cache: RecordingCache, batch: Any, tensors: list[Tensor]
    ) -> Recording | WarmUp | str:
        """How the pass should run. A text is a reason to run it eagerly.

        For a recording, `tensors` is filled with those of the batch.
        """
        is_looked_into = event.eager or in_dispatch_mode()
        if reason := cache.refusal or (is_looked_into and LOOKED_INTO) or cache.follow_changes():
            return reason
        autocast = torch.is_autocast_enabled(self._kind) and torch.get_autocast_dtype(self._kind)
        modes = autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        try:
            key = outline(batch, tensors), modes
            if (recording := cache.recordings.get(key)) is None:
                return self._warm_up(cache, key, batch, tensors)
        except Unreplayable as error:
            return cache.refuse(str(error))
        except RuntimeError as error:
            # A failed recording has changed nothing, so an eager pass can take over.
            cause = str(error).partition("\n")[0]
            return cache.refuse(f"recording {failed_line(error) or cache.line} failed ({cause})")
        if recording.has_missed:
            cache.restart(f"handlers keep changing how {cache.line} is differentiated")
            return WARMING_UP
        if recording.replays >= recording.next_check:
            self.take_pool()
            if fault := cache.staleness(recording, batch, tensors):
                raise cache.stale_error(recording, fault)
        return recording

    def take_pool(self, replay: Replay | None = None) -> None:
        """Note that a graph runs, and so overwrites the activations of the last replay."""
        if self._replay is not None:
            self._replay.is_fresh = False
        self._replay = replay

    def check_between_steps(self, is_wrapped: bool) -> None:
        """Check each recording of a training pass on its last batch, and raise if it is stale.

        If the pass `is_wrapped` by a handler, whose context is missing here, a difference proves
        nothing. The next pass then decides.
        """
        caches = [cache for (*_, training), cache in self._caches.items() if training]
        due = [(cache, recording) for cache in caches for recording in cache.unchecked()]
        for cache, recording in due:
            self.take_pool()
            try:
                with recording.training_modes():
                    fault = cache.staleness(recording, recording.batch, recording.inputs)
            except Exception as error:
                if not is_wrapped:
                    raise
                fault = f"{cache.line} raises {error!r}"
            if fault and not is_wrapped:
                raise cache.stale_error(recording, fault)
            if fault:
                recording.next_check = recording.replays
                message = (
                    f"Capture cannot confirm its replays since step {recording.checked_step}: "
                    f"outside your wrappers, {fault}. If no wrapper causes that, these weights "
                    "come from a pass that was out of date."
                )
                logger.warning("%s", printable(message))

    def _warm_up(
        self, cache: RecordingCache, key: Hashable, batch: Any, tensors: list[Tensor]
    ) -> Recording | WarmUp | str:
        if cache.calls.has_compiled_code and not self.graphs.records_compiled_code:
            raise Unreplayable(f"{cache.line} runs compiled code, which only a GPU can record")
        others = self.recordings()
        self._is_full &= bool(others)
        if len(cache.recordings) >= self._most_shapes:
            return f"its limit of shapes={self._most_shapes} is reached"
        if self._is_full:
            return self._no_room()
        if self._new_functions > 4 * _MOST_FUNCTIONS:
            return "a handler gives each pass a new function"
        if cache.count_pass(key) == 1:
            return WarmUp(key, is_first=True)
        recording = cache.record(key, batch, tensors, partial(self._record, cache.fn, batch))
        if recording is None:
            return WarmUp(key, is_first=False)
        if sum(each.nbytes for each in (*others, recording)) <= self._max_bytes:
            return recording
        if not others:
            raise Unreplayable(self._no_room())
        del cache.recordings[key]
        self._is_full = True
        return self._no_room()

    def _no_room(self) -> str:
        return f"its limit of max_bytes={self._max_bytes} is reached"

    def _record(self, fn: LossFunction, batch: Any, watched: Watched) -> Recording:
        self.take_pool()
        if not self.recordings():
            for parameter in self.buffers.keys() - set(self._trainer.layout.parameters.values()):
                del self.buffers[parameter]
        return Recording(self._trainer, self.graphs, self.buffers, fn, batch, watched)

    def _make_way_for(self, new: RecordingCache, training: bool) -> None:
        """Each `evaluate(data, lambda ...)` brings a new function, and the last is of no use."""
        for key, old in list(self._caches.items()):
            is_replaced = not (training or key[-1]) and old.line == new.line
            if is_replaced or len(self._caches) >= _MOST_FUNCTIONS:
                del self._caches[key]

    def _drop_recordings(self) -> None:
        for cache in self._caches.values():
            cache.recordings.clear()
