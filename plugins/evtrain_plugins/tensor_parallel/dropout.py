"""Gives each rank its own dropout masks for the tensors that it holds only a part of.

The ranks of a group share their random state, so that they drop the same entries of whole tensors.
With that state, they would also drop the same entries of their different heads.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from evtrain import Trainer, map_tensors
from evtrain.toolkit import randomness, tensors_of
from evtrain.torch_internals import in_backward, is_recomputing
from evtrain_plugins.tensor_parallel.plans import Entry, enclosing_modules
from evtrain_plugins.tensor_parallel.styles import gives_part

# Their results take only a dtype or a shape from the second tensor.
_CONVERSIONS = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)
_WHY_EAGER = "TensorParallel gives each rank its own dropout masks here. Leave fullgraph=True out."


class OwnMasks:
    """Marks the outputs of divided layers with a tensor subclass, which their results inherit.

    The first training pass shows which modules draw random numbers for a marked tensor. Only those
    go on marking, and are not compiled. So a model without such dropout pays nothing.
    """

    def __init__(self, trainer: Trainer, entries: Mapping[nn.Module, Entry]) -> None:
        self._model, self._entries, self._rank = trainer.model, entries, trainer.mesh.model_rank
        self._device = trainer.device
        self._part: Any = type("Part", (_Part,), {"masks": self})
        self._hooks: dict[nn.Module, ExitStack] = {}
        self._draws = 0
        self._drawing_functions: set[Any] = set()
        self.drawing_modules: set[nn.Module] = set()
        self.is_due = trainer.mesh.model_size > 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the first training pass."""
        enclosing = enclosing_modules(self._model, self._entries)
        for module in enclosing:
            self._mark_inside(module)
        inside = {layer for module in enclosing for layer in module.modules()}
        # Other parts, such as those of the sequence, may travel through the whole model.
        if any(gives_part(self._entries[layer].style) for layer in self._entries.keys() - inside):
            self._mark_inside(self._model)
        yield
        self.is_due = False
        for module in self._hooks.keys() - self.drawing_modules:
            self._hooks.pop(module).close()

    def run(self, function: Any, call: Callable[[], Any]) -> Any:
        """Run `call`, which applies `function` to a marked tensor, with a seed of this rank's own.

        The seed comes from the shared state, so a recomputed or resumed pass gets it again.
        """
        if not self.is_due and function not in self._drawing_functions:
            return call()
        generator = randomness.default_generator(self._device)
        shared = generator.get_state()
        digest = hashlib.blake2b(shared.numpy().tobytes(), digest_size=7).digest()
        seeded = generator.manual_seed(int.from_bytes(digest, "big") + self._rank).get_state()
        try:
            return call()
        finally:
            has_drawn = not generator.get_state().equal(seeded)
            generator.set_state(shared)
            if has_drawn:
                self._draws += 1
                self._drawing_functions.add(function)
                torch.rand((), device=self._device)  # so that the next seed is another

    def _mark_inside(self, module: nn.Module) -> None:
        if module in self._hooks:
            return
        hooks = self._hooks[module] = ExitStack()
        for layer in filter(self._entries.__contains__, module.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(_unmark_inputs, prepend=True))
            if gives_part(self._entries[layer].style):
                hooks.enter_context(layer.register_forward_hook(self._mark))
        forward = module.forward

        @wraps(forward)
        def marking(*args: Any, **kwargs: Any) -> Any:
            before = self._draws
            with torch.compiler.set_stance("force_eager"):
                output = forward(*args, **kwargs)
            if self._draws != before:
                self.drawing_modules.add(module)
            is_marked = any(isinstance(each, _Part) for each in tensors_of(output))
            return map_tensors(_unmarked, output) if is_marked else output

        if "forward" in vars(module):
            hooks.callback(setattr, module, "forward", forward)
        else:
            hooks.callback(delattr, module, "forward")
        module.forward = torch.compiler.disable(marking, reason=_WHY_EAGER)

    def _mark(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        return output.as_subclass(self._part) if layer.training else None


class _Part(Tensor):
    masks: OwnMasks

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVERSIONS and not isinstance(args[0], _Part):
            return func(*map(_unmarked, args), **kwargs or {})
        # A gradient must not be marked, or it would reach DTensors and the optimizer. Python sees
        # the backward pass in an autograd.Function, and while a logger counts its operations.
        kind: Any = Tensor if in_backward() and not is_recomputing() else super()
        return cls.masks.run(func, partial(kind.__torch_function__, func, (), args, kwargs))


def _unmarked(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, _Part) else value


def _unmark_inputs(layer: nn.Module, inputs: Any) -> tuple[Any, ...]:
    return tuple(map(_unmarked, inputs))
