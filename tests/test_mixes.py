"""Any set of packs, in any order, trains as its plain loop does, or is refused at once."""

import random

import pytest
import torch

import evtrain
from evtrain import ConfigError
from evtrain.testing import check_pack
from evtrain_plugins import (
    EMA,
    SAM,
    SWA,
    ActivationCheckpointing,
    AutoMicrobatch,
    Checkpoint,
    ClipNorm,
    ClipValue,
    CSVLogger,
    Precision,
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
