"""Under mixed precision, FSDP gathers in 16 bits the weights that autocast would round anyway."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from evtrain.sharding import GatheringLayout, Narrowing, used_outside_products
from evtrain.torch_internals import set_gathering_policies

# An older torch reduces a unit's gradients only if they all have one dtype.
_MIXES_GRADIENTS = hasattr(MixedPrecisionPolicy, "param_dtype_override_fn")


class NarrowGathers:
    """Chooses the dtype in which each parameter is gathered. Make it before the model is sharded.

    A rank that finds a weight to need float32 tells the others through `turns`, so that all of them
    change over before the same pass.
    """

    def __init__(self, layout: GatheringLayout, dtype: torch.dtype) -> None:
        self._layout, self._dtype = layout, dtype
        self._candidates = Narrowing(layout.model, layout.parameters, layout.turns.news.add).names
        self._narrowed: set[str] = set()
        self._has_seen_graph = False

    def add_hooks(self) -> None:
        """Call it once the model is sharded."""
        for unit in self._layout.gathered_units if not _MIXES_GRADIENTS else ():
            widen = torch.compiler.disable(partial(_widen_gradients, unit.slots))
            unit.module.register_forward_pre_hook(widen)

    def before_pass(self, fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Get ready for a forward pass, and return the function to run in place of `fn`."""
        layout = self._layout
        # Autocast is off in a `generate` between the trainer's calls.
        is_on = torch.is_autocast_enabled(layout.device.type)
        names = self._candidates - layout.turns.told if is_on else set()
        if names != self._narrowed:
            self._narrowed = names
            self.apply()
        is_first = torch.is_grad_enabled() and not self._has_seen_graph
        return partial(self._run_and_search, fn) if is_first else fn

    def apply(self) -> None:
        """Give torch the present choice."""
        self._layout.publish()
        narrowed = {id(self._layout.parameters[name]) for name in self._narrowed}

        def policy_of(shard: Tensor) -> MixedPrecisionPolicy:
            dtype = self._dtype if id(shard) in narrowed else None
            return MixedPrecisionPolicy(dtype, torch.promote_types(shard.dtype, torch.float32))

        for unit in self._layout.gathered_units:
            set_gathering_policies(unit.module, policy_of)
            unit.forget()

    def _run_and_search(self, fn: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
        output = fn(model, batch)
        self._has_seen_graph, used = True, used_outside_products(output)
        for unit in self._layout.gathered_units:
            found = {name for name, whole in unit.wholes.items() if whole in used}
            self._layout.turns.news.update(found & self._narrowed)
        return output


def _widen_gradients(slots: Mapping[str, tuple[nn.Module, str]], *_: Any) -> None:
    trained = [whole for slot in slots.values() if (whole := getattr(*slot)).requires_grad]
    if len({whole.dtype for whole in trained}) > 1:
        for whole in trained:
            whole.grad_dtype = torch.float32
