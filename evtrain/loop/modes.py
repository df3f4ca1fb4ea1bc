"""Training and evaluation modes, of the model and of optimizers that have them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from evtrain.loop.job import Job
from evtrain.parallel.layout import own_name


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
    """The parts of a model that are in eval mode only because `from_pretrained` left them so."""

    def __init__(self, model: nn.Module) -> None:
        self._in_eval = {} if _all_in_eval_mode(model) else dict(_loaded_in_eval_mode(model))
        # If the user calls `eval()` on such a part, it must stay so, but that call would leave no
        # sign. So until training begins, one layer that ignores its mode is set to training mode.
        self._markers = {
            part: layer
            for part in self._in_eval
            for layer in part.modules()
            if type(layer) in (nn.Linear, nn.Conv2d, nn.ModuleList)
        }
        for layer in self._markers.values():
            layer.training = True

    @property
    def any_in_eval(self) -> bool:
        return bool(self._in_eval)

    def enter_training_mode(self) -> None:
        """Switch the parts that now hold something trainable."""
        for part, holder in list(self._in_eval.items()):
            marker = self._markers.pop(part, None)
            if part.training or (marker is not None and not marker.training):
                del self._in_eval[part]
            elif any(parameter.requires_grad for parameter in holder.parameters()):
                del self._in_eval[part]
                part.train()
            elif marker is not None:
                marker.training = False


class SwitchedModes:
    """The modules whose mode was switched after the first step, as by a handler that thaws them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_first: dict[str, bool] = {}
        self._switched: dict[str, bool] = {}

    def enter_training_mode(self, parts: PretrainedParts) -> None:
        """Switch the `parts` that are due. Each is switched only once, so no load undoes it."""
        if not parts.any_in_eval:  # which spares each `train_step` a walk over the model
            return
        modules = self._modules() if self._at_first else {}
        in_eval = [name for name, module in modules.items() if not module.training]
        parts.enter_training_mode()
        self._at_first |= {name: True for name in in_eval if modules[name].training}

    def note_start(self) -> None:
        """Call it before a step, once the modes are set. Only the first call counts."""
        if not self._at_first:
            self._at_first = {name: module.training for name, module in self._modules().items()}
            self.load_state_dict(self._switched)

    def state_dict(self) -> dict[str, bool]:
        # A model that is in eval mode as a whole is being evaluated, and does not train so.
        if self._at_first and self._model.training:
            self._switched = {
                name: module.training
                for name, module in self._modules().items()
                if name in self._switched or self._at_first.get(name) is (not module.training)
            }
        return self._switched

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._switched, wanted = state, self._at_first | state
        if self._at_first and self._model.training:
            for name, module in self._modules().items():  # parents come first
                if wanted.get(name) is (not module.training):
                    module.train(wanted[name])

    def _modules(self) -> dict[str, nn.Module]:
        return {own_name(f"{name}."): module for name, module in self._model.named_modules()}


def _loaded_in_eval_mode(holder: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The outermost pretrained parts, each with the module that holds its trained parameters."""
    # peft keeps a trained prompt beside its base model, not inside.
    part: Any = getattr(type(holder), "get_base_model", lambda own: own)(holder)
    # One that was built from its config has no path, and began in training mode.
    if hasattr(type(part), "save_pretrained") and getattr(part, "name_or_path", None) != "":
        yield from () if part.training else [(part, holder)]
    else:
        for child in holder.children():
            yield from _loaded_in_eval_mode(child)


def enter_training_mode(model: nn.Module) -> None:
    """Switch a model that is wholly in eval mode. A mix of modes is taken to be on purpose."""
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
