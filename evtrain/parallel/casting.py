"""What a `Dtypes` declaration means for a model and a batch, whichever pack applies it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from evtrain.concerns import Dtypes
from evtrain.data.batches import map_tensors, tensors_of
from evtrain.torch_internals import (
    convert_own_tensors,
    has_pre_hook,
    is_persistent,
    own_buffers,
    parameter_dtype,
)

# Up to here, rounding an entry to 16 bits moves it by an eighth at most.
_LARGEST_WEIGHT = 64
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
# An older torch cannot differentiate these for a 16-bit prediction and a float32 target.
_LOSSES_PROMOTE = torch.__version__ >= "2.13"
_REGRESSION_LOSSES = (F.mse_loss, F.smooth_l1_loss)


def cast_model(model: nn.Module, dtypes: Dtypes) -> None:
    """Convert floating parameters and buffers in place.

    A model in 16 bits then casts its own inputs, so that the batch's targets keep their precision.
    """
    dtype = dtypes.parameters
    # If the user has converted the model already, its buffers have the dtypes that they want.
    is_converted = {p.dtype for p in model.parameters() if p.is_floating_point()} == {dtype}
    for module in () if is_converted else model.modules():
        trains = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        # Under autocast a frozen module may stay small, as the base of a LoRA model should.
        if dtypes.autocast is None or trains:
            kept = {
                name: b
                for name, b in own_buffers(module).items()
                if _needs_float32(module, name, dtype)
            }
            convert_own_tensors(module, partial(_cast, dtype))
            own_buffers(module).update(kept)
    if dtype.itemsize < 4 and dtypes.autocast is None:
        for module in model.modules():
            if (module is model or _is_layer(module)) and not has_pre_hook(module, _narrow_inputs):
                module.register_forward_pre_hook(_narrow_inputs, with_kwargs=True)


def cast_forward(event: Any, proceed: Callable[[], Any], dtype: torch.dtype) -> None:
    """Wraps the `forward` stage, for a model whose parameters are `dtype`.

    The loss, or outside training any output, becomes float32.
    """
    if dtype.itemsize >= 4:
        event.batch = map_tensors(partial(_cast, dtype), event.batch)
    with nullcontext() if dtype.itemsize >= 4 or _LOSSES_PROMOTE else _PromotingLosses():
        proceed()
    if not event.training:
        event.output = map_tensors(partial(_cast, torch.float32), event.output)
    elif isinstance(event.loss, Tensor) and event.loss.dtype != torch.float32:
        event.loss = _cast(torch.float32, event.loss)


def under_autocast(work: Callable[[], Any], dtypes: Dtypes, device: torch.device) -> Any:
    """Return `work()`, computed under the autocast that `dtypes` asks for, if any."""
    if dtypes.autocast is None:
        return work()
    with torch.autocast(device.type, dtypes.autocast):
        return work()


class _PromotingLosses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REGRESSION_LOSSES:
            dtype = torch.promote_types(args[0].dtype, args[1].dtype)
            args = args[0].to(dtype), args[1].to(dtype), *args[2:]
        return func(*args, **kwargs or {})


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _needs_float32(module: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether this buffer is a constant that later arithmetic may magnify.

    Rotary frequencies in 16 bits, say, would misplace distant positions by whole radians.
    """
    buffer = own_buffers(module)[name]
    if buffer is None or is_lazy(buffer) or not buffer.is_floating_point() or dtype.itemsize >= 4:
        return False
    is_torchs = _is_torchs(type(module)) and type(module) not in _CONTAINERS
    if is_persistent(module, name) and (is_torchs or hasattr(module, "track_running_stats")):
        return False  # the state of a layer whose kernel takes one dtype
    # A matrix is multiplied like a weight, unless it is a table of angles or positions.
    is_vector = buffer.numel() == max(buffer.shape, default=1)
    if buffer.is_meta or buffer.layout != torch.strided or not buffer.numel():
        return is_vector
    if is_persistent(module, name) and torch.equal(buffer.to(dtype).to(buffer.dtype), buffer):
        return False  # exact values, such as the zeros and ones that statistics begin with
    return is_vector or bool(buffer.max() > _LARGEST_WEIGHT)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.")


def _is_layer(module: nn.Module) -> bool:
    """Whether it should cast its inputs. A larger block may be given float32 on purpose."""
    is_whole = next(module.children(), None) is None or _is_torchs(type(module))
    weights = module.parameters(recurse=is_parametrized(module))
    return is_whole and any(weight.is_floating_point() for weight in weights)


def _narrow_inputs(module: nn.Module, arguments: Any, options: Any) -> Any:
    """A forward pre-hook. It stays on the module, since a recomputed pass needs it too."""
    # Asked each time, since the user may convert the model again.
    dtype = parameter_dtype(module)
    only = arguments[0] if len(arguments) == 1 and not options else None
    if dtype is None or dtype.itemsize >= 4 or (type(only) is Tensor and only.dtype == dtype):
        return None
    narrowed = {name: _narrowed(each, dtype) for name, each in options.items()}
    return tuple(_narrowed(each, dtype) for each in arguments), narrowed


def _narrowed(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floats in `value`. A container with none stays itself: a model may fill it."""
    is_wide = any(t.is_floating_point() and t.dtype != dtype for t in tensors_of(value))
    return map_tensors(partial(_cast, dtype), value) if is_wide else value
