"""Optimizers and schedulers."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = vars(optimizer)  # a wrapper need not be an Optimizer
    return bool(
        own.get("_optimizer_step_pre_hooks")
        or own.get("_optimizer_step_post_hooks")
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )


def prepend_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> Any:
    """Register a hook that runs before the user's. Returns its handle."""
    handle = optimizer.register_step_post_hook(hook)
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle


def has_custom_step(optimizer: Optimizer) -> bool:
    """Whether `optimizer.step` has hooks, or was assigned by anyone but a scheduler."""
    step = optimizer.__dict__.get("step")
    is_assigned = step is not None and not hasattr(step, "_wrapped_by_lr_sched")
    return is_assigned or has_step_hooks(optimizer)


def mark_stepped(optimizer: Optimizer) -> None:
    """Otherwise a scheduler warns that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def inner_schedulers(scheduler: Any) -> Iterable[Any]:
    """The members of a SequentialLR or a ChainedScheduler."""
    return getattr(scheduler, "_schedulers", ())
