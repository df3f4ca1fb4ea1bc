"""Reading a checkpoint: any run of any tensor, checked as it is read."""

import contextlib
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


class Reader:
    """Use it as a context. `index` must be given every rank's document before a tensor is read."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)
        self.ranks = range(len(self.manifest["ranks"]))
        self.documents: list[dict[str, Any]] = []
        self._pieces: dict[str, list[tuple[int, Entry]]] = defaultdict(list)
        self._files: dict[int, Any] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def document(self, rank: int) -> dict[str, Any]:
        """What a rank stored as JSON. The header of its tensor file is checked too."""
        state, tensors = (self.manifest["ranks"][rank][kind] for kind in ("state", "tensors"))
        text = self.folder.read(state["name"])
        file = self._file(rank)
        file.seek(0)
        for record, data in ((state, text), (tensors, file.read(tensors["header_bytes"]))):
            if zlib.crc32(data) != record["crc32"]:
                raise manifest.damaged(self.folder, f"{record['name']} fails its checksum")
        document: dict[str, Any] = json.loads(text)
        return document

    def index(self, documents: Iterable[dict[str, Any]] | None = None) -> Self:
        self.documents = list(map(self.document, self.ranks) if documents is None else documents)
        for rank, document in enumerate(self.documents):
            for key, entry in document["tensors"].items():
                if "start" in entry:
                    self._pieces[key].append((rank, entry))
        return self

    def tensor(self, rank: int, key: str) -> Tensor:
        record = self.manifest["ranks"][rank]["tensors"]
        tensor = read_tensor(
            self._file(rank), self.documents[rank]["tensors"][key], record["bytes"]
        )
        if tensor is None:
            raise manifest.damaged(self.folder, f"{key} in {record['name']} fails its checksum")
        return tensor

    def dtype(self, key: str) -> torch.dtype:
        pieces = self._pieces[key]
        return outline_of(pieces[0][1]).dtype if pieces else torch.float32

    def run(self, key: str, start: int, size: int) -> Tensor:
        """`size` entries of a flattened tensor, from whichever ranks' pieces hold them."""
        parts, reached = [], start
        for rank, entry in sorted(self._pieces[key], key=lambda piece: piece[1]["start"]):
            first, end = entry["start"], entry["start"] + math.prod(entry["shape"])
            if first <= reached < min(end, start + size):
                piece = self.tensor(rank, key).view(-1)
                part = piece[reached - first : start + size - first]
                # A view would keep the rest of the piece in memory.
                parts.append(part if len(part) == len(piece) else part.clone())
                reached += len(part)
        if reached != start + size:
            raise manifest.damaged(self.folder, f"a part of {key} is missing")
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts) if parts else torch.empty(0, dtype=self.dtype(key), device="cpu")

    def decoder(
        self,
        rank: int,
        sharded: Callable[[str, list[str]], Any],
        device: torch.device | str = "cpu",
    ) -> Callable[[Any], Any]:
        return Decoder(lambda key: self.tensor(rank, key), sharded, device).decode

    def _file(self, rank: int) -> Any:
        if rank not in self._files:
            name = self.manifest["ranks"][rank]["tensors"]["name"]
            self._files[rank] = self._stack.enter_context(self.folder.open(name))
        return self._files[rank]
