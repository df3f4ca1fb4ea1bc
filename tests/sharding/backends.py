"""Every backend by name, and what it takes to run fairscale's FSDP without a GPU."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

import evtrain
from evtrain_plugins import DDP, FSDP, DeepSpeed
from tests.helpers import Net, adam, mse, quiet
from tests.pool import cleanups


def zero3_as_for_a_large_model():
    """By default, parameters and models as small as the tests' stay gathered."""
    cleanups.enter_context(mock.patch("evtrain_plugins.deepspeed.library.SPARE_SHARE", 0))
    return DeepSpeed(3, {"zero_optimization": {"stage3_param_persistence_threshold": 10}})


BACKENDS = ["ddp", "fsdp", "zero0", "zero1", "zero2", "zero3", "oss", "sddp", "fairscale-fsdp"]
VARIANTS = {
    # With any option, torch's DistributedDataParallel does the work.
    "ddp-torch": lambda: DDP(find_unused_parameters=True),
    "fsdp-offload": lambda: FSDP(offload=True, reshard_after_forward=False),
    "fsdp-float32": lambda: FSDP(gather_float32=True),
    "zero2-offload": lambda: DeepSpeed(2, offload_optimizer=True),
    "zero3-offload": lambda: DeepSpeed(3, offload_optimizer=True, offload_parameters=True),
    "zero3": zero3_as_for_a_large_model,
}
# For most purposes, these run the same code of evtrain as another backend does.
ALIKE = ["zero0", "zero2", "oss", "ddp-torch", "ddp-one-hop", "fsdp-offload"]
WITH_VARIANTS = [
    *BACKENDS,
    "ddp-torch",
    "ddp-one-hop",
    "fsdp-offload",
    "zero2-offload",
    "zero3-offload",
]


def _marks(name):
    """An offline host may lack a backend's library."""
    library = {"ddp": "torch", "fsd": "torch", "zer": "deepspeed"}.get(name[:3], "fairscale")
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


def each(names, soak=()):
    """Those in `soak` tell less, and run only with the long tests."""
    cases = [pytest.param(n, marks=[_marks(n), *[pytest.mark.soak] * (n in soak)]) for n in names]
    return pytest.mark.parametrize("backend", cases)


# Two ranks reach more of a backend's code, so these can wait.
_alone = [pytest.mark.isolated, pytest.mark.soak]


def each_on_ranks(names, plain=False, soak=()):
    """Each backend on two ranks and on one. With `plain`, also one process without any."""
    cases = [pytest.param(1, "ddp", id="plain")] if plain else []
    cases += [
        pytest.param(2, n, marks=[_marks(n), *[pytest.mark.soak] * (n in soak)], id=n)
        for n in names
    ]
    cases += [
        pytest.param(1, n, marks=[_marks(n), *_alone], id=f"{n}-alone")
        for n in names
        if not n.startswith("ddp")
    ]
    return pytest.mark.parametrize(("world_size", "backend"), cases)


everywhere = each_on_ranks([*BACKENDS, "ddp-torch"], plain=True)


def under(backend, model=None, loss=mse, optimizer=adam, packs=(), **options):
    model = Net() if model is None else model
    return quiet(model, loss, optimizer(model), packs=[pack(backend), *packs], **options)


class Stream:
    """On the CPU, work is done when its call returns."""

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


@contextlib.contextmanager
def cuda_stand_ins():
    from fairscale.internal import reduce_scatter_bucketer
    from fairscale.nn.data_parallel import FullyShardedDataParallel
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as module

    stream, set_up = Stream(), FullyShardedDataParallel._setup_streams

    def set_up_streams(self):
        set_up(self)
        self._streams.update(dict.fromkeys(["fp32_to_fp16", "all_gather", "post_backward"], stream))

    with (
        mock.patch("evtrain_plugins.fairscale.has_cuda", return_value=True),
        mock.patch.object(module, "enable_nccl_base_collectives", False),
        mock.patch.object(reduce_scatter_bucketer, "enable_nccl_base_collectives", False),
        mock.patch.object(FullyShardedDataParallel, "_setup_streams", set_up_streams),
        mock.patch.object(torch.cuda, "current_stream", return_value=stream),
        mock.patch.object(torch.cuda, "stream", contextlib.nullcontext),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(torch.Tensor, "record_stream", lambda self, stream: self),
        mock.patch.object(torch.Tensor, "cuda", lambda self, *_: self),
    ):
        yield


def pack(backend):
    if backend == "ddp-one-hop":  # what a small model gets on CPUs
        cleanups.enter_context(mock.patch("evtrain_plugins.ddp.buckets.ONE_HOP_BYTES", 2**22))
        return "ddp"
    if backend == "fairscale-fsdp" and evtrain.world().device.type == "cpu":
        cleanups.enter_context(cuda_stand_ins())
    return VARIANTS[backend]() if backend in VARIANTS else backend
