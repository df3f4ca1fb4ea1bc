"""Any set of packs, in any order, trains as its plain loop does, or is refused at once."""

import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import evtrain
from evtrain import ConfigError
from evtrain.testing import check_pack
from evtrain_plugins import (
    EMA,
    SAM,
    SWA,
    ActivationCheckpointing,
    AutoMicrobatch,
    Capture,
    Checkpoint,
    ClipNorm,
    ClipValue,
    Compile,
    CSVLogger,
    Float8,
    Precision,
    TensorParallel,
    TimeLimit,
)
from tests.helpers import (
    Net,
    assert_same,
    clip_norm,
    clip_value,
    loader,
    plain_loop,
    quiet,
    weights,
)
from tests.sharding.backends import BACKENDS, each, pack


def candidates(folder):
    return {
        "norm": ClipNorm(0.3),
        "value": ClipValue(0.02),
        "mixed": Precision("16-mixed", initial_scale=256),
        "true": Precision("32-true"),
        "ema": EMA(0.5),
        "swa": SWA(2),
        "recompute": ActivationCheckpointing(),
        "auto": AutoMicrobatch(),
        "checkpoint": Checkpoint(folder / "run", every=1),
        "log": CSVLogger(folder / "log", every=1),
        "limit": TimeLimit(3600),
        "trace": evtrain.Trace(),
    }


@pytest.mark.ranks(2)
@each(BACKENDS)
def test_random_mixes(backend, tmp_path):
    draw = random.Random(backend)
    for attempt in range(6):
        available = candidates(tmp_path / str(attempt))
        names = set(draw.sample(sorted(available), draw.randint(2, 7)))
        packs = [pack(backend), *(available[name] for name in sorted(names))]
        draw.shuffle(packs)
        without, accumulate = (
            draw.sample(["fused", "nonfinite"], draw.randint(0, 2)),
            draw.randint(1, 2),
        )
        if any(pair <= names for pair in ({"norm", "value"}, {"mixed", "true"}, {"ema", "swa"})):
            with pytest.raises(ConfigError, match="Keep one"):
                quiet(Net(), packs=packs)
            continue
        trainer = quiet(Net(), packs=packs, without=without, accumulate=accumulate)
        trainer.fit(loader(), loader(5), val_every=1)
        edit = clip_norm(0.3) if "norm" in names else clip_value(0.02) if "value" in names else None
        expected = plain_loop(Net(), loader(), window=2 * accumulate, edit=edit)
        assert_same(trainer, expected, 2e-4 if "mixed" in names else 1e-6)
        assert not torch.equal(weights(trainer)["head.bias"], weights(Net())["head.bias"])


def blocks_of_two():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(2))
    return nn.Sequential(nn.Linear(5, 16), nn.Sequential(*blocks), nn.Linear(16, 3))


def divided():
    return TensorParallel(2, {"1.*.0": "colwise", "1.*.2": "rowwise"})


def cosine(optimizer, steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 30))]
)
def test_a_run_may_change_its_layout_and_its_ways_at_each_resume(seed, tmp_path):
    torch.compiler.reset()  # or earlier tests count towards its limit of recompilations
    draw, data = random.Random(seed), list(loader(3 * 4 * 21))
    layouts = [
        list,
        lambda: "fsdp",
        lambda: pack("zero1"),
        lambda: pack("zero3"),
        divided,
        lambda: [divided(), "fsdp"],
    ]
    ways = [
        Capture,
        lambda: Compile(backend="aot_eager"),
        ActivationCheckpointing,
        EMA,
        evtrain.Trace,
    ]
    for last in (7, 14, 21):
        packs = [draw.choice(layouts)(), *(way() for way in draw.sample(ways, draw.randint(1, 4)))]
        packs += [ClipNorm(0.3), Checkpoint(tmp_path / "run"), CSVLogger(tmp_path / "run", every=4)]
        draw.shuffle(packs)
        trainer = quiet(blocks_of_two(), packs=packs, scheduler=cosine, window=4)
        trainer.on("post_step", lambda event: event.trainer.stop(), once=last)
        if draw.random() < 0.3:
            trainer.find_lr(evtrain.split(data), high=0.1, steps=5)
        history = trainer.fit(evtrain.split(data), evtrain.split(data[:9]), steps=21, val_every=3)
    expected = plain_loop(
        blocks_of_two(), data, window=4, edit=clip_norm(0.3), schedule=lambda o: cosine(o, 21)
    )
    trainer.export(tmp_path / "model.safetensors", trained=True)
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
    assert (len(history["loss"]), len(history["val/loss"])) == (21, 7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=pytest.mark.soak)])
def test_float8_beside_tensor_parallelism(recipe):
    pytest.importorskip("torchao")

    def run(*packs):
        trainer = quiet(blocks_of_two(), packs=["bf16-mixed", *packs], window=2)
        return torch.tensor(trainer.fit(loader(24))["loss"])

    both, plain = run(Float8("1", recipe), divided()), run(divided())
    assert not torch.equal(both, plain)
    torch.testing.assert_close(both, run(Float8("1", recipe)), atol=0, rtol=0.02)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "factory",
    [EMA, SAM, AutoMicrobatch, "swa", "scaled"],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.cpu
def test_our_packs_pass_the_check_for_pack_authors(factory):
    named = {"swa": lambda: SWA(3), "scaled": lambda: Precision("16-mixed", growth_interval=3)}
    check_pack(named.get(factory, factory), ranks=1)
