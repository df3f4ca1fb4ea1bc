"""Which stored tensor goes where in a model."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evtrain import ConfigError
from evtrain.errors import unknown
from evtrain.sharding import own_name
from evtrain.torch_internals import is_persistent
from evtrain_plugins.pretrained import adapters, checks, library
from evtrain_plugins.pretrained.files import Stored


class Slot(NamedTuple):
    """Where a module keeps a tensor. Tied weights are one tensor in several slots."""

    module: nn.Module
    key: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.key)  # type: ignore[no-any-return]


def slots_of(model: nn.Module) -> dict[str, Slot]:
    return {
        own_name(f"{path}.{key}" if path else key): Slot(module, key)
        for path, module in model.named_modules(remove_duplicate=False)
        for key, _ in adapters.own_tensors(module)
    }


class Matching:
    """The names by which a file may know each of a model's tensors."""

    def __init__(self, root: nn.Module, key_mapping: dict[str, str] | None) -> None:
        self._root, self._plain = root, adapters.skeleton(root)
        # The file of a peft model has the names with its wrappers, and any other those without.
        self._names: dict[Slot, list[str]] = defaultdict(list)
        for name, slot in slots_of(root).items():
            self._names[slot].append(name)
        self.plain_names: dict[Slot, list[str]] = defaultdict(list)
        for module, path in adapters.plain_paths(root):
            for key, _ in adapters.own_tensors(module):
                self.plain_names[Slot(module, key)].append(path + key)
                self._names[Slot(module, key)].append(path + key)
        self._state = {name: slot.tensor for name, slot in slots_of(self._plain).items()}
        self._wanted = {
            name: self._state.get(name, slot.tensor)
            for slot, names in self._names.items()
            if _is_stored(slot)
            for name in names
        }
        self._conversion = None
        if library.is_transformers_model(root):
            self._conversion = library.Conversion(self._plain, self._wanted, key_mapping)
        self._key_mapping = key_mapping or {}

    def convert(
        self, stored: dict[str, Stored], prefix: str | None, source: str
    ) -> dict[str, Stored]:
        """The stored tensors by the model's names."""
        stored = {own_name(key): found for key, found in stored.items()}
        if prefix is None:
            prefix = _find_prefix(stored, self._wanted, self._rename, source)
        prefix = prefix and own_name(prefix.removesuffix(".") + ".")
        if not any(key.startswith(prefix) for key in stored):
            raise unknown("prefix", prefix, {key.partition(".")[0] for key in stored})
        stored = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        if self._conversion is None:
            return {self._rename(key): found for key, found in stored.items()}
        # A new one, so that only the rules for these keys count as used.
        conversion = library.Conversion(self._plain, self._wanted, self._key_mapping)
        converted = conversion.apply(stored)
        conversion.remember_in(self._root)
        return converted

    def with_new_tokens(self, stored: dict[str, Stored]) -> dict[str, Stored]:
        """Each tensor that has fewer tokens than the model, filled up with their mean."""
        model: Any = self._plain
        if not hasattr(model, "get_input_embeddings"):
            raise ConfigError("new_tokens is for a transformers model. Name one with module=.")
        size, grown = model.get_input_embeddings().weight.shape[0], dict(stored)
        for name in stored.keys() & self._wanted.keys():
            found, shape = stored[name], adapters.whole_shape(self._wanted[name])
            pairs = enumerate(zip(found.shape, shape, strict=False))
            dims = [dim for dim, (old, new) in pairs if old != new]
            if len(dims) == 1 and found.shape[dims[0]] < shape[dims[0]] == size:
                grown[name] = Stored(shape, found.dtype, partial(_grown, found, dims[0], size))
        return grown

    def assign(
        self,
        stored: dict[str, Stored],
        given: dict[Slot, Stored],
        fresh: Sequence[str],
        unused: Sequence[str],
        source: str,
    ) -> dict[Slot, Stored]:
        """The source of each slot that has one. Those in `given` come from an adapter."""
        known = {name for names in self._names.values() for name in names}
        for name in fresh:
            if not any(_is_under(each, [name]) for each in known):
                modules = dict(self._plain.named_modules()).keys() - {""}
                raise unknown("module in fresh", name, modules)
        left = {
            key: found
            for key, found in stored.items()
            if key not in known and not _is_under(key, [*fresh, *unused])
        }
        self._load_extra_state(left, source)
        checks.refuse_quantised(self._root, left, source)
        tied: dict[int, list[str]] = defaultdict(list)
        followers = getattr(self._root, "all_tied_weights_keys", ())
        for name in sorted(self._state, key=followers.__contains__):
            tied[id(self._state[name])].append(name)
        sources, missing = dict(given), []
        for slot, names in self._names.items():
            if slot in given or not _is_stored(slot) or any(_is_under(n, fresh) for n in names):
                continue
            plain = self.plain_names.get(slot, [])
            others = [other for name in plain for other in tied[id(self._state[name])]]
            if (key := next((n for n in (*names, *others) if n in stored), None)) is not None:
                checks.require_fit(
                    self._plain, (plain or names)[0], slot.tensor, stored[key], source
                )
                sources[slot] = stored[key]
            elif plain and slot.key != "num_batches_tracked":
                missing.append(plain[0])
        loaded = {id(slot.tensor) for slot in sources}
        lacking = {self.plain_names[s][0] for s in self.plain_names if id(s.tensor) not in loaded}
        missing = [name for name in dict.fromkeys(missing) if name in lacking]
        if self._conversion is not None:
            needed, reported = library.worth_reporting(self._plain, missing, left)
            missing = [name for name in missing if name in needed]
            left = {key: found for key, found in left.items() if key in reported}
        checks.refuse_missing(self._plain, missing, left, source)
        checks.report_unused(self._plain, left, source)
        return sources

    def _rename(self, key: str) -> str:
        if self._conversion is not None:
            return self._conversion.rename(key)[0]
        for pattern, replacement in self._key_mapping.items():
            key = re.sub(pattern, replacement, key)
        return key

    def _load_extra_state(self, left: dict[str, Stored], source: str) -> None:
        for module, path in adapters.plain_paths(self._root):
            if type(module).set_extra_state is nn.Module.set_extra_state:
                continue
            if (found := left.pop(f"{path}_extra_state", None)) is not None:
                module.set_extra_state(found.read())
            else:
                message = f"{source} has no tensor for {path}_extra_state, which stays as it is."
                warnings.warn(message, stacklevel=2)


def _grown(found: Stored, dim: int, size: int) -> Tensor:
    old = found.read()
    mean = old.mean(dim, keepdim=True)
    return torch.cat([old, mean.repeat_interleave(size - old.shape[dim], dim)], dim)


def _is_stored(slot: Slot) -> bool:
    return isinstance(slot.tensor, nn.Parameter) or is_persistent(*slot)


def _is_under(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def _find_prefix(
    keys: Iterable[str], wanted: dict[str, Tensor], rename: Callable[[str], str], source: str
) -> str:
    """What stands before the model's names, as "model." does in a Lightning checkpoint."""
    matches: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if (name := rename(key[cut:])) in wanted:
                matches[key[:cut]][name] = key
    most = max(map(len, matches.values()), default=0)
    best = sorted((prefix for prefix, names in matches.items() if len(names) == most), key=len)
    # Two prefixes may lead to the same tensors, with and without the base model's own.
    if rivals := [prefix for prefix in best if matches[prefix] != matches[best[0]]]:
        raise ConfigError(
            f"{source} holds this model under both {best[0]!r} and {rivals[0]!r}. Choose one "
            "with prefix=."
        )
    return best[0] if best else ""
