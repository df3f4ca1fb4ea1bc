"""Refusals of bad input, made before any weight changes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.data.holding import may_refill, snapshot
from evtrain.errors import ConfigError, require_count
from evtrain.loop.metrics import describe
from evtrain.parallel.drift import renormalises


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


def check_window(accumulate: int, window: int | None) -> None:
    require_count("accumulate", accumulate)
    if window is not None:
        require_count("window", window)
        if accumulate != 1:
            raise ConfigError("accumulate counts each rank's batches, and window all. Give one.")


def per_rank_count(window: int, ranks: int) -> int:
    if window % ranks:
        raise ConfigError(
            f"window={window} cannot be divided among {ranks} data-parallel ranks. Give a multiple "
            f"of {ranks}, or use another number of ranks."
        )
    return window // ranks


def check_shardable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if renormalises(module) and any(p.requires_grad for p in module.parameters()):
            raise ConfigError(
                f"{name or 'The model'} has max_norm, so each rank would change the rows that it "
                "reads, and the ranks would drift apart. Limit the norm of its output instead."
            )


def require_optimizers(given: Iterable[object]) -> None:
    for optimizer in given:
        if not hasattr(optimizer, "param_groups"):
            raise ConfigError(
                f"The optimizer is {describe(optimizer)}, which has no param_groups. Pass a torch "
                "optimizer or a list."
            )


def check_optimizers(model: nn.Module, phases: Iterable[Sequence[Optimizer]]) -> None:
    """Each phase's optimizers. Phases may share a parameter, but none may step it twice."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for optimizers in phases:
        if not optimizers:
            raise ConfigError("There is no optimizer. Pass one, built on model.parameters().")
        seen: set[int] = set()
        for optimizer in optimizers:
            _check_optimizer(optimizer, names, seen)


def _check_optimizer(optimizer: Optimizer, names: dict[int, str], seen: set[int]) -> None:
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
        batches = list(map(snapshot, given) if may_refill(given) else given)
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
