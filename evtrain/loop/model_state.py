"""Saving and loading the model, as each rank's shards."""

from typing import Any

import torch
from torch import Tensor

from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.values import ByShard
from evtrain.parallel.buffers import writable
from evtrain.parallel.layout import Layout, Shard

_REMEDY = "Load it into the model that wrote it."


def read_piece(reader: Reader, key: str, shard: Shard) -> Tensor:
    return reader.piece(key, shard.region).view(shard.weight.shape)


class ModelState:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def state_dict(self) -> dict[str, Any]:
        layout, shards = self._layout, self._layout.shards()
        config = getattr(layout.model, "config", None)
        return {
            "model": ByShard({name: shard.weight for name, shard in shards.items()}),
            "shapes": {name: list(shard.shape) for name, shard in shards.items()},
            "tied": {name: first for name, first in layout.canonical.items() if name != first},
            "buffers": self._buffers(),
            # So that an export is a folder that transformers can load.
            "config": config.to_json_string() if hasattr(config, "to_json_string") else None,  # type: ignore[union-attr]
        }

    def check(self, reader: Reader) -> None:
        layout, stored = self._layout, reader.common
        shapes = stored["shapes"]
        shapes = shapes | {name: shapes[first] for name, first in stored["tied"].items()}
        for name in sorted(shapes.keys() | layout.canonical.keys()):
            there = shapes.get(name, "absent")
            here = list(layout.shape(name)) if name in layout.canonical else "absent"
            if there != here:
                raise reader.mismatch(f"{name} is {there} there, and {here} in the model", _REMEDY)

    def read(self, reader: Reader) -> dict[str, Any]:
        """What `load_state_dict` takes. It changes nothing."""
        tied, ours = reader.common["tied"], self._buffers()
        buffers = reader.decode(reader.common["buffers"], device=self._layout.device)
        for name in sorted(ours.keys() | buffers.keys()):
            there, here = (getattr(side.get(name), "shape", "absent") for side in (buffers, ours))
            if there != here and not name.endswith("_extra_state"):
                what = f"the buffer {name} is {there} there, and {here} in the model"
                raise reader.mismatch(what, _REMEDY)
        weights = {
            name: read_piece(reader, f"model/{tied.get(name, name)}", shard)
            for name, shard in self._layout.shards().items()
        }
        return {"model": weights, "buffers": buffers}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        layout, ours = self._layout, self._buffers()
        with layout.changing_shards() as shards:
            for name, shard in shards.items():
                shard.weight.copy_(state["model"][name])
        for name, value in state["buffers"].items():
            if name.endswith("_extra_state"):
                layout.model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
            elif writable(ours[name]):
                ours[name].copy_(value)

    def _buffers(self) -> dict[str, Any]:
        entries = self._layout.state_entries()
        return {
            name: value for name, value in entries.items() if name not in self._layout.canonical
        }
