"""Models that save themselves, such as those of diffusers and sentence-transformers.

Nothing is known of their files, so their own `save_pretrained` runs on a twin with whole weights.
"""

from collections.abc import Container
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from evtrain.distributed.randomness import random_state_kept
from evtrain.errors import CheckpointError
from evtrain.export.weights import Lazy, Weights
from evtrain.torch_internals import own_buffers, own_parameters


def saves_itself(model: nn.Module) -> bool:
    # On the class, since a wrapper may pass on the attributes of what it wraps.
    return hasattr(type(model), "save_pretrained")


def save_in_own_format(twin: Any, weights: Weights, folder: Path) -> None:
    fill(twin, weights)
    with random_state_kept():  # a library may draw examples for its model card
        twin.save_pretrained(str(folder))


def fill(twin: nn.Module, weights: Weights, only: Container[Lazy] | None = None) -> None:
    """Put the values of `weights`, or `only` some of them, in the twin's parameters and buffers."""
    sources: dict[Tensor, Lazy] = {}
    for key, tensor in (dict(twin.named_parameters()) | twin.state_dict(keep_vars=True)).items():
        if key not in weights:
            continue
        if (
            sources.setdefault(tensor, weights[key]) is not weights[key]
            and type(tensor) is nn.Parameter
        ):
            raise CheckpointError(
                f"{key} is tied to a weight that has another adapter or none, and the model's "
                "files cannot hold both. Export without merge."
            )
    values: dict[Tensor, Tensor] = {}
    for tensor, lazy in sources.items():
        if only is None or lazy in only:
            value = lazy.read().clone()  # it may be the live weight, or lie in a backend's buffer
            values[tensor] = nn.Parameter(value, False) if type(tensor) is nn.Parameter else value
    for module in twin.modules():
        for table in (own_parameters(module), own_buffers(module)):
            table.update({name: values[each] for name, each in table.items() if each in values})
