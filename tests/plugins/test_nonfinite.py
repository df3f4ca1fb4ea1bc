import math

import pytest

from evtrain import NonFiniteError, per_rank
from tests.helpers import assert_same, line_trainer, loader, quiet, rows, with_batch_norm


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_batch_on_one_rank_is_as_if_never_seen(world_size, poison):
    batches = list(loader(9))
    trainer, clean = quiet(with_batch_norm()), quiet(with_batch_norm())
    if trainer.world.rank == world_size - 1:
        batches[1][0][0, 0] = poison
    trainer.fit(per_rank(batches))
    clean.fit(per_rank(batches[::2]))
    assert_same(trainer, clean, tolerance=0)


def test_it_says_so_and_gives_up_after_ten_in_a_row(caplog):
    trainer = line_trainer()
    with pytest.raises(NonFiniteError, match="10 windows in a row"):
        trainer.fit([rows(math.nan)] * 9 + [rows(1)] + [rows(math.nan)] * 20)
    assert "Step 1 was dropped: its gradient norm is nan (1 of 10 in a row)" in caplog.text
    assert (len(caplog.records), trainer.model.w.item()) == (19, -1)
