"""The default DDP overlaps, searches for nothing, and is right when usage changes."""

import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from evtrain import ConfigError, split
from evtrain_plugins.ddp import buckets
from tests.helpers import (
    Net,
    adam,
    assert_ranks_agree,
    assert_same,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
)
from tests.sharding.backends import each, under

small_buckets = mock.patch.object(buckets, "BUCKET_BYTES", 100)


def with_spare():
    model = Net()
    model.spare = nn.Linear(3, 3)  # last, and so in the first bucket
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("model", [Net, with_spare])
def test_each_bucket_goes_once_and_during_the_last_backward_pass(model):
    def all_reduce(*arguments, **options):
        log.append("sent")
        return real(*arguments, **options)

    log, real, trainer, data = [], dist.all_reduce, quiet(model(), accumulate=2), loader(24)
    trainer.model.first.weight.register_hook(lambda _: log.append("first layer"))
    with small_buckets, warnings.catch_warnings(action="error"):
        trainer.fit(data, steps=1)
        log.clear()
        with mock.patch.object(dist, "all_reduce", all_reduce):
            trainer.fit(data)
    early = len(trainer.layout._buckets._buckets) - 1
    assert log == ["first layer", *["sent"] * early, "first layer", "sent"]
    assert early >= 3


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("setting", [{"BUCKET_BYTES": 100}, {"ONE_HOP_BYTES": 2**22}])
def test_parameters_that_come_and_go_on_single_ranks(world_size, accumulate, setting):
    def loss(model, batch):
        x, y, index = batch
        if index % 7 == 5:
            return model.first(x).square().mean()
        return mse(lambda x: model.spare(model(x)) if index % 11 == 8 else model(x), (x, y))

    batches, window = [(*b, i) for i, b in enumerate(loader(72))], world_size * accumulate
    trainer = quiet(with_spare(), loss, accumulate=accumulate)
    with mock.patch.multiple(buckets, **setting):
        trainer.fit(split(batches))
    optimizer = adam(expected := with_spare())
    for start in range(0, len(batches), window):
        optimizer.zero_grad()
        torch.stack([loss(expected, b) for b in batches[start : start + window]]).mean().backward()
        optimizer.step()
    assert_same(trainer, expected)
    assert_ranks_agree(trainer)


@pytest.mark.ranks(3)
def test_a_resume_on_three_ranks_rounds_alike(tmp_path):
    whole, resumed, data = quiet(Net()), quiet(Net()), loader(54)
    with small_buckets:
        whole.fit(data, steps=3)
        whole.save(tmp_path)
        resumed.load(tmp_path)
        for trainer in (whole, resumed):
            trainer.fit(data)
    assert_same(resumed, whole, tolerance=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("signal", ["pre_backward", "post_step", "between_steps"])
def test_a_step_on_a_list_takes_one_message_and_still_stops_at_once(signal):
    trainer, data = quiet(Net(), device="cpu"), split(list(loader(72)))
    counts = record(trainer, "pre_step", lambda event: trainer.world.exchanges)
    if trainer.world.rank == 1:
        trainer.on(signal, lambda event: trainer.stop(), once=8)
    with mock.patch.object(buckets, "ONE_HOP_BYTES", 2**22):
        trainer.fit(data)
        # The first windows also check the weights.
        assert [count - counts[4] for count in counts[4:]] == [0, 1, 2, 3]
        trainer.fit(data)
    assert_same(trainer, plain_loop(Net(), loader(72), window=2))


@pytest.mark.ranks(2)
@each(["ddp", "ddp-torch", "oss"])
def test_a_listeners_edit_of_its_own_ranks_gradients_is_averaged_and_wakes_no_layer(backend):
    def shift(model, by):
        for parameter in (p for p in model.parameters() if p.grad is not None):
            parameter.grad.data.add_(by)

    trainer = under(backend, with_spare())
    trainer.on("post_backward", lambda event: shift(event.model, trainer.world.rank / 5))
    trainer.fit(loader(24))
    expected = plain_loop(with_spare(), loader(24), window=2, edit=lambda m: shift(m, 0.1))
    assert_same(trainer, expected)


@pytest.mark.ranks(2)
def test_freezing_and_thawing_leave_no_old_buckets_behind():
    def alive():
        gc.collect()
        return sum(type(each) is buckets.Buckets for each in gc.get_objects())

    trainer, before = quiet(Net()), alive()
    trainer.on("post_step", lambda event: event.model.head.requires_grad_(event.step % 2 == 1))
    trainer.fit(loader(36))
    assert alive() == before + 1


@pytest.mark.ranks(2)
def test_a_forward_pass_that_sets_a_weight_from_its_own_batch_is_refused():
    def loss(model, batch):
        model.head.bias.data.copy_(batch[1].mean(0))
        return mse(model, batch)

    with pytest.raises(ConfigError, match=r"head\.bias differs between the ranks"):
        quiet(Net(), loss).fit(loader())
