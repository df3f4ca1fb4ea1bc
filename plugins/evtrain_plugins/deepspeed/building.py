"""Building a model inside `zero.Init`, which shards each module as soon as it is constructed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import (
    GatheredParameters,
    Init,
    ZeroParamStatus,
    get_all_subclasses,
)
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from evtrain import ConfigError

_DATA: Any = Tensor.data
_VIEWS = (_DATA.__get__, Tensor.detach, Tensor.__getitem__)
_NO_WRITES = (Tensor.requires_grad_, Tensor.detach_, Tensor.share_memory_)
# A parameter, and how to take the same view of it once it is whole.
_Origin = tuple[Tensor, Callable[[], Any]]


@contextmanager
def sharding_new_modules(config: dict[str, Any], dtype: torch.dtype) -> Iterator[None]:
    """`zero.Init`, but it loses no write to a parameter, and harms no class defined inside it."""
    context = Init(config_dict_or_path=config, dtype=dtype)
    with context, _GatheringWrites():
        try:
            yield
        finally:
            _keep_decorated_constructors(context)


def _keep_decorated_constructors(context: Any) -> None:
    """`zero.Init` wraps each new class's constructor, and at its end puts the bare one back.

    That would undo a class decorator, such as those of transformers. Such a class keeps the
    decorated constructor, and the wrapper inside that is turned off.
    """
    context.skip_init_depth = 1
    for kind in get_all_subclasses(nn.Module):
        constructor = vars(kind).get("__init__")
        if constructor and hasattr(kind, "_old_init") and not _is_deepspeeds(constructor):
            kind._old_init = constructor


def _is_deepspeeds(function: Any) -> bool:
    return getattr(function, "__globals__", None) is get_all_subclasses.__globals__


class _GatheringWrites(TorchFunctionMode):
    """Gathers a sharded parameter for each write to it, or to a view of it.

    It is empty, so a parent's `nn.init` call or peft's zeroing of `lora_B` would be lost.
    """

    def __init__(self) -> None:
        self._views: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        target = args[0] if args else options.get("tensor")  # nn.init passes it by name
        if (origin := self._origin(target)) is None:
            return func(*args, **options)

        def on_wholes() -> Any:
            return func(*map(self._whole, args), **{k: self._whole(v) for k, v in options.items()})

        if func == _DATA.__set__ and self._is_new_value(target, args[1]):
            func = Tensor.copy_
        name = func.__name__
        in_place = name.endswith("_") and not name.endswith("__") and func not in _NO_WRITES
        if in_place or func is Tensor.__setitem__:
            origins = filter(None, map(self._origin, (*args, *options.values())))
            with (
                GatheredParameters([each for each, _ in origins], modifier_rank=0),
                torch.no_grad(),
            ):
                on_wholes()
            return target
        result = func(*args, **options)
        # transformers pads the bias of a tied head, usually by nothing.
        if func in _VIEWS or (func is nn.functional.pad and not result.numel()):
            self._views[result] = origin[0], on_wholes
        return result

    def _is_new_value(self, parameter: Any, value: Tensor) -> bool:
        """Whether `parameter.data = value` is a write, and not a conversion or DeepSpeed's own."""
        if _caller().startswith(("deepspeed.", "torch.")) or not hasattr(parameter, "ds_shape"):
            return False
        if (origin := self._origin(value)) is not None:
            return origin[0] is not parameter  # `p.data *= 2` ends by assigning it to itself
        if value.shape == parameter.ds_shape:
            return True
        if value.numel() or (value.dtype, value.device) == (parameter.dtype, parameter.device):
            raise ConfigError(
                f"A parameter of shape {list(parameter.ds_shape)} was assigned data of shape "
                f"{list(value.shape)}. Inside DeepSpeed(3).init_context() a finished module's "
                "parameters are empty, so change it in place, or assign a value of its whole shape."
            )
        return False

    def _origin(self, value: Any) -> _Origin | None:
        if getattr(value, "ds_status", None) == ZeroParamStatus.NOT_AVAILABLE:
            return value, lambda: value
        return self._views.get(value) if isinstance(value, Tensor) else None

    def _whole(self, value: Any) -> Any:
        return value if (origin := self._origin(value)) is None else origin[1]()


def _caller() -> str:
    """The name of the module whose code began the operation that is being intercepted."""
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
