"""Matrix products in float8, on torchao."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from evtrain import ConfigError, Pack, Trainer, wrap
from evtrain.concerns import Dtypes
from evtrain.errors import printable, require_extra, unknown
from evtrain.events import PrepareEvent
from evtrain.sharding import own_name

logger = logging.getLogger("evtrain")
RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
# The kernels take only widths that are a multiple of this.
_ALIGNMENT = 16


class Float8(Pack):
    """Run linear layers' matrix products in float8. The weights keep their names and dtype.

    Args:
        layers: Globs of the layers' names, or a test `layers(name, layer)`. By default the model's
            `float8_layers`, or else those that are large enough to gain, other than its head.
        recipe: torchao's "tensorwise", which is the fastest, "rowwise" or "rowwise_with_gw_hp".
    """

    name = "float8"

    def __init__(
        self,
        layers: str | Sequence[str] | Callable[[str, nn.Linear], bool] | None = None,
        recipe: str = "tensorwise",
    ) -> None:
        require_extra("torchao", "float8")
        if recipe not in RECIPES:
            raise unknown("float8 recipe", recipe, RECIPES)
        self._choice, self.recipe = [layers] if isinstance(layers, str) else layers, recipe
        # The names of the layers that were converted, once the trainer has been used.
        self.converted: list[str] = []

    def setup(self, trainer: Trainer) -> None:
        self._emulated = trainer.device.type == "cpu"
        if not self._emulated and not _has_hardware(trainer.device):
            raise ConfigError(
                f"{trainer.device} cannot multiply in float8, which takes NVIDIA's Ada or Hopper, "
                "AMD's MI300, or a later GPU. Leave Float8 out."
            )
        self._layers = self._choose(trainer.model)

    def explain(self) -> list[str]:
        """Its line in `trainer.explain()`."""
        if not self._layers:
            return ["no linear layer is large enough to gain. Choose some with Float8(layers=...)."]
        # Numbers give way to stars, so that all the blocks' layers read as one.
        kinds = Counter(
            ".".join("*" if p.isdigit() else p for p in n.split(".")) for n in self._layers
        )
        listed = ", ".join(
            f"{kind} ({count})" if count > 1 else kind or "the model"
            for kind, count in kinds.items()
        )
        how = f"{self.recipe}, emulated," if self._emulated else self.recipe
        return [f"{how} in {listed}"]

    @wrap("convert", innermost=True, fillers=True)
    def convert(self, event: PrepareEvent, proceed: Callable[[], Any]) -> None:
        from evtrain_plugins.float8.linear import convert_in_place

        proceed()
        layers, dtypes = list(self._layers.values()), event.trainer.declared(Dtypes)
        declared = dtypes and (dtypes.autocast or dtypes.parameters)
        if any((declared or layer.weight.dtype) != torch.bfloat16 for layer in layers):
            raise ConfigError('Float8 computes the rest in bfloat16. Add "bf16-mixed" to packs=.')
        convert_in_place(layers, self.recipe, self._emulated)
        self.converted = list(self._layers)
        if event.trainer.world.rank == 0:
            logger.warning("%s", printable(f"Float8: {self.explain()[0]}"))

    def _choose(self, model: nn.Module) -> dict[str, nn.Linear]:
        from evtrain_plugins.float8.linear import Float8Linear

        # Any other subclass has a forward pass of its own, or is never called.
        kinds = (nn.Linear, Float8Linear)
        layers = {own_name(n): m for n, m in model.named_modules() if type(m) in kinds}
        choice = getattr(model, "float8_layers", None) if self._choice is None else self._choice
        if choice is None:
            from torchao.float8 import _auto_filter_for_recipe  # its measured thresholds

            gains = _auto_filter_for_recipe(self.recipe.partition("_")[0], [])
            head = getattr(model, "get_output_embeddings", lambda: None)()
            return {n: m for n, m in layers.items() if m is not head and gains(_outline(m), n)}
        if callable(choice):
            chosen = {name: layer for name, layer in layers.items() if choice(name, layer)}
        else:
            for pattern in choice:
                if not any(_matches(name, pattern) for name in layers):
                    raise unknown(
                        "linear layer", pattern, layers, "It is named in Float8(layers=)."
                    )
            chosen = {n: m for n, m in layers.items() if any(_matches(n, p) for p in choice)}
        for name, layer in chosen.items():
            if layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT:
                raise ConfigError(
                    f"{name} is {layer.in_features} by {layer.out_features}, and float8 needs "
                    f"multiples of {_ALIGNMENT}. Leave it out of Float8(layers=)."
                )
        return chosen


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _outline(layer: nn.Linear) -> nn.Linear:
    """A layer of the same size, since a backend may have emptied this one's weight already."""
    return nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")


def _has_hardware(device: torch.device) -> bool:
    least = (9, 4) if torch.version.hip else (8, 9)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= least
