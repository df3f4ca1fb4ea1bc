"""torch's parallel styles, under the names that transformers' plans use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

_gathering = partial(ColwiseParallel, output_layouts=Replicate())
_splitting = partial(RowwiseParallel, input_layouts=Replicate())


class SharedRotaryKey(ParallelStyle):
    """In latent attention, the last `width` outputs of a whole layer go to every rank's heads."""

    def __init__(self, width: int) -> None:
        self._width = width

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        def sum_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            latent, key = output.split([output.shape[-1] - self._width, self._width], -1)
            shared = DTensor.from_local(key, device_mesh, [Replicate()], run_check=False)
            return torch.cat([latent, shared.to_local(grad_placements=[Partial()])], -1)

        module.register_forward_hook(sum_gradient)
        return module


# Each makes a style for a layer, given the module that holds that layer.
STYLES: dict[str, Callable[[Any], ParallelStyle | None]] = {
    "colwise": lambda holder: ColwiseParallel(),
    "rowwise": lambda holder: RowwiseParallel(),
    "colwise_gather_output": lambda holder: _gathering(),
    "colwise_rep": lambda holder: _gathering(),
    "rowwise_split_input": lambda holder: _splitting(),
    "rowwise_rep": lambda holder: _splitting(),
    "embedding_colwise": lambda holder: _gathering(),
    "embedding_rowwise": lambda holder: _splitting(),
    "sequence_parallel": lambda holder: SequenceParallel(use_local_output=True),
    # To a layer that treats each head alone, the other ranks' heads are just more of the batch.
    "replicated_with_grad_allreduce": lambda holder: SequenceParallel(
        sequence_dim=0, use_local_output=True
    ),
    "mla_kv_a_proj": lambda holder: SharedRotaryKey(holder.qk_rope_head_dim),
    "replicate": lambda holder: None,
}


def weight_dimension(style: ParallelStyle, layer: nn.Module) -> int | None:
    """Along which dimension torch's style divides that layer's weight."""
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return None
    return int(isinstance(style, RowwiseParallel) != isinstance(layer, nn.Embedding))


def leaves_output_divided(style: ParallelStyle) -> bool:
    """Whether the code after the layer gets a plain tensor with only this rank's features."""
    is_local = isinstance(style, ColwiseParallel) and style.use_local_output
    return is_local and style.output_layouts[0].is_shard(-1)  # type: ignore[attr-defined]


def takes_divided_input(style: ParallelStyle, layer: nn.Module) -> bool:
    """Whether the code before the layer must give it only this rank's features."""
    if not isinstance(style, RowwiseParallel) or not isinstance(layer, nn.Linear):
        return False
    return style.input_layouts[0].is_shard(-1)


def gives_part(style: ParallelStyle) -> bool:
    """Whether the layer's output is a plain tensor with only this rank's features or positions."""
    if isinstance(style, ColwiseParallel | RowwiseParallel):
        return style.use_local_output and style.output_layouts[0].is_shard()
    return isinstance(style, SequenceParallel) and style.use_local_output
