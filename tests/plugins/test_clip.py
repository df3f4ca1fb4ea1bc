import math

import pytest

from evtrain import ConfigError
from evtrain_plugins import ClipNorm, ClipValue
from tests.helpers import Net, assert_same, clip_norm, clip_value, loader, plain_loop, quiet


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("limit", "order"), [(0.3, 2), (100, 2), (2, 1), (0.05, math.inf), (0.05, None)]
)
def test_clipping_is_torchs(world_size, limit, order):
    trainer = quiet(Net(), packs=[ClipNorm(limit, order) if order else ClipValue(limit)])
    trainer.fit(loader())
    edit = clip_norm(limit, order) if order else clip_value(limit)
    assert_same(trainer, plain_loop(Net(), loader(), window=world_size, edit=edit))


@pytest.mark.parametrize("pack", [ClipNorm, ClipValue])
@pytest.mark.parametrize("limit", [0, -1.0, math.nan, "1", None])
def test_a_threshold_must_be_above_zero(pack, limit):
    with pytest.raises(ConfigError, match="above zero"):
        pack(limit)
