"""A 128-bit digest of a tensor, which proves that it has not changed without keeping a copy."""

import hashlib

import torch
import xxhash
from torch import Tensor

from evtrain.checkpoint.tensors import bytes_of

_ROW_WORDS = 4096
_CHUNK_BYTES = 16 * 2**20


def digest(tensor: Tensor) -> str:
    """A digest of the dtype, shape and bits. An accelerator's digests differ from the CPU's."""
    data = bytes_of(tensor)
    state = xxhash.xxh3_128(f"{tensor.dtype} {list(tensor.shape)} {tensor.device.type}".encode())
    state.update((data if data.is_cpu else fold(data).cpu()).numpy().data)
    return state.hexdigest()


def fold(data: Tensor) -> Tensor:
    """Hash bytes to a thousandth of their size on the device, so that little crosses to the CPU.

    Each row of 32-bit words gives two sums of products with random 64-bit factors. Whatever is
    changed in a row, the chance that both sums stay the same is at most 2**-66.
    """
    random = bytearray(hashlib.shake_128(b"evtrain").digest(2 * _ROW_WORDS * 8))
    factors = torch.frombuffer(random, dtype=torch.int64).view(2, _ROW_WORDS).to(data.device)
    sums = []
    for chunk in data.split(_CHUNK_BYTES):
        padding = -len(chunk) % (4 * _ROW_WORDS)
        # A copy is also aligned, which a slice of a flat buffer need not be.
        whole_rows = torch.cat([chunk, chunk.new_zeros(padding)])
        sums.append((whole_rows.view(torch.int32).view(-1, 1, _ROW_WORDS) * factors).sum(-1))
    return torch.cat(sums)
