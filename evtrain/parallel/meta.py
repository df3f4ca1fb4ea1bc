"""What a constructor writes into a meta tensor is not stored, so it is noted for later."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from evtrain.data.batches import tensors_of
from evtrain.torch_internals import own_parameters, version

# A write to repeat on a real tensor, or None for one that used other meta tensors.
Write = Callable[[Tensor], Any] | None
_KEY = "evtrain_writes"
_COPIES: tuple[Any, ...] = (Tensor.clone, Tensor.to)
_COPIES += (Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)
_COPIES += (nn.functional.pad,)  # by nothing, as transformers pads the bias of a tied head
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class NotingWrites(TorchFunctionMode):
    """Notes each write on the tensor's storage, which its views and its `data` share."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        # nn.init passes the tensor by name.
        target, *rest = args or [options.pop("tensor", None)]
        if type(target) not in (Tensor, nn.Parameter):
            return func(*args, **(kwargs or {}))
        is_assigned = func == _SET_DATA and _is_new_value(target, rest[0])
        earlier = take_writes(target) if is_assigned else []
        before, result = version(target), func(*args, **(kwargs or {}))
        writes, caller = _noted(target), inspect.currentframe().f_back  # type: ignore[union-attr]
        if is_assigned:
            writes[:] = [*earlier, None]
        elif version(target) != before:
            writes.append(_repeatable(target, func, rest, options))
        elif result is True and caller and caller.f_globals is vars(nn.init) and target.is_meta:
            # Some, such as trunc_normal_, ask whether it is a meta tensor and then return at once.
            names = inspect.getargvalues(caller).args[1:]
            skipped = getattr(nn.init, caller.f_code.co_name)
            writes.append(_repeatable(target, skipped, [caller.f_locals[n] for n in names], {}))
        elif func in _COPIES and target.is_meta and result.shape == target.shape:
            _noted(result)[:] = writes
        if isinstance(target, nn.Parameter) and target.is_meta:
            vars(target)[_KEY] = writes  # a change of dtype will give it another storage
        return result


@contextmanager
def on_meta() -> Iterator[None]:
    """Like `torch.device("meta")`, but what constructors write is repeated at initialisation."""
    replacements = register_module_parameter_registration_hook(partial(_note_replacement, set()))
    with torch.device("meta"), NotingWrites(), replacements:
        yield


def _is_new_value(target: Tensor, value: Tensor) -> bool:
    """Whether `target.data = value` does more than convert or copy the target."""
    return target.is_meta and value.dtype == target.dtype and _noted(value) != _noted(target)


def _note_replacement(seen: set[Any], module: nn.Module, name: str, new: Tensor | None) -> None:
    """The module's initialiser would overwrite the value that the new parameter was made with."""
    old = own_parameters(module).get(name)
    is_tie = new in seen
    seen.add(new)
    if old is None or new is None or is_tie or not new.is_meta or count_writes(new):
        return
    if count := count_writes(old):
        _noted(new)[:] = [None] * (count + 1)  # one more than the initialiser accounts for


def count_writes(tensor: Tensor) -> int:
    """How often it was written. A write through `.data` counts only inside `NotingWrites`."""
    return max(version(tensor), len(vars(tensor).get(_KEY) or _noted(tensor)))


def take_writes(tensor: Tensor) -> list[Write]:
    """An entry for each write so far. It is None where the write was not noted."""
    count = count_writes(tensor)
    writes = vars(tensor).pop(_KEY, None) or _noted(tensor)
    return [*writes, *[None] * (count - len(writes))]


def _noted(tensor: Tensor) -> list[Write]:
    if tensor.layout != torch.strided:
        return []
    writes: list[Write] = vars(tensor.untyped_storage()).setdefault(_KEY, [])
    return writes


def _repeatable(target: Tensor, func: Any, args: list[Any], options: dict[str, Any]) -> Write:
    if not target.is_meta or any(other.is_meta for other in tensors_of((args, options))):
        return None
    view = target.shape, target.stride(), target.storage_offset()
    return partial(_write, view, func, args, options)


def _write(view: Any, func: Any, args: list[Any], options: dict[str, Any], real: Tensor) -> None:
    func(real.as_strided(*view), *args, **options)
