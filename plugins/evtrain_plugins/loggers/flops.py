"""The model's floating-point operations, by the formulas of torch's FLOP counter."""

import math
from collections.abc import Callable
from typing import Any

from evtrain.events import StepEvent
from evtrain.torch_internals import DispatchMode, is_recomputing

# torch counts these only on a GPU.
_SAME_AS = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        "_scaled_dot_product_flash_attention_backward"
    ),
}


class _Counter(DispatchMode):
    """`FlopCounterMode` itself decomposes operations and stops compiling, which changes results."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # slow to import

        super().__init__()  # type: ignore[no-untyped-call]
        self.flops, self.paused = 0.0, False
        self._formulas = {getattr(op, "__name__", ""): f for op, f in flop_registry.items()}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor comes back with this rank's part
        result, name = op(*args, **(kwargs or {})), op.__name__.partition(".")[0]
        formula = self._formulas.get(_SAME_AS.get(name, name))
        if formula and not self.paused and not is_recomputing():
            options = {key: value for key, value in (kwargs or {}).items() if key != "out"}
            try:
                self.flops += formula(*args, **options, out_val=result)
            except Exception:  # shapes that it does not know cost the figure, not the run
                self.flops = math.nan
        return result


class Flops:
    """Counts one window, and takes the others to cost as much for each entry of their input."""

    def __init__(self) -> None:
        # By the phase and the number of trained parameters. Checkpoints keep it.
        self.per_entry: dict[str, float] = {}
        self.total = 0.0
        self._version = self._trained = 0
        self._counter: _Counter | None = None

    def around_step(self, event: StepEvent, proceed: Callable[[], Any]) -> None:
        layout, size = event.trainer.layout, event.size
        if layout.version != self._version:
            self._trained = sum(each.requires_grad for each in layout.parameters.values())
            self._version = layout.version
        if (key := f"{event.phase} {self._trained}") in self.per_entry:
            proceed()
        else:
            try:
                with (counter := _Counter()):
                    self._counter = counter
                    proceed()
            finally:
                self._counter = None
            if size and event.reason is None:
                self.per_entry[key] = counter.flops / size
        self.total += size * self.per_entry.get(key, 0.0)

    def pause(self) -> None:
        """An optimizer's matrix products are not the model's."""
        if self._counter is not None:
            self._counter.paused = True
