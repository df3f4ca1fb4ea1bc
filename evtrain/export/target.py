"""Where an export goes. It is written aside, and takes its place only when it is whole."""

import json
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Outline, write_tensors
from evtrain.errors import CheckpointError
from evtrain.export.weights import Weights

SHARD_BYTES = 5 * 10**9
MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
# Weights are in one file, or in numbered files with an index. All begin with the same stem.
_WEIGHTS_FILE = re.compile(r"(?P<stem>.+?)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_ADAPTER = "adapter_config.json"
NOTHING_TO_MERGE = "This is no peft model, so there is nothing to merge."
# Writes a library's files in a local folder, and returns the weights left to write, by file name.
Plan = Callable[[Weights, bool, Path], dict[str, Weights]]


class Target:
    """A folder, or one .safetensors file for the bare state dict."""

    def __init__(self, path: Any, replace: bool = True) -> None:
        path = str(path) if isinstance(path, Folder) else os.fspath(path)
        if path.endswith((".pt", ".pth", ".bin", ".ckpt")):
            raise CheckpointError(f"An export is no pickle. Give {path} the suffix .safetensors.")
        self.path, self.file, self._replace = path, "", replace
        if path.endswith(".safetensors"):
            parent, self.file = posixpath.split(path)
            path = parent or "."
        self._folder = Folder(path)
        self._new, self._old = (
            self._folder / f".export-{age}{self.file}" for age in ("new", "old")
        )

    @torch.no_grad()
    def write(
        self,
        weights: Weights,
        plan: Plan | None,
        companions: Sequence[Any],
        merge: bool,
        in_shards: bool = True,
    ) -> None:
        """With no `plan`, the weights are written as they are."""
        if self.file and (merge or companions):
            raise CheckpointError(
                f"{self.path} would hold the bare state dict. To merge, or to include a "
                "tokenizer, export to a folder."
            )
        if merge and plan is None:
            raise CheckpointError(NOTHING_TO_MERGE)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                local, files = Path(scratch), {self.file or MODEL: weights}
                for companion in companions:
                    companion.save_pretrained(scratch)
                if plan is not None and not self.file:
                    files = plan(weights, merge, local)
                if MODEL in files and in_shards and not self.file:
                    files |= _shards(files.pop(MODEL), local)
                self._write_files(files, local)
        except OSError as error:
            raise CheckpointError(f"Cannot export to {self.path}: {error}") from error

    def _write_files(self, files: dict[str, Weights], local: Path) -> None:
        written = {p.relative_to(local).as_posix(): p for p in local.rglob("*") if p.is_file()}
        if "README.md" in self._folder.listing():  # a model card is the user's, once it is there
            written.pop("README.md", None)
        # Nothing loads until the last of them is in place.
        names = sorted(written | files, key=lambda name: (_is_opened_first(name), name))
        outgoing = self._outgoing(names)
        self._folder.make()
        try:
            for name in names:
                with self._writing(name) as file:
                    if name in files:
                        _write_weights(file, files[name])
                    else:
                        with written[name].open("rb") as source:
                            shutil.copyfileobj(source, file)
            self._swap(outgoing, names)
        finally:
            _remove(self._new)
        _remove(self._old)

    def _outgoing(self, names: list[str]) -> list[str]:
        """The files that these replace, with the shards of an earlier export."""
        found = [name for name in names if _has(self._folder, name)]
        if not self.file:
            self._refuse_mixture(names)
            stems = {stem for name in names if (stem := _stem(name))}
            for parent in {posixpath.dirname(stem) for stem in stems}:
                present = (posixpath.join(parent, n) for n in (self._folder / parent).listing())
                found += [name for name in present if _stem(name) in stems and name not in names]
        if found and not self._replace:
            raise CheckpointError(
                f"{self._folder}/{found[-1]} exists. Choose another path, or pass --force."
            )
        return sorted(found, key=lambda name: not _is_opened_first(name))

    def _refuse_mixture(self, names: list[str]) -> None:
        """`from_pretrained` would put an adapter on top of a whole model in the same folder."""
        present = self._folder.listing()
        if _ADAPTER in present and "model" in map(_stem, names):
            there = "an adapter"
        elif _ADAPTER in names and "model" in map(_stem, present):
            there = "a whole model"
        else:
            return
        raise CheckpointError(
            f"{self.path} holds {there}, which would be loaded with this export. Choose another "
            "folder."
        )

    @contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        _make_room(self._new, name)
        with self._new.writing(name) as file:
            yield file

    def _swap(self, outgoing: list[str], incoming: list[str]) -> None:
        """The old files leave before any new one comes, so that a kill cannot leave a mixture."""
        if len(incoming) == 1 and outgoing in ([], incoming):  # one move replaces one file
            _move(incoming[0], self._new, self._folder)
            return
        left, came = [], []
        try:
            # A name is noted first, since a move that reports an error may have happened.
            for name in outgoing:
                left.append(name)
                _move(name, self._folder, self._old)
            for name in incoming:
                came.append(name)
                _move(name, self._new, self._folder)
        except BaseException:
            for name in reversed(came):
                self._folder.remove(name)
            for name in reversed(left):
                if not _has(self._folder, name):
                    _move(name, self._old, self._folder)
            self._old.remove_if_empty()
            raise


def _stem(name: str) -> str | None:
    return match["stem"] if (match := _WEIGHTS_FILE.fullmatch(name)) else None


def _is_opened_first(name: str) -> bool:
    """Whether a loader takes this file as the sign that there are weights to load."""
    stem = _stem(name)
    return name in (_ADAPTER, f"{stem}.safetensors", f"{stem}.safetensors.index.json")


def _shards(weights: Weights, local: Path) -> dict[str, Weights]:
    """Divides the weights among files, and writes the index if there are several."""
    shards: list[Weights] = [{}]
    sizes = {key: Outline(lazy.dtype, lazy.shape).nbytes for key, lazy in weights.items()}
    filled = 0
    for key, lazy in weights.items():
        if shards[-1] and filled + sizes[key] > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][key] = lazy
        filled += sizes[key]
    if len(shards) == 1:
        return {MODEL: weights}
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(sizes.values())},
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }
    (local / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return files


def _write_weights(file: IO[bytes], weights: Weights) -> None:
    outlines = {key: Outline(lazy.dtype, lazy.shape) for key, lazy in weights.items()}
    write_tensors(file, outlines, lambda key: weights[key].read())


def _has(folder: Folder, name: str) -> bool:
    folder.system.invalidate_cache()
    return bool(folder.system.isfile(folder.path(name)))


def _make_room(folder: Folder, name: str) -> None:
    (folder / posixpath.dirname(name)).make()


def _move(name: str, source: Folder, target: Folder) -> None:
    _make_room(target, name)
    if source.is_local:
        source.system.mv(source.path(name), target.path(name))
    else:  # there, `mv` and `rm` take a path with brackets for a pattern
        source.system.cp_file(source.path(name), target.path(name))
        source.remove(name)


def _remove(folder: Folder) -> None:
    """Failing to tidy up must not hide the outcome. The next export tries again."""
    with suppress(OSError):
        folder.system.invalidate_cache()
        for path in folder.system.find(folder.path()):
            folder.system.rm_file(path)
        if folder.is_local:
            shutil.rmtree(folder.path())
