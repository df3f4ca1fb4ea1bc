import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from evtrain import ConfigError
from evtrain_plugins import FSDP, ClipNorm, FairScale
from tests.helpers import Net, assert_same, clip_norm, loader, mse, plain_loop, quiet
from tests.sharding.test_mixed import Traffic


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shard_size", [1, 2])
def test_hybrid_sharding(shard_size):
    trainer = quiet(Net(), packs=[FSDP(shard_size=shard_size), ClipNorm(0.3)])
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=4, edit=clip_norm(0.3)))
    assert len(trainer.model.first.weight.to_local()) in ((7,) if shard_size == 1 else (3, 4))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("offload", [False, True])
def test_hybrid_sharding_averages_the_replicas_once_a_window(offload):
    def loss(model, batch):
        if next(calls) % 3 < 2:
            return mse(model, batch)
        return model.blocks[0](model.first(batch[0])).square().mean()  # the last uses fewer

    def train(*sharding):
        trainer = quiet(Net(), loss, packs=[*sharding, ClipNorm(0.3)], accumulate=3)
        trainer.veto("pre_backward", lambda e: "bad" if (e.step, e.index) == (1, 1) else None)
        with Traffic() as traffic:
            trainer.fit(loader(108))
        assert (trainer.state.step, trainer.state.updates) == (3, 2)
        return trainer, traffic.sent

    calls = itertools.count()
    sharded, sent = train(FSDP(shard_size=2, offload=offload))
    assert len(sent["allreduce"]) == 2 * 4  # in two updates: the root, its two blocks and the norm
    assert len(sent["reduce_scatter"]) == 3 * (3 + 3 + 2)
    assert_same(sharded, train()[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reshard", [True, False])
def test_blocks_by_class_around_a_tied_weight(reshard):
    trainer = quiet(Net(), packs=[FSDP(nn.Linear, reshard_after_forward=reshard)])
    kinds = set()
    trainer.on("pre_backward", lambda event: kinds.add(type(event.model.head.weight).__name__))
    trainer.fit(loader(), loader())
    assert kinds == {"DTensor" if reshard else "Parameter"}
    assert_same(trainer, plain_loop(Net(), loader(), window=2))


def test_what_cannot_be_sharded_is_refused():
    with pytest.raises(ConfigError, match="does not divide the 1 ranks"):
        quiet(Net(), packs=[FSDP(shard_size=2)])
    with pytest.raises(ConfigError, match=r"needs a CUDA device. On the CPU, use FSDP\(\)"):
        quiet(Net(), packs=[FairScale("fsdp")], device="cpu")
    with pytest.raises(ConfigError, match="Did you mean 'sddp'"):
        FairScale("sdp")


@pytest.mark.ranks(2)
def test_a_step_never_waits_for_the_whole_device():
    trainer = quiet(Net(), packs=[FSDP()])
    with mock.patch.object(torch.get_device_module(trainer.device), "synchronize") as waits:
        trainer.fit(loader(6))
    assert (trainer.state.updates, waits.call_count) == (1, 0)
