"""The window's gradients, the same under every layout, with one norm for all who need it."""

from typing import TYPE_CHECKING

import torch
from numpy import float32
from torch import Tensor

from evtrain import signals
from evtrain.concerns import Clipping
from evtrain.errors import ConfigError, unknown
from evtrain.events import NormEvent

if TYPE_CHECKING:
    from evtrain.layout import Layout
    from evtrain.needs import Needs
    from evtrain.trainer import Trainer

# torch's clip_grad_norm_ adds this to the norm.
_EPSILON = 1e-6
_ONE = float32(1)
_LARGEST = torch.finfo(torch.float32).max


class Gradients:
    """What `event.gradients` is. Call its methods on all ranks together."""

    __slots__ = (
        *("_editing", "_layout", "_needs", "_phase", "_trainer", "_value"),
        *("divisor", "known_norm"),
    )

    def __init__(
        self, trainer: "Trainer", layout: "Layout", needs: "Needs", phase: str | None
    ) -> None:
        self._phase = phase
        self._trainer = trainer
        self._layout = layout
        self._needs = needs
        self._editing = False
        self._value: float | None = None
        self.known_norm: Tensor | None = None
        # A clip that is left to an `optimizer_step` with `divides=True`.
        self.divisor: Tensor | None = None

    def norm(self, norm_type: float = 2.0) -> Tensor:
        """The global norm, on the device."""
        if norm_type != 2:
            return self._measure(norm_type)
        if self.known_norm is None or self._editing:
            self.known_norm, self._value = self._measure(2.0), None
        return self.known_norm

    def value(self) -> float:
        """The global 2-norm on the host, read once."""
        # A sharded norm was measured beforehand by all ranks, so that one alone can read it.
        known = self.known_norm if self._layout.sharded else None
        norm = self.norm() if known is None else known
        if self._value is None:
            self._value = norm.item()
        return self._value

    def scale(self, factor: Tensor | float) -> None:
        """Multiply every gradient."""
        if pieces := self._layout.gradients():
            if isinstance(factor, Tensor):
                factor = factor.to(pieces[0].device)
            elif pieces[0].is_cpu:  # where a number would be made a tensor again for each piece
                dtype = torch.float32 if pieces[0].dtype == torch.float32 else torch.float64
                factor = torch.scalar_tensor(factor, dtype=dtype, device="cpu")
            torch._foreach_mul_(pieces, factor)

    def clip(self, clipping: Clipping, *, last: bool = False) -> None:
        """Clip as torch's `clip_grad_norm_` or `clip_grad_value_` would on one process.

        With `last`, the caller has done with the gradients, so the work may wait for the update.
        """
        limit, order = clipping.limit(self._phase), clipping.norm_type
        if limit is None:
            return
        if clipping.by == "value":
            if pieces := self._layout.gradients():
                torch._foreach_clamp_min_(pieces, -limit)
                torch._foreach_clamp_max_(pieces, limit)
            return
        known = self._value if order == 2 and not self._editing else None
        norm = self.norm(order)
        if divisor := self._divisor_for(norm, known, limit):
            if divisor > 1:
                self.divisor = torch.scalar_tensor(divisor, dtype=torch.float32, device="cpu")
                if not (last and self._needs.divides_late):
                    self.divide()
        elif known is None or norm.dtype != torch.float32:
            self.scale((limit / (norm + _EPSILON)).clamp(max=1.0))
        # The norm is on the host already. These are the same float32 operations, only quicker.
        elif not (factor := _ONE / (float32(known) + float32(_EPSILON)) * float32(limit)) >= 1:
            self.scale(float(factor))

    def divide(self) -> None:
        """Apply the `divisor`, if there is one."""
        if self.divisor is not None and (pieces := self._layout.gradients()):
            torch._foreach_div_(pieces, self.divisor)
        self.divisor = None

    def read(self, name: str) -> Tensor | None:
        self._meet(f"grad({name!r})", name)
        return self._layout.read_gradient(name)

    def write(self, name: str, value: Tensor) -> None:
        self._meet(f"set_grad({name!r})", name)
        shape = self._layout.shape(name)
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ConfigError(f"set_grad({name!r}) needs a tensor of shape {list(shape)}.")
        if not self._layout.parameters[name].requires_grad:
            raise ConfigError(f"{name} is frozen, so it has no gradient to set. Unfreeze it first.")
        self._layout.write_gradient(name, value.detach())
        self.forget_norm()
        if self._layout.sharded:
            self.norm()

    def allow_edits(self) -> None:
        """Handlers are about to run that may change `p.grad`, so no norm can be reused."""
        if self._layout.sharded and self.known_norm is None:
            self.norm()
        self._layout.expose_gradients()
        self._editing = True

    def end_edits(self) -> None:
        if self._editing:
            self._layout.collect_gradients()
            self._editing = False

    def forget_norm(self) -> None:
        self.known_norm = self._value = None

    def _divisor_for(self, norm: Tensor, known: float | None, limit: float) -> float | None:
        """Only on the CPU is the norm free to read, and torch's division the same as a kernel's."""
        if not self._needs.divides or norm.dtype != torch.float32 or not self._layout.on_cpu:
            return None
        divisor = ((norm.item() if known is None else known) + _EPSILON) / limit
        return divisor if divisor < _LARGEST else None

    def _meet(self, purpose: str, name: str) -> None:
        if name not in self._layout.parameters:
            raise unknown("parameter", name, self._layout.parameters)
        if self._layout.sharded:
            self._trainer.world.exchange(purpose, None)

    def _measure(self, norm_type: float) -> Tensor:
        state = self._trainer.state
        event = NormEvent(self._trainer, state.step, state.epoch, norm_type)
        norm: Tensor = self._needs.plan.run[signals.grad_norm](event)
        return norm
