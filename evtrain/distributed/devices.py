"""Which device a rank trains on."""

import os
import socket
from collections.abc import Sequence

import torch
import torch.distributed as dist

from evtrain.errors import ConfigError


def own_device(local_rank: int, world_size: int) -> torch.device:
    """This rank's accelerator, which becomes the current one, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (accelerator.type == "mps" and world_size > 1):
        return torch.device("cpu")
    count = torch.accelerator.device_count()
    if world_size == 1 or count == 1:
        # One visible device is also what a scheduler gives when it binds one to each task.
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    if local_rank >= count:
        raise ConfigError(
            f"Local rank {local_rank} has no device: this machine has {count}. Start "
            'fewer processes, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    torch.accelerator.set_device_index(local_rank)
    return torch.device(accelerator.type, local_rank)


def resolve_device(given: torch.device | str | None, own: torch.device) -> torch.device:
    """The device that the user asked for. A bare "cuda" means the rank's `own`."""
    try:
        wanted = own if given is None else torch.device(given)
    except (RuntimeError, TypeError):
        raise ConfigError(f'{given!r} is no device. Give one such as "cpu" or "cuda".') from None
    if wanted.type not in ("cpu", own.type):
        raise ConfigError(f"The device {wanted} is not available. Use {own}.")
    return own if wanted.type == own.type and wanted.index is None else wanted


def gpu_identity(device: torch.device) -> tuple[str, str] | None:
    """The host and the GPU as NCCL sees them, or None if the job does not use NCCL.

    It goes by UUID, since under a scheduler each task may see its own GPU as number 0.
    """
    if device.type != "cuda" or "nccl" not in dist.get_backend_config():
        return None
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return host, str(torch.cuda.get_device_properties(device).uuid)


def ranks_on_one_gpu(identities: Sequence[object]) -> list[int]:
    """Given each rank's `gpu_identity`, the first ranks that have the same one."""
    ranks: dict[object, list[int]] = {}
    for rank, gpu in enumerate(identities):
        ranks.setdefault(gpu, []).append(rank)
    return next((same for same in ranks.values() if len(same) > 1), [])
