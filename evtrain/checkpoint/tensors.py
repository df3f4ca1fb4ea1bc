"""safetensors files, streamed one tensor at a time.

The library's own writer takes a local path or builds the whole file in memory. Its reader needs a
local file, and neither gives checksums.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from evtrain.checkpoint.values import dtype_name, dtype_named

_CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
    **{torch.bool: "BOOL", torch.complex64: "C64", torch.float8_e8m0fnu: "F8_E8M0"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e4m3fnuz: "F8_E4M3FNUZ"},
    **{torch.float8_e5m2: "F8_E5M2", torch.float8_e5m2fnuz: "F8_E5M2FNUZ"},
}
_CHUNK_BYTES = 8 * 2**20
Entry = dict[str, Any]


class Outline(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(tensor: Tensor) -> Tensor:
    """A tensor's entries as flat bytes on its device. If it is contiguous, they are a view."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A slice of one entry counts as contiguous whatever its stride, and could not be viewed.
    if flat.stride(0) != 1:
        flat = flat.new_empty(len(flat)).copy_(flat)
    return flat.view(torch.uint8)


def _write_tensor(file: IO[bytes], tensor: Tensor) -> int:
    """Returns its checksum."""
    data, checksum = bytes_of(tensor.cpu()).numpy().data, 0
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        checksum = zlib.crc32(chunk, checksum)
        file.write(chunk)
    return checksum


def write_tensors(
    file: IO[bytes], outlines: Mapping[str, Outline], fetch: Callable[[str], Tensor]
) -> tuple[dict[str, int], dict[str, Entry]]:
    """Returns the file's size with its header's checksum, and each tensor's place and checksum."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    # Widest first, so that every tensor is aligned.
    keys, end = sorted(outlines, key=lambda key: -outlines[key].dtype.itemsize), 0
    for key in keys:
        dtype, shape = outline = outlines[key]
        start, end = end, end + outline.nbytes
        code, stored = (_CODES[dtype], shape) if dtype in _CODES else ("U8", [outline.nbytes])
        header[key] = {"dtype": code, "shape": stored, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(head := len(text).to_bytes(8, "little") + text)

    entries = {}
    for key in keys:
        entries[key] = {
            "dtype": dtype_name(outlines[key].dtype),
            "shape": list(outlines[key].shape),
            "offset": len(head) + header[key]["data_offsets"][0],
            "crc32": _write_tensor(file, fetch(key)),
        }
    return {"bytes": len(head) + end, "header_bytes": len(head), "crc32": zlib.crc32(head)}, entries


def outline_of(entry: Entry) -> Outline:
    if not all(type(length) is int and length >= 0 for length in entry["shape"]):
        raise ValueError(f"the shape {entry['shape']}")
    return Outline(dtype_named(entry["dtype"]), tuple(entry["shape"]))


def read_tensor(file: Any, entry: Entry, file_bytes: int) -> Tensor | None:
    """The tensor, or None if it fails its checksum."""
    outline = outline_of(entry)
    if entry["offset"] + outline.nbytes > file_bytes:
        return None
    tensor = torch.empty(outline.shape, dtype=outline.dtype, device="cpu")
    data = bytes_of(tensor).numpy().data
    file.seek(entry["offset"])
    filled = file.readinto(data) if len(data) else 0
    return tensor if filled == len(data) and zlib.crc32(data) == entry["crc32"] else None
