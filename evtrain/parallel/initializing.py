"""Giving values to the tensors of a model that was built on the meta device."""

import inspect
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from evtrain import torch_internals
from evtrain.distributed.randomness import random_state_kept, seed_all
from evtrain.errors import ConfigError, unfit_signature
from evtrain.parallel.drift import checksum
from evtrain.parallel.layout import ModelOwner
from evtrain.parallel.meta import NotingWrites, Write, count_writes, take_writes

_REMEDY = (
    "Set it in the module's reset_parameters(), replace the initialize stage, or add "
    "Pretrained(path) to load it."
)
# By a tensor's id: how often it had been written when `reset_module` last wrote it.
_reset_at: dict[int, int] = {}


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


def make_real(
    trainer: ModelOwner, modules: dict[str, nn.Module], seed: int, built: dict[int, list[Write]]
) -> None:
    """Put these modules' tensors on the device, and initialise those that were meta tensors.

    `built` has what constructors wrote into each meta tensor, by the tensor's id.
    """
    # Found first, since a tied weight stops being meta when its first module is done.
    empty = {
        _join(name, key): module for name, module in modules.items() for key in _meta_names(module)
    }

    def tensor_at(path: str) -> Tensor:
        return _own_tensors(empty[path])[path.rpartition(".")[2]]

    # The initialisers of the modules above a block have run already, on its meta tensors.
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

    _reset_at.clear()
    for name, module in modules.items():
        if inside[name]:
            tensors = {path: tensor_at(path) for path in inside[name]}
            with _seeded(seed, name, trainer.device), NotingWrites():
                trainer.run("initialize", module=module, name=name, tensors=tensors)
    for path, module in empty.items():
        tensor = tensor_at(path)
        writes = built.pop(id(tensor), [])
        # Otherwise a handler of the initialize stage has had the last word.
        if count_writes(tensor) == _reset_at.get(id(tensor), 0):
            _repeat_writes(module, path, tensor, writes, later[path], seed)
        if _has_no_value(tensor):
            raise ConfigError(
                f"{path} was built on the meta device, and nothing gave it a value. {_REMEDY}"
            )


@contextmanager
def _seeded(seed: int, name: str, device: torch.device) -> Iterator[None]:
    """Each name has its own seed, so that the order of the blocks cannot change the weights."""
    with random_state_kept(device), torch.no_grad():
        seed_all(zlib.crc32(name.encode(), seed), device)
        yield


def _repeat_writes(
    module: nn.Module, path: str, tensor: Tensor, built: list[Write], later: list[Write], seed: int
) -> None:
    """Give an initialised tensor what was written into it while it was on the meta device.

    A constructor usually just calls the initialiser. If it wrote more often, it did something else.
    """
    pending = [write for write in later if write and write not in built]
    initialised = count_writes(tensor) + len(pending)
    if len(built) > initialised and all(built):
        pending = list(filter(None, built))
    with _seeded(seed, path, tensor.device) if pending else nullcontext():
        for write in pending:
            write(tensor)
    if not all(built) and len(built) > initialised * _constructors_that_reset(module):
        _refuse_unless_loaded(module, path, tensor)


def _has_no_value(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    # A mask may well be all False.
    is_blank = tensor.numel() > 0 and bool((tensor == _unset(tensor.dtype)).all())
    return is_blank and not count_writes(tensor)


def _constructors_that_reset(module: nn.Module) -> int:
    """How many constructors in the module's class hierarchy call `reset_parameters`."""
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in type(module).__mro__)
    return max(1, sum("reset_parameters" in code.co_names for code in codes if code))


def _refuse_unless_loaded(module: nn.Module, path: str, tensor: Tensor) -> None:
    """Raise an error at the module's first call, unless other values were loaded by then."""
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
