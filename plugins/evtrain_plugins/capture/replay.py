"""One replay of a forward graph, and the way from its outputs to the backward graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evtrain_plugins.capture.buffers import add_to_gradients, copied_gradients
from evtrain_plugins.capture.recording import Recording


class Replay:
    """`outputs` are copies, which stay as they are through later replays.

    If it is `direct`, nobody differentiates but the loop, and gradients bypass autograd.
    """

    def __init__(self, recording: Recording, tensors: list[Tensor], direct: bool) -> None:
        self._recording, self._tensors = recording, tensors
        self._drawn = recording.run_forward(tensors)
        # Until its backward pass, or another replay, takes the memory of its activations.
        self.is_fresh = True
        self._leaves: dict[int, Tensor] = {}
        self._only_node: Any = None
        outputs, differentiable = list(recording.outputs), recording.differentiable
        if differentiable and not direct:
            results = _ThroughAutograd.apply(self, *recording.parameters)  # type: ignore[no-untyped-call]
            for index, result in zip(differentiable, results, strict=True):
                outputs[index] = result
        for index, output in enumerate(recording.outputs):
            if index not in differentiable:
                outputs[index] = output.clone()
            elif direct:
                self._leaves[index] = leaf = output.detach().requires_grad_()
                outputs[index] = leaf.clone()
        if direct and len(recording.reached) == 1:
            self._only_node = outputs[recording.reached[0]].grad_fn
        self.outputs = outputs

    def copies(self) -> tuple[Tensor, ...]:
        recording = self._recording
        return tuple(recording.outputs[index].clone() for index in recording.differentiable)

    def finish_directly(self, loss: Tensor, differentiate: Callable[[], Any]) -> None:
        """The loop's backward pass. `differentiate` runs autograd from `loss` to the outputs."""
        recording = self._recording
        if self.is_fresh and loss.grad_fn is self._only_node is not None:
            self.is_fresh = False
            recording.set_seeds(None)
            add_to_gradients(recording.buffers, recording.backward)
            return
        differentiate()
        seeds = {i: leaf.grad for i, leaf in self._leaves.items() if leaf.grad is not None}
        with torch.no_grad():
            if self._use_graph(seeds):
                add_to_gradients(recording.buffers, recording.backward)
            elif seeds:
                _accumulate(recording.differentiate_eagerly(self._tensors, self._drawn, seeds))

    def gradients(self, given: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """For autograd: those of the recording's parameters, from those of the outputs."""
        recording = self._recording
        pairs = zip(recording.differentiable, given, strict=True)
        seeds = {index: seed for index, seed in pairs if seed is not None}
        if self._use_graph(seeds):
            return [*copied_gradients(recording.buffers, recording.backward)]
        found = recording.differentiate_eagerly(self._tensors, self._drawn, seeds)
        own = [found.pop(parameter, None) for parameter in recording.parameters]
        _accumulate(found)
        return own

    def _use_graph(self, seeds: dict[int, Tensor]) -> bool:
        """Not for a second backward pass, one that makes a graph, or one from other outputs."""
        recording, was_fresh, self.is_fresh = self._recording, self.is_fresh, False
        if not was_fresh or torch.is_grad_enabled() or list(seeds) != recording.reached:
            recording.has_missed = True
            return False
        recording.set_seeds(list(seeds.values()))
        return True


class _ThroughAutograd(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replay: Replay, *parameters: Tensor) -> tuple[Tensor, ...]:
        context.replay = replay
        context.set_materialize_grads(False)
        return replay.copies()

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.replay.gradients(seeds)


def _accumulate(gradients: dict[Tensor, Tensor]) -> None:
    if gradients:
        torch.autograd.backward(list(gradients), list(gradients.values()))
