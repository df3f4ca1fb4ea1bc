"""A pack can divide the model among ranks, with no word of it in the loop."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from evtrain import ConfigError, Pack, replace, split, wrap
from evtrain.concerns import ModelParallel, Sharding
from evtrain.sharding import Box, Region, Shard, ShardedLayout
from evtrain_plugins import EMA, ActivationCheckpointing, ClipNorm, Compile, Precision
from tests.conftest import on_ranks
from tests.helpers import (
    Net,
    assert_ranks_agree,
    assert_same,
    clip_norm,
    dataset,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    shuffled,
    with_batch_norm,
)

pytestmark = pytest.mark.cpu


class Pairs(Pack):
    def declarations(self):
        return [ModelParallel(2)]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("stream", [False, True])
def test_ranks_that_share_a_model_count_as_one(world_size, stream):
    def data():
        return split(list(shuffled(21))) if stream else shuffled(21)

    trainer = quiet(Net(), packs=[Pairs(), ClipNorm(0.3)])
    batches = record(trainer, "pre_backward", lambda event: event.batch[0].tolist())
    trainer.fit(data())
    expected = plain_loop(Net(), data(), window=world_size // 2, edit=clip_norm(0.3))
    assert_same(trainer, expected)
    assert (trainer.state.items, trainer.state.micro_steps) == (21, 7)
    everyones = trainer.world.all_gather(batches)
    assert everyones[0::2] == everyones[1::2]
    x, y = dataset(13)[:]
    assert trainer.evaluate(loader(13))["loss"] == pytest.approx(mse(expected, (x, y)).item())
    torch.testing.assert_close(torch.cat(trainer.predict(loader(13))), expected(x))


@pytest.mark.ranks(4)
def test_buffers_and_a_resume_follow_the_data_parallel_group(tmp_path):
    def build():
        return quiet(with_batch_norm(), packs=[Pairs()])

    whole, first, resumed = build(), build(), build()
    whole.fit(shuffled(21), epochs=2)
    first.fit(shuffled(21), steps=2)
    first.save(tmp_path)
    resumed.load(tmp_path)
    resumed.fit(shuffled(21), epochs=2)
    assert_same(resumed, whole, tolerance=0)
    assert_ranks_agree(resumed)


@pytest.mark.ranks(3)
def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(ConfigError, match="3 ranks do not divide into groups of 2"):
        quiet(Net(), packs=[Pairs()])


class Columns(ShardedLayout):
    """Each rank has every other column of a linear layer, and so several boxes."""

    def __init__(self, trainer):
        super().__init__(trainer)
        self.columns = list(range(self.mesh.model_rank, 5, 2))
        self.model.weight.data = self.model.weight.data[:, self.columns]
        region = Region((3, 5), tuple(Box((0, column), (3, 1)) for column in self.columns))
        # A piece holds one box after another, so it is stored with the columns first.
        self.model.weight.data = self.model.weight.data.T.contiguous()
        weight = self.model.weight
        self.bind({"weight": Shard(torch.Size([3, 5]), region, weight.detach(), weight)})

    def call(self, fn, batch):
        def forward(x):
            own = x[:, self.columns] @ self.model.weight
            total = own.detach().clone()
            dist.all_reduce(total, group=self.mesh.model_group(self.device))
            return total + (own - own.detach())

        return fn(forward, batch)


class ByColumns(Pack):
    def declarations(self):
        return [ModelParallel(2), Sharding("columns")]

    @replace("prepare")
    def shard(self, event):
        return Columns(event.trainer)


def linear():
    torch.manual_seed(0)
    return nn.Linear(5, 3, bias=False)


def go_on(folder, steps, packs=list, batch_size=6):
    def build(packs):
        return quiet(linear(), mse, packs=[*packs, ClipNorm(0.3), ema := EMA(0.5)]), ema

    (trainer, ema), (straight, expected) = build(packs()), build(packs())
    if folder.exists():
        trainer.load(folder)
    for each in (trainer, straight):
        each.fit(loader(48, batch_size), steps=steps)
    trainer.save(folder)
    batches = list(loader(48, 6))[:steps]
    assert_same(trainer, plain_loop(linear(), batches, edit=clip_norm(0.3)))
    assert_same(ema.full_state_dict(), expected.full_state_dict())


def by_columns():
    return [ByColumns()]


def by_rows():
    return ["fsdp"]


def test_a_run_hops_between_columns_rows_and_whole_tensors(tmp_path):
    on_ranks(2, go_on, folder=tmp_path / "run", steps=2, packs=by_columns)
    on_ranks(2, go_on, folder=tmp_path / "run", steps=4, packs=by_rows, batch_size=3)
    on_ranks(2, go_on, folder=tmp_path / "run", steps=6, packs=by_columns)
    go_on(tmp_path / "run", 8)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_a_box_cuts_and_pastes_what_slices_would(shape, data):
    offsets = [data.draw(st.integers(0, length)) for length in shape]
    sizes = [data.draw(st.integers(0, n - o)) for n, o in zip(shape, offsets, strict=True)]
    slices = tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))
    whole = torch.arange(math.prod(shape)).view(shape)
    region = Region(tuple(shape), (Box(tuple(offsets), tuple(sizes)),))
    entries = region.cut(whole).tolist()
    assert entries == whole[slices].flatten().tolist()
    assert region.span == (range(entries[0], entries[-1] + 1) if entries else range(0))
    pasted, expected = torch.zeros_like(whole), torch.zeros_like(whole)
    region.paste(region.cut(whole), pasted)
    expected[slices] = whole[slices]
    assert torch.equal(pasted, expected)


def test_the_model_is_prepared_in_one_order_whatever_that_of_the_packs():
    def look(stage):
        def note(event, proceed):
            block = event.model.blocks[0]
            is_compiled = block._compiled_call_impl is not None
            seen.append((stage, block.inner.weight.dtype, "forward" in vars(block), is_compiled))
            return proceed()

        return wrap(stage)(note)

    seen, stages = [], ["convert", "parallelize", "recompute", "compile", "prepare"]
    packs = [Compile(type(Net().blocks[0])), ActivationCheckpointing(), Precision("bf16-true")]
    assert quiet(Net(), packs=[*map(look, reversed(stages)), *packs]).layout
    assert seen == [
        ("convert", torch.float32, False, False),
        ("parallelize", torch.bfloat16, False, False),
        ("recompute", torch.bfloat16, False, False),
        ("compile", torch.bfloat16, True, False),
        ("prepare", torch.bfloat16, True, True),
    ]
