"""Stored weights, loaded into a model one module at a time."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from evtrain import ConfigError, Pack, Trainer, wrap
from evtrain.errors import unknown
from evtrain.events import InitializeEvent
from evtrain.sharding import own_name
from evtrain.torch_internals import version
from evtrain_plugins.pretrained import adapters, changes, checks, files, library
from evtrain_plugins.pretrained.files import Stored
from evtrain_plugins.pretrained.matching import Matching, Slot, slots_of
from evtrain_plugins.pretrained.sources import Source

_filled: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Pretrained(Pack):
    """Load weights from a hub name, a folder or a file, as `from_pretrained` would.

    A model on the meta device is filled block by block as it is sharded, and any other at once.

    Args:
        path: A name on the hub, a folder or a file.
        module: The part of the model that the weights are for, or its name.
        fresh: Modules to initialise anew, such as a new head. All others must be stored.
        unused: Stored tensors, or their modules, to leave out on purpose.
        adapter: A saved peft adapter, to load on top.
        new_tokens: Allow a larger vocabulary. New tokens start at the mean of the old ones.
        prefix: What stands before the model's keys, if the file holds several models.
        variant: The infix of the files' names, such as "fp16".
        key_mapping: Patterns of stored keys and their replacements.
        **hub: `revision`, `subfolder`, `cache_dir`, `token`, `force_download`, `local_files_only`
            and `proxies`, as in `from_pretrained`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        module: str | nn.Module = "",
        fresh: str | Sequence[str] = (),
        unused: str | Sequence[str] = (),
        adapter: str | os.PathLike[str] | None = None,
        new_tokens: bool = False,
        prefix: str | None = None,
        variant: str | None = None,
        key_mapping: dict[str, str] | None = None,
        **hub: Any,
    ) -> None:
        for option in hub.keys() - library.HUB_OPTIONS.keys():
            remedy = "The model's dtype and other settings go to from_config."
            raise unknown("option of Pretrained", option, library.HUB_OPTIONS, remedy)
        self._path, self._module, self._adapter, self._variant = path, module, adapter, variant
        self._fresh = [fresh] if isinstance(fresh, str) else list(fresh)
        self._unused = [unused] if isinstance(unused, str) else list(unused)
        self._prefix, self._key_mapping, self._new_tokens = prefix, key_mapping, new_tokens
        # By model, since a teacher may be given the same pack.
        self._fillers: dict[nn.Module, _Filler] = {}
        self._hub = library.HUB_OPTIONS | {key: v for key, v in hub.items() if v is not None}

    def setup(self, trainer: Trainer) -> None:
        model = trainer.model
        holder = self._part_of(model)
        root = adapters.base_model(holder)
        if root in _filled:
            raise ConfigError(
                "Pretrained has loaded this model before, and would undo any training since. "
                "Leave it out to go on from the present weights, or build the model anew."
            )
        adapters.require_supported(model)
        try:
            sources = self._find(holder)
        except OSError as error:
            raise ConfigError(f"Cannot load {self._path}: {error}") from error
        adapters.refuse_lost_weights(holder, {slot.module for slot in sources})
        changes.untie(root, sources, trainer.optimizers)
        if changes.load_real(model, sources):
            _filled.add(root)
        changes.move_to_meta(model, sources)
        self._fillers[model] = _Filler(model, root, sources)

    @wrap("initialize", fillers=True)
    def load(self, event: InitializeEvent, proceed: Callable[[], Any]) -> None:
        self._fillers[event.model].fill(event, proceed)

    def _part_of(self, model: nn.Module) -> nn.Module:
        if isinstance(self._module, nn.Module):
            if not any(module is self._module for module in model.modules()):
                raise ConfigError("Pretrained's module= is no part of the model. Give one that is.")
            return adapters.uncompiled(self._module)
        named = {path[:-1]: module for module, path in reversed([*adapters.plain_paths(model)])}
        named |= adapters.uncompiled(model).named_modules()
        if self._module not in named:
            raise unknown("module", self._module, named.keys() - {""})
        return adapters.uncompiled(named[self._module])

    def _find(self, holder: nn.Module) -> dict[Slot, Stored]:
        root = adapters.base_model(holder)
        given = Source.of(self._path, self._variant, self._hub)
        base, adapter = given.base(), given if given.file("adapter_config.json") else None
        if self._adapter is not None:
            adapter = given.beside(self._adapter)
        adapted = {} if adapter is None else _saved_adapter(holder, adapter)
        checks.refuse_quantised(root, (), base.name)  # before a long download
        stored = files.index(base.weights(root))
        is_repository = library.is_transformers_model(root) and base.file("config.json")
        matching = Matching(root, self._key_mapping)
        prefix = "" if is_repository and self._prefix is None else self._prefix
        stored = matching.convert(stored, prefix, base.name)
        if self._new_tokens:
            stored = matching.with_new_tokens(stored)
        sources = matching.assign(stored, adapted, self._fresh, self._unused, base.name)
        if library.is_transformers_model(root):
            changes.keep_in_float32(root, matching.plain_names)
        if is_repository:
            library.load_generation_config(root, base.name, base.options)
        return sources


class _Filler:
    """Writes stored tensors into a model's modules, as each is given memory."""

    def __init__(self, model: nn.Module, root: nn.Module, sources: dict[Slot, Stored]) -> None:
        self._root, slots = root, slots_of(model)
        # A tied tensor is initialised by only one of its names, which may be in a fresh module.
        by_tensor = {id(slot.tensor): found for slot, found in sources.items()}
        self._sources = {name: by_tensor.get(id(slot.tensor)) for name, slot in slots.items()}
        layers = {slot: layer for layer in root.modules() for slot in _adapter_slots(layer)}
        self._layer_of = {name: layers[slot] for name, slot in slots.items() if slot in layers}

    def fill(self, event: InitializeEvent, initialize: Callable[[], Any]) -> None:
        module, name = event.module, own_name(f"{event.name}.")[:-1]
        tensors = {own_name(key): tensor for key, tensor in event.tensors.items()}
        if strangers := [key for key in tensors if key not in self._sources]:
            raise ConfigError(
                f"{strangers[0]} was added or renamed after Pretrained looked at the model, so it "
                "would not be loaded. Change the model before you build the trainer."
            )
        sources = {key: found for key in tensors if (found := self._sources[key])}
        # For each tensor that is not stored: its adapter's layer, or None if it is no adapter's.
        layers = {self._layer_of.get(key) for key in tensors if key not in sources}
        # An adapter is complete once its own layer has been initialised.
        must_initialize = bool(layers - (set(module.modules()) - {module}))
        before = {key: version(tensors[key]) for key in sources}
        if must_initialize:
            initialize()
        # A parent may write over its children, and through `.data` that leaves no trace.
        is_unsafe = must_initialize and not adapters.is_tuner_layer(module)
        for key, found in sources.items():
            is_own = key.rpartition(".")[0] == name
            if is_own or is_unsafe or version(tensors[key]) != before[key]:
                tensors[key].copy_(found.read())
                _filled.add(self._root)
        if must_initialize:
            for layer in filter(layers.__contains__, module.modules()):
                adapters.recompute_from_base(layer, {tensors[key] for key in sources})


def _saved_adapter(model: nn.Module, source: Source) -> dict[Slot, Stored]:
    if (config := source.file("adapter_config.json")) is None:
        raise ConfigError(f"Found no adapter_config.json in {source.name}. Give its folder.")
    stored = files.index([source.adapter_weights()])
    found = adapters.saved_adapter(model, config, stored, source.name)
    slots = slots_of(model).values()
    return {slot: found[id(slot.tensor)] for slot in slots if id(slot.tensor) in found}


def _adapter_slots(module: nn.Module) -> list[Slot]:
    slots = slots_of(module) if adapters.is_tuner_layer(module) else {}
    return [slot for name, slot in slots.items() if not name.startswith("base_layer.")]
