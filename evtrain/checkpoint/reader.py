"""Reading a checkpoint: any region of any tensor, checked as it is read."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

from evtrain.checkpoint import manifest
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Entry, outline_of, read_tensor
from evtrain.checkpoint.values import Decoder
from evtrain.distributed.regions import Box, Region
from evtrain.errors import CheckpointError


class Reader:
    """Use it as a context. `index` must be given every rank's document before a tensor is read."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)
        self.ranks = range(len(self.manifest["ranks"]))
        self.documents: list[dict[str, Any]] = []
        self._pieces: dict[str, list[tuple[int, Entry, Region]]] = defaultdict(list)
        self._records = {f["name"]: f for rank in self.manifest["ranks"] for f in rank.values()}
        self._beside = set(self.manifest["beside"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """No file is held open."""

    def folder_of(self, name: str) -> Folder:
        return self.folder.parent / manifest.SHARED if name in self._beside else self.folder

    def document(self, rank: int) -> dict[str, Any]:
        """What a rank stored as JSON. The headers of its tensor files are checked too."""
        state = (files := self.manifest["ranks"][rank])["state"]
        text = self.folder.read(state["name"])
        for record in files.values():
            is_sound = (
                zlib.crc32(text) == state["crc32"]
                if record is state
                else is_intact(self.folder_of(record["name"]), record, ())
            )
            if not is_sound:
                raise manifest.damaged(self.folder, f"{record['name']} fails its checksum")
        document: dict[str, Any] = json.loads(text)
        return document

    def index(self, documents: Iterable[dict[str, Any]] | None = None) -> Self:
        self.documents = list(map(self.document, self.ranks) if documents is None else documents)
        if self.manifest["version"] == 1:
            _upgrade_version_1(self.documents)
        for rank, document in enumerate(self.documents):
            for key, entry in document["tensors"].items():
                if "boxes" in entry:
                    boxes = tuple(Box(*map(tuple, box)) for box in entry["boxes"])
                    self._pieces[key].append((rank, entry, Region(tuple(entry["view"]), boxes)))
        return self

    @property
    def common(self) -> dict[str, Any]:
        """What was the same on all ranks, as JSON."""
        common: dict[str, Any] = self.documents[0]["common"]
        return common

    def mismatch(
        self, what: str, remedy: str, kind: type[CheckpointError] = CheckpointError
    ) -> CheckpointError:
        return kind(f"{self.folder} does not fit this run: {what}. {remedy}")

    def tensor(self, rank: int, key: str) -> Tensor:
        entry = self.documents[rank]["tensors"][key]
        record = self._records[entry.get("file") or self.manifest["ranks"][rank]["tensors"]["name"]]
        tensor = _read_tensor(self.folder_of(record["name"]), record, entry)
        if tensor is None:
            raise manifest.damaged(self.folder, f"{key} in {record['name']} fails its checksum")
        return tensor

    def verify(self) -> None:
        """Read every byte that the checkpoint uses against its checksum."""
        for rank, document in enumerate(self.documents):
            for key in document["tensors"]:
                self.tensor(rank, key)

    def dtype(self, key: str) -> torch.dtype:
        pieces = self._pieces[key]
        return outline_of(pieces[0][1]).dtype if pieces else torch.float32

    def piece(self, key: str, wanted: Region) -> Tensor:
        """That region of a tensor, flat, from whichever ranks' pieces hold it."""
        pieces, total, span = self._pieces[key], math.prod(wanted.view), wanted.span
        if sum(region.numel for _, _, region in pieces) != total:
            raise manifest.damaged(self.folder, f"a part of {key} is missing")
        for rank, _, region in pieces:
            if region == wanted:
                return self.tensor(rank, key).view(-1)
        # Only the pages that are written to take memory.
        whole = torch.empty(total, dtype=self.dtype(key), device="cpu")
        for rank, _, region in pieces:
            if region.span.start < span.stop and span.start < region.span.stop:
                region.paste(self.tensor(rank, key), whole)
        piece = wanted.cut(whole)
        return piece if len(piece) == total else piece.clone()

    def decode(
        self,
        value: Any,
        rank: int = 0,
        sharded: Callable[[str, list[str]], Any] = lambda prefix, names: None,
        device: torch.device | str = "cpu",
    ) -> Any:
        """A value from that rank's document. `sharded` reads what was a `ByShard`."""
        return Decoder(lambda key: self.tensor(rank, key), sharded, device).decode(value)


def is_intact(folder: Folder, record: dict[str, Any], entries: Iterable[Entry]) -> bool:
    """Whether a tensor file's header, and those tensors in it, pass their checksums."""
    if entries and folder.size(record["name"]) != record["bytes"]:
        return False
    header = {"dtype": "uint8", "shape": [record["header_bytes"]], "offset": 0} | record
    return all(_read_tensor(folder, record, entry) is not None for entry in (header, *entries))


def _read_tensor(folder: Folder, record: dict[str, Any], entry: Entry) -> Tensor | None:
    with folder.open(record["name"], record["bytes"]) as file:
        return read_tensor(file, entry, record["bytes"])


def _upgrade_version_1(documents: list[dict[str, Any]]) -> None:
    """There, a piece is a run from `start`, and every rank is a data-parallel one."""
    documents[0]["common"]["data_size"] = len(documents)
    runs = defaultdict(list)
    for document in documents:
        for key, entry in document["tensors"].items():
            if "start" in entry:
                runs[key].append(entry)
                entry["boxes"] = [[[entry["start"]], [math.prod(entry["shape"])]]]
    for entries in runs.values():
        total = sum(math.prod(entry["shape"]) for entry in entries)
        for entry in entries:
            entry["view"] = [total]
