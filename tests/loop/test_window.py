import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import evtrain
from evtrain import ConfigError, per_rank, split
from tests.helpers import (
    assert_ranks_agree,
    line_loss,
    line_trainer,
    loader,
    mse,
    quiet,
    record,
    rows,
    with_batch_norm,
)


@pytest.mark.ranks(1, 2)
def test_one_token_does_not_weigh_as_much_as_nine(world_size):
    trainer = line_trainer(accumulate=2 // world_size)
    trainer.fit(split([rows(10), rows(*[0] * 9)]))
    assert trainer.model.w.item() == pytest.approx(-1)


@pytest.mark.ranks(1, 2)
def test_a_short_last_window_is_a_whole_update(world_size):
    trainer = line_trainer(accumulate=2 // world_size)
    trainer.fit(split([rows(1)] * 5))
    assert (trainer.model.w.item(), trainer.state.step, trainer.state.epoch) == (-3, 3, 1)


def check_window_arithmetic(streams, accumulate):
    """Each rank's stream is a list of batches, and each batch a list of gradients."""
    trainer = line_trainer(accumulate=accumulate)
    own = streams[trainer.world.rank]
    trainer.fit(per_rank(torch.tensor(batch, dtype=torch.float32).reshape(-1, 1) for batch in own))
    windows = [
        [
            item
            for stream in streams
            for batch in stream[start : start + accumulate]
            for item in batch
        ]
        for start in range(0, max(map(len, streams)), accumulate)
    ]
    moves = [sum(items) / len(items) for items in windows if items]
    assert trainer.model.w.item() == pytest.approx(-sum(moves), abs=1e-5)
    assert (trainer.state.step, trainer.state.updates) == (len(windows), len(moves))


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(-3, 3), max_size=5), min_size=1, max_size=9), st.integers(1, 4)
)
def test_any_batches_add_up_to_their_windows_means(stream, accumulate):
    check_window_arithmetic([stream], accumulate)


@pytest.mark.ranks(2, 3)
def test_any_uneven_ranks_add_up_to_their_windows_means(world_size):
    draw = random.Random(0)
    for _ in range(25):
        streams = [
            [draw.choices(range(-3, 4), k=draw.randrange(4)) for _ in range(draw.randrange(7))]
            for _ in range(world_size)
        ]
        if any(streams):
            check_window_arithmetic(streams, draw.randint(1, 3))


@pytest.mark.ranks(1, 2)
def test_a_window_of_weight_zero_is_skipped_with_that_reason():
    trainer = line_trainer(weight=lambda batch: batch.sum())
    reasons = record(trainer, "on_skip", lambda event: event.reason)
    trainer.fit(per_rank([rows(0), rows(2)]))
    assert reasons == ["the window's total weight is zero"]
    assert trainer.model.w.item() == -2


@pytest.mark.ranks(2)
def test_streams_of_five_and_three_batches_count_all_eight():
    def loss(model, batch):
        trainer.log("value", batch["x"].mean())
        return line_loss(model, batch.pop("x"))

    trainer = line_trainer(loss=loss)
    values = [[1, 2, 3], [3, 4, 5, 6, 7]][trainer.world.rank]
    seen = [
        record(trainer, signal) for signal in ("pre_backward", "post_backward", "on_eval_batch")
    ]
    seen.append(wrapped := [])
    trainer.wrap("backward", lambda event, proceed: wrapped.append(proceed()))
    logged = record(
        trainer,
        "on_metrics",
        lambda event: event.metrics["value"],
        when=lambda e: "value" in e.metrics,
    )
    trainer.fit(per_rank([{"x": rows(value)} for value in values]))
    metrics = trainer.evaluate(per_rank([{"x": rows(value)} for value in values]))
    assert trainer.model.w.item() == -(2 + 3 + 4 + 6 + 7)
    assert logged == [2, 3, 4, 6, 7]
    assert metrics["value"] == 31 / 8
    assert [len(calls) for calls in seen] == [len(values)] * 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("busy_rank", [0, 1])
def test_fillers_touch_no_buffer_and_no_random_state(busy_rank):
    model = with_batch_norm().append(torch.nn.Dropout(0.5))
    trainer = quiet(model, accumulate=2)
    batches = list(loader(9))
    before = torch.get_rng_state()
    trainer.fit(per_rank(batches if evtrain.world().rank == busy_rank else []))
    assert trainer.world.rank == busy_rank or torch.equal(torch.get_rng_state(), before)
    assert model[1].num_batches_tracked == 3
    assert_ranks_agree(trainer)


@pytest.mark.ranks(2)
def test_a_rank_with_a_short_window_keeps_its_own_statistics_clean():
    model = with_batch_norm()
    trainer = quiet(model, mse, accumulate=3)
    trainer.train_step(list(loader(9))[: 1 + 2 * trainer.world.rank])
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), None, torch.ones(2)])
def test_a_senseless_weight_is_refused(weight):
    with pytest.raises(ConfigError, match=r"weight\(batch\) gave"):
        line_trainer(weight=lambda batch: weight).fit([rows(1)])


@pytest.mark.ranks(2)
def test_a_gather_in_the_loss_gets_no_rows_from_a_filler():
    def loss(model, batch):
        gathered = torch.cat(trainer.world.all_gather(batch * model.w, differentiable=True))
        trainer.log("rows", len(gathered))
        return gathered.mean()

    trainer = line_trainer(loss=loss)
    counts = record(trainer, "on_metrics", lambda event: event.metrics["rows"])
    trainer.fit(split([rows(1, 1), rows(3, 3), rows(5, 5)]))
    assert (counts, trainer.model.w.item()) == ([4, 2], -7)
