"""The window's gradients, the same under every layout, with one norm for all who need it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evtrain import torch_internals
from evtrain.concerns import Clipping
from evtrain.data.transfer import Readback
from evtrain.errors import ConfigError, unknown
from evtrain.parallel.layout import Layout

# torch's clip_grad_norm_ adds this to the norm.
_EPSILON = 1e-6
_LARGEST = torch.finfo(torch.float32).max / 2


class Gradients:
    """The type of `event.gradients`: it measures, scales and clips a window's gradients.

    Call its methods on all ranks together.

    An `optimizer_step` with `divides=True` may find a clip left for it in `divisor`. One with
    `queued=True` may find a flag in `skip`, and must then change nothing if that is 1.
    """

    leaves_clip = _lent = False
    divisor: Tensor | None = None
    skip: Tensor | None = None
    # The 2-norm once it is measured, and what is derived from it.
    measured: Readback | None = None
    nonfinite_flag: Tensor | None = None

    def __init__(
        self,
        layout: Layout,
        phase: str | None,
        measure: Callable[[float], Tensor],
        divides: bool,
        on_host: bool,
    ) -> None:
        """`on_host` says that the norm can be read without waiting for a device."""
        self._on_host = on_host
        self._layout, self._phase, self._measure, self._divides = layout, phase, measure, divides

    def norm(self, norm_type: float = 2.0) -> Tensor:
        """The global norm, on the device."""
        if norm_type != 2:
            return self._measure(norm_type)
        if self.measured is None or self._lent:
            self.measured, self.nonfinite_flag = Readback(self._measure(2.0)), None
        return self.measured.tensor

    def reading(self) -> Readback:
        """The global 2-norm, on its way to the host. One rank alone may ask for it."""
        if self.measured is None or (self._lent and not self._layout.sharded):
            self.norm()
        assert self.measured is not None
        return self.measured

    def nonfinite(self) -> Tensor | bool:
        """Whether the norm is NaN or infinite: 1.0 or 0.0 on the device, unless `on_host`."""
        if self._on_host:
            return not math.isfinite(self.reading().read())
        norm = self.reading().tensor
        if self.nonfinite_flag is None:
            # The difference is 0 or NaN. `isfinite` would take five kernels.
            self.nonfinite_flag = norm.sub(norm).nan_to_num_(1.0)
        return self.nonfinite_flag

    def lend(self, handlers: Callable[[Any], Any], event: Any) -> None:
        """Run handlers that are free to change the gradients, so that no norm can be reused."""
        sharded = self._layout.sharded
        if sharded:
            self.norm()
        self._lent = True
        handlers(event)
        if sharded:  # so that a rank whose handler called for the others gets an error, not a hang
            self._layout.world.distinct("the handlers of the gradients", None)
        self._lent = False

    def scale(self, factor: Tensor | float) -> None:
        """Multiply every gradient."""
        if pieces := self._layout.gradients():
            if isinstance(factor, Tensor):
                factor = factor.to(pieces[0].device)
            elif pieces[0].is_cpu:  # where a number would be made a tensor again for each piece
                is_single = pieces[0].dtype == torch.float32
                factor = _constant(factor, torch.float32 if is_single else torch.float64)
            torch_internals.foreach_mul_(pieces, factor)

    def clip(self, clipping: Clipping) -> None:
        """Clip as torch's `clip_grad_norm_` or `clip_grad_value_` would on one process.

        With `leaves_clip`, and an optimizer step that divides, the work is left in `divisor`.
        """
        limit, order = clipping.limit(self._phase), clipping.norm_type
        if limit is None:
            return
        if clipping.by == "value":
            if pieces := self._layout.gradients():
                torch_internals.foreach_clamp_min_(pieces, -limit)
                torch_internals.foreach_clamp_max_(pieces, limit)
            return
        norm, known = self.norm(order), None
        self._lent = False  # the norm from before clipping is the one that stays
        if order == 2 and (measured := self.measured) is not None:
            known = measured.read() if self._on_host else measured.known
        if known is not None and known + _EPSILON < 0.999 * limit:
            return
        if not self._divides or order != 2 or norm.dtype != torch.float32:
            self.scale((limit / (norm + _EPSILON)).clamp(max=1.0))
            return
        if self._on_host and known is not None and known < limit * _LARGEST:
            divisor = max((known + _EPSILON) / limit, 1.0)
            self.divisor = torch.scalar_tensor(divisor, dtype=torch.float32, device="cpu")
        else:
            ratio = torch.add(_constant(_EPSILON / limit), norm, alpha=1 / limit)
            self.divisor = ratio.clamp_min_(1.0)
        if not self.leaves_clip:
            self.divide()

    def divide(self) -> None:
        """Apply the `divisor`, if there is one."""
        if self.divisor is not None and (pieces := self._layout.gradients()):
            torch_internals.foreach_div_(pieces, self.divisor.to(pieces[0].device))
        self.divisor = None

    def read(self, name: str) -> Tensor | None:
        """A copy of a parameter's whole gradient, or None if it has none."""
        self._meet(f"grad({name!r})", name)
        return self._layout.read_gradient(name)

    def write(self, name: str, value: Tensor) -> None:
        """Replace a parameter's whole gradient."""
        self._meet(f"set_grad({name!r})", name)
        shape = self._layout.shape(name)
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ConfigError(f"set_grad({name!r}) needs a tensor of shape {list(shape)}.")
        if not self._layout.parameters[name].requires_grad:
            raise ConfigError(f"{name} is frozen, so it has no gradient to set. Unfreeze it first.")
        self._layout.write_gradient(name, value.detach())
        self.measured = None
        if self._layout.sharded:
            self.norm()

    def _meet(self, purpose: str, name: str) -> None:
        if name not in self._layout.parameters:
            raise unknown("parameter", name, self._layout.parameters)
        if self._layout.sharded:
            self._layout.world.distinct(purpose, None)


@functools.lru_cache
def _constant(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """An operation would make a tensor of a Python number each time, at more than its own cost."""
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")
