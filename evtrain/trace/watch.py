"""Checksums of the training state, taken between handlers to find out who changes it."""

import random
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy
import torch
from torch import Tensor

from evtrain.events import BackwardEvent, BatchEvent
from evtrain.parallel.layout import Layout
from evtrain.trace.recorder import Recorder
from evtrain.trace.sink import clipped, number
from evtrain.trace.tensors import checksum, norm, tensors_in
from evtrain.trainer.trainer import Trainer

_MOST_PARTS = 4


class _Reading(NamedTuple):
    name: str
    checksums: Sequence[int]
    # These two are worked out only for a value that has changed.
    size: Callable[[], float] | None = None
    parts: Callable[[list[int]], dict[str, Any]] | None = None


class Watch:
    """Records the values that differ from the last look."""

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._seen: dict[str, Sequence[int]] = {}
        # Until then, `trainer.layout` would run the prepare stage.
        self._prepared = False

    def begin(self, layout: Layout) -> None:
        """The prepare stage has given this layout."""
        self._prepared = True
        # A backend that divides only the optimizer's work still gives each rank other weights.
        trainable = {id(p): p.numel() for p in layout.parameters.values() if p.requires_grad}
        own = sum(piece.numel() for piece in layout.weights())
        self._recorder.sink.note(sharded=layout.sharded or own < sum(trainable.values()))

    def look(self, event: Any) -> None:
        """Take the checksums of everything, and record what has changed."""
        if not self._prepared:
            return
        for reading in (*_of_event(event), *self._of_model(), *self._of_generators()):
            before = self._seen.get(reading.name)
            if before != reading.checksums:
                self._seen[reading.name] = reading.checksums
                self._record(reading, before or ())

    def _record(self, reading: _Reading, before: Sequence[int]) -> None:
        name, checksums, size, parts = reading
        details: dict[str, Any] = {} if size is None else {"size": number(size())}
        if parts is not None and len(before) == len(checksums):
            changed = [index for index, old in enumerate(before) if old != checksums[index]]
            if len(changed) <= _MOST_PARTS:
                details |= parts(changed)
        digest = f"{zlib.crc32(array('I', checksums)):08x}"
        self._recorder.sink.note(changed=name, step=self._recorder.step, digest=digest, **details)

    def _of_model(self) -> Iterator[_Reading]:
        layout = self._trainer.layout
        for name, pieces in (("weights", layout.weights()), ("gradients", _gradients(layout))):
            checksums = list(map(checksum, pieces))
            yield _Reading(name, checksums, partial(norm, pieces), partial(_parts, layout, pieces))
        groups = [group for each in self._trainer.optimizers for group in each.param_groups]
        rates = [float(group.get("lr") or 0) for group in groups]
        yield _Reading(
            "lr",
            [zlib.crc32(rate.hex().encode()) for rate in rates],
            lambda: max(rates, default=0),
            lambda changed: {"parts": [f"group {index}" for index in changed]},
        )

    def _of_generators(self) -> Iterator[_Reading]:
        _, keys, *position = cast(tuple[Any, ...], numpy.random.get_state())
        yield _Reading("random.python", [zlib.crc32(array("I", random.getstate()[1]))])
        yield _Reading("random.numpy", [zlib.crc32(keys), zlib.crc32(repr(position).encode())])
        yield _Reading("random.torch", [checksum(torch.get_rng_state())])
        if (device := self._trainer.device).type != "cpu":
            state = torch.get_device_module(device).get_rng_state(device)
            yield _Reading("random.device", [checksum(state)])


def _of_event(event: Any) -> Iterator[_Reading]:
    if not isinstance(event, BatchEvent | BackwardEvent):
        return
    yield _Reading("batch", list(map(checksum, tensors_in(event.batch))))
    loss = event.loss
    if isinstance(loss, Tensor) and any(each.numel() == 1 for each in tensors_in(loss)):
        name = "loss" if isinstance(event, BatchEvent) else "scaled loss"
        yield _Reading(name, [checksum(loss)], lambda: float(loss.item().real))


def _gradients(layout: Layout) -> list[Tensor]:
    """The layout coalesces sparse gradients in place, which would change how later sums round."""
    whole = () if layout.sharded else layout.parameters.values()
    sparse = [(p, p.grad) for p in whole if p.grad is not None and p.grad.is_sparse]
    pieces = layout.gradients()
    for parameter, gradient in sparse:
        parameter.grad = gradient
    return pieces


def _parts(layout: Layout, pieces: Sequence[Tensor], changed: list[int]) -> dict[str, Any]:
    """Name the changed tensors by their addresses. A backend's own pieces only get numbers."""
    known = {
        tensor.data_ptr(): name
        for name, parameter in ({} if layout.sharded else layout.parameters).items()
        for tensor in tensors_in((parameter, parameter.grad))
    }
    names = [clipped(known.get(pieces[i].data_ptr(), f"piece {i}")) for i in changed]
    zeroed = not any(pieces[index].any() for index in changed)
    return {"parts": names, **({"zeroed": True} if zeroed else {})}
