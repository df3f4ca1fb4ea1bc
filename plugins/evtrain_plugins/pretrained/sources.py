"""The files behind a hub name, a folder or a path."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from evtrain import ConfigError
from evtrain.errors import require_extra
from evtrain.toolkit import manifest
from evtrain_plugins.pretrained import adapters, library

_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")
# Those of transformers, timm and diffusers, with a place for the variant.
_USUAL_NAMES = (
    "model{}.safetensors",
    "pytorch_model{}.bin",
    "diffusion_pytorch_model{}.safetensors",
)


@dataclass(frozen=True)
class Source:
    """Where weights are, with the options that `from_pretrained` takes to find them."""

    name: str
    variant: str | None
    options: dict[str, Any]

    @staticmethod
    def of(given: str | os.PathLike[str], variant: str | None, options: dict[str, Any]) -> "Source":
        path = Path(given).expanduser()
        if path.exists():
            return Source(str(path), variant, options)
        if not isinstance(given, str) or given.startswith(("/", ".", "~")) or given.count("/") > 1:
            raise ConfigError(f"{path} does not exist. Give a file, a folder or a name on the hub.")
        require_extra("transformers", "examples")
        return Source(given, variant, library.pinned(given, options))

    @property
    def local(self) -> Path | None:
        path = Path(self.name)
        return path / self.options["subfolder"] if path.exists() else None

    def file(self, name: str) -> Path | None:
        if self.local is None:
            return library.side_file(self.name, name, self.options)
        return self.local / name if (self.local / name).is_file() else None

    def weights(self, model: nn.Module) -> list[Path]:
        local, is_library = self.local, library.is_transformers_model(model)
        if local is not None and (local / manifest.NAME).is_file():
            raise ConfigError(
                f"{local} is a checkpoint of evtrain's. Leave Pretrained out, and call "
                "trainer.load(path, weights_only=True)."
            )
        if local is not None and (local.is_file() or (local / ".metadata").is_file()):
            return [local]
        if is_library and (local is None or self.variant or self.file("config.json")):
            return library.weight_files(model, self.name, self.variant, self.options)
        infix = f".{self.variant}" if self.variant else ""
        present = sorted(local.glob("*.safetensors")) if local else []
        # A folder may hold several variants, as in "model.fp16-00001-of-00002.safetensors".
        paths = [p for p in present if Path(_SHARD_NUMBER.sub("", p.stem)).suffix == infix]
        names = [name.format(infix) for name in _USUAL_NAMES]
        return paths or ([] if self.variant else present) or [self._first(*names)]

    def adapter_weights(self) -> Path:
        return self._first("adapter_model.safetensors", "adapter_model.bin")

    def base(self) -> "Source":
        """The model that this adapter was trained on, unless its weights are here too."""
        config = self.file("adapter_config.json")
        if config is None or self.file("config.json"):
            return self
        if (name := adapters.base_of(config)) is None:
            raise ConfigError(
                f"The adapter {self.name} does not name its base model. Give both: "
                f"Pretrained(base, adapter={self.name!r})."
            )
        return self.beside(name)

    def beside(self, other: str | os.PathLike[str]) -> "Source":
        """Another repository, to which this one's revision and subfolder do not apply."""
        return Source.of(other, self.variant, self.options | {"revision": None, "subfolder": ""})

    def _first(self, *names: str) -> Path:
        found = next(filter(None, map(self.file, names)), None)
        if found is None:
            raise ConfigError(
                f"Found no {' or '.join(names)} in {self.local or self.name}. Give the weights' "
                "file, their folder or their name on the hub."
            )
        return found
