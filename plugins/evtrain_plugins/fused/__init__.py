"""Quicker optimizer steps, backward calls and batch reading, which change only the rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from evtrain import Pack, Trainer, replace, torch_internals
from evtrain.concerns import BatchReading, Replays, UpdateKernel
from evtrain.events import BackwardEvent, UpdateEvent
from evtrain_plugins.fused.kernels import Stepper, obstacle


class Fused(Pack):
    """Step Adam, AdamW and SGD on torch's fused kernels, and index a TensorDataset by batch.

    It steps aside for anything else: another class or a subclass, `fused=False` or a
    `foreach=`, step hooks, sparse gradients, a collate function, or loader workers.

    On an accelerator, the update is queued before the host reads whether a guard has vetoed it, so
    that the device never waits. A CPU has no queue to keep full, and reads first.

    Args:
        queue_on_cpu: Take the accelerator's order on a CPU too, in order to test it.
    """

    name = "fused"

    def __init__(self, queue_on_cpu: bool = False) -> None:
        self._queue_on_cpu = queue_on_cpu

    def declarations(self) -> list[object]:
        return [BatchReading(batch_reader), UpdateKernel(obstacle, self._queue_on_cpu)]

    def setup(self, trainer: Trainer) -> None:
        self._steppers: dict[Optimizer, Stepper] = {}

    @replace("optimizer_step", fallback=True, on_shards=True, divides=True, queued=True)
    def step(self, event: UpdateEvent) -> None:
        optimizer = event.optimizer
        if (stepper := self._steppers.get(optimizer)) is None:
            device, replays = event.trainer.device, event.trainer.declared(Replays)
            stepper = self._steppers[optimizer] = Stepper(optimizer, device, replays)
        if not stepper.step(event.gradients.divisor, event.gradients.skip):
            event.step_optimizer()

    @replace("backward", fallback=True)
    def backward(self, event: BackwardEvent) -> None:
        torch_internals.backward(event.loss, event.retain_graph, event.create_graph)


def batch_reader(loader: Any) -> Callable[[Any], Any] | None:
    """One lookup for each tensor, where the loader makes one for each sample."""
    is_plain = type(loader) is DataLoader and loader.collate_fn is default_collate
    if not is_plain or loader.num_workers or loader.batch_sampler is None:
        return None
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or any(
        t.layout != torch.strided for t in dataset.tensors
    ):
        return None

    def read(indices: Any) -> list[torch.Tensor]:
        for subset in subsets:
            indices = [subset.indices[index] for index in indices]
        rows = torch.as_tensor(indices, dtype=torch.int64, device="cpu")
        # index_select is the quicker, but takes no negative index, and none from another device.
        if min(indices) < 0 or not all(tensor.is_cpu for tensor in dataset.tensors):
            return [tensor[rows] for tensor in dataset.tensors]
        return [tensor.index_select(0, rows) for tensor in dataset.tensors]

    return read
