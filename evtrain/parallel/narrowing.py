"""Saving memory under mixed precision, on the weights that autocast rounds to 16 bits."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from evtrain.data.batches import tensors_of
from evtrain.parallel.state_dicts import Slot, parameters_swapped
from evtrain.torch_internals import (
    has_forward_pre_hooks,
    may_hook_saved_tensors,
    version,
)

# Each hands its weights straight to a product. A subclass with its own `forward` may not.
_PRODUCTS = {
    layer.forward
    for layer in (
        *(nn.Linear, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
}
_GPT2_LINEAR = ("transformers.pytorch_utils", "Conv1D")
# Autograd's names for the operations that round a weight under autocast, and for views.
_ROUNDING = re.compile(r"(Addmm|Mm|Bmm|Mv|Add|Convolution)Backward")
_VIEWS = re.compile(r"(T|Transpose|Permute|View|Expand|Unsqueeze|Split\w*|Slice)Backward")


def _is_product(module: nn.Module) -> bool:
    kind = type(module)
    is_known = kind.forward in _PRODUCTS or (kind.__module__, kind.__name__) == _GPT2_LINEAR
    return is_known and "forward" not in vars(module) and not has_forward_pre_hooks(module)


def _own(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return module.named_parameters(recurse=False, remove_duplicate=False)


def round_again_in_backward(model: nn.Module, but: tuple[type, ...] = ()) -> None:
    """Make layers save their float32 weight for the backward pass, and not autocast's copy of it.

    A backend that gathers in float32 frees that weight, but could not free the copy.
    """
    for layer in model.modules():
        has_weight = "weight" in dict(_own(layer))  # a parametrization computes it instead
        if _is_product(layer) and has_weight and not isinstance(layer, but):
            layer.forward = _keeping_no_copy(layer, layer.forward)


def _keeping_no_copy(layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def rounding(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        whole, device = layer.weight, layer.weight.device.type
        is_rounded = whole.dtype == torch.float32 and torch.is_autocast_enabled(device)
        if not is_rounded or not whole.is_contiguous() or not may_hook_saved_tensors():
            return forward(*args, **kwargs)
        rounded = whole.to(dtype := torch.get_autocast_dtype(device))
        address = rounded.data_ptr()

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if tensor.layout == torch.strided and tensor.data_ptr() == address:
                view = tensor.shape, tensor.stride()
                return lambda: whole.detach().to(dtype).as_strided(*view)
            return partial(_unchanged, tensor.detach(), version(tensor))

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
        with parameters_swapped({(layer, "weight"): rounded}), hooks:
            return forward(*args, **kwargs)

    return rounding


def _unchanged(tensor: Tensor, saved_version: int) -> Tensor:
    """Autograd leaves this check out for a tensor that a hook has packed."""
    if version(tensor) != saved_version:
        raise RuntimeError(
            "A layer's input was modified by an inplace operation, and its backward pass needs it. "
            "Change a clone() of it."
        )
    return tensor


def used_outside_products(output: Any) -> set[Tensor]:
    """The leaves of the output's graph that go into anything but a matrix product.

    A router of experts may call `float()` on its layer's weight, say, or a penalty take its norm.
    """
    found: set[Tensor] = set()
    waiting: list[Any] = [each.grad_fn for each in tensors_of(output) if each.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        inputs = {each for each, _ in node.next_functions if each is not None}
        waiting += inputs - seen
        seen |= inputs
        is_opaque = isinstance(node, BackwardCFunction)  # such as a compiled block
        if is_opaque or _ROUNDING.match(node.name()) or _VIEWS.match(node.name()):
            continue
        for source in inputs:
            while source is not None and _VIEWS.match(source.name()):
                source = source.next_functions[0][0]
            if hasattr(source, "variable"):
                found.add(source.variable)
    return found


class Narrowing:
    """Picks the parameters that can be gathered in 16 bits, and gives them as `names`.

    They are the float32 weights and biases of linear, attention and convolution layers, unless tied
    to something else. Make it before the model is sharded. If such a layer is then called outside
    autocast, `needs_float32` is called with the names of its parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        needs_float32: Callable[[str], None],
    ) -> None:
        self._needs_float32 = needs_float32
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

    def _allow_float32(self, layer: nn.Module, slots: Mapping[Slot, str]) -> None:
        """A model may turn autocast off around a layer, as routers of experts do."""
        forward, (owner, first) = layer.forward, next(iter(slots))

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def widened(*args: Any, **kwargs: Any) -> Any:
            for name in slots.values():
                self._needs_float32(name)
            with parameters_swapped({slot: getattr(*slot).float() for slot in slots}):
                return forward(*args, **kwargs)

        @wraps(forward)
        def checked(*args: Any, **kwargs: Any) -> Any:
            device = getattr(owner, first).device.type
            is_on = torch.is_autocast_enabled(device)
            wanted = (torch.float32, torch.get_autocast_dtype(device) if is_on else None)
            if all(getattr(module, key).dtype in wanted for module, key in slots):
                return forward(*args, **kwargs)
            return widened(*args, **kwargs)

        layer.forward = checked
