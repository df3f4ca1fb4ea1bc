import inspect

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import evtrain
from evtrain import ConfigError
from evtrain_plugins import DDP
from tests.helpers import Net, assert_same, loader, mse, plain_loop, quiet

pytestmark = pytest.mark.cpu

OPTIONS = [
    {"static_graph": True},
    {"static_graph": True, "bucket_cap_mb": 1e-4},
    {"find_unused_parameters": False},
    {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": False},
    {"bucket_cap_mb_list": [1, 2]},
    {"batched_grad_copy": True},
    {"batched_grad_copy": True, "gradient_as_bucket_view": False},
    {"lazy_bucket_allocation": True},
    {"device_ids": [0], "output_device": 0, "init_sync": False, "broadcast_buffers": False},
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_each_option_gives_the_plain_loop_even_if_its_promise_is_broken(options):
    def build(seed=0):
        model = Net(seed)
        model.unused = torch.nn.Parameter(torch.ones(2))
        return model

    if options.keys() <= inspect.signature(DistributedDataParallel).parameters.keys():
        trainer = quiet(build(evtrain.world().rank), mse, accumulate=2, packs=[DDP(**options)])
        trainer.fit(loader(36))
        assert_same(trainer, plain_loop(build(), loader(36), window=4))
    else:  # this torch is older
        with pytest.raises(ConfigError, match="Unknown option"):
            DDP(**options)


@pytest.mark.parametrize(
    "name", ["mixed_precision", "device_mesh", "skip_all_reduce_unused_params", "static_grahp"]
)
def test_an_option_that_cannot_be_honoured_is_refused(name):
    with pytest.raises(ConfigError, match=name):
        DDP(**{name: True})


@pytest.mark.ranks(2)
def test_a_process_group_must_be_the_data_parallel_ranks():
    quiet(Net(), packs=[DDP(process_group=dist.group.WORLD)]).fit(loader(6))
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ConfigError, match="process_group"):
        quiet(Net(), packs=[DDP(process_group=alone)]).fit(loader(6))
