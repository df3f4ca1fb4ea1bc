"""The model's own `state_dict` and `load_state_dict`, under any layout."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from evtrain.parallel.layout import Layout, own_name
from evtrain.torch_internals import own_parameters

# A module, and the name of one of its own parameters.
Slot = tuple[nn.Module, str]


def parameter_keys(layout: Layout, entries: dict[str, Any]) -> dict[str, str]:
    """Those of the layout's `state_entries` that are parameters, with each one's canonical name."""
    names = {id(layout.parameters[name]): name for name in layout.names}
    return {key: names[id(value)] for key, value in entries.items() if id(value) in names}


def load_entries(layout: Layout, entries: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Call the model's `load_state_dict` with some entries. Returns missing and unexpected keys."""
    with layout.unwrapped():
        state = layout.model.state_dict(keep_vars=True)
        keys = {own_name(key): key for key in state}
        state.clear()  # it keeps the modules' version numbers
        state.update({keys.get(key, key): value for key, value in entries.items()})
        missing, unexpected = layout.model.load_state_dict(state, strict=False)
    return list(map(own_name, missing)), unexpected


def full_state_dict(layout: Layout) -> dict[str, Any]:
    """A copy of the model's own `state_dict`, whole and on the CPU. Tied weights stay tied."""
    layout.adopt_edits()
    wholes = {name: layout.whole_weight(name).to("cpu", copy=True) for name in layout.names}
    entries = layout.state_entries()
    keys = parameter_keys(layout, entries)
    if set(keys.values()) != wholes.keys():
        # Some module leaves a parameter out or computes an entry from it, so it needs whole ones.
        by_id = {id(layout.parameters[name]): whole for name, whole in wholes.items()}
        slots = {
            (module, key): by_id[id(parameter)]
            for module in layout.model.modules()
            for key, parameter in own_parameters(module).items()
            if id(parameter) in by_id
        }
        with parameters_swapped(slots):
            entries, keys = layout.state_entries(), {}
    state = copy.copy(entries)
    for key, value in entries.items():
        if key in keys:
            state[key] = wholes[keys[key]]
        elif isinstance(value, Tensor):
            state[key] = value.detach().to("cpu", copy=True)
    return state


@contextmanager
def parameters_swapped(tensors: Mapping[Slot, Tensor]) -> Iterator[None]:
    """Inside, the modules hold these tensors in place of their parameters."""
    before = {(module, key): own_parameters(module)[key] for module, key in tensors}
    try:
        for (module, key), tensor in tensors.items():
            own_parameters(module)[key] = tensor
        yield
    finally:
        for (module, key), tensor in before.items():
            own_parameters(module)[key] = tensor
