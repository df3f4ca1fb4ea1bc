"""Names that only buy speed. If one is missing, a slower public path runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary


def _foreach(method: str) -> Callable[..., Any]:
    """A tensor method over a list, in one call and, on a GPU, in a few kernels."""

    def one_by_one(tensors: list[Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
        return [
            getattr(tensor, method)(
                *(each[index] if isinstance(each, list) else each for each in arguments), **options
            )
            for index, tensor in enumerate(tensors)
        ]

    return getattr(torch, f"_foreach_{method}", one_by_one)


foreach_norm, foreach_copy_, foreach_lerp_ = map(_foreach, ("norm", "copy_", "lerp_"))
foreach_mul_, foreach_div_ = map(_foreach, ("mul_", "div_"))
foreach_add_, foreach_mul, foreach_zero_ = map(_foreach, ("add_", "mul", "zero_"))
foreach_clamp_min_, foreach_clamp_max_ = map(_foreach, ("clamp_min_", "clamp_max_"))

# The kernels behind `fused=True`. Called directly, they skip the optimizer's sorting of its
# tensors on every step, which takes longer than the kernel on a small model.
fused_adam_: Any = getattr(torch, "_fused_adam_", None)
fused_adamw_: Any = getattr(torch, "_fused_adamw_", None)
fused_sgd_: Any = getattr(torch, "_fused_sgd_", None)

_engine = getattr(torch.autograd.Variable, "_execution_engine", None)
_run_backward: Any = getattr(_engine, "run_backward", None)


def backward(loss: Tensor, retain_graph: bool | None, create_graph: bool) -> None:
    """`loss.backward()`. On a CPU, it saves the 8 µs of Python around the engine's call."""
    is_plain = loss.is_cpu and loss.is_floating_point() and not has_torch_function_unary(loss)
    if create_graph or not is_plain or _run_backward is None:
        loss.backward(retain_graph=retain_graph, create_graph=create_graph)
        return
    seeds, retain = (torch.ones_like(loss),), bool(retain_graph)
    _run_backward((loss,), seeds, retain, False, (), allow_unreachable=True, accumulate_grad=True)


def local(tensor: Tensor) -> Tensor:
    """This rank's plain tensor, from inside a DTensor. `to_local` goes through autograd."""
    if type(tensor) in (Tensor, nn.Parameter) or not hasattr(tensor, "to_local"):
        return tensor
    inner: Tensor | None = getattr(tensor, "_local_tensor", None)
    return tensor.to_local().detach() if inner is None else inner


# Asking first is much quicker than a `record_function` that no profiler hears.
profiler_enabled: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)
