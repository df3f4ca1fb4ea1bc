"""Bringing a model onto the device one block at a time, from the CPU or the meta device."""

import ctypes
import inspect
import math
import platform
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from evtrain import torch_internals
from evtrain.distributed.mesh import Mesh
from evtrain.distributed.randomness import random_state_kept, seed_all
from evtrain.errors import ConfigError, unfit_signature
from evtrain.parallel.blocks import find_blocks
from evtrain.parallel.buffers import writable
from evtrain.parallel.drift import checksum
from evtrain.parallel.layout import ModelOwner
from evtrain.parallel.meta import NotingWrites, Write, count_writes, take_writes

_REMEDY = (
    "Set it in the module's reset_parameters(), replace the initialize stage, or add "
    "Pretrained(path) to load it."
)
# By a tensor's id: how often it had been written when `reset_module` last wrote it.
_reset_at: dict[int, int] = {}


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
        _make_real(trainer, {names[module]: module for module in modules}, seed, built)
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
    """glibc keeps what a whole block took once a shard lies above it, up to the model's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reset_module(model: nn.Module, module: nn.Module, name: str) -> None:
    """Initialise a module of the model: by its own reset, a transformers model's, and peft's."""
    tensors = [*module.parameters(), *module.buffers()]
    before = [count_writes(tensor) for tensor in tensors]
    path = name.split(".") if name else []
    above: list[Any] = [model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1)]
    adapted = [(key, m) for key, m in module.named_modules(prefix=name) if _is_lora(m)]
    writes = [_count_all_writes(layer) for _, layer in adapted]
    for method in torch_internals.RESET_METHODS:
        if hasattr(module, method):
            getattr(module, method)()
            break
    if hasattr(type(module), "init_non_persistent_buffers"):  # timm's protocol
        above[0].init_non_persistent_buffers()
    # The model's own initialiser would take an adapter's layers for its own, by their names.
    depth = next((n for n, each in enumerate(above) if _is_lora(each)), None)
    is_adapter = depth is not None and (depth == 0 or path[-depth] != "base_layer")
    for ancestor in () if is_adapter else above:
        if hasattr(type(ancestor), "_init_weights"):  # not what a wrapper passes on
            if not unfit_signature(ancestor._init_weights, "module"):  # some of timm's take more
                ancestor._init_weights(module)
            break
    for (key, layer), count in zip(adapted, writes, strict=True):
        # An initialiser that sweeps over all layers must not leave an adapter with an effect.
        if layer is module or _count_all_writes(layer) != count:
            parts = key.split(".")
            holders = (model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
            configs: Any = next((h.peft_config for h in holders if hasattr(h, "peft_config")), {})
            _reset_lora(layer, key, configs)
    for tensor, count in zip(tensors, before, strict=True):
        if count_writes(tensor) != count:
            _reset_at[id(tensor)] = count_writes(tensor)


def _is_lora(module: nn.Module) -> bool:
    return hasattr(type(module), "reset_lora_parameters")


def _count_all_writes(module: nn.Module) -> int:
    return sum(map(count_writes, module.parameters()))


def _reset_lora(layer: Any, name: str, configs: dict[str, Any]) -> None:
    if "init_lora_weights" not in inspect.signature(layer.reset_lora_parameters).parameters:
        return
    for adapter in (adapter for adapter in configs if adapter in layer.r):
        way = configs[adapter].init_lora_weights
        if way not in (True, False, "gaussian"):
            raise ConfigError(
                f"{name} has init_lora_weights={way!r}, which cannot run on a model from the meta "
                'device. Use True or "gaussian", or build the model on the CPU.'
            )
        layer.reset_lora_parameters(adapter, way)


def _unplaced(module: nn.Module, done: set[nn.Module]) -> Iterator[nn.Module]:
    """Children first, as in a constructor. What was placed may since have been wrapped."""
    if module in done:
        return
    done.add(module)
    for child in module.children():
        yield from _unplaced(child, done)
    yield module


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return dict([*module.named_parameters(**own), *module.named_buffers(**own)])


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
            with torch_internals.without_weak_references(module):
                torch.utils.swap_tensors(tensor, real)
    if any(tensor.device != device for tensor in _own_tensors(module).values()):
        torch_internals.convert_own_tensors(module, lambda tensor: tensor.to(device))


def _make_real(
    trainer: ModelOwner, modules: dict[str, nn.Module], seed: int, built: dict[int, list[Write]]
) -> None:
    """`built` has, by a meta tensor's id, what its constructors wrote into it."""
    # Found first, since a tied weight stops being meta when its first module is done.
    empty = {
        _join(name, key): module for name, module in modules.items() for key in _meta_names(module)
    }

    def tensor_at(path: str) -> Tensor:
        return _own_tensors(empty[path])[path.rpartition(".")[2]]

    # With those of the initialisers above the blocks, which met them as meta tensors.
    later = {path: take_writes(tensor_at(path)) for path in empty}
    for module in modules.values():
        _allocate(module, trainer.device)
    if not empty:
        return
    # A parent may initialise its children, as a constructor's last step does.
    inside: dict[str, list[str]] = defaultdict(list)
    for path in empty:
        parts = path.split(".")
        for depth in range(len(parts)):
            inside[".".join(parts[:depth])].append(path)

    @contextmanager
    def seeded(name: str) -> Iterator[None]:
        with random_state_kept(trainer.device), torch.no_grad():
            # A seed for each name, so that the blocks' order cannot change the weights.
            seed_all(zlib.crc32(name.encode(), seed), trainer.device)
            yield

    _reset_at.clear()
    for name, module in modules.items():
        if inside[name]:
            tensors = {path: tensor_at(path) for path in inside[name]}
            with seeded(name), NotingWrites():
                trainer.run("initialize", module=module, name=name, tensors=tensors)
    for path, module in empty.items():
        tensor = tensor_at(path)
        writes, count = built.pop(id(tensor), []), count_writes(tensor)
        if count == _reset_at.get(id(tensor), 0):  # or a handler has had the last word
            pending = [write for write in later[path] if write and write not in writes]
            count += len(pending)
            if len(writes) > count and all(writes):  # constructors did more than initialisers
                pending = list(filter(None, writes))
            with seeded(path) if pending else nullcontext():
                for write in pending:
                    write(tensor)
            if not all(writes) and len(writes) > count * _constructors_that_reset(module):
                _refuse_unless_loaded(module, path, tensor)
        if _has_no_value(tensor):
            raise ConfigError(
                f"{path} was built on the meta device, and nothing gave it a value. {_REMEDY}"
            )


def _has_no_value(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    # A mask may well be all False.
    is_blank = tensor.numel() > 0 and bool((tensor == _unset(tensor.dtype)).all())
    return is_blank and not count_writes(tensor)


def _constructors_that_reset(module: nn.Module) -> int:
    """A subclass may call the reset again after its base class has."""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in type(module).__mro__)
    return max(1, sum("reset_parameters" in code.co_names for code in codes if code))


def _refuse_unless_loaded(module: nn.Module, path: str, tensor: Tensor) -> None:
    """It waits for the module's first call, since a checkpoint may yet bring the right values."""
    wrong = int(checksum(tensor))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check(module: nn.Module, inputs: Any, output: Any) -> None:
        now = getattr(module, path.rpartition(".")[2])
        if int(checksum(now.full_tensor() if hasattr(now, "full_tensor") else now)) == wrong:
            raise ConfigError(
                f"A constructor changed {path} on the meta device, in a way that cannot be "
                f"repeated. {_REMEDY} Inside a pack's init_context(), nn.init calls are kept."
            )
        handle.remove()

    handle = module.register_forward_hook(check)


def _join(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key
