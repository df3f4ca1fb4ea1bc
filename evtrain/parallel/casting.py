"""What a `Dtypes` declaration means for a model and a batch, whichever pack applies it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.concerns import Dtypes
from evtrain.data.batches import map_tensors
from evtrain.torch_internals import convert_own_tensors, own_buffers


def cast_model(model: nn.Module, dtypes: Dtypes) -> None:
    """Convert floating parameters and buffers in place."""
    floating = {p.dtype for p in model.parameters() if p.is_floating_point()}
    if floating == {dtypes.parameters}:
        return  # whoever built it so has chosen its buffers' dtypes too
    for module in model.modules():
        trains = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        # Under autocast a frozen module may stay small, as the base of a LoRA model should.
        if dtypes.autocast is None or trains:
            # In 16 bits, rotary frequencies would misplace distant positions by whole radians.
            kept = {name: b for name, b in own_buffers(module).items() if "inv_freq" in name}
            convert_own_tensors(module, partial(_cast, dtypes.parameters))
            own_buffers(module).update(kept)


def cast_forward(event: Any, proceed: Callable[[], Any], dtype: torch.dtype) -> None:
    """Wraps the `forward` stage. Floating inputs become `dtype`.

    The loss, or outside training any output, becomes float32.
    """
    event.batch = map_tensors(partial(_cast, dtype), event.batch)
    proceed()
    if not event.training:
        event.output = map_tensors(partial(_cast, torch.float32), event.output)
    elif isinstance(event.loss, Tensor) and event.loss.dtype != torch.float32:
        event.loss = _cast(torch.float32, event.loss)


def under_autocast(work: Callable[[], Any], dtypes: Dtypes, device: torch.device) -> Any:
    if dtypes.autocast is None:
        return work()
    with torch.autocast(device.type, dtypes.autocast):
        return work()


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
