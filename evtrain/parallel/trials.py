"""Trying a copy of an unknown optimizer on small tensors, to see whether it can work on shards."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from evtrain.data.batches import tensors_of
from evtrain.distributed.randomness import random_state_kept, seed_all
from evtrain.parallel.stepping import MixedTensors, WholeReductions
from evtrain.torch_internals import local

Group = dict[str, Any]
# Some optimizers treat a matrix differently from 128 rows on, or start in earnest after 5 steps.
_SHAPES = {0: (1,), 1: (9,), 2: (131, 129), 3: (5, 3, 3), 4: (5, 3, 3, 3), 5: (5, 3, 2, 2, 2)}
_STEPS = 12
_CUTS = 4
_SELECTING = ("new_", "__get", "masked_", "split", "chunk", "unbind")


def treats_entries_alone(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether it gives the same on flat pieces. A reduction counts even before it has an effect."""
    for group in _distinct_groups(optimizer):
        data = _data((2, 1, 4), device)
        pieces = [part for each in data for part in each.flatten(1).tensor_split(_CUTS, 1)]
        with _RefusingReductions():
            apart, together = _train(optimizer, group, pieces), _train(optimizer, group, data)
        if _distance(_weights(apart), _weights(together), data) > 1e-4:
            return False
    return True


def treats_parameters_alone(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether each parameter's update is the same whichever others it is stepped with."""
    for group in _distinct_groups(optimizer):
        data = _data([*_ranks_in(group), *_ranks_in(group)[:1]], device)
        apart = [_train(optimizer, group, [each]) for each in data]
        # A statistic over all parameters shows here before it has any effect.
        if len(set(map(_shared_numbers, apart))) > 1:
            return False
        weights = [_weights(each)[0] for each in apart]
        if _distance(weights, _weights(_train(optimizer, group, data)), data) > 1e-4:
            return False
    return True


def works_on(optimizer: Optimizer, device: torch.device, shard: Callable[[Tensor], Tensor]) -> bool:
    """Whether it gives the same on the DTensors that `shard` makes, up to 16-bit rounding."""
    for group in _distinct_groups(optimizer):
        # Some operations work only on tensors that divide evenly.
        ranks = shard(torch.zeros(1, 1, device=device)).device_mesh.size()  # type: ignore[attr-defined]
        is_even = all(p.ndim and len(p) % ranks == 0 for p in group["params"])
        data = _data(_ranks_in(group), device, ranks if is_even else 1)
        weights = _weights(_train(optimizer, group, data, shard))
        sharded = [each if local(each) is each else each.full_tensor() for each in weights]
        if _distance(sharded, _weights(_train(optimizer, group, data)), data) > 0.05:
            return False
    return True


class _RefusingReductions(TorchFunctionMode):
    """Raises at an operation whose result does not have one number for each that it was given."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        given = {tensor.numel() for tensor in tensors_of(args)} - {1}
        made = {tensor.numel() for tensor in tensors_of(result) if tensor.is_floating_point()}
        if given and made and given.isdisjoint(made) and not name.startswith(_SELECTING):
            raise ValueError(f"its step calls {name}, which combines entries")
        return result


def _distinct_groups(optimizer: Optimizer) -> list[Group]:
    def settings(group: Group) -> str:
        scales = ("params", "param_names", "lr", "initial_lr", "lr_scale")
        return repr([_ranks_in(group), *(item for item in group.items() if item[0] not in scales)])

    return list(
        {settings(each): each for each in optimizer.param_groups if each["params"]}.values()
    )


def _ranks_in(group: Group) -> list[int]:
    return sorted({min(parameter.ndim, 5) for parameter in group["params"]}, reverse=True)


def _data(ranks: Sequence[int], device: torch.device, multiple: int = 1) -> list[Tensor]:
    """For each tensor, its weights and then its gradients.

    These keep their direction, and differ in size, so that adaptive rates and caps take effect.
    """
    generator, data = torch.Generator().manual_seed(0), []
    for index, rank in enumerate(ranks):
        rows, *rest = _SHAPES[rank]
        noise = torch.randn(
            _STEPS + 1, rows + -rows % multiple, *rest, generator=generator, device="cpu"
        )
        gradients = (noise[:1] + noise[1:] / 2) * (30.0 if index % 2 else 0.1)
        data.append(torch.cat([noise[:1], gradients]).to(device, torch.float32))
    return data


def _distance(actual: Sequence[Tensor], expected: Sequence[Tensor], data: list[Tensor]) -> float:
    """The largest error in a tensor, as a share of how far that tensor has moved."""
    joined = torch.cat([tensor.detach().flatten() for tensor in actual])
    parts = joined.split([tensor.numel() for tensor in expected])
    errors = [
        (part - tensor.detach().flatten()).norm() / (tensor.detach() - each[0]).norm().add(1e-30)
        for part, tensor, each in zip(parts, expected, data, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(1.0).max())


def _train(
    optimizer: Optimizer,
    group: Group,
    data: list[Tensor],
    make: Callable[[Tensor], Tensor] = torch.clone,
) -> Any:
    """A copy of the optimizer that has been trained on this data."""
    parameters = [nn.Parameter(make(each[0].contiguous())) for each in data]
    mode = MixedTensors if any(local(p) is p for p in parameters) else WholeReductions
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    # A warm-up may have set the rate to zero, at which any optimizer would pass.
    small = copy.deepcopy(settings) | {"params": parameters, "lr": 0.05}
    with random_state_kept(data[0].device):
        seed_all(0, data[0].device)
        twin = _twin(optimizer, [small], group["params"][0])
        if callable(getattr(twin, "train", None)):
            twin.train()
        for step in range(1, len(data[0])):
            for parameter, each in zip(parameters, data, strict=True):
                parameter.grad = make(each[step].contiguous())
            with nullcontext() if make is torch.clone else mode():
                twin.step()
    return twin


def _weights(twin: Any) -> list[Any]:
    return list(twin.param_groups[0]["params"])


def _shared_numbers(twin: Any) -> str:
    general = {key: value for key, value in twin.state.items() if not isinstance(key, Tensor)}
    values = [*twin.param_groups[0].values(), *vars(twin).values(), *general.values()]
    return repr([value for value in values if isinstance(value, float | Tensor)])


def _twin(optimizer: Any, groups: list[Group], example: Tensor) -> Any:
    """A copy that steps on `groups`. Their parameters start with state like that of `example`."""
    twin, own = object.__new__(type(optimizer)), vars(optimizer)
    state: dict[Any, Any] = defaultdict(dict)
    for key, entry in own.get("state", {}).items():
        if not isinstance(key, Tensor):
            state[key] = copy.deepcopy(entry)
        elif key is example:
            state |= {
                p: {k: _like(v, key, p) for k, v in entry.items()} for p in groups[0]["params"]
            }
    # Weights are not copied, nor what is as large as they are. Hooks belong to the real ones.
    shared = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    memo = shared | {id(optimizer): twin, id(optimizer.param_groups): groups}
    for name, value in own.items():
        if hasattr(value, "param_groups") and not isinstance(value, nn.Module):
            vars(twin)[name] = memo[id(value)] = _twin(value, groups, example)
    for name, value in own.items():
        if name not in vars(twin) and name != "step":
            fresh = state if name == "state" else type(value)() if "_hooks" in name else None
            vars(twin)[name] = copy.deepcopy(value, memo) if fresh is None else fresh
    return twin


def _like(value: Any, parameter: Tensor, small: Tensor) -> Any:
    if not isinstance(value, Tensor) or value.shape != parameter.shape or not value.ndim:
        return copy.deepcopy(value)
    return torch.full_like(small.detach(), 0.1, dtype=value.dtype)
