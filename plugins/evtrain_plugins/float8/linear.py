"""The layer. This module imports torchao, so it is imported only once the pack is used."""

import dataclasses
from typing import Any

import torch
import torchao.float8
from torch import Tensor, nn
from torchao.float8 import float8_linear


class Float8Linear(float8_linear.Float8Linear):  # type: ignore[misc]
    """torchao's layer, which by itself follows only a GPU's autocast and takes no empty input."""

    def forward(self, input: Tensor) -> Any:
        # An expert that has got no tokens has no largest value to scale by.
        if input.numel() == 0:
            return nn.Linear.forward(self, input)
        if input.is_cpu and torch.is_autocast_enabled("cpu"):
            input = input.to(torch.get_autocast_dtype("cpu"))
        return super().forward(input)


def convert_in_place(layers: list[nn.Linear], recipe: str, emulate: bool) -> None:
    """torchao would make new modules, and lose their hooks and whoever refers to them."""
    config = torchao.float8.Float8LinearConfig.from_recipe_name(recipe)
    # Padding lets a batch have any number of tokens.
    config = dataclasses.replace(config, emulate=emulate, pad_inner_dim=True)
    plain = nn.Linear(1, 1, device="meta")
    template = Float8Linear.from_float(plain, config)
    settings = {key: value for key, value in vars(template).items() if key not in vars(plain)}
    for layer in layers:
        layer.__class__ = Float8Linear
        vars(layer).update(settings)
