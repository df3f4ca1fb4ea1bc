"""Gradient clipping, the same under every layout."""

from functools import partial
from numbers import Real

from evtrain import ConfigError, Pack, replace
from evtrain.concerns import Clipping
from evtrain.events import UpdateEvent


def _positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ConfigError(f"{name} is {value!r}. Give a number above zero, or leave the pack out.")
    return float(value)


class ClipNorm(Pack):
    """Scale the gradients down so that their global norm is at most `max`."""

    def __init__(self, max: float, norm_type: float = 2) -> None:
        self.clipping = Clipping(
            "norm", _positive("ClipNorm's max", max), _positive("ClipNorm's norm_type", norm_type)
        )

    def __repr__(self) -> str:
        order = self.clipping.norm_type
        return f"ClipNorm({self.clipping.max:g}{'' if order == 2 else f', norm_type={order:g}'})"

    def declarations(self) -> list[object]:
        return [self.clipping]

    @replace("clip", concern=Clipping)
    def clip(self, event: UpdateEvent) -> None:
        event.gradients.clip(self.clipping)


class ClipValue(Pack):
    """Bring every entry of every gradient into [-max, max]."""

    def __init__(self, max: float) -> None:
        self.clipping = Clipping("value", _positive("ClipValue's max", max))

    def __repr__(self) -> str:
        return f"ClipValue({self.clipping.max:g})"

    def declarations(self) -> list[object]:
        return [self.clipping]

    @replace("clip", concern=Clipping)
    def clip(self, event: UpdateEvent) -> None:
        event.gradients.clip(self.clipping)


unit_norm = partial(ClipNorm, 1.0)
