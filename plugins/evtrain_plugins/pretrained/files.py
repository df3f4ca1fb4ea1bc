"""The tensors in a file of weights. Each is read when it is asked for, and no code is unpickled."""

import importlib
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from evtrain import ConfigError
from evtrain.errors import printable
from evtrain.torch_internals import offset_in_file


@dataclass(frozen=True, eq=False, slots=True)
class Stored:
    """A tensor that is not in memory. `dtype` is None for one that torch has no arithmetic for."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    read: Callable[[], Tensor]


_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def index(paths: Iterable[Path]) -> dict[str, Stored]:
    """What these files hold together. A folder is a distributed checkpoint."""
    stored: dict[str, Stored] = {}
    for path in paths:
        try:
            found = dict(_reader_for(path)(path))
        except Exception as error:  # each format's library has its own kinds
            # torch's message would advise unpickling the file's code.
            cause = error.__context__ if "weights_only" in str(error) else None
            raise ConfigError(
                f"Cannot read {path}: {printable(str(cause or error))}. Give a safetensors file, "
                "a state dict from torch.save, or a distributed checkpoint."
            ) from None
        if twice := found.keys() & stored.keys():
            raise ConfigError(
                f"{printable(min(twice))} is in two files of {path.parent}. Give one."
            )
        stored |= found
    return stored


def _reader_for(path: Path) -> Callable[[Path], Iterator[tuple[str, Stored]]]:
    if path.is_dir():
        return _distributed
    with path.open("rb") as file:
        # A header's length comes first, and then its JSON. Files in the hub's cache have no suffix.
        return _safetensors if file.read(9)[8:] == b"{" else _pickled


def _safetensors(path: Path) -> Iterator[tuple[str, Stored]]:
    # Not mapped, since the pages would count as the rank's memory until the file is closed.
    file: Any = safe_open(path, "pt", backend="pread")
    for key in file.keys():  # noqa: SIM118 (it is no mapping)
        entry = file.get_slice(key)
        dtype = _SAFETENSORS_DTYPES.get(entry.get_dtype())
        yield key, Stored(tuple(entry.get_shape()), dtype, partial(file.get_tensor, key))


class _Forgetful(dict[str, Any]):
    """An object's `__dict__` that drops the state which a pickle gives it."""

    def update(self, *arguments: Any, **options: Any) -> None:
        pass


class _Inert:
    """Stands in for any class or function that a pickle names, as among hyper-parameters."""

    def __new__(cls, *arguments: Any) -> Any:
        # The one type that torch lets a pickle give both items and a state.
        nothing: OrderedDict[Any, Any] = OrderedDict()
        nothing.__dict__ = _Forgetful()
        return nothing


def _pickled(path: Path) -> Iterator[tuple[str, Stored]]:
    # A file from before torch 1.6 is no archive, and can only be read whole.
    foreign, is_lazy = [], zipfile.is_zipfile(path)
    if is_lazy:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with zipfile.ZipFile(path) as archive:
            is_lazy = not any(e.compress_type for e in archive.infolist() if "/data/" in e.filename)
    with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
        state = torch.load(path, "meta" if is_lazy else "cpu", weights_only=True)
    if isinstance(state, Mapping) and "pytorch-lightning_version" in state:
        state = state["state_dict"]
    tensors = dict(_flattened(state, ""))
    if not tensors:
        raise ValueError("it holds no dictionary of tensors")
    for key, tensor in tensors.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise ValueError(f"{key} is no plain, dense tensor")
        read = partial(_read_span, path, offset_in_file(tensor), tensor) if is_lazy else None
        yield key, Stored(tuple(tensor.shape), tensor.dtype, read or tensor.detach)


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and key:
        yield key, value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))


def _read_span(path: Path, offset: int, like: Tensor) -> Tensor:
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    count = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    span = torch.empty(count, dtype=like.dtype, device="cpu")
    with path.open("rb") as file:
        file.seek(offset + int(like.storage_offset()) * like.itemsize)
        if file.readinto(span.view(torch.uint8).numpy().data) != span.nbytes:
            raise ConfigError(f"{path} has been cut short. Give a whole copy.")
    return span.as_strided(like.shape, like.stride())


class _MetadataUnpickler(pickle.Unpickler):
    """Builds the plain records that describe a distributed checkpoint, and nothing else."""

    _RECORDS = (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
        "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING"
    )
    _ALLOWED = frozenset(
        [("torch.distributed.checkpoint.metadata", name) for name in _RECORDS.split()]
        + [("torch.distributed.checkpoint.filesystem", "_StorageInfo")]
        + [("torch.serialization", "_get_layout"), ("torch", "Size")]
    )

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in self._ALLOWED:
            return super().find_class(module, name)
        if module.startswith("pathlib"):  # the folder that it was written to
            return _Inert
        raise pickle.UnpicklingError(f"its .metadata asks for {module}.{name}, which is code")


def _distributed(folder: Path) -> Iterator[tuple[str, Stored]]:
    dcp = importlib.import_module("torch.distributed.checkpoint")  # which is slow to import

    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()

    def read(key: str, entry: Any) -> Tensor:
        # Not dcp.load, which would unpickle the metadata in its own way, for each tensor.
        part = dcp.Metadata({key: entry}, storage_data=metadata.storage_data)
        state = {key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")}
        reader, planner = dcp.FileSystemReader(folder), dcp.DefaultLoadPlanner(False)
        reader.set_up_storage_reader(part, True)
        planner.set_up_planner(state, part, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return state[key]

    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):  # the others are pickles
            yield key, Stored(tuple(entry.size), entry.properties.dtype, partial(read, key, entry))
