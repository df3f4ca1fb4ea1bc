"""Keeping the ranks that share a model on the same batches and the same random numbers."""

import zlib
from typing import Any

from evtrain.data.batches import tensors_of
from evtrain.data.sources import fingerprint
from evtrain.data.transfer import to_device
from evtrain.distributed import randomness
from evtrain.distributed.mesh import Mesh
from evtrain.errors import ConfigError
from evtrain.parallel.drift import checksum, is_plain


def mismatch(mesh: Mesh, batches: list[Any]) -> int:
    """A number whose sum over the world is zero if the ranks of each model agree."""
    if mesh.model_size == 1:
        return 0
    own = mesh.data_rank, _digest(batches), randomness.digest(mesh.world.device)
    return zlib.crc32(repr(own).encode()) * (1 if mesh.model_rank else 1 - mesh.model_size)


def share_generators(mesh: Mesh) -> bool:
    """Give each model's ranks the random state of its first. Returns whether this one's changed."""
    if mesh.model_size == 1:
        return False
    device = mesh.world.device
    before = randomness.digest(device)
    randomness.restore(mesh.from_first(randomness.capture(device)), device)
    return randomness.digest(device) != before


def share_batches(mesh: Mesh, batches: list[Any], same_samples: bool) -> list[Any]:
    """The batches of the group's first rank.

    Other batches are an error, unless randomness explains them: the trainer chose the
    `same_samples` for all, or the ranks' generators had diverged.
    """
    had_diverged = share_generators(mesh)
    firsts: list[Any] = mesh.from_first([] if mesh.model_rank else to_device(batches, "cpu"))
    differs = mesh.model_rank and _digest(firsts) != _digest(to_device(batches, "cpu"))
    if mesh.world.any(differs and not (same_samples or had_diverged)):
        raise ConfigError(
            "Ranks that share a model were given different batches, and can train on only one's. "
            "Divide the data by trainer.mesh.data_rank and data_size, not by the world's rank, and "
            "seed any generator of its own by data_rank."
        )
    return firsts if mesh.model_rank else batches


def _digest(batches: list[Any]) -> list[int]:
    """The fingerprint notices reordered entries, and the sums notice a change to any entry."""
    tensors = tensors_of(batches)

    sums = [int(checksum(each)) for each in tensors if each.is_cpu and is_plain(each)]
    return [fingerprint(batches), *sums]
