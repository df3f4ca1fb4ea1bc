"""True and mixed precision, with dynamic loss scaling for 16-mixed."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from evtrain import ConfigError, Pack, Trainer, VetoIf, on, veto, wrap
from evtrain.concerns import Dtypes, LossScale
from evtrain.errors import require_count, unknown
from evtrain.events import BatchEvent, ExceptionEvent, PrepareEvent, StepEvent, UpdateEvent
from evtrain.toolkit import cast_forward, cast_model, under_autocast

_MODES = {
    "32-true": Dtypes(torch.float32),
    "16-true": Dtypes(torch.float16),
    "bf16-true": Dtypes(torch.bfloat16),
    "16-mixed": Dtypes(torch.float32, autocast=torch.float16),
    "bf16-mixed": Dtypes(torch.float32, autocast=torch.bfloat16),
}
_MODES |= {"fp32": _MODES["32-true"], "fp16": _MODES["16-mixed"], "bf16": _MODES["bf16-mixed"]}


class Precision(Pack):
    """Train in "32-true", "16-true", "bf16-true", "16-mixed" or "bf16-mixed".

    "fp32" is "32-true"; "fp16" and "bf16" mean mixed. In "16-mixed" the loss is scaled by
    `initial_scale`, which halves on an overflow and doubles after `growth_interval` updates.
    """

    def __init__(
        self, mode: str, *, initial_scale: float = 65536.0, growth_interval: int = 2000
    ) -> None:
        if not isinstance(mode, str) or mode not in _MODES:
            raise unknown("precision", mode, _MODES)
        if not 1 <= initial_scale < math.inf:
            raise ConfigError(f"initial_scale is {initial_scale}. Give a finite number, 1 or more.")
        require_count("growth_interval", growth_interval)
        self.dtypes = _MODES[mode]
        self.loss_scale: LossScale | None = None
        if self.dtypes.autocast == torch.float16:
            self.loss_scale = LossScale(initial_scale, growth_interval=growth_interval)
            self.packs = [LossScaling(self.loss_scale)]

    def __repr__(self) -> str:
        return f"Precision('{self.dtypes}')"

    def declarations(self) -> list[object]:
        return [self.dtypes]

    @contextmanager
    def init_context(self) -> Iterator[None]:
        """Modules built inside get their parameters in the dtype that they will train in."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.dtypes.parameters)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)

    @wrap("convert", concern=Dtypes)
    def convert_model(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        if self.dtypes.parameters == torch.float16:
            _refuse_vanishing_epsilon(event.trainer)
        cast_model(event.model, self.dtypes)
        proceed()

    @wrap("forward", concern=Dtypes, fillers=True)
    def convert_batch(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        work = partial(under_autocast, proceed, self.dtypes, event.trainer.device)
        cast_forward(event, work, self.dtypes.parameters)

    @on("on_exception")
    def explain_mismatch(self, event: ExceptionEvent) -> None:
        dtype, error = self.dtypes.parameters, event.error
        if dtype.itemsize < 4 and type(error) is RuntimeError and "type" in str(error):
            error.add_note(
                f"evtrain: only what enters the model or one of its layers becomes {dtype}. Where "
                "an operation takes one dtype, cast its operands yourself: prediction.float()."
            )


class LossScaling(Pack):
    """Keeps small fp16 gradients from vanishing. `Precision("16-mixed")` brings it along."""

    def __init__(self, scale: LossScale) -> None:
        self.scale = scale
        self._good_updates: Counter[str | None] = Counter()
        self._overflowed = False

    def declarations(self) -> list[object]:
        return [self.scale]

    def state_dict(self) -> dict[str, Any]:
        return {"scales": self.scale.by_phase, "good_updates": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.by_phase, self._good_updates = state["scales"], state["good_updates"]

    @wrap("micro_batch", concern=LossScale, fillers=True)
    def scale_loss(self, event: BatchEvent, proceed: Callable[[], Any]) -> None:
        event.loss_scale = self.scale.value(event.phase)
        proceed()

    @wrap("finish_gradients", concern=LossScale, fillers=True)
    def unscale(self, event: UpdateEvent, proceed: Callable[[], Any]) -> None:
        proceed()
        event.gradients.scale(1 / self.scale.value(event.phase))

    @veto("pre_optimizer_step", concern=LossScale, pure=True)
    def catch_overflow(self, event: UpdateEvent) -> VetoIf:
        def reason() -> str:
            self._overflowed = True
            return f"fp16 overflow at loss scale {self.scale.value(event.phase):g}"

        self._overflowed = False
        return VetoIf(event.gradients.nonfinite(), reason)

    @on("on_skip", concern=LossScale)
    def back_off(self, event: StepEvent) -> None:
        if self._overflowed:
            scale, phase = self.scale, event.phase
            scale.by_phase[phase] = max(scale.value(phase) / 2, scale.floor)
            self._good_updates[phase], self._overflowed = 0, False

    @on("post_optimizer_step", concern=LossScale)
    def grow(self, event: UpdateEvent) -> None:
        scale, phase = self.scale, event.phase
        self._good_updates[phase] += 1
        if self._good_updates[phase] >= scale.growth_interval:
            self._good_updates[phase] = 0
            if scale.value(phase) * 2 < torch.finfo(torch.float32).max:
                scale.by_phase[phase] = scale.value(phase) * 2


def _refuse_vanishing_epsilon(trainer: Trainer) -> None:
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            epsilon = group.get("eps")
            if "betas" in group and isinstance(epsilon, float) and not torch.tensor(epsilon).half():
                raise ConfigError(
                    f"{type(optimizer).__name__}'s eps={epsilon:g} is zero in float16, so "
                    '"16-true" would divide by zero. Set eps=1e-4, or use "16-mixed".'
                )


fp32 = partial(Precision, "32-true")
fp16_true = partial(Precision, "16-true")
bf16_true = partial(Precision, "bf16-true")
fp16_mixed = partial(Precision, "16-mixed")
bf16_mixed = partial(Precision, "bf16-mixed")
