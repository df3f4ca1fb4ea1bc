"""Running the loss function eagerly: watched, or as a rehearsal that leaves no trace."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from evtrain import ConfigError, Trainer, map_tensors
from evtrain.events import LossFunction
from evtrain.toolkit import moved_generators, random_state_kept, tensors_of
from evtrain_plugins.capture.source import Calls, definition
from evtrain_plugins.capture.surroundings import SIMPLE, Surroundings
from evtrain_plugins.capture.tape import Tape, Unreplayable, is_plain, patched

# The loss function's output, and the names and values that it gave to `trainer.log`.
Outcome = tuple[Any, list[tuple[str, Any]]]
_SEQUENCES = (tuple, list)


@dataclass(frozen=True)
class Absent:
    """Stands in a replayed output for an object that is no tensor, such as a model's cache."""

    kind: str

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("to", "ndim"):
            raise AttributeError(name)
        raise ConfigError(
            f"Capture replays tensors, and cannot give back the {self.kind} in the loss function's "
            "output. Return the tensors that you need from it, or leave Capture out."
        )


def outline(value: Any, tensors: list[Tensor]) -> Any:
    """All of a batch but its tensors' values. Those are listed in `map_tensors`' order."""
    if isinstance(value, Tensor):
        tensors.append(value)
        if type(value) is Tensor and value.layout is torch.strided and not value.requires_grad:
            return value.shape, value.dtype, value.stride()
    elif isinstance(value, _SEQUENCES):
        if not isinstance(value, PackedSequence):
            return type(value), *map(outline, value, repeat(tensors))
    elif isinstance(value, Mapping):
        return type(value), *value, *map(outline, value.values(), repeat(tensors))
    elif isinstance(value, SIMPLE):
        return type(value), value
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return type(value), *[outline(getattr(value, f.name), tensors) for f in fields]
    raise Unreplayable(
        f"the batch holds a {type(value).__name__} that is no plain tensor or number"
    )


def outputs_of(outcome: Outcome) -> list[Tensor]:
    """The outcome's tensors, each of them once."""
    return list({id(tensor): tensor for tensor in tensors_of(outcome)}.values())


def with_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """A copy of `value` that has these in the place of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def replayable(outcome: Outcome) -> Outcome:
    """The outcome with `Absent` in the place of whatever a replay cannot give back."""

    def leaf(value: Any) -> Any:
        return value if isinstance(value, SIMPLE) else Absent(type(value).__name__)

    kept: Outcome = map_tensors(lambda tensor: tensor, outcome, leaf)
    return kept


@contextlib.contextmanager
def as_when_recorded() -> Iterator[None]:
    """Eager passes run like this too, so that they give just what a replay would."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a cached cast would be frozen into the graph
    # transformers leaves out its own host reads if it believes that CUDA is recording.
    library, name = sys.modules.get("transformers.utils.import_utils"), "is_cuda_stream_capturing"
    try:
        with patched(library, name, _yes) if hasattr(library, name) else contextlib.nullcontext():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
        torch.clear_autocast_cache()  # in case the function has turned it on again


def _yes() -> bool:
    return True


def call(trainer: Trainer, fn: Callable[[Any], Any], batch: Any) -> Outcome:
    """Run `fn(batch)`, and hold back what it logs."""
    with trainer.collecting_logs() as logs, as_when_recorded():
        return fn(batch), logs


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's storage, flat. Autograd does not see what is written through it."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


@contextlib.contextmanager
def no_trace(trainer: Trainer, written: list[Tensor]) -> Iterator[None]:
    """Afterwards the generators, the model's buffers and these tensors are as they were."""
    tensors = list(map(whole, [*written, *filter(is_plain, trainer.model.buffers())]))
    before = [tensor.clone() for tensor in tensors]
    try:
        with random_state_kept(trainer.device):
            yield
    finally:
        for tensor, copy in zip(tensors, before, strict=True):
            tensor.copy_(copy)


class Watched:
    """One eager pass, with its operations, and what later happens to its outputs.

    Operations can only be seen in uncompiled code. A pass that `is_real` runs compiled code as any
    other pass does, so that a resumed run is exact, and then leaves the tape empty. The writes of
    one that is not real are undone.
    """

    def __init__(
        self,
        trainer: Trainer,
        fn: LossFunction,
        batch: Any,
        surroundings: Surroundings,
        calls: Calls,
        is_real: bool = True,
    ) -> None:
        # Copies, so that where a batch lies in memory makes no difference.
        originals, self.line, self.calls = tensors_of(batch), definition(fn), calls
        self.inputs = [tensor.clone() for tensor in originals]
        self.tape = tape = Tape(trainer.device, self.inputs, undoable=not is_real)
        moved = moved_generators(trainer.device, surroundings.generators)
        function = partial(fn, trainer.model)
        if is_compiled := is_real and calls.has_compiled_code:
            outcome = call(trainer, function, batch)
        else:
            with tape.watching(), calls.noting():
                outcome = call(trainer, function, with_tensors(batch, self.inputs))
        if is_real and tape.writes_inputs:
            for original, copy in zip(originals, self.inputs, strict=True):
                original.copy_(copy)
        self._outcome, self._outputs = outcome, outputs_of(outcome)
        self.fault = tape.fault or self._own_fault(moved(), surroundings)
        # The outputs that backward passes have reached, by their index.
        self.reached: list[int] = []
        self._is_differentiable = any(output.requires_grad for output in self._outputs)
        if self.fault is None and not is_compiled:
            tape.note(replayable(outcome), self.line)
            self._returned = set(map(tape.block_of, self._outputs))
        if self.fault is None:
            self._outcome = self._with_watched_copies(outcome)

    @property
    def lacks_backward(self) -> bool:
        """Whether no backward pass has followed, as when a guard has dropped the batch."""
        return self._is_differentiable and not self.reached

    def take_outcome(self) -> tuple[Outcome, list[Tensor]]:
        """The outcome for the handlers, and the tensors that the function itself has returned."""
        taken = self._outcome, self._outputs
        del self._outcome, self._outputs
        return taken

    def kept_tensor(self) -> str | None:
        """Once the step is over: the line whose tensor someone other than the loop still holds."""
        return self.tape.survivor(self._returned)

    def _with_watched_copies(self, outcome: Outcome) -> Outcome:
        """Only copies show where a backward pass begins, since one output may lead to another."""
        copies = {id(output): output.clone() for output in self._outputs}
        for index, copy in enumerate(copies.values()):
            if copy.requires_grad:
                copy.register_hook(partial(_note_gradient, self.reached, index))
        copied: Outcome = map_tensors(lambda own: copies[id(own)], outcome)
        return copied

    def _own_fault(self, moved: list[str], surroundings: Surroundings) -> str | None:
        if moved:
            return f"{self.line} draws from {moved[0]}"
        if not surroundings.are_unchanged():
            return f"{self.line} changes {surroundings.change()}"
        if not all(map(is_plain, self._outputs)):
            return f"{self.line} returns a tensor that is no plain one"
        return None


def _note_gradient(reached: list[int], index: int, gradient: Tensor) -> None:
    # A backward pass that makes a graph is followed by another.
    reached += [index] * (1 + torch.is_grad_enabled())
