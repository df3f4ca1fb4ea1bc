"""Training and evaluation modes, of the model and of optimizers that have them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from evtrain.loop.job import Job


class OptimizerModes:
    """Schedule-free optimizers keep other weights for evaluation than for training."""

    def __init__(self, trainer: Job) -> None:
        self._trainer = trainer
        self.training: bool | None = None  # not known at first, or after a load

    def set(self, training: bool) -> bool:
        """Returns the earlier mode."""
        before, self.training = self.training, training
        if before != training:
            method = "train" if training else "eval"
            if switched := [each for each in self._trainer.optimizers if hasattr(each, method)]:
                with self._trainer.layout.changing_shards():
                    for optimizer in switched:
                        getattr(optimizer, method)()
        return bool(before)


def enter_training_mode(model: nn.Module) -> None:
    """Modes are the user's, unless the whole model is in eval mode."""
    if not model.training and not any(module.training for module in model.modules()):
        model.train()


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Parents come first, and `train` is called because modules may override it.
        for module, training in modes:
            if module.training != training:
                module.train(training)
