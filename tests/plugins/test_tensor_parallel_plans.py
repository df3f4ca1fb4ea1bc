"""A plan that cannot give the plain loop's result is refused before any update."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import evtrain
from evtrain import ConfigError
from evtrain_plugins import TensorParallel
from evtrain_plugins.tensor_parallel.plans import resolve
from tests.helpers import assert_same, plain_loop, quiet
from tests.sharding.backends import each, pack
from tests.sharding.divided import GPT, PLAN, Block, build, divided, next_token, texts


@pytest.mark.parametrize(
    ("plan", "size", "words"),
    [
        (None, 2, "GPT has no tensor-parallel plan"),
        ({"blocks.*.upp": "colwise"}, 2, r"Did you mean 'blocks.\*.up'\? It matches nothing"),
        ({"blocks.*.norm": "colwise"}, 2, "blocks.0.norm is a LayerNorm"),
        ({"positions": "colwise"}, 2, "the bare parameter positions"),
        ({"head": "colwise_gather_output"}, 2, "tokens and head share a parameter"),
        ({"blocks.*.up": "colwise"}, 4, "22 features, which do not divide among 4"),
        (PLAN, 8, "blocks.0.q has 4 heads, which do not divide among 8"),
    ],
)
def test_a_plan_that_does_not_fit_the_model(plan, size, words):
    with pytest.raises(ConfigError, match=words):
        resolve(GPT(), plan, size)


def test_styles_and_heads_of_a_transformers_model():
    with pytest.raises(ConfigError, match="Did you mean 'colwise'"):
        TensorParallel(2, {"up": "columnwise"})
    model = build("llama")
    with pytest.raises(ConfigError, match="k_proj has 2 heads"):
        resolve(model, None, 4)
    model.tp_plan["model.norm"] = "packed_rowwise"
    with pytest.raises(ConfigError, match=r"Unknown style 'packed_rowwise'.*model\.norm"):
        resolve(model, None, 2)


def test_one_rank_trains_the_whole_model():
    with pytest.raises(ConfigError, match="do not divide into groups of 2"):
        divided(GPT())
    trainer = quiet(GPT(), next_token, packs=[TensorParallel(1, PLAN)])
    trainer.fit(texts())
    assert_same(trainer, plain_loop(GPT(), texts(), loss=next_token))


@pytest.mark.ranks(2)
def test_torchs_own_styles():
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    trainer = divided(
        GPT(), plan=plan | {"blocks.0.q": ColwiseParallel(output_layouts=Replicate())}
    )
    trainer.fit(texts(4))
    assert_same(trainer, plain_loop(GPT(), texts(4), loss=next_token))
    assert [isinstance(block.q.weight, DTensor) for block in trainer.model.blocks] == [True, False]


class CountsHeads(Block):
    def heads_of(self, x):
        return x.unflatten(-1, (4, -1)).transpose(1, 2)


class FixesShapes(Block):
    def heads_of(self, x):
        return x.unflatten(-1, (4, 4)).transpose(1, 2)


class ScalesHeads(Block):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scale = nn.Parameter(torch.ones(4))

    def heads_of(self, x):
        return super().heads_of(x) * self.scale


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("block", "words"),
    [
        (CountsHeads, "blocks.0 computes something else on one rank's features"),
        (FixesShapes, "blocks.0 computes something else on one rank's features"),
        (ScalesHeads, r"scale is not divided, yet the ranks .* got different gradients"),
    ],
)
def test_code_that_needs_all_heads(block, words):
    trainer = divided(GPT(block=block))
    for _ in range(2):
        with pytest.raises(ConfigError, match=words):
            trainer.fit(texts())
    assert_same(trainer, GPT(block=block), tolerance=0)


@pytest.mark.ranks(2)
def test_data_that_is_divided_by_the_worlds_rank():
    own = list(texts(12))[evtrain.world().rank :: 2]
    with pytest.raises(ConfigError, match="were given different batches"):
        divided(GPT()).fit(evtrain.per_rank(own))


@pytest.mark.ranks(2)
@each(["zero0", "zero3", "oss", "sddp", "fairscale-fsdp"])
def test_backends_that_cannot_hold_a_divided_model(backend):
    with pytest.raises(ConfigError, match="cannot run beside a pack that divides the model"):
        divided(GPT(), packs=[pack(backend)]).fit(texts())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("more", "words"),
    [({}, "no row-wise layer"), ({"0": "colwise", "1": "rowwise"}, "The model computes something")],
)
def test_an_output_that_stays_divided(more, words):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    trainer = divided(model, plan={"2": "colwise", **more}, loss=lambda m, x: m(x).square().mean())
    with pytest.raises(ConfigError, match=words):
        trainer.fit([torch.ones(2, 4)])


@pytest.mark.soak
@pytest.mark.ranks(2)
def test_a_users_plan_for_a_transformers_model():
    plan = {"model.layers.*.self_attn.[qkv]_proj": "colwise", "model.*.*.*.o_proj": "rowwise"}
    trainer = divided(build("llama"), plan=plan)
    trainer.fit(texts(4))
    assert_same(trainer, plain_loop(build("llama"), texts(4), loss=next_token))
