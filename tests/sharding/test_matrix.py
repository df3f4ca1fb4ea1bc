"""Backend by precision by clipping by accumulation, against one process and one large batch."""

import functools
import itertools
import math
import re

import pytest
import torch

import evtrain
from evtrain import ConfigError
from evtrain_plugins import ClipNorm, ClipValue, Precision
from tests.helpers import (
    ROOT,
    Net,
    adam,
    assert_ranks_agree,
    assert_same,
    clip_norm,
    clip_value,
    decay,
    line_trainer,
    mse,
    plain_loop,
    quiet,
    shuffled,
)
from tests.sharding.backends import BACKENDS, WITH_VARIANTS, each, each_on_ranks, pack

pytestmark = pytest.mark.isolated
# Beside the fp32 loop. A 16-bit weight near 0.5 is itself rounded by up to 2e-3, or 2e-4 in fp16,
# at each of four updates. The least that a skipped clip or a wrong scale moves a weight is 3e-2.
TOLERANCES = {
    "32-true": 1e-6,
    "16-mixed": 2e-4,
    "bf16-mixed": 2e-3,
    "16-true": 1e-3,
    "bf16-true": 8e-3,
}
CLIPPING = {
    "none": (list, None),
    "norm": (lambda: [ClipNorm(0.3)], clip_norm(0.3)),
    "value": (lambda: [ClipValue(0.02)], clip_value(0.02)),
}


@functools.cache
def support_table():
    """What docs/sharding.md promises, by backend and precision."""
    rows = re.findall(r"^\| `([\w-]+)` \|(.*)\|$", (ROOT / "docs/sharding.md").read_text(), re.M)
    modes = ["32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"]
    table = {name: [cell.strip() for cell in cells.split("|")][-5:] for name, cells in rows}
    return {name: dict(zip(modes, table[name], strict=True)) for name in BACKENDS}


@functools.cache
def expected(clipping, window):
    data, edit = shuffled(window * 6 + 1, 2), CLIPPING[clipping][1]
    return plain_loop(Net(), data, window=window, schedule=decay, edit=edit)


def check_cell(backend, precision, clipping, accumulate):
    model, window = Net(), accumulate * evtrain.world().size
    optimizer = adam(model)
    packs = [*CLIPPING[clipping][0](), pack(backend), Precision(precision, initial_scale=1024)]
    build = functools.partial(
        quiet, model, mse, optimizer, scheduler=decay(optimizer), accumulate=accumulate, packs=packs
    )
    promise = support_table().get(backend, {}).get(precision, "yes")
    has_fp16 = evtrain.world().device.type == "cuda" or torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if promise == "with fp16 hardware" and not has_fp16:
        with pytest.raises(ConfigError, match=r"cannot hold parameters in torch\.float16"):
            build()
        return
    assert promise in ("yes", "with fp16 hardware")
    trainer = build()
    # Three whole windows, then one sample that leaves every other rank with nothing.
    trainer.fit(shuffled(window * 6 + 1, 2))
    actual = {name: value.float() for name, value in trainer.full_state_dict().items()}
    assert_same(actual, expected(clipping, window), TOLERANCES[precision])
    assert trainer.state.updates == 4
    assert_ranks_agree(trainer)


def cells():
    """The quick ones have each precision, each kind of clipping and each window."""
    for cell in itertools.product(TOLERANCES, CLIPPING, [1, 2]):
        is_quick = cell[1:] == ("norm", 2) or cell in [
            ("16-mixed", "value", 1),
            ("32-true", "none", 1),
        ]
        yield pytest.param(*cell, marks=[] if is_quick else [pytest.mark.soak])


@each_on_ranks(BACKENDS)
@pytest.mark.parametrize(("precision", "clipping", "accumulate"), list(cells()))
def test_every_cell_is_right_or_refused(backend, precision, clipping, accumulate):
    check_cell(backend, precision, clipping, accumulate)


@pytest.mark.parametrize("world_size", [1, 3, pytest.param(4, marks=pytest.mark.soak)])
@each(BACKENDS)
def test_other_world_sizes(backend):
    check_cell(backend, "32-true", "norm", 2)


@each_on_ranks(sorted(set(WITH_VARIANTS) - set(BACKENDS)))
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
@pytest.mark.parametrize(("clipping", "accumulate"), [("norm", 2), ("value", 1)])
def test_variants(backend, precision, clipping, accumulate):
    check_cell(backend, precision, clipping, accumulate)


def test_the_tolerances_would_notice_a_skipped_clip():
    for clipping in ("norm", "value"):
        with pytest.raises(AssertionError):
            assert_same(expected(clipping, 2), expected("none", 2), 3e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("last", [3.0, math.inf, math.nan])
def test_a_sharded_norm_is_the_same_on_all_ranks_and_keeps_nan(order, last):
    trainer = line_trainer(4, packs=["fsdp"])
    gradient = torch.tensor([1.0, -4.0, 2.0, last], device=trainer.device)
    trainer.layout.write_gradient("w", gradient)
    for norm in trainer.world.all_gather(trainer.layout.norm(order)):
        torch.testing.assert_close(norm, gradient.norm(order), equal_nan=True)
