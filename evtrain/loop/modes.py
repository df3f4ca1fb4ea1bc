"""Training and evaluation modes, of the model and of optimizers that have them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


class PretrainedParts:
    """The parts of a model that are in eval mode only because `from_pretrained` left them so.

    They are woken when the trainer is built, so that any mode set afterwards is the user's.
    """

    def __init__(self, model: nn.Module) -> None:
        self._asleep: list[tuple[nn.Module, nn.Module]] = []
        for holder in () if _all_in_eval_mode(model) else model.modules():
            # peft keeps a trained prompt beside its base model, not inside.
            part: Any = getattr(type(holder), "get_base_model", lambda own: own)(holder)
            # One that was built from its config has no path, and began in training mode.
            is_loaded = hasattr(part, "save_pretrained") and getattr(part, "name_or_path", 1) != ""
            if is_loaded and not part.training:
                self._asleep.append((holder, part))
        self.wake()

    def wake(self) -> None:
        """Put those that now hold something trainable in training mode."""
        for holder, part in self._asleep:
            if not part.training and any(p.requires_grad for p in holder.parameters()):
                part.train()
        self._asleep = [(holder, part) for holder, part in self._asleep if not part.training]


def enter_training_mode(model: nn.Module) -> None:
    """Modes are the user's, unless the whole model is in eval mode."""
    if _all_in_eval_mode(model):
        model.train()


def _all_in_eval_mode(model: nn.Module) -> bool:
    return not model.training and not any(module.training for module in model.modules())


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
