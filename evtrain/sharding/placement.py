"""Bringing a model onto the device one block at a time, from the CPU or the meta device."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evtrain import signals
from evtrain.errors import ConfigError
from evtrain.events import InitializeEvent
from evtrain.randomness import random_state_kept, seed_all

if TYPE_CHECKING:
    from evtrain.trainer import Trainer

_REMEDY = (
    "Set it in the module's reset_parameters(), replace the initialize stage, or add "
    "Pretrained(path) to load it."
)


def place(
    trainer: "Trainer", blocks: Sequence[nn.Module] = (), *, broadcast: bool = False
) -> Iterator[nn.Module]:
    """Yield each block, then the model, once its tensors are real and on the device.

    A sharding pack shards each before it asks for the next, so that no rank holds the whole
    model. With `broadcast`, all ranks get rank 0's parameters.
    """
    model, world = trainer.model, trainer.world
    names = {module: name for name, module in model.named_modules()}
    is_meta = world.any(any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())))
    seed = world.broadcast(int(torch.randint(2**31, (), device="cpu"))) if is_meta else 0
    done: set[nn.Module] = set()
    for unit in [*blocks, model]:
        modules = list(_unplaced(unit, done))
        # Found first, since a tied weight stops being meta when its first module is done.
        empty = {module: _meta_names(module) for module in modules}
        for module in modules:
            _allocate(module, trainer.device)
        for module in modules:
            if empty[module]:
                _initialize(trainer, module, names[module], empty[module], seed)
        if broadcast and world.size > 1:
            own = (p for module in modules for p in module.parameters(recurse=False))
            for parameter in dict.fromkeys(own):
                parameter.data = parameter.data.contiguous()
                dist.broadcast(parameter.data, 0, world.group_for(parameter))
        if not blocks:
            model.to(trainer.device)  # for modules that move other tensors in their own `_apply`
        yield unit


def reset_module(event: InitializeEvent) -> None:
    """The default handler of `initialize`: the module's reset, then a transformers model's."""
    module = event.module
    for method in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, method):
            getattr(module, method)()
            break
    path = event.name.split(".") if event.name else []
    for depth in range(len(path), -1, -1):
        ancestor: Any = event.model.get_submodule(".".join(path[:depth]))
        if hasattr(ancestor, "_init_weights"):
            ancestor._init_weights(module)
            return


def _unplaced(module: nn.Module, done: set[nn.Module]) -> Iterator[nn.Module]:
    """Children first, as in a constructor. What was placed may since have been wrapped."""
    if module in done:
        return
    done.add(module)
    for child in module.children():
        yield from _unplaced(child, done)
    yield module


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in own.items() if tensor is not None}


def _meta_names(module: nn.Module) -> list[str]:
    return [name for name, tensor in _own_tensors(module).items() if tensor.is_meta]


def _unset(dtype: torch.dtype) -> float:
    """A value that no initialiser leaves behind. Booleans have none to spare."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max


def _allocate(module: nn.Module, device: torch.device) -> None:
    for tensor in _own_tensors(module).values():
        if tensor.is_meta:
            real = torch.full_like(tensor, _unset(tensor.dtype), device=device)
            if isinstance(tensor, nn.Parameter):
                real = nn.Parameter(real, tensor.requires_grad)
            vars(real).update(vars(tensor))
            # The same object, so that ties and the optimizer's references hold.
            torch.utils.swap_tensors(tensor, real)
    if any(tensor.device != device for tensor in _own_tensors(module).values()):
        nn.Module._apply(module, lambda tensor: tensor.to(device), recurse=False)


def _initialize(
    trainer: "Trainer", module: nn.Module, name: str, empty: list[str], seed: int
) -> None:
    tensors = {key: _own_tensors(module)[key] for key in empty}
    # Each module has a seed of its own, so that the blocks' order cannot change the weights.
    seed = zlib.crc32(name.encode(), seed)
    with random_state_kept(trainer.device), torch.no_grad():
        seed_all(seed, trainer.device)
        trainer.run(signals.initialize, module=module, name=name, tensors=tensors)
    for key in empty:
        tensor = _own_tensors(module)[key]
        unset = tensor.isnan() | (tensor == _unset(tensor.dtype))
        if tensor.numel() and unset.all():
            raise ConfigError(
                f"{f'{name}.{key}'.lstrip('.')} was built on the meta device, and nothing gave it "
                f"a value. {_REMEDY}"
            )
