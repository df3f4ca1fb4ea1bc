"""Every tensor of the model agrees across ranks, and a filler moves no statistics."""

from unittest import mock

import pytest
import torch
from torch import nn

import evtrain
from evtrain import per_rank
from tests.helpers import Net, assert_same, loader, mse, plain_loop, quiet, sgd, with_batch_norm
from tests.sharding.backends import each, under

pytestmark = pytest.mark.cpu


def own_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(evtrain.world().rank + 1))


def assert_everywhere(tensor, expected=None):
    for theirs in (ranks := evtrain.world().all_gather(tensor)):
        assert torch.equal(theirs, ranks[0] if expected is None else expected)


@pytest.mark.ranks(2)
@each(["ddp", "ddp-torch", "fsdp", "zero2"])
def test_buffers_agree_whenever_they_joined(backend):
    def loss(model, batch):
        assert_everywhere(model.projection, first)
        if trainer.state.step > 1:
            for name in ("late", "late_and_kept", "total"):
                assert_everywhere(getattr(model, name))
        model.total += batch[0].sum()
        return mse(model, batch)

    def register(event):
        model.register_buffer("late", own_noise(2), persistent=False)
        model.register_buffer("late_and_kept", own_noise(2))

    model = Net()
    model.register_buffer("projection", own_noise(3), persistent=False)
    model.register_buffer("total", torch.zeros(()), persistent=False)
    first = evtrain.world().broadcast(own_noise(3))
    trainer = under(backend, model, loss)
    trainer.on("post_step", register, once=2)
    trainer.fit(loader(24))
    assert_everywhere(model.total)


@pytest.mark.ranks(2)
@each(["ddp", "ddp-torch"])
def test_each_rank_keeps_its_own_caches(backend):
    def loss(model, batch):
        length = 2 + evtrain.world().rank
        if model.length != length:
            model.length, model.table = length, torch.full((2,), float(length))
            model.first.positions = torch.arange(length)
        assert len(model.first.positions) == model.table[0] == length
        return mse(model, batch)

    model = Net()
    model.length = 0
    model.register_buffer("table", torch.zeros(2), persistent=False)
    model.first.register_buffer("positions", torch.zeros(evtrain.world().rank), persistent=False)
    trainer = under(backend, model, loss)
    trainer.fit(loader(), loader(6))
    assert_same(trainer, plain_loop(Net(), loader(), window=2))


@pytest.mark.ranks(2)
def test_constants_cost_no_message_after_the_first_step():
    counts = []
    for model in (Net(), Net()):
        if counts:
            model.register_buffer("frequencies", torch.ones(2), persistent=False)
        trainer = quiet(model)
        trainer.train_step(list(loader(3)))
        before = trainer.world.exchanges
        with mock.patch("torch.distributed.broadcast", side_effect=AssertionError):
            trainer.train_step(list(loader(3)))
        counts.append(trainer.world.exchanges - before)
    assert counts[0] == counts[1]


@pytest.mark.ranks(2)
def test_a_parameter_that_joins_later_is_rank_zeros():
    trainer = quiet(model := Net(), lambda m, b: mse(m, b) + getattr(m, "late", b[0]).mean() ** 2)
    trainer.fit(loader(6))
    model.late = nn.Parameter(own_noise(3))
    trainer.optimizers[0].add_param_group({"params": [model.late]})
    trainer.fit(loader(6))
    assert_everywhere(model.late.detach())


def test_a_late_buffer_is_put_back_after_a_veto():
    def loss(model, batch):
        if not hasattr(model, "calls"):
            model.register_buffer("calls", torch.zeros(()))
        model.calls += 1
        return mse(model, batch)

    trainer = quiet(Net(), loss)
    trainer.veto("pre_optimizer_step", lambda event: True, once=2)
    trainer.fit(loader(9))
    assert trainer.model.calls == 2


def gather_statistics(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    counts = counts[:, None]
    mean = (means * counts).sum(0) / (total := counts.sum())
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def reduce_gradients(dy, x, mean, invstd, *rest):
    return dy.sum(0), (moment := (dy * (x - mean)).sum(0)), moment * invstd, dy.sum(0)


def input_gradient(dy, x, mean, invstd, weight, total, moment, counts):
    return (dy - (total + (x - mean) * invstd**2 * moment) / counts.sum()) * invstd * weight


# torch has these kernels only for accelerators. The layer and its collectives are its own.
CPU_KERNELS = {
    "batch_norm_stats": lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt()),
    "batch_norm_gather_stats_with_counts": gather_statistics,
    "batch_norm_elemt": lambda x, w, b, mean, invstd, eps: (x - mean) * invstd * w + b,
    "batch_norm_backward_reduce": reduce_gradients,
    "batch_norm_backward_elemt": input_gradient,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("idle_rank", [0, 1])
def test_sync_batch_norm_does_not_count_a_filler(idle_rank):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(with_batch_norm())
    trainer = quiet(model, mse, sgd(model), accumulate=2, device="cpu")
    a, b, c = loader(12, 4)
    with (
        mock.patch.multiple(torch, **CPU_KERNELS),
        mock.patch.object(torch._C, "_get_privateuse1_backend_name", return_value="cpu"),
    ):
        trainer.fit(per_rank([a] if trainer.world.rank == idle_rank else [b, c]))

    optimizer = sgd(expected := with_batch_norm())
    both = [torch.cat(parts) for parts in zip(a, b, strict=True)]
    ((2 * mse(expected, both) + mse(expected, c)) / 3).backward()
    optimizer.step()
    assert_same(trainer, expected)
