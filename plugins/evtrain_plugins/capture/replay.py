"""One replay of a forward graph, and the way from its outputs to the backward graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evtrain_plugins.capture.hooks import Hooks
from evtrain_plugins.capture.recording import Recording


class Replay:
    """Runs the forward graph. Subclasses give copies of its outputs, which later replays spare."""

    # True until its backward pass, or another replay, takes the memory of its activations.
    is_fresh = True
    _hooks: Hooks | None = None

    def __init__(self, recording: Recording, tensors: list[Tensor]) -> None:
        self._recording, self._tensors = recording, tensors
        self._drawn = recording.run_forward(tensors)

    def _fits_graph(self, seeds: dict[int, Tensor]) -> bool:
        """Whether the backward graph can serve. If so, it is given these gradients of the outputs.

        It cannot serve a second backward pass, one that makes a graph, or one from other outputs.
        """
        recording, was_fresh, self.is_fresh = self._recording, self.is_fresh, False
        is_usual = list(seeds) == recording.reached and not self._hooks
        if was_fresh and is_usual and not torch.is_grad_enabled():
            recording.set_seeds(list(seeds.values()))
            return True
        recording.has_missed = True
        return False

    def _differentiate_eagerly(self, seeds: dict[int, Tensor]) -> dict[Tensor, Tensor]:
        hooks = self._hooks or {}
        return self._recording.differentiate_eagerly(self._tensors, self._drawn, seeds, hooks)


class DirectReplay(Replay):
    """For a pass that only the loop differentiates. Its gradients bypass autograd."""

    def outputs(self) -> list[Tensor]:
        """Those that need a gradient are leaves, at which the loop's backward pass ends."""
        self._outputs = outputs = list(map(Tensor.clone, self._recording.outputs))
        for index in self._recording.differentiable:
            outputs[index].requires_grad_()
        return outputs

    def backward(self, loss: Tensor, differentiate: Callable[[], Any]) -> None:
        """The loop's backward pass. `differentiate` runs autograd from `loss` to the outputs."""
        recording, outputs = self._recording, self._outputs
        if self.is_fresh and len(recording.reached) == 1 and loss is outputs[recording.reached[0]]:
            recording.set_seeds(None)
            recording.backward.accumulate()
            return
        differentiate()
        seeds = {i: output.grad for i, output in enumerate(outputs) if output.grad is not None}
        with torch.no_grad():
            if self._fits_graph(seeds):
                recording.backward.accumulate()
            elif seeds:
                _accumulate(self._differentiate_eagerly(seeds))


class AutogradReplay(Replay):
    """The whole pass is one node of autograd's graph, so anyone may differentiate it."""

    def outputs(self) -> list[Tensor]:
        """Those that need a gradient lead to the parameters."""
        recording = self._recording
        outputs = list(map(Tensor.clone, recording.outputs))
        if recording.differentiable:
            copies = [outputs[index] for index in recording.differentiable]
            results = _Node.apply(self, copies, *recording.parameters)  # type: ignore[no-untyped-call]
            for index, result in zip(recording.differentiable, results, strict=True):
                outputs[index] = result
        return outputs

    def add_hooks(self, hooks: Hooks) -> None:
        """Hooks for the outputs' gradients, which only an eager backward pass can call."""
        self._hooks = hooks

    def gradients(self, given: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """The gradients of the recording's parameters, from those of the outputs."""
        recording = self._recording
        pairs = zip(recording.differentiable, given, strict=True)
        seeds = {index: seed for index, seed in pairs if seed is not None}
        if self._fits_graph(seeds):
            return [*recording.backward.copies()]
        found = self._differentiate_eagerly(seeds)
        own = [found.pop(parameter, None) for parameter in recording.parameters]
        _accumulate(found)
        return own


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, replay: AutogradReplay, outputs: list[Tensor], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        context.replay = replay
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.replay.gradients(seeds)


def _accumulate(gradients: dict[Tensor, Tensor]) -> None:
    if gradients:
        torch.autograd.backward(list(gradients), list(gradients.values()))
