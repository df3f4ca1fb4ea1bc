"""Refusing arithmetic on parameters of which this rank holds only a slice, or nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.data.batches import map_tensors
from evtrain.errors import ConfigError
from evtrain.torch_internals import in_backward


class Slice(Tensor):
    """It may be described, and changed in place. Nothing may be worked out from it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        name, made = func.__name__, list[Tensor]()
        if in_backward():  # the backend is gathering it, for a torch.autograd.grad
            return result
        if name == "detach" or getattr(func, "__self__", None) is Tensor.data:
            return None if result is None else result.as_subclass(Slice)
        map_tensors(made.append, result)
        is_blank = name.startswith("new_") or name.endswith("_like")
        if name != "__get__" and not is_blank and not all(isinstance(t, Slice) for t in made):
            raise ConfigError(
                f"The loss uses a parameter outside its block's forward pass, in {name}(), where "
                "this rank holds only a shard of it. For a penalty on the weights, use weight "
                "decay, or work it out in the block and collect it with OwnLosses. To log their "
                "norm, combine trainer.layout.weights() over the ranks. Or use DDP()."
            )
        return result


@cache
def _sliced(kind: type) -> type:
    return type(kind.__name__, (Slice, kind), {})


class SliceGuard:
    """Marks the slices that `model.parameters()` hands out, so that other jobs pay nothing."""

    def __init__(self, model: nn.Module, is_slice: Callable[[Tensor], bool]) -> None:
        self._model, self._is_slice = model, is_slice
        self._marked: list[tuple[Tensor, type]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        vars(self._model)["named_parameters"] = self._named_parameters
        try:
            yield
        finally:
            del vars(self._model)["named_parameters"]
            self.unmark()

    def unmark(self) -> None:
        """Call it before a backend computes with its shards."""
        while self._marked:
            parameter, kind = self._marked.pop()
            if isinstance(parameter, Slice):
                parameter.__class__ = kind

    def _named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, each in type(self._model).named_parameters(self._model, *args, **kwargs):
            is_new = not torch.compiler.is_compiling() and not isinstance(each, Slice)
            if is_new and self._is_slice(each):
                self._marked.append((each, type(each)))
                each.__class__ = _sliced(type(each))
            yield name, each
