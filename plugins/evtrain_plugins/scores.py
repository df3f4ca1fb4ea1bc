"""torchmetrics objects in evaluation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from evtrain import ConfigError, Pack, Trainer, on, wrap
from evtrain.events import BatchEvent, EvalEvent


class TorchMetrics(Pack):
    """Add metrics to every evaluation, computed over all ranks' batches, each counted once.

    `inputs(output, batch)` gives the arguments of their `update`, from what the loss returned.

    Examples:
        >>> TorchMetrics({"auroc": AUROC("binary")}, lambda out, batch: (out["logits"], batch[1]))
    """

    def __init__(
        self, metrics: Mapping[str, Any], inputs: Callable[[Any, Any], tuple[Any, ...]]
    ) -> None:
        self._metrics = dict(metrics.items()) if hasattr(metrics, "items") else {}
        if not self._metrics or not all(hasattr(m, "compute") for m in self._metrics.values()):
            raise ConfigError(
                'TorchMetrics takes metrics by name, such as {"accuracy": Accuracy(...)}.'
            )
        self._inputs = inputs

    def setup(self, trainer: Trainer) -> None:
        def gather(tensor: Tensor, group: object = None) -> list[Tensor]:
            # A rank with no batches has a state of another shape and dtype, which torchmetrics'
            # own gathering cannot take.
            parts = trainer.mesh.exchange("gathering a metric's state", tensor.cpu())
            return [part.to(tensor.device) for part in [p for p in parts if p.numel()] or parts]

        for metric in self._metrics.values():
            metric.to(trainer.device)
            for part in metric.modules():
                part.dist_sync_fn = gather

    @on("on_eval_start")
    def reset(self, event: EvalEvent) -> None:
        for metric in self._metrics.values():
            metric.reset()

    @on("on_eval_batch")
    def update(self, event: BatchEvent) -> None:
        arguments = self._inputs(event.output, event.batch)
        for metric in self._metrics.values():
            metric.update(*arguments)

    @wrap("finish_evaluation", fillers=True)
    def compute(self, event: EvalEvent, proceed: Callable[[], Any]) -> None:
        proceed()
        for name, metric in self._metrics.items():
            # A rank without batches would warn that `update` was never called. torchmetrics has no
            # public way to say that the other ranks fill the state.
            metric._update_count = max(1, getattr(metric, "_update_count", 0))
            event.metrics.update(_numbers(name, metric.compute()))


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        parts: Any = value.items()
    elif isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim):
        parts = enumerate(value)
    else:
        yield name, float(value)
        return
    for key, part in parts:
        yield from _numbers(f"{name}/{key}", part)
