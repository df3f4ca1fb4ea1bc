"""Reading a checkpoint: any region of any tensor, checked as it is read."""

import functools
import io
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from evtrain.checkpoint import index, manifest
from evtrain.checkpoint.storage import Folder
from evtrain.checkpoint.tensors import Entry, outline_of, read_tensor
from evtrain.checkpoint.values import Decoder
from evtrain.distributed.regions import Region
from evtrain.errors import CheckpointError

# Each read has a fixed cost, so neighbouring tensors are fetched together, up to so many bytes. On
# a disk that cost is small, and larger spans would lose more by their extra copy.
_SPAN_BYTES, _LOCAL_SPAN_BYTES = 16 * 2**20, 2**18
# The last few spans are kept, since a load goes back and forth between files.
_SPANS_KEPT = 4
# A file's name, and the offsets of the first byte and of the one after the last.
_Span = tuple[str, int, int]


class Reader:
    """Reads one checkpoint. Call `index` before reading tensors; the result can be pickled."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)
        self.ranks = range(len(self.manifest["ranks"]))
        self._records = {f["name"]: f for rank in self.manifest["ranks"] for f in rank.values()}
        self._beside = set(self.manifest["beside"])
        self._documents: dict[int, dict[str, Any]] = {}
        self._spans: dict[int, dict[str, _Span]] = {}
        self._fetched: dict[_Span, bytes] = {}

    def folder_of(self, name: str) -> Folder:
        return self.folder.parent / manifest.SHARED if name in self._beside else self.folder

    def document(self, rank: int) -> dict[str, Any]:
        """What a rank stored as JSON. The headers of its tensor files are checked too."""
        if rank not in self._documents:
            files = self.manifest["ranks"][rank]
            self._require_intact(files["tensors"], *manifest.shared_files(files))
            self._documents[rank] = self._json(files["state"])
        return self._documents[rank]

    def index(self) -> Self:
        first = self.document(0)
        if (record := self.manifest["ranks"][0].get("index")) is not None:
            self._index = self._json(record)
        else:  # one rank's, or version 1
            self._index = index.combine(index.summarize(self.document(r)) for r in self.ranks)
            self._documents = {0: first}
        if self.manifest["version"] == 1:  # there, every rank is a data-parallel one
            first["common"]["data_size"] = len(self.ranks)
        return self

    @functools.cached_property
    def documents(self) -> list[Mapping[str, Any]]:
        """Each rank's. It is read only if a section is asked for that the index lacks."""
        sections = self._index["sections"]
        return [_Document(sections[r], functools.partial(self.document, r)) for r in self.ranks]

    @property
    def common(self) -> dict[str, Any]:
        """What was the same on all ranks, as JSON."""
        common: dict[str, Any] = self.document(0)["common"]
        return common

    def mismatch(
        self, what: str, remedy: str, kind: type[CheckpointError] = CheckpointError
    ) -> CheckpointError:
        return kind(f"{self.folder} does not fit this run: {what}. {remedy}")

    def tensor(self, rank: int, key: str) -> Tensor:
        entry = self.document(rank)["tensors"][key]
        record = self._records[self._file_of(rank, entry)]
        tensor = self._among_neighbours(rank, key)
        if tensor is None:
            tensor = _read_tensor(self.folder_of(record["name"]), record, entry)
        if tensor is None:
            raise manifest.damaged(self.folder, f"{key} in {record['name']} fails its checksum")
        return tensor

    def verify(self) -> None:
        """Read every byte that the checkpoint uses against its checksum."""
        for rank in self.ranks:
            for key in self.document(rank)["tensors"]:
                self.tensor(rank, key)

    def dtype(self, key: str) -> torch.dtype:
        ranks = index.pieces_of(self._index, key)[:1, 0].tolist()
        return outline_of(self.document(ranks[0])["tensors"][key]).dtype if ranks else torch.float32

    def locate(self, key: str, wanted: Region) -> dict[int, Region]:
        """The pieces of a tensor that may overlap that region, by the ranks that stored them."""
        ranks, starts, ends, sizes = index.pieces_of(self._index, key).T
        total, span = math.prod(wanted.view), wanted.span
        if sizes.sum() != total:
            raise manifest.damaged(self.folder, f"a part of {key} is missing")
        return {
            rank: index.region_of(self.document(rank)["tensors"][key], total)
            for rank in ranks[(starts < span.stop) & (span.start < ends)].tolist()
        }

    def piece(self, key: str, wanted: Region) -> Tensor:
        """That region of a tensor, flat, from whichever ranks' pieces hold it."""
        pieces, total = self.locate(key, wanted), math.prod(wanted.view)
        for rank, region in pieces.items():
            if region == wanted:
                return self.tensor(rank, key).view(-1)
        # Only the pages that are written to take memory.
        whole = torch.empty(total, dtype=self.dtype(key), device="cpu")
        for rank, region in pieces.items():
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

    def _file_of(self, rank: int, entry: Entry) -> str:
        return str(entry.get("file") or self.manifest["ranks"][rank]["tensors"]["name"])

    def _among_neighbours(self, rank: int, key: str) -> Tensor | None:
        """None if the tensor has no neighbours, or fails its checksum."""
        entries = self.document(rank)["tensors"]
        if rank not in self._spans:
            self._spans[rank] = _join(
                {
                    k: (self._file_of(rank, e), e["offset"], e["offset"] + outline_of(e).nbytes)
                    for k, e in entries.items()
                },
                _LOCAL_SPAN_BYTES if self.folder.is_local else _SPAN_BYTES,
            )
        if (span := self._spans[rank].get(key)) is None:
            return None
        name, start, end = span
        data = self._fetched.pop(span, None) or self.folder_of(name).read(name, start, end)
        self._fetched = dict([*self._fetched.items(), (span, data)][-_SPANS_KEPT:])
        entry = entries[key] | {"offset": entries[key]["offset"] - start}
        return read_tensor(io.BytesIO(data), entry, len(data))

    def _require_intact(self, *records: dict[str, Any]) -> None:
        for record in records:
            if not is_intact(self.folder_of(record["name"]), record, ()):
                raise manifest.damaged(self.folder, f"{record['name']} fails its checksum")

    def _json(self, record: dict[str, Any]) -> dict[str, Any]:
        for _ in range(manifest.READS):
            if zlib.crc32(text := self.folder.read(record["name"])) == record["crc32"]:
                document: dict[str, Any] = json.loads(text)
                return document
        raise manifest.damaged(self.folder, f"{record['name']} fails its checksum")


class _Document(Mapping[str, Any]):
    def __init__(self, small: dict[str, Any], read: Callable[[], dict[str, Any]]) -> None:
        self._small, self._read = small, read

    def __getitem__(self, section: str) -> Any:
        return (self._read() if section in index.LARGE_SECTIONS else self._small)[section]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())


def _join(places: dict[str, _Span], most_bytes: int) -> dict[str, _Span]:
    """For each tensor that lies next to others, the span that holds them all."""
    groups: list[list[str]] = []
    for key in sorted(places, key=places.__getitem__):
        name, start, end = places[key]
        if start == end:
            continue
        if groups:
            first, last = places[groups[-1][0]], places[groups[-1][-1]]
            if name == last[0] and start <= last[2] and end - first[1] <= most_bytes:
                groups[-1].append(key)
                continue
        groups.append([key])
    return {k: (*places[g[0]][:2], places[g[-1]][2]) for g in groups if len(g) > 1 for k in g}


def is_intact(folder: Folder, record: dict[str, Any], entries: Iterable[Entry]) -> bool:
    """Whether a tensor file's header, and those tensors in it, pass their checksums."""
    header = {"dtype": "uint8", "shape": [record["header_bytes"]], "offset": 0} | record
    return all(_read_tensor(folder, record, entry) is not None for entry in (header, *entries))


def _read_tensor(folder: Folder, record: dict[str, Any], entry: Entry) -> Tensor | None:
    def read() -> Tensor | None:
        with folder.open(record["name"], record["bytes"]) as file:
            return read_tensor(file, entry, record["bytes"])

    attempts = (folder.retrying(read) for _ in range(manifest.READS))
    return next((tensor for tensor in attempts if tensor is not None), None)
