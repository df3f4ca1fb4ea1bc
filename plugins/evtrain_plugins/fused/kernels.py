"""An optimizer's step as one kernel for each group, without the optimizer's own Python."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from evtrain import torch_internals
from evtrain.concerns import Replays
from evtrain.torch_internals import local

Group = dict[str, Any]
_DTYPES = {
    "cpu": (torch.float32, torch.float64),
    "cuda": (torch.float32, torch.float64, torch.bfloat16, torch.float16),
}
_KERNELS = {
    Adam: torch_internals.fused_adam_ and torch_internals.fused_adamw_,
    AdamW: torch_internals.fused_adamw_,
    SGD: torch_internals.fused_sgd_,
}
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
# What the kernels read from a group, besides the rate.
_SETTINGS = ["betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize"]
_SETTINGS += ["momentum", "dampening", "nesterov"]
_CHOICES = ("fused", "foreach", "differentiable", "capturable", "amsgrad")


@dataclass(slots=True, eq=False)
class _Call:
    """A kernel's lists, for the parameters of one group that share a device and dtype."""

    group: Group
    parameters: list[Tensor]
    pieces: list[Tensor]
    state: list[list[Tensor]]
    steps: Tensor | None  # Adam's counts, of which each parameter's state has a view
    first: bool  # SGD's first step sets the momentum, and not all have theirs together
    plain: bool  # every tensor is contiguous, and none is a DTensor
    is_narrow: bool  # 16 bits
    is_offloaded: bool  # the tensors are not on the device that has the norm


def obstacle(optimizer: Optimizer) -> str | None:
    """Why the kernels cannot stand in for this optimizer's own step, or None."""
    name = type(optimizer).__name__
    if not _KERNELS.get(type(optimizer)):
        return f"{name} has no fused kernel"
    if torch_internals.has_custom_step(optimizer):
        return f"{name} has hooks on its step"
    for group in optimizer.param_groups:
        chosen = group["fused"] is False or group["foreach"] is not None
        if chosen or group["differentiable"] or group.get("capturable"):
            return f"{name} was told how to step, by fused=, foreach= or the like"
        if any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))):
            return f"{name} has a tensor for its rate or its betas"
    return None


class Stepper:
    """Steps one optimizer, and keeps the kernels' lists until something in them is replaced."""

    def __init__(self, optimizer: Optimizer, device: torch.device, replays: Replays | None) -> None:
        self._optimizer, self._device, self._replays = optimizer, device, replays
        self._has_kernel = bool(_KERNELS.get(type(optimizer)))
        self._kernel = _sgd if type(optimizer) is SGD else _adam
        self._calls: list[_Call] | None = None
        self._prepared_for: list[Any] = []
        self._alive: list[Any] = []

    def step(self, divisor: Tensor | None, skip: Tensor | None) -> bool:
        """Returns False, with nothing changed, if the optimizer's own step must run.

        The kernels divide each gradient by `divisor` as they read it, and write it back. They do
        nothing if `skip` is 1.
        """
        if not self._has_kernel or torch_internals.has_custom_step(self._optimizer):
            return False
        if self._fingerprint() != self._prepared_for:
            # State that is made here must not outlast a veto, so this step waits for the verdict.
            if skip is not None and self._lacks_state() and skip.item():
                return True
            self._prepare()
        if self._calls is None:
            return False
        gradients: list[Any] = list(map(_gradients, self._calls))
        if None in gradients:
            return False
        for index, call in enumerate(self._calls):
            own, scale, flag = gradients[index], divisor, skip
            if call.is_offloaded:
                device = call.pieces[0].device
                scale, flag = (each if each is None else each.to(device) for each in (scale, flag))
            if scale is not None and call.is_narrow:
                # In 16 bits the kernel's division rounds differently from that of a separate clip.
                torch_internals.foreach_div_(own, scale)
                scale = None
            rate = call.group["lr"]
            if self._replays is None:
                self._kernel(call, own, scale, flag, rate)
            else:
                settings = [call, *map(call.group.get, _SETTINGS)]
                work, tensors = partial(self._kernel, call, own), call.pieces + own
                self._replays.run((self, index), work, tensors, settings, scale, flag, rate)
        return True

    def _lacks_state(self) -> bool:
        state, is_sgd = self._optimizer.state, type(self._optimizer) is SGD
        return any(
            state.get(parameter, {}).get("momentum_buffer" if is_sgd else "exp_avg") is None
            for group in self._optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None and (group["momentum"] if is_sgd else True)
        )

    def _fingerprint(self) -> list[Any]:
        """All that the prepared calls depend on. They are prepared again when it changes."""
        optimizer = self._optimizer
        parts: list[Any] = [
            *map(id, chain.from_iterable(map(dict.values, optimizer.state.values())))
        ]
        for group in optimizer.param_groups:
            parts += (id(group), type(group["lr"]), not group.get("momentum"))
            parts += map(group.get, _CHOICES)
            for parameter in group["params"]:
                parts.append(parameter.grad is not None and id(parameter))
        return parts

    def _prepare(self) -> None:
        optimizer = self._optimizer
        batches = _batches(optimizer)
        self._calls = (
            None
            if batches is None
            else [_call(optimizer, self._device, *batch) for batch in batches]
        )
        # Keep references, so that Python cannot reuse these ids.
        self._alive = [[*state.values()] for state in optimizer.state.values()]
        is_one_off = any(call.first for call in self._calls or ())
        self._prepared_for = [] if is_one_off else self._fingerprint()
        torch_internals.mark_stepped(optimizer)


def _batches(optimizer: Optimizer) -> list[tuple[Group, list[Tensor], bool]] | None:
    """The parameters that can share a kernel call, or None if the kernel would not do."""
    if obstacle(optimizer):
        return None
    batches = []
    for group in optimizer.param_groups:
        kinds = defaultdict(list)
        for parameter in (p for p in group["params"] if p.grad is not None):
            piece = local(parameter)
            has_kernel = piece.dtype in _DTYPES.get(piece.device.type, ())
            is_plain = has_kernel and type(piece) in (nn.Parameter, Tensor)
            if not is_plain or not _laid_out_alike(piece, local(parameter.grad)):
                return None
            buffer = optimizer.state.get(parameter, {}).get("momentum_buffer")
            first = bool(group.get("momentum")) and buffer is None
            kinds[piece.device, piece.dtype, first].append(parameter)
        batches += [(group, parameters, first) for (_, _, first), parameters in kinds.items()]
    return batches


def _call(
    optimizer: Optimizer, device: torch.device, group: Group, parameters: list[Tensor], first: bool
) -> _Call:
    steps = None
    if type(optimizer) is SGD:
        state = [_moments(optimizer, "momentum_buffer", parameters) if group["momentum"] else []]
    else:
        steps = _steps(optimizer, parameters)
        state = [_moments(optimizer, name, parameters) for name in ("exp_avg", "exp_avg_sq")]
        state += [
            _moments(optimizer, "max_exp_avg_sq", parameters) if group["amsgrad"] else [],
            [optimizer.state[parameter]["step"] for parameter in parameters],
        ]
    pieces = list(map(local, parameters))
    plain = all(
        piece is p and piece.is_contiguous() for piece, p in zip(pieces, parameters, strict=True)
    )
    is_narrow, is_offloaded = pieces[0].element_size() < 4, pieces[0].device != device
    return _Call(group, parameters, pieces, state, steps, first, plain, is_narrow, is_offloaded)


def _gradients(call: _Call) -> list[Tensor] | None:
    """This rank's gradients, or None if the kernel cannot take them as they are laid out."""
    gradients: list[Any] = [parameter.grad for parameter in call.parameters]
    if call.plain:
        return gradients if all(map(Tensor.is_contiguous, gradients + call.pieces)) else None
    # A backend, or the user, may have put other memory behind a parameter.
    call.pieces, gradients = list(map(local, call.parameters)), list(map(local, gradients))
    alike = (all(map(_laid_out_alike, call.pieces, each)) for each in (gradients, call.state[0]))
    return gradients if all(alike) else None


def _laid_out_alike(parameter: Tensor, other: Tensor) -> bool:
    """The kernels walk raw memory, and are silently wrong if two tensors differ in order."""
    if other.is_sparse:
        return False
    if parameter.is_contiguous():
        return other.is_contiguous()
    channels_last = torch.channels_last_3d if parameter.ndim == 5 else torch.channels_last
    return all(tensor.is_contiguous(memory_format=channels_last) for tensor in (parameter, other))


def _moments(optimizer: Optimizer, name: str, parameters: list[Tensor]) -> list[Tensor]:
    """That entry of each state, made if it is missing, and laid out like its parameter."""
    moments = []
    for parameter in parameters:
        state = optimizer.state[parameter]
        if state.get(name) is None:
            state[name] = torch.zeros_like(parameter)
        elif not _laid_out_alike(local(parameter), local(state[name])):
            state[name] = torch.empty_like(parameter).copy_(state[name])
        moments.append(local(state[name]))
    return moments


def _steps(optimizer: Optimizer, parameters: list[Tensor]) -> Tensor:
    """All the counts in one tensor, so that one operation advances them."""
    states, device = [optimizer.state[p] for p in parameters], local(parameters[0]).device
    counts = [torch.as_tensor(state.get("step", 0.0)) for state in states]
    if len({count.device for count in counts}) > 1:
        counts = [count.to(device) for count in counts]
    steps = torch.stack(counts).to(device, torch.float32)
    for state, step in zip(states, steps, strict=True):
        state["step"] = step
    return steps


def _adam(
    call: _Call, gradients: list[Tensor], divisor: Tensor | None, skip: Tensor | None, rate: Any
) -> None:
    group, (means, squares, maxima, steps) = call.group, call.state
    beta1, beta2 = group["betas"]
    assert call.steps is not None
    call.steps.add_(_ONE if skip is None else _ONE.sub(skip))
    is_adamw = group["decoupled_weight_decay"]
    kernel = torch_internals.fused_adamw_ if is_adamw else torch_internals.fused_adam_
    kernel(
        call.pieces,
        gradients,
        means,
        squares,
        maxima,
        steps,
        lr=rate,
        beta1=beta1,
        beta2=beta2,
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        grad_scale=divisor,
        found_inf=skip,
    )


def _sgd(
    call: _Call, gradients: list[Tensor], divisor: Tensor | None, skip: Tensor | None, rate: Any
) -> None:
    group = call.group
    torch_internals.fused_sgd_(
        call.pieces,
        gradients,
        call.state[0],
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        lr=rate,
        dampening=group["dampening"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        grad_scale=divisor,
        found_inf=skip,
        is_first_step=call.first,
    )
