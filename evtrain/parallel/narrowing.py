"""Which parameters may be gathered in 16 bits, because autocast would round them anyway."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from evtrain.torch_internals import has_forward_pre_hooks, own_parameters

# Each hands its weights straight to a product. A subclass with its own `forward` may not.
_PRODUCTS = {
    layer.forward
    for layer in (
        *(nn.Linear, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
}
_GPT2_LINEAR = ("transformers.pytorch_utils", "Conv1D")


def _is_product(module: nn.Module) -> bool:
    kind = type(module)
    is_known = kind.forward in _PRODUCTS or (kind.__module__, kind.__name__) == _GPT2_LINEAR
    return is_known and "forward" not in vars(module) and not has_forward_pre_hooks(module)


def _own(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return module.named_parameters(recurse=False, remove_duplicate=False)


class Narrowing:
    """Picks the float32 weights and biases of linear, attention and convolution layers.

    All else stays as it is, such as norms, embeddings and a weight that is tied to one. Make it
    before the model is sharded. `needs_digits` is told of a pick that has proved wrong.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        needs_digits: Callable[[str], None],
    ) -> None:
        self._needs_digits = needs_digits
        names = {id(parameter): name for name, parameter in reversed([*parameters.items()])}
        layers = [module for module in model.modules() if _is_product(module)]
        picked = {
            (layer, key): names[id(parameter)]
            for layer in layers
            for key, parameter in _own(layer)
            if key.endswith(("weight", "bias")) and parameter.dtype == torch.float32
        }
        self.names = set(picked.values()) - {
            names[id(parameter)]
            for module in model.modules()
            for key, parameter in _own(module)
            if (module, key) not in picked
        }
        for layer in layers:
            # Attention uses its output layer's weights without calling that layer.
            slots = {
                (module, key): picked[module, key]
                for module in layer.modules()
                for key, _ in _own(module)
                if picked.get((module, key)) in self.names
            }
            if slots:
                self._allow_float32(layer, slots)

    def _allow_float32(self, layer: nn.Module, slots: Mapping[tuple[nn.Module, str], str]) -> None:
        """A model may turn autocast off around a layer, as routers of experts do."""
        forward, (owner, first) = layer.forward, next(iter(slots))

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def widened(*args: Any, **kwargs: Any) -> Any:
            narrow = {slot: getattr(*slot) for slot in slots}
            try:
                for (module, key), whole in narrow.items():
                    own_parameters(module)[key] = whole.float()
                    self._needs_digits(slots[module, key])
                return forward(*args, **kwargs)
            finally:
                for (module, key), whole in narrow.items():
                    own_parameters(module)[key] = whole

        @wraps(forward)
        def checked(*args: Any, **kwargs: Any) -> Any:
            device = getattr(owner, first).device.type
            is_on = torch.is_autocast_enabled(device)
            wanted = (torch.float32, torch.get_autocast_dtype(device) if is_on else None)
            if all(getattr(module, key).dtype in wanted for module, key in slots):
                return forward(*args, **kwargs)
            return widened(*args, **kwargs)

        layer.forward = checked
