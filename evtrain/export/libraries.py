"""The exporters of other libraries' models, which entry points name."""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, cast

from torch import nn

from evtrain.errors import CheckpointError
from evtrain.export.own_format import saves_itself
from evtrain.export.twin import own_class
from evtrain.export.weights import Weights
from evtrain.parallel.layout import Layout
from evtrain.torch_internals import wrapped_child

# The remedy wherever the command cannot do without the user's code.
BY_TRAINER = (
    "Build the trainer as the run did, then call trainer.load(checkpoint) and "
    "trainer.export(path). For the bare state dict, export to a .safetensors file."
)


class Exporter(Protocol):
    """What an entry point in `evtrain.exporters` has. Its name is that of the library's package."""

    def takes(self, model: nn.Module) -> bool:
        """Whether this exporter saves the model, which has a module from its library."""

    def describe(self, model: nn.Module) -> dict[str, Any]:
        """Plain data for a checkpoint, from which the model can be built again without weights."""

    def from_twin(
        self, twin: nn.Module, weights: Weights, merge: bool, folder: Path
    ) -> dict[str, Weights]:
        """Write the small files in `folder`, and return the weights by the name of their file."""

    def from_description(
        self, description: dict[str, Any], weights: Weights, merge: bool, folder: Path
    ) -> dict[str, Weights]:
        """The same, from what `describe` gave. It runs no code that the description names."""

    def load_tokenizer(self, name: str) -> Any:
        """The tokenizer or processor in a folder, or with that name on the library's hub."""


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group="evtrain.exporters")}


def exporter(library: str) -> Exporter:
    try:
        return cast(Exporter, _entry_points()[library].load())
    except (KeyError, ImportError) as error:
        raise CheckpointError(f"This export needs {library} ({error}). Install it.") from error


def library_of(model: nn.Module) -> str | None:
    """The library that has an exporter for the model, if there is one."""
    model = _bare(model)
    kinds = dict.fromkeys(type(module) for module in model.modules())
    packages = dict.fromkeys(c.__module__.partition(".")[0] for kind in kinds for c in kind.__mro__)
    return next((p for p in packages if p in _entry_points() and exporter(p).takes(model)), None)


def describe(layout: Layout) -> dict[str, Any] | None:
    """What a checkpoint keeps for its export."""
    model = _bare(layout.model)
    if (library := library_of(model)) is None:
        if saves_itself(model):
            return {"obstacle": f"This export needs the code of {own_class(model).__name__}."}
        return None
    try:
        with layout.unwrapped():
            return {"name": library, "model": exporter(library).describe(model)}
    except Exception as error:  # the run is saved all the same, and the export tells of it
        return {"obstacle": f"The model's configs could not be stored: {error}."}


def _bare(model: nn.Module) -> nn.Module:
    return model if (inner := wrapped_child(model)) is None else _bare(inner)
