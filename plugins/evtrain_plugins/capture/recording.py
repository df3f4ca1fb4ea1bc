"""One shape's forward and backward graphs, and the check of them against an eager pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evtrain import Trainer, map_tensors
from evtrain.events import LossFunction
from evtrain.toolkit import randomness
from evtrain.torch_internals import foreach_copy_, function_modes, without_gradient_hooks
from evtrain_plugins.capture.buffers import Backward, Buffer, counted_as_own
from evtrain_plugins.capture.cpu import CpuGraphs
from evtrain_plugins.capture.cuda import CudaGraphs
from evtrain_plugins.capture.hooks import Hooks, register
from evtrain_plugins.capture.passes import (
    Outcome,
    Watched,
    call,
    no_trace,
    outputs_of,
    replayable,
    whole,
    with_tensors,
)
from evtrain_plugins.capture.source import Calls
from evtrain_plugins.capture.tape import REWINDS, Tape, Unreplayable, is_plain

Graphs = CpuGraphs | CudaGraphs
# A recording is checked after so many replays, and then at each multiple of the last number.
_CHECKS = (16, 128, 1000)


class _Objective(nn.Module):
    def __init__(self, fn: LossFunction, model: nn.Module) -> None:
        super().__init__()
        self.fn, self.model = fn, model

    def forward(self, batch: Any) -> Any:
        return self.fn(self.model, batch)


class Recording:
    """`run_forward` fills the `outputs`, and `backward` gives the gradients of the `parameters`.

    `reached` has the indices of the outputs at which that backward pass begins.
    """

    backward: Backward

    def __init__(
        self,
        trainer: Trainer,
        graphs: Graphs,
        buffers: dict[Tensor, Buffer],
        fn: LossFunction,
        batch: Any,
        watched: Watched,
    ) -> None:
        self._trainer, self._graphs = trainer, graphs
        self._objective = _Objective(fn, trainer.model)
        # It is recorded on an earlier batch, so that the first check cannot pass by leftovers.
        self.tape, self._line, self.inputs = watched.tape, watched.line, watched.inputs
        self.batch, self.reached = with_tensors(batch, self.inputs), sorted(watched.reached)
        self.written = list(self.tape.written.values())
        self._state = list(map(whole, self.written))
        self._state_before = _copies(self._state)
        self._trained = {n: p for n, p in self._objective.named_parameters() if p.requires_grad}
        kind = trainer.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._modes, self.replays = function_modes(), 0
        self.note_check()
        self._seeds_are_ones = True
        self.has_missed = False  # a backward pass was not the recorded one
        own = {p.untyped_storage().data_ptr() for p in self._trained.values()}
        for address in self.tape.trained.keys() - own if self.reached else ():
            raise Unreplayable(f"{self.tape.trained[address]} trains a tensor outside the model")
        if self.reached:
            self._watch_backward(watched.calls)
        self._record(buffers)

    def run_forward(self, tensors: list[Tensor]) -> Tensor | None:
        """Returns the generator's state from before, if the pass draws from it."""
        drawn = (
            randomness.default_generator(self._trainer.device).get_state()
            if self.tape.draws
            else None
        )
        if tensors:
            foreach_copy_(self.inputs, tensors)
        self._forward()
        if self.written:
            torch.autograd.graph.increment_version(self.written)
        self.replays += 1
        return drawn

    def note_check(self) -> None:
        """Note that the recording is right as of now, and when to check it again."""
        self.checked_step, self.checked_replays = self._trainer.state.step, self.replays
        periodic = (self.replays // _CHECKS[-1] + 1) * _CHECKS[-1]
        self.next_check = next((count for count in _CHECKS if count > self.replays), periodic)

    @contextmanager
    def training_modes(self) -> Iterator[None]:
        """Inside, torch's modes are those that the recorded training pass had around it."""
        with ExitStack() as stack:
            for mode in [each for each in self._modes if each not in function_modes()]:
                stack.enter_context(mode)
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(*self._autocast):
                yield

    def outcome_with(self, outputs: list[Tensor]) -> Outcome:
        """What the function would have returned and logged."""
        if self._is_one_tensor:
            return outputs[0], []
        outcome: Outcome = map_tensors(lambda own: outputs[self._indices[id(own)]], self._outcome)
        return outcome

    def set_seeds(self, seeds: list[Tensor] | None) -> None:
        """The gradients of the `reached` outputs, for `backward`. None stands for ones."""
        if seeds is not None:
            foreach_copy_(self._seeds, seeds)
        elif not self._seeds_are_ones:
            for seed in self._seeds:
                seed.fill_(1)
        self._seeds_are_ones = seeds is None

    def matches_eager(self, tensors: list[Tensor]) -> bool:
        """Whether a replay on this batch gives what an eager pass does. It leaves no trace."""
        trainer, trained, replays = self._trainer, list(self._trained.values()), self.replays
        with no_trace(trainer, self.written):
            outputs = self._eager(tensors)
            expected = [*([each] for each in _copies(outputs)), _copies(self._state)]
            found = [each for each in self._gradients(outputs, trained) if each is not None]
        with no_trace(trainer, self.written):
            self.run_forward(tensors)
            actual = [*([each] for each in _copies(self.outputs)), _copies(self._state)]
            self.set_seeds(None)
            gradients = self.backward.copies() if self.parameters else []
        self.replays = replays
        views = (view for each in self.tape.operations for view in each.results)
        tolerance = 5e-2 if any(view and view.dtype.itemsize == 2 for view in views) else 1e-3
        pairs = zip([*actual, gradients], [*expected, found], strict=True)
        return all(_are_close(*pair, tolerance) for pair in pairs)

    def differentiate_eagerly(
        self, tensors: list[Tensor], drawn: Tensor | None, seeds: dict[int, Tensor], hooks: Hooks
    ) -> dict[Tensor, Tensor]:
        """For a backward pass that is not the recorded one: run the same forward pass again."""
        trainer, trained = self._trainer, list(self._trained.values())
        create_graph = torch.is_grad_enabled()
        with no_trace(trainer, self.written):
            if self._state:
                foreach_copy_(self._state, self._state_before)
            if drawn is not None:
                randomness.default_generator(trainer.device).set_state(drawn)
            with self.training_modes():
                outputs = self._eager(tensors)
            register(hooks, outputs)
            reached, given = [outputs[index] for index in seeds], list(seeds.values())
            with without_gradient_hooks(trained):
                found = torch.autograd.grad(
                    reached, trained, given, None, create_graph, allow_unused=True
                )
        return {
            p: gradient for p, gradient in zip(trained, found, strict=True) if gradient is not None
        }

    def _watch_backward(self, calls: Calls) -> None:
        """Refuse what a replay of the backward pass would leave out. It leaves no trace."""
        tape, leaves = Tape(self._trainer.device, self.inputs, undoable=True), self._new_leaves()
        # A GPU's backward pass would run in another thread, whose calls are not seen.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, no_trace(self._trainer, []), tape.watching(), calls.noting():
            outputs = outputs_of(self._call_with(leaves))
            found = self._gradients(outputs, [*leaves.values(), *self._trained.values()])
        for name, gradient in zip(leaves, found[len(leaves) :], strict=True):
            if gradient is not None:
                raise Unreplayable(f"{self._line} reaches {name} other than through the model")
        returned = {tape.block_of(each) for each in found if each is not None and is_plain(each)}
        del outputs, found
        if tape.rewinds:
            raise Unreplayable(f"{self._line} {REWINDS}")
        if len(tape.written) > len(self.written):
            raise Unreplayable(f"the backward pass of {self._line} changes a tensor in place")
        if tape.survivor(returned):
            raise Unreplayable(f"the backward pass of {self._line} makes a tensor that is kept")

    def _new_leaves(self) -> dict[str, Tensor]:
        """Stand-ins for the parameters, whose own autograd nodes belong to the default stream."""
        return {name: nn.Parameter(p.detach()) for name, p in self._trained.items()}

    def _call_with(self, leaves: dict[str, Tensor]) -> Outcome:
        def objective(batch: Any) -> Any:
            return torch.func.functional_call(self._objective, leaves, (batch,))

        return call(self._trainer, objective, with_tensors(self.batch, self.inputs))

    def _record(self, buffers: dict[Tensor, Buffer]) -> None:
        leaves = self._new_leaves()

        def forward() -> Outcome:
            if self._state:
                foreach_copy_(self._state_before, self._state)
            return replayable(self._call_with(leaves))

        # torch.compile must not compile, nor a library set itself up, during the recording.
        with no_trace(self._trainer, self.written), self._graphs.rehearsing():
            self._find_parameters(self._gradients(outputs_of(forward()), list(leaves.values())))
        if any(leaves[name].data_ptr() != p.data_ptr() for name, p in self._trained.items()):
            raise Unreplayable(f"{self._line} moves its weights in memory, as cuDNN's LSTM does")
        for parameter in self.parameters:
            if parameter not in buffers or not buffers[parameter].fits():
                buffers[parameter] = Buffer(parameter)
        before = self._graphs.allocated()
        outcome, self._forward = self._graphs.record(forward)
        outputs = outputs_of(outcome)
        self._keep_outputs(outcome, outputs)
        self._seeds = [torch.ones_like(self.outputs[index]) for index in self.reached]

        def backward() -> list[Tensor]:
            found = self._gradients(outputs, list(leaves.values()), self._seeds)
            return [gradient for gradient in found if gradient is not None]

        if self.reached:
            with counted_as_own(own := [buffers[parameter] for parameter in self.parameters]):
                tensors = [buffer.tensor for buffer in own]
                self.backward = Backward(own, *self._graphs.record_backward(backward, tensors))
        self.nbytes = max(self._graphs.allocated() - before, 0)

    def _keep_outputs(self, outcome: Outcome, outputs: list[Tensor]) -> None:
        self.differentiable = [index for index, each in enumerate(outputs) if each.requires_grad]
        self.outputs = [output.detach() for output in outputs]
        self._indices = {id(output): index for index, output in enumerate(self.outputs)}
        detached = dict(zip(map(id, outputs), self.outputs, strict=True))
        self._outcome: Outcome = map_tensors(lambda own: detached[id(own)], outcome)
        self._is_one_tensor = isinstance(outcome[0], Tensor) and not outcome[1]

    def _find_parameters(self, gradients: tuple[Tensor | None, ...]) -> None:
        pairs = zip(self._trained.values(), gradients, strict=True)
        self.parameters: list[Tensor] = [p for p, gradient in pairs if gradient is not None]
        if any(gradient is not None and gradient.is_sparse for gradient in gradients):
            raise Unreplayable(f"{self._line} gives a sparse gradient")

    def _eager(self, tensors: list[Tensor]) -> list[Tensor]:
        batch = with_tensors(self.batch, _copies(tensors))
        return outputs_of(call(self._trainer, self._objective, batch))

    def _gradients(
        self, outputs: list[Tensor], leaves: list[Any], seeds: list[Tensor] | None = None
    ) -> tuple[Any, ...]:
        if not self.reached:
            return (None,) * len(leaves)
        reached = [outputs[index] for index in self.reached]
        kind = self._trainer.device.type
        with torch.autocast(kind, enabled=False), without_gradient_hooks(leaves):
            seeds = seeds or list(map(torch.ones_like, reached))
            return torch.autograd.grad(reached, leaves, seeds, allow_unused=True)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _are_close(actual: list[Tensor], expected: list[Any], tolerance: float) -> bool:
    """By norms, since a GPU's kernels may sum in another order each time."""
    if not actual or [each.shape for each in actual] != [each.shape for each in expected]:
        return not actual and not expected

    def finite(tensor: Tensor) -> Tensor:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.detach().to(wide).nan_to_num(0, 0, 0)

    norm = torch.linalg.vector_norm
    sizes = torch.stack([norm(finite(each)).double() for each in expected])
    gaps = torch.stack(
        [norm(finite(a) - finite(b)).double() for a, b in zip(actual, expected, strict=True)]
    )
    # A gradient that is zero but for rounding is judged beside the others.
    return bool((gaps <= tolerance * sizes.clamp(min=1e-2 * norm(sizes))).all())
