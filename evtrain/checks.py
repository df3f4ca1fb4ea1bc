"""Refusals of bad input, made before any weight changes."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.errors import ConfigError, unfit_signature
from evtrain.metrics import describe

if TYPE_CHECKING:
    from evtrain.phases import Phase


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"The model is {describe(model)}. Pass an nn.Module as the first argument."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ConfigError(
            f"The model is wrapped in {type(model).__name__}. Pass `model.module`: packs do the "
            "wrapping."
        )


def check_shardable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        if module.max_norm is not None and module.weight.requires_grad:
            raise ConfigError(
                f"{name or 'The model'} has max_norm, so its forward pass changes its weight, "
                "which no sharding pack can follow. Limit the norm of its output instead."
            )


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Refuse what cannot be called as `name(*parameters)`."""
    usage = f"{name} must be a function of ({', '.join(parameters)})"
    # nn.MSELoss() and F.cross_entropy would take the two arguments, and fail obscurely.
    is_criterion = getattr(function, "__module__", None) in (
        "torch.nn.modules.loss",
        "torch.nn.functional",
    )
    if not callable(function) or is_criterion:
        example = " For example: lambda model, batch: criterion(model(batch[0]), batch[1])."
        raise ConfigError(f"{usage}, not {function!r}.{example if is_criterion else ''}")
    if (signature := unfit_signature(function, *parameters)) is not None:
        raise ConfigError(f"{usage}, but it takes {signature}.")


def check_optimizers(model: nn.Module, phases: Sequence["Phase"]) -> None:
    """Phases may share parameters, but one phase must not step a parameter twice."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for phase in phases:
        if not phase.optimizers:
            raise ConfigError("There is no optimizer. Pass one, built on model.parameters().")
        seen: set[int] = set()
        for optimizer in phase.optimizers:
            _check_optimizer(optimizer, names, seen)


def _check_optimizer(optimizer: Optimizer, names: dict[int, str], seen: set[int]) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise ConfigError(
            f"The optimizer is {describe(optimizer)}. Pass a torch optimizer or a list."
        )
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if id(parameter) not in names:
            raise ConfigError(
                f"The {type(optimizer).__name__} optimizer holds a parameter of shape "
                f"{list(parameter.shape)} that is not the model's. Build it on this model's "
                "parameters(). To train several modules, put them in one nn.ModuleDict."
            )
        if id(parameter) in seen:
            raise ConfigError(
                f"{names[id(parameter)]} would be stepped twice. Give it to one parameter group of "
                "one optimizer."
            )
        seen.add(id(parameter))


def micro_batches(given: Any) -> list[Any]:
    """The argument of `train_step`, unless it is a single batch, such as a loader's [x, y]."""
    if isinstance(given, Iterable) and not isinstance(given, Tensor | Mapping):
        batches = list(given)
        kinds = {(part.dtype, part.ndim) for part in batches if isinstance(part, Tensor)}
        if len(kinds) <= (0 if isinstance(given, tuple) else 1):
            return batches
    raise ConfigError("train_step takes a list of micro-batches. For one, pass [batch].")


def check_loss(loss: Any, output: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1:
        return loss
    if isinstance(output, Mapping) and loss is None:
        raise ConfigError(
            f'The loss function returned a mapping without "loss": it has {list(output)}. Add that '
            "key. A transformers model adds it when the batch has `labels`."
        )
    if not isinstance(loss, Tensor):
        raise ConfigError(
            f"The loss is {describe(loss)}. Return a scalar tensor, without calling .item(), or a "
            'mapping with one under "loss".'
        )
    if loss.numel() != 1:
        raise ConfigError(f"The loss is {describe(loss)}, not a scalar. Return its mean.")
    cause = (
        "it was detached, or every parameter is frozen. Compute it from trainable parameters."
        if torch.is_grad_enabled()
        else "gradients are turned off. Train outside torch.no_grad()."
    )
    raise ConfigError(f"The loss has no graph: {cause}")


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether `step` must be given a closure, as that of LBFGS must."""
    return _requires_closure(type(optimizer).step)


@functools.cache
def _requires_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
