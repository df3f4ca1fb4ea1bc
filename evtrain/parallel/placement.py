"""Bringing a model onto the device one block at a time, from the CPU or the meta device."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evtrain.distributed.mesh import Mesh
from evtrain.parallel.blocks import find_blocks
from evtrain.parallel.buffers import writable
from evtrain.parallel.initializing import make_real
from evtrain.parallel.layout import ModelOwner
from evtrain.parallel.meta import take_writes


def place(
    trainer: ModelOwner,
    blocks: Sequence[nn.Module] = (),
    *,
    broadcast: bool = False,
    devices: Any = None,
) -> Iterator[nn.Module]:
    """Yield each block, then the model, once its tensors are real and on the device.

    A sharding pack shards each before it asks for the next, so that no rank holds the whole
    model. With `broadcast`, all ranks get the first one's parameters. With `devices`, the
    DeviceMesh of the ranks that share a model, they then divide what a pack has planned.
    """
    model, world, mesh = trainer.model, trainer.world, trainer.mesh
    names = {module: name for name, module in model.named_modules()}
    built = {id(t): take_writes(t) for t in (*model.parameters(), *model.buffers()) if t.is_meta}
    is_meta = world.any(built)
    seed = world.broadcast(int(torch.randint(2**31, (), device="cpu"))) if is_meta else 0

    def bring(modules: list[nn.Module]) -> None:
        make_real(trainer, {names[module]: module for module in modules}, seed, built)
        if broadcast:
            own = (p for module in modules for p in module.parameters(recurse=False))
            for parameter in dict.fromkeys(own):
                copy_first_ranks(parameter, mesh)
        if devices is not None:
            # The data-parallel group agrees on its buffers later.
            for buffer in (b for module in modules for b in module.buffers(recurse=False)):
                if writable(buffer):
                    _broadcast(buffer, mesh.model_group(buffer.device))
            if mesh.divide is not None:
                mesh.divide(modules, devices)

    # The same order with no sharding, so that all backends start from the same weights.
    units = blocks or (find_blocks(model, untied=True) if is_meta or devices is not None else [])
    # The rest goes first, so that its initialisers meet the blocks as meta tensors, not as shards.
    bring(list(_unplaced(model, set(units))))
    done: set[nn.Module] = set()
    for unit in units:
        bring(list(_unplaced(unit, done)))
        if blocks:
            yield unit
        if blocks or devices is not None:
            _return_freed_memory()
    if not blocks and devices is None:
        model.to(trainer.device)  # for modules that move other tensors in their own `_apply`
    yield model


def copy_first_ranks(parameter: Tensor, mesh: Mesh) -> None:
    """Give a whole parameter rank 0's values. Call it on all ranks together."""
    if mesh.model_size > 1:
        _broadcast(parameter, mesh.model_group(parameter.device))
    if mesh.data_size > 1:
        _broadcast(parameter, mesh.data_group(parameter.device))


def _broadcast(tensor: Tensor, group: Any) -> None:
    dense = tensor.data.contiguous()
    dist.broadcast(dense, group=group, group_src=0)
    if not tensor.is_contiguous():
        tensor.data.copy_(dense)


def _return_freed_memory() -> None:
    """Give freed blocks back to the system. glibc would keep them, up to the model's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _unplaced(module: nn.Module, done: set[nn.Module]) -> Iterator[nn.Module]:
    """The modules that are not `done`, with children first, as constructors finish."""
    if module in done:
        return
    done.add(module)
    for child in module.children():
        yield from _unplaced(child, done)
    yield module
