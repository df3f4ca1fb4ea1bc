"""Running the loss function eagerly: watched, or as a rehearsal that leaves no trace."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from evtrain import ConfigError, Trainer, map_tensors
from evtrain.events import LossFunction
from evtrain.toolkit import moved_generators, random_state_kept, tensors_of
from evtrain_plugins.capture.source import definition
from evtrain_plugins.capture.surroundings import SIMPLE, Surroundings
from evtrain_plugins.capture.tape import Tape, Unreplayable, is_plain, patched

# The loss function's output, and the names and values that it gave to `trainer.log`.
Outcome = tuple[Any, list[tuple[str, Any]]]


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
    elif isinstance(value, tuple | list):
        if not isinstance(value, PackedSequence):
            return type(value), *[outline(item, tensors) for item in value]
    elif isinstance(value, Mapping):
        return type(value), *value, *[outline(item, tensors) for item in value.values()]
    elif isinstance(value, SIMPLE):
        return type(value), value
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return type(value), *[outline(getattr(value, f.name), tensors) for f in fields]
    raise Unreplayable(
        f"the batch holds a {type(value).__name__} that is no plain tensor or number"
    )


def outputs_of(outcome: Outcome) -> list[Tensor]:
    """Each of its tensors once."""
    return list({id(tensor): tensor for tensor in tensors_of(outcome)}.values())


def with_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """A copy of `value` that has these in the place of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def replayable(outcome: Outcome) -> Outcome:
    def leaf(value: Any) -> Any:
        return value if isinstance(value, SIMPLE) else Absent(type(value).__name__)

    kept: Outcome = map_tensors(lambda tensor: tensor, outcome, leaf)
    return kept


@contextlib.contextmanager
def as_when_recorded() -> Iterator[None]:
    """Eager passes run like this too, so that they are the passes that get replayed."""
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
    """One eager pass, with its operations, and what later happens to its outputs."""

    def __init__(
        self,
        trainer: Trainer,
        fn: LossFunction,
        batch: Any,
        around: Surroundings,
        undone: bool = False,
    ) -> None:
        # Copies, so that where a batch lies in memory makes no difference.
        originals, self.line = tensors_of(batch), definition(fn)
        self.inputs = [tensor.clone() for tensor in originals]
        self.tape = tape = Tape(trainer.device, self.inputs, undone)
        moved = moved_generators(trainer.device, around.generators)
        with tape.watching():
            own = with_tensors(batch, self.inputs)
            self._outcome = [call(trainer, partial(fn, trainer.model), own)]
        for original, copy in zip(originals, self.inputs, strict=True):
            if tape.writes_inputs and not undone:
                original.copy_(copy)
        outputs = outputs_of(self._outcome[0])
        self.fault = tape.fault or self._own_fault(moved(), around, outputs)
        # The outputs that backward passes have reached, by their index.
        self.reached: list[int] = []
        self._is_differentiable = any(output.requires_grad for output in outputs)
        if self.fault is None:
            tape.note(replayable(self._outcome[0]), self.line)
            self._returned = set(map(tape.block_of, outputs))
            # Copies, since one output's gradient may pass through another.
            copies = {id(output): output.clone() for output in outputs}
            self._outcome = [map_tensors(lambda own: copies[id(own)], self._outcome[0])]
            for index, copy in enumerate(copies.values()):
                if copy.requires_grad:
                    copy.register_hook(partial(_note_gradient, self.reached, index))

    @property
    def lacks_backward(self) -> bool:
        """As when a guard has dropped the batch."""
        return self._is_differentiable and not self.reached

    def take_outcome(self) -> Outcome:
        return self._outcome.pop()

    def kept_tensor(self) -> str | None:
        """Once the step is over: the line whose tensor someone other than the loop still holds."""
        return self.tape.survivor(self._returned)

    def _own_fault(
        self, moved: list[str], around: Surroundings, outputs: list[Tensor]
    ) -> str | None:
        if moved:
            return f"{self.line} draws from {moved[0]}"
        if not around.are_unchanged():
            return f"{self.line} changes {around.change()}"
        if not all(map(is_plain, outputs)):
            return f"{self.line} returns a tensor that is no plain one"
        return None


def _note_gradient(reached: list[int], index: int, gradient: Tensor) -> None:
    # A backward pass that makes a graph is followed by another.
    reached += [index] * (1 + torch.is_grad_enabled())
