"""What transformers knows about its files and their keys. Its private names are used only here."""

import copy
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from evtrain import ConfigError
from evtrain_plugins.pretrained.files import Stored

HUB_OPTIONS = {
    "revision": None,
    "subfolder": "",
    "cache_dir": None,
    "token": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
}


def is_transformers_model(module: nn.Module) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def pinned(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options with the revision's commit, so that all files come from the same one."""
    from transformers.utils.hub import resolve_revision

    asked = {key: options[key] for key in ("revision", "token", "local_files_only", "cache_dir")}
    return options | {"revision": resolve_revision(name, **asked)}


def side_file(name: str, filename: str, options: dict[str, Any]) -> Path | None:
    """A file of the folder or hub repository, if it has one of that name."""
    from transformers.utils.hub import cached_file

    # Otherwise a file that is absent cannot be told from a hub that is out of reach.
    lenient = {
        f"_raise_exceptions_for_{k}": False for k in ("missing_entries", "connection_errors")
    }
    found = cached_file(name, filename, **options, **lenient)
    return Path(found) if found else None


def weight_files(model: Any, name: str, variant: str | None, options: Any) -> list[Path]:
    """The files that `from_pretrained` would read. No public function lists them."""
    from transformers.modeling_utils import _get_resolved_checkpoint_files

    paths, _ = _get_resolved_checkpoint_files(
        name,
        variant,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=True,  # which only stops it asking the hub to convert a .bin file
        transformers_explicit_filename=getattr(model.config, "transformers_weights", None),
        download_kwargs=options,
    )
    extras = (side_file(name, each, options) for each in type(model.config).extra_files)
    return list(dict.fromkeys([*map(Path, paths or ()), *filter(None, extras)]))


def load_generation_config(model: Any, name: str, options: dict[str, Any]) -> None:
    """What the user has already changed in the model's own stays."""
    if not model.can_generate() or not hasattr(model, "adjust_generation_fn"):
        return
    own = model.generation_config
    default = vars(type(own).from_model_config(model.config))
    edits = {key: value for key, value in vars(own).items() if value != default.get(key)}
    model.adjust_generation_fn(None, False, None, name, trust_remote_code=False, **options)
    vars(model.generation_config).update(edits)


def kept_in_float32(model: Any) -> Callable[[str], bool]:
    """`from_pretrained` spares some tensors a 16-bit dtype, and `from_config` does not."""
    from transformers.core_model_loading import build_glob_alternation

    plan = list(model._get_dtype_plan(model.dtype))
    return lambda name: bool(plan and build_glob_alternation(plan)[0].search(name))


def forget_broken_ties(model: nn.Module, plain: nn.Module) -> None:
    """Otherwise `save_pretrained` would take one of two different tensors for a copy."""
    state, ties = plain.state_dict(keep_vars=True), getattr(model, "all_tied_weights_keys", {})
    for follower, leader in list(ties.items()):
        if state[follower] is not state[leader]:
            del ties[follower]


def worth_reporting(model: Any, missing: Iterable[str], unused: Iterable[str]) -> Any:
    """Both, without the keys that the model's class says need not match."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys


class Conversion:
    """Renames, fuses and splits stored tensors by the rules that transformers has for a model."""

    def __init__(self, model: Any, wanted: dict[str, Tensor], key_mapping: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._model, self._wanted = model, wanted
        self._rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]

    def rename(self, key: str) -> tuple[str, str | None]:
        """The name in the model, and the pattern of the converter that it has to pass through."""
        from transformers.core_model_loading import rename_source_key

        context = self._model.base_model_prefix, self._wanted
        renamed = rename_source_key(key, self._renamings, self._converters, *context)
        if renamed[0] not in self._wanted and key in self._wanted:
            return rename_source_key(key, [], [], *context)
        return renamed

    def apply(self, stored: dict[str, Stored]) -> dict[str, Stored]:
        from transformers.core_model_loading import dot_natural_key

        by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}
        converted: dict[str, Stored] = {}
        groups: dict[str, _Group] = {}
        for key in sorted(stored, key=dot_natural_key):  # so that experts are stacked in order
            name, pattern = self.rename(key)
            if pattern is None or name not in self._wanted:
                converted.setdefault(name, stored[key])
                continue
            if name not in groups:
                dtype = self._wanted[name].dtype
                groups[name] = _Group(self._model, name, dtype, by_pattern[pattern])
            groups[name].sources.append((key, pattern, stored[key]))
        for group in groups.values():
            converted |= group.outputs()
        return converted

    def remember_in(self, model: Any) -> None:
        """`save_pretrained` undoes the rules that were used, and so writes the same keys."""
        model._weight_conversions = [rule for rule in self._rules if rule.was_used()]


class _Group:
    """Stored tensors that are converted together, such as the experts of one layer."""

    def __init__(self, model: Any, name: str, dtype: torch.dtype, converter: Any) -> None:
        self._model, self._name, self._dtype, self._converter = model, name, dtype, converter
        self.sources: list[tuple[str, str, Stored]] = []
        self._waiting: dict[str, Tensor] | None = None

    def outputs(self) -> dict[str, Stored]:
        try:
            empty = self._convert(lambda source: torch.empty(source.shape, device="meta"))
        except (RuntimeError, ValueError, LookupError) as error:
            raise ConfigError(
                f"The stored tensors for {self._name} do not fit together: {error}. Build the "
                "model from the config that came with these weights."
            ) from error
        # The narrowest, so that a quantised source is noticed.
        dtypes = [source.dtype for *_, source in self.sources]
        dtype = min(dtypes, key=lambda each: each.itemsize if each else 0)
        return {n: Stored(tuple(t.shape), dtype, partial(self._read, n)) for n, t in empty.items()}

    def _read(self, name: str) -> Tensor:
        """The parts of a split tensor wait for their modules, so that it is read only once."""
        if self._waiting is None:
            self._waiting = self._convert(lambda source: source.read())
        if name in self._waiting:
            return self._waiting.pop(name)
        return self._convert(lambda source: source.read())[name]

    def _convert(self, read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, source in self.sources:
            converter.add_tensor(self._name, key, pattern, read(source).to(self._dtype))
        results = converter.convert(self._name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
