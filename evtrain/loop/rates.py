"""Changing learning rates in the optimizers, and in the schedulers that work from them."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.torch_internals import inner_schedulers

GROUP_RATES = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}
# Where the schedulers of torch and timm keep rates, besides the lists whose names end in "_lrs".
_RATE_LISTS = {"_last_lr", "base_values", "warmup_steps"}
_RATES = {"eta_min", "lr_min", "warmup_lr_init", "lr_final"}


def set_rate(group: dict[str, Any], rate: float, key: str = "lr") -> None:
    """A tensor is changed in place, since compiled code may hold it."""
    if isinstance(group.get(key), Tensor):
        group[key].fill_(rate)
    else:
        group[key] = rate


def rescale(optimizers: Sequence[Optimizer], schedulers: Iterable[Any], factor: float) -> None:
    """Multiply these optimizers' rates, and every rate that their schedulers work from."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    # All are read before any is set, since groups may share one tensor as their rate.
    rates = [(g, key, float(g[key])) for g in groups for key in g.keys() & GROUP_RATES]
    for group, key, rate in rates:
        set_rate(group, rate * factor, key)
    waiting = list(schedulers)
    while waiting:
        scheduler = waiting.pop()
        waiting += inner_schedulers(scheduler)
        is_scaled = getattr(scheduler, "optimizer", None) in optimizers
        # A plateau scheduler works from the current rate, and its floor is the user's.
        if is_scaled and not isinstance(scheduler, ReduceLROnPlateau):
            for key, value in list(vars(scheduler).items()):
                if key.endswith("_lrs") or (key in _RATE_LISTS and isinstance(value, list)):
                    setattr(scheduler, key, [rate * factor for rate in value])
                elif key in _RATES:
                    setattr(scheduler, key, value * factor)
