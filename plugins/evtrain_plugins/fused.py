"""Adam, AdamW and SGD on torch's fused kernels, without the optimizer's own Python."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from evtrain import Pack, Trainer, needs_closure, replace
from evtrain.events import UpdateEvent
from evtrain.layout import local

Group = dict[str, Any]
_KNOWN = (Adam, AdamW, SGD)
_DTYPES = {
    "cpu": (torch.float32, torch.float64),
    "cuda": (torch.float32, torch.float64, torch.bfloat16, torch.float16),
}


class Fused(Pack):
    """Steps an optimizer with one kernel per parameter group. It changes rounding at most.

    The optimizer's own `step` runs instead for anything else: another class or a subclass, a
    choice of `fused=` or `foreach=`, step hooks, sparse gradients, or unusual tensors.
    """

    name = "fused"

    def applies(self, trainer: Trainer) -> bool:
        kinds = {type(optimizer) for optimizer in trainer.optimizers}
        # Another pack may still bring the optimizer.
        is_known = not kinds or not kinds.isdisjoint(_KNOWN)
        return is_known and not any(map(needs_closure, trainer.optimizers))

    @replace("optimizer_step", fallback=True, on_shards=True)
    def step(self, event: UpdateEvent) -> None:
        optimizer = event.optimizer
        work = _work(optimizer) if _is_plain(optimizer) else None
        if work is None:
            optimizer.step()
            return
        update = _sgd if type(optimizer) is SGD else _adam
        with torch.no_grad():
            for group, parameters, gradients in work:
                update(group, parameters, gradients, [optimizer.state[p] for p in parameters])
        optimizer._opt_called = True  # type: ignore[attr-defined]  # or schedulers warn


def _is_plain(optimizer: Optimizer) -> bool:
    patched = vars(optimizer).get("step")
    return (
        type(optimizer) in _KNOWN
        and (patched is None or hasattr(patched, "_wrapped_by_lr_sched"))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )


def _work(optimizer: Optimizer) -> list[tuple[Group, list[Tensor], list[Tensor]]] | None:
    """Parameters and gradients by group and dtype, or None if the kernel would not do."""
    work = []
    for group in optimizer.param_groups:
        chosen = group["fused"] is not None or group["foreach"] is not None
        if chosen or group["differentiable"] or group.get("capturable"):
            return None
        if any(isinstance(v, Tensor) for v in (group["lr"], *group.get("betas", ()))):
            return None
        kinds: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            piece, gradient = local(parameter), local(gradient)
            if type(piece) not in (nn.Parameter, Tensor) or not _walks_alike(piece, gradient):
                return None
            parameters, gradients = kinds[piece.device, piece.dtype]
            parameters.append(parameter)
            gradients.append(gradient)
        for (device, dtype), tensors in kinds.items():
            if dtype not in _DTYPES.get(device.type, ()):
                return None
            work.append((group, *tensors))
    return work


def _walks_alike(parameter: Tensor, other: Tensor) -> bool:
    """The kernels walk raw memory, and are silently wrong if two tensors are laid out apart."""
    if other.is_sparse:
        return False
    if parameter.is_contiguous():
        return other.is_contiguous()
    channels_last = torch.channels_last_3d if parameter.ndim == 5 else torch.channels_last
    return all(tensor.is_contiguous(memory_format=channels_last) for tensor in (parameter, other))


def _moments(name: str, parameters: list[Tensor], states: list[Group]) -> list[Tensor]:
    """That entry of each state, made if it is missing, and laid out like its parameter."""
    moments = []
    for parameter, state in zip(parameters, states, strict=True):
        moment = state.get(name)
        if moment is None:
            moment = state[name] = torch.zeros_like(parameter)
        elif not _walks_alike(local(parameter), local(moment)):
            moment = state[name] = torch.empty_like(parameter).copy_(moment)
        moments.append(local(moment))
    return moments


def _adam(
    group: Group, parameters: list[Tensor], gradients: list[Tensor], states: list[Group]
) -> None:
    device, steps = gradients[0].device, []
    for state in states:
        step = state.get("step")
        if step is None or step.device != device or step.dtype != torch.float32:
            step = state["step"] = torch.tensor(
                float(step or 0), dtype=torch.float32, device=device
            )
        steps.append(step)
    torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        list(map(local, parameters)),
        gradients,
        _moments("exp_avg", parameters, states),
        _moments("exp_avg_sq", parameters, states),
        _moments("max_exp_avg_sq", parameters, states) if group["amsgrad"] else [],
        steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )


def _sgd(
    group: Group, parameters: list[Tensor], gradients: list[Tensor], states: list[Group]
) -> None:
    # A parameter's first step sets its momentum, and not all have their first step together.
    fresh = [bool(group["momentum"]) and state.get("momentum_buffer") is None for state in states]
    for first in set(fresh):
        chosen = [index for index, is_fresh in enumerate(fresh) if is_fresh == first]
        some = [parameters[index] for index in chosen]
        torch._fused_sgd_(
            list(map(local, some)),
            [gradients[index] for index in chosen],
            _moments("momentum_buffer", some, [states[i] for i in chosen])
            if group["momentum"]
            else [],
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=first,
        )
