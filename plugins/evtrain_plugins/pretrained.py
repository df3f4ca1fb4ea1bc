"""Weights from safetensors files, loaded into a meta-device model one module at a time."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from evtrain import ConfigError, Pack, Trainer, wrap
from evtrain.events import InitializeEvent


class Pretrained(Pack):
    """Fill a model that was built on the meta device from a safetensors file, or a folder of them.

    Every tensor must be there, except under the submodules named in `fresh`, such as a new head.
    """

    def __init__(self, path: str | os.PathLike[str], *, fresh: tuple[str, ...] = ()) -> None:
        self._path = Path(path)
        self._fresh = (fresh,) if isinstance(fresh, str) else tuple(fresh)
        self._sources: dict[str, tuple[Path, str]] = {}

    def setup(self, trainer: Trainer) -> None:
        stored = self._index()
        # A transformers file may have been written from the model without its head.
        prefix = f"{getattr(trainer.model, 'base_model_prefix', '')}."
        tensors = trainer.model.state_dict(keep_vars=True)
        names = defaultdict(list)
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and not f"{name}.".startswith(
                tuple(f"{f}." for f in self._fresh)
            ):
                names[id(tensor)].append(name)
        for tied in names.values():
            tensor = tensors[tied[0]]
            key = next((k for n in tied for k in (n, n.removeprefix(prefix)) if k in stored), None)
            if not tensor.is_meta:
                raise ConfigError(
                    f"Pretrained fills a model on the meta device, and {tied[0]} is not there. "
                    'Build the model under `with torch.device("meta")`, or use load_state_dict.'
                )
            if key is None or stored[key][1] != list(tensor.shape):
                raise ConfigError(
                    f"{self._path} has no {tied[0]} of shape {list(tensor.shape)}. Give this "
                    "model's weights, or name the module in fresh=(...) to initialise it anew."
                )
            self._sources |= dict.fromkeys(tied, (stored[key][0], key))

    @wrap("initialize", fillers=True)
    def load(self, event: InitializeEvent, proceed: Callable[[], Any]) -> None:
        stored = [name for name in event.tensors if name in self._sources]
        if len(stored) < len(event.tensors):
            proceed()  # which may write over what the children have loaded
        else:
            stored = [name for name in stored if name.rpartition(".")[0] == event.name]
        for name in stored:
            path, key = self._sources[name]
            with safe_open(path, "pt") as file:
                event.tensors[name].copy_(file.get_tensor(key))

    def _index(self) -> dict[str, tuple[Path, list[int]]]:
        paths = sorted(self._path.glob("*.safetensors")) if self._path.is_dir() else [self._path]
        if not paths:
            raise ConfigError(f"{self._path} holds no .safetensors file. Give the weights' folder.")
        stored = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no mapping)
                        if key in stored:
                            raise ConfigError(f"{key} is in two files of {self._path}. Give one.")
                        stored[key] = (path, file.get_slice(key).get_shape())
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"Cannot read {path} as a safetensors file: {error}") from None
        return stored
