"""A state dict whose tensors are read one at a time, so that the model is never whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evtrain.checkpoint.values import dtype_named


@dataclass(eq=False, frozen=True)
class Lazy:
    """A tensor that is not read yet. What `read` returns is on the CPU, and must not be changed."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    trained: bool = False

    @classmethod
    def of(cls, tensor: Tensor, trained: bool = False) -> "Lazy":
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor.detach().cpu(), trained)

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


# Tied weights are one `Lazy` under several keys.
Weights = dict[str, Lazy]


def model_weights(outline: Mapping[str, Any], read: Callable[[str], Tensor]) -> Weights:
    """From the states of `ModelState` and `Changes`, and a way to read a parameter by its name."""

    def cast(name: str, dtype: torch.dtype) -> Tensor:
        return read(name).to("cpu", dtype).view(outline["shapes"][name])

    parameters, trained = {}, set(outline.get("trained", ()))
    for name, shape in outline["shapes"].items():
        dtype = dtype_named(outline["dtypes"][name])
        parameters[name] = Lazy(dtype, tuple(shape), partial(cast, name, dtype), name in trained)
    # A module may rename a parameter in its `state_dict`. Any other keeps its own name.
    keys: dict[str, str] = outline.get("keys", {})
    names, covered = {name: name for name in parameters} | outline["tied"], set(keys.values())
    keys = keys | {key: name for key, name in names.items() if name not in covered}
    buffers = {
        key: Lazy.of(value, key in trained)
        for key, value in outline["buffers"].items()
        if isinstance(value, Tensor)
    }
    return buffers | {key: parameters[name] for key, name in keys.items()}


def computed_together(
    like: Mapping[str, Tensor], compute: Callable[[], Mapping[str, Tensor]]
) -> Weights:
    """Tensors that one call gives. It runs when the first is read, and each is kept until read."""
    waiting: dict[str, Tensor] = {}

    def read(key: str) -> Tensor:
        if key not in waiting:
            computed = compute()
            waiting.update({each: computed[each] for each in like})
        return waiting.pop(key).to(like[key].dtype)

    return {k: Lazy(v.dtype, tuple(v.shape), partial(read, k)) for k, v in like.items()}
