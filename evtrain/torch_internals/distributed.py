"""Process groups, DDP and FSDP."""

import functools
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, nn


def process_groups() -> set[Any]:
    """All that this rank is in."""
    return set(torch.distributed.distributed_c10d._world.pg_map)


def default_timeout() -> timedelta:
    """The timeout that `init_process_group` was given."""
    group: Any = torch.distributed.group.WORLD
    return cast(timedelta, group._get_backend(group._device_types[0]).options._timeout)


def remove_ddp_hooks(module: nn.parallel.DistributedDataParallel) -> None:
    """Otherwise they stay on the parameters until the module is collected."""
    module._remove_autograd_hooks()


def unmark_sharded(module: nn.Module) -> None:
    """By this mark, transformers' `generate` would wait for the other ranks at every token."""
    vars(module).pop("_is_fsdp_managed_module", None)


def forget_forward_order(units: Iterable[Any]) -> None:
    """FSDP's backward pass fetches ahead by the order of all calls, with gradients or not."""
    for unit in units:
        state = unit._get_fsdp_state()
        state._comm_ctx.post_forward_order.clear()
        if (group := state._fsdp_param_group) is not None:
            group._post_forward_indices.clear()


def set_gathering_policies(unit: Any, policy_of: Callable[[Tensor], Any]) -> None:
    """Give each shard of an FSDP unit its own MixedPrecisionPolicy. Call it between passes.

    torch reads the policy once, with which parameters are trained, and before 2.16 a unit has one.
    """
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return
    for each in group.fsdp_params:
        policy, before = policy_of(each.sharded_param), getattr(each, "param_dtype", None)
        apply = functools.partial(type(each).init_dtype_attrs, each, policy)
        each.init_dtype_attrs = lambda units_policy, apply=apply: apply()
        apply()
        if each.param_dtype != before:  # the whole parameter is then made anew
            each.all_gather_outputs = []
            vars(each).pop("_unsharded_param", None)
    group._init_mp_dtypes()
