"""Inside `zero.Init`, a module's parameters are empty once it is built, so later writes are lost.

A parent's `nn.init` call is such a write, and so is peft's zeroing of `lora_B`.
"""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, ZeroParamStatus
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_VIEWS = (Tensor.data.__get__, Tensor.detach, Tensor.__getitem__)  # type: ignore[attr-defined]
_NO_WRITES = (Tensor.requires_grad_, Tensor.detach_, Tensor.share_memory_)
# A parameter, and how to take the same view of it once it is whole.
_Origin = tuple[Tensor, Callable[[], Any]]


class GatheringWrites(TorchFunctionMode):
    """Gathers a sharded parameter for each write to it, or to a view of it."""

    def __init__(self) -> None:
        self._views: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        # nn.init passes the tensor by name.
        if (origin := self._origin(args[0] if args else options.get("tensor"))) is None:
            return func(*args, **options)

        def on_wholes() -> Any:
            return func(*map(self._whole, args), **{k: self._whole(v) for k, v in options.items()})

        name = func.__name__
        in_place = name.endswith("_") and not name.endswith("__") and func not in _NO_WRITES
        if in_place or func is Tensor.__setitem__:
            used = [
                found[0] for each in (*args, *options.values()) if (found := self._origin(each))
            ]
            with GatheredParameters(used, modifier_rank=0), torch.no_grad():
                on_wholes()
            return args[0] if args else options["tensor"]
        result = func(*args, **options)
        if func in _VIEWS:
            self._views[result] = origin[0], on_wholes
        return result

    def _origin(self, value: Any) -> _Origin | None:
        if getattr(value, "ds_status", None) == ZeroParamStatus.NOT_AVAILABLE:
            return value, lambda: value
        return self._views.get(value) if isinstance(value, Tensor) else None

    def _whole(self, value: Any) -> Any:
        return value if (origin := self._origin(value)) is None else origin[1]()
