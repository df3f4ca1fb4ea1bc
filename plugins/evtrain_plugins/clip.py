"""Gradient clipping, the same under every layout."""

from collections.abc import Mapping
from functools import partial

from evtrain import Pack, Trainer, replace
from evtrain.concerns import Clipping
from evtrain.errors import positive, unknown
from evtrain.events import UpdateEvent


def _limits(name: str, value: float | Mapping[str, float]) -> float | dict[str, float]:
    if isinstance(value, Mapping):
        return {phase: positive(name, each) for phase, each in value.items()}
    return positive(name, value)


class _Clip(Pack):
    clipping: Clipping

    def __repr__(self) -> str:
        limit, order = self.clipping.max, self.clipping.norm_type
        shown = f"{limit:g}" if isinstance(limit, float) else limit
        return f"{self.name}({shown}{'' if order == 2 else f', norm_type={order:g}'})"

    def declarations(self) -> list[object]:
        return [self.clipping]

    def setup(self, trainer: Trainer) -> None:
        phases = {phase.name for phase in trainer.phases if phase.name}
        if isinstance(self.clipping.max, Mapping):
            for name in self.clipping.max.keys() - phases:
                raise unknown("phase", name, phases, f"{self!r} names it.")

    @replace("clip", concern=Clipping, queued=True)
    def clip(self, event: UpdateEvent) -> None:
        event.gradients.clip(self.clipping)


class ClipNorm(_Clip):
    """Scale the gradients down so that their global norm is at most `max`, or `max[phase]`."""

    def __init__(self, max: float | Mapping[str, float], norm_type: float = 2) -> None:
        self.clipping = Clipping(
            "norm", _limits("ClipNorm's max", max), positive("ClipNorm's norm_type", norm_type)
        )


class ClipValue(_Clip):
    """Bring every entry of every gradient into [-max, max]. `max` may be given by phase."""

    def __init__(self, max: float | Mapping[str, float]) -> None:
        self.clipping = Clipping("value", _limits("ClipValue's max", max))


unit_norm = partial(ClipNorm, 1.0)
