"""Saving and loading the model: weights as shards, the rest by its own `state_dict`."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.values import ByShard, dtype_name
from evtrain.export import libraries
from evtrain.parallel.buffers import writable
from evtrain.parallel.layout import Layout, own_name
from evtrain.parallel.shards import Shard
from evtrain.parallel.state_dicts import load_entries, parameter_keys
from evtrain.torch_internals import local, own_buffers

_REMEDY = "Load it into the model that wrote it."


def read_piece(reader: Reader, key: str, shard: Shard) -> Tensor:
    return reader.piece(key, shard.region).view(shard.weight.shape)


class ModelState:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def state_dict(self) -> dict[str, Any]:
        layout = self._layout
        weights = ByShard({name: shard.weight for name, shard in layout.shards().items()})
        return {
            "model": weights,
            **self.outline(),
            # For an export: how to build the model, and how to find its evaluation weights.
            "library": libraries.describe(layout),
            "schedule_free": [
                {key: vars(each).get(key) for key in ("train_mode", "momentum")}
                if isinstance(vars(each).get("train_mode"), bool)
                else None
                for each in layout.optimizers
            ],
        }

    def outline(self) -> dict[str, Any]:
        """The model's state, apart from the values of its parameters."""
        layout = self._layout
        parameters = {name: layout.parameters[name] for name in layout.names}
        return {
            "shapes": {name: list(shard.shape) for name, shard in layout.shards().items()},
            # A backend may keep the values in a wider dtype than the model's.
            "dtypes": {name: dtype_name(each.dtype) for name, each in parameters.items()},
            "tied": {name: first for name, first in layout.canonical.items() if name != first},
            "buffers": self._buffers(),
            # A module may give its parameters other names in its `state_dict`.
            "keys": parameter_keys(layout, layout.state_entries()),
        }

    def check(self, reader: Reader) -> None:
        layout, stored = self._layout, reader.common
        shapes = stored["shapes"]
        shapes = shapes | {name: shapes[first] for name, first in stored["tied"].items()}
        for name in sorted(shapes.keys() | layout.canonical.keys()):
            there = shapes.get(name, "absent")
            parameter: Any = layout.parameters.get(name)
            if name in shapes and is_lazy(parameter):
                parameter.materialize(there)
            here = list(layout.shape(name)) if name in layout.canonical else "absent"
            if there != here:
                raise reader.mismatch(f"{name} is {there} there, and {here} in the model", _REMEDY)

    def read(self, reader: Reader) -> dict[str, Any]:
        """What `load_state_dict` takes. It changes nothing."""
        tied = reader.common["tied"]
        buffers = reader.decode(reader.common["buffers"], device=self._layout.device)
        weights = {
            name: read_piece(reader, f"model/{tied.get(name, name)}", shard)
            for name, shard in self._layout.shards().items()
        }
        return {"model": weights, "buffers": buffers}

    def try_buffers(self, state: dict[str, Any], reader: Reader) -> None:
        """Where they differ in name or shape, only the model can say whether it takes them."""
        ours, stored = self._buffers(), state["buffers"]
        there, here = (
            {k: getattr(v, "shape", "present") for k, v in each.items() if not is_lazy(v)}
            for each in (stored, ours)
        )
        differing = sorted(k for k in there.keys() | ours.keys() if there.get(k) != here.get(k))
        if not differing:
            return
        before = {key: copy.deepcopy(value) for key, value in ours.items() if not is_lazy(value)}
        try:
            refused = self._load_buffers(stored)
        except RuntimeError:
            refused = differing
        if refused:
            self._load_buffers(before)
            name = refused[0]
            sizes = (
                f"{there.get(name, 'absent')} there, and {here.get(name, 'absent')} in the model"
            )
            raise reader.mismatch(f"the buffer {name} is {sizes}", _REMEDY)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._layout.changing_shards() as shards:
            for name, shard in shards.items():
                shard.weight.copy_(state["model"][name])
        self._load_buffers(state["buffers"])

    def _load_buffers(self, stored: dict[str, Any]) -> list[str]:
        """Returns the keys that only one side has."""
        model, ours = self._layout.model, self._buffers()
        with self._layout.unwrapped():
            tables = {prefix: own_buffers(module) for prefix, module in model.named_modules()}
        for prefix, table in tables.items():
            for name in [name for name, buffer in table.items() if buffer is None]:
                # A buffer that a forward pass fills in, which torch would call unexpected.
                table[name] = copy.copy(stored.get(own_name(f"{prefix}.{name}".lstrip("."))))
        constants = {
            k
            for k, v in ours.items()
            if isinstance(v, Tensor) and not is_lazy(v) and not writable(v)
        }
        # Version 1 has parameters here too, if their module renames them.
        left_out = constants | parameter_keys(self._layout, self._layout.state_entries()).keys()
        taken = {key: value for key, value in stored.items() if key not in left_out}
        missing, unexpected = load_entries(self._layout, taken) if ours or taken else ([], [])
        return unexpected + [key for key in missing if key in ours and key not in constants]

    def _buffers(self) -> dict[str, Any]:
        """The entries that are no parameters, and are not worked out from any."""
        entries = self._layout.state_entries()
        parameters = parameter_keys(self._layout, entries)
        return {
            key: value
            for key, value in entries.items()
            if key not in parameters
            and not (isinstance(value, Tensor) and (value.grad_fn or local(value) is not value))
        }
