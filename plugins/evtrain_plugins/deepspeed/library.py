"""Using DeepSpeed quietly, with no compiler, and without its changes to the whole process."""

import contextlib
import functools
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

import evtrain
from evtrain import ConfigError
from evtrain.errors import require_extra

# Of a device's memory. On 80 GB, that is DeepSpeed's own limit of a billion float32 weights.
SPARE_SHARE = 0.05


@contextlib.contextmanager
def loaded(device: torch.device) -> Iterator[Any]:
    """The `deepspeed` module, joined to the job's ranks. `F.linear` is put back afterwards."""
    deepspeed = _import(device.type)
    if deepspeed.get_accelerator().device_name() != device.type:
        raise ConfigError(
            f"DeepSpeed has chosen {deepspeed.get_accelerator().device_name()}, and the trainer is "
            f"on {device.type}. Set DS_ACCELERATOR={device.type}."
        )
    # Without both of these it looks for MPI. It takes its device's index from LOCAL_RANK.
    evtrain.world().require_own(device)
    evtrain.world().ensure_process_group()
    os.environ["LOCAL_RANK"] = str(
        evtrain.world().local_rank if device.index is None else device.index
    )
    deepspeed.comm.init_distributed(dist_init_required=False)
    with linear_as(F.linear):
        yield deepspeed


@contextlib.contextmanager
def linear_as(function: Any) -> Iterator[None]:
    """ZeRO-3 needs an `F.linear` that holds no whole weight, and would install it for good."""
    before, F.linear = F.linear, function
    try:
        yield
    finally:
        F.linear = before


@contextlib.contextmanager
def transformers_told(config: dict[str, Any]) -> Iterator[None]:
    """Unless it knows of ZeRO-3, transformers initialises empty tensors, and says nothing."""
    if "transformers" not in sys.modules:
        yield
        return
    require_extra("accelerate", "examples")  # which transformers needs for this
    integration = importlib.import_module("transformers.integrations.deepspeed")
    told = integration.HfDeepSpeedConfig(config)
    # Only from_config and from_pretrained gather before they initialise, not a constructor.
    models = importlib.import_module("transformers.modeling_utils").PreTrainedModel
    plain, models.initialize_weights = (
        models.initialize_weights,
        integration.initialize_weights_zero3,
    )
    try:
        yield
    finally:
        del told
        models.initialize_weights = plain
        integration.unset_hf_deepspeed_config()


def spare_entries(dtype: torch.dtype) -> int:
    """How many weights ZeRO-3 may keep gathered, to save traffic. Call it on all ranks together."""
    from deepspeed.accelerator import get_accelerator

    world, accelerator = evtrain.world(), get_accelerator()
    memory = accelerator.total_memory()
    if accelerator.device_name() == "cpu":  # which the machine's ranks share
        memory //= max(world.distinct("sizing ZeRO-3's buffers", world.local_rank)) + 1
    least = min(world.distinct("sizing ZeRO-3's buffers", memory))
    return int(least * SPARE_SHARE / dtype.itemsize)


def require_dtype(dtype: torch.dtype) -> None:
    from deepspeed.accelerator import get_accelerator

    if dtype not in get_accelerator().supported_dtypes():
        raise ConfigError(
            f"DeepSpeed cannot hold parameters in {dtype} on this device. Use "
            'Precision("bf16-true") or Precision("16-mixed").'
        )


@functools.cache
def _import(device_type: str) -> Any:
    already_imported = "deepspeed" in sys.modules
    os.environ.setdefault("DS_ACCELERATOR", device_type)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import deepspeed
    if not already_imported:
        logger = logging.getLogger("DeepSpeed")
        logger.setLevel(logging.ERROR)
        logger.handlers[:] = [logging.StreamHandler()]
    # It calls torch's collectives by their older names, and torch warns on every call.
    warnings.filterwarnings(
        "ignore", category=FutureWarning, module=r"deepspeed\.|torch\.distributed\.c10d_logger"
    )
    # Or the first engine compiles a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
