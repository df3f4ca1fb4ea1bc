from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from evtrain import split
from evtrain_plugins import ActivationCheckpointing, Compile, JSONLogger
from tests.helpers import Net, assert_same, loader, mse, quiet
from tests.sharding.backends import each_on_ranks, under

pytestmark = pytest.mark.cpu


def flops_per_step(logger):
    values = [row.values for row in logger.rows()]
    return [round(v["perf/flops_per_second"] / v["perf/steps_per_second"]) for v in values]


def by_torch(model, batch, loss=mse):
    with FlopCounterMode(display=False) as counter:
        loss(model, batch).backward()
    return counter.get_total_flops()


@each_on_ranks(["ddp", "fsdp", "zero3"], plain=True)
@pytest.mark.parametrize(
    "pack", [tuple, ActivationCheckpointing, partial(Compile, backend="aot_eager")]
)
def test_rows_have_torchs_count_for_this_rank_and_the_run_is_the_same(
    backend, pack, world_size, tmp_path
):
    logged = under(backend, packs=[pack(), logger := JSONLogger(tmp_path, every=1)])
    plain = under(backend, packs=[pack()])
    data = [(x[:size], y[:size]) for size in (3, 3, 1, 1) for x, y in loader(3)]
    for trainer in (logged, plain):
        trainer.fit(split(data))
    assert_same(logged, plain, tolerance=0)
    if logged.world.rank == 0:
        assert flops_per_step(logger) == [by_torch(Net(), batch) for batch in data[::world_size]]


def test_it_follows_freezing_and_leaves_the_optimizer_out(tmp_path):
    model = nn.Sequential(nn.Linear(5, 7, bias=False), nn.Linear(7, 3, bias=False))
    trainer = quiet(
        model,
        mse,
        torch.optim.Muon(model.parameters()),
        packs=[logger := JSONLogger(tmp_path, every=1)],
    )
    batch = next(iter(loader()))
    whole = by_torch(model, batch)
    trainer.on("post_step", lambda event: trainer.freeze("0"), once=1)
    trainer.fit([batch] * 3)
    assert flops_per_step(logger)[::2] == [whole, by_torch(model, batch)]


def test_attention_counts_on_a_cpu_too(tmp_path):
    def loss(model, x):
        return model(x).square().mean()

    model, x = nn.TransformerEncoderLayer(16, 2, 16, dropout=0), torch.randn(64, 1, 16)
    with sdpa_kernel(SDPBackend.MATH):
        expected = by_torch(model, x, loss)
    quiet(model, loss, packs=[logger := JSONLogger(tmp_path, every=1)]).fit([x])
    # The fused kernel works the scores out again in its backward pass.
    assert flops_per_step(logger) == [expected + 2 * 64 * 64 * 16]
