import itertools
import os
import signal

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset

from evtrain import ConfigError, Terminated, on_metric, per_epoch, per_rank, split
from tests.helpers import (
    Line,
    Net,
    assert_ranks_agree,
    assert_same,
    line_loss,
    line_trainer,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    rows,
    shuffled,
    with_batch_norm,
)


class Stream(IterableDataset):
    """No length."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (rows(value + 1) for value in range(self.count))


@pytest.mark.ranks(1, 2)
def test_limits_are_totals_and_a_later_fit_goes_on_mid_epoch(world_size):
    trainer, data = quiet(Net()), shuffled()
    epochs = record(trainer, "on_epoch_start", lambda event: event.epoch)
    for limits in ({"steps": 3}, {"steps": 5}, {"epochs": 2}, {}):
        trainer.fit(data, **limits)
    assert_same(trainer, plain_loop(Net(), shuffled(), window=world_size, epochs=3))
    assert epochs == [0, 1, 2]


def test_the_first_limit_wins_and_one_already_met_is_said_aloud(caplog):
    trainer = line_trainer()
    trainer.fit([rows(1)] * 3, epochs=2, steps=100)
    assert not caplog.text
    trainer.fit([rows(1)] * 3, epochs=2)
    assert trainer.state.step == 6
    assert "fit(epochs=2) has nothing to do" in caplog.text


def test_a_limit_at_the_end_of_an_epoch_finishes_that_epoch():
    trainer = line_trainer()
    trainer.fit([rows(1)] * 3, steps=6)
    assert trainer.state.epoch == 2


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("count", [4, 5])
def test_data_without_a_length(world_size, count):
    trainer = line_trainer(accumulate=2 // world_size)
    trainer.fit(split(DataLoader(Stream(count), batch_size=None)), epochs=2)
    assert trainer.model.w.item() == -2 * (1.5 + 3.5 + (5 if count == 5 else 0))


def test_a_length_that_is_too_small_loses_nothing():
    class Modest(Stream):
        def __len__(self):
            return 2

    trainer = line_trainer()
    trainer.fit(Modest(4))
    assert trainer.model.w.item() == -10


@pytest.mark.ranks(1, 2)
def test_endless_data_is_read_no_further_than_needed(world_size):
    numbers = itertools.count(1)
    data = map(rows, numbers)
    trainer = line_trainer(accumulate=2 // world_size)
    trainer.fit(split(data), steps=2)
    trainer.fit(split(data), steps=3)
    assert trainer.model.w.item() == -(1.5 + 3.5 + 5.5)
    assert next(numbers) <= 7


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"epochs": 2}, [3, 6]), ({"epochs": 2, "val_every": 2}, [2, 4, 6]), ({"steps": 5}, [3, 5])],
)
def test_when_validation_runs(options, expected):
    trainer = line_trainer()
    steps = record(trainer, "on_eval_end")
    trainer.fit([rows(1)] * 3, [rows(1)], **options)
    assert steps == expected


def test_validating_at_the_end_of_a_short_fit_does_not_change_a_longer_run():
    def run(*limits):
        trainer, data = quiet(nn.Sequential(Net(), nn.Dropout())), loader()
        for steps in limits:
            trainer.fit(data, loader(), steps=steps)
        return trainer

    assert_same(run(2, 5), run(5), tolerance=0)


def scheduled(make, loss=line_loss, **options):
    model = Line()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    trainer = quiet(model, loss, optimizer, scheduler=make(optimizer), **options)
    return trainer, record(trainer, "pre_step", lambda event: optimizer.param_groups[0]["lr"])


@pytest.mark.ranks(1, 2)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cadence", "expected"), [("update", [1, 0.5, 0.25, 0.125]), ("epoch", [1, 1, 0.5, 0.5])]
)
def test_the_schedule_is_the_same_on_any_number_of_ranks(world_size, cadence, expected):
    mark = per_epoch if cadence == "epoch" else lambda scheduler: scheduler
    trainer, rates = scheduled(lambda o: mark(ExponentialLR(o, 0.5)), accumulate=2 // world_size)
    trainer.fit(split([rows(1)] * 4), epochs=2)
    assert rates == expected


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("metric", "expected"), [(None, [1, 1, 0.1]), ("val/gain", [1, 1, 1])])
def test_a_plateau_scheduler_steps_on_a_validation_metric(metric, expected):
    def make(optimizer):
        scheduler = ReduceLROnPlateau(optimizer, patience=0)
        return on_metric(scheduler, metric) if metric else scheduler

    trainer, rates = scheduled(make, lambda m, b: {"loss": line_loss(m, b), "gain": m.w.sum()})
    trainer.fit(per_rank([rows(1)]), per_rank([rows(-1)]), epochs=3)
    assert rates == expected


def test_a_plateau_scheduler_needs_its_metric():
    with pytest.raises(ConfigError, match="Pass validation data"):
        scheduled(ReduceLROnPlateau)[0].fit([rows(1)])
    trainer, _ = scheduled(lambda optimizer: on_metric(ReduceLROnPlateau(optimizer), "val/los"))
    with pytest.raises(ConfigError, match="Did you mean 'val/loss'"):
        trainer.fit([rows(1)], [rows(1)])


@pytest.mark.ranks(1, 2)
def test_frozen_batch_norm_never_moves():
    model = with_batch_norm()
    model[1].eval()
    quiet(model).fit(loader(), loader(), epochs=2)
    assert (model.training, model[1].training) == (True, False)
    assert not model[1].running_mean.any()


def test_a_model_wholly_in_eval_mode_is_trained_in_training_mode():
    model = with_batch_norm().eval()
    quiet(model).fit(loader(6))
    assert model[1].num_batches_tracked == 2


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("at", "step"), [("pre_step", 1), ("post_step", 1), ("on_epoch_end", 4)])
def test_one_rank_stops_all_and_no_batch_is_lost(world_size, at, step):
    trainer, data = quiet(Net(), accumulate=2 // world_size), shuffled()
    starts = record(trainer, "on_epoch_start")
    if trainer.world.rank == world_size - 1:
        trainer.on(at, lambda event: trainer.stop(), once=True)
    trainer.fit(data, epochs=2)
    assert (trainer.state.step, starts) == (step, [0])
    trainer.fit(data, epochs=2)
    assert_same(trainer, plain_loop(Net(), shuffled(), window=2, epochs=2))


@pytest.mark.ranks(1, 2)
def test_sigterm_on_one_rank_ends_all_after_the_window(world_size):
    trainer = quiet(Net())
    ends = record(trainer, "on_fit_end")
    if trainer.world.rank == world_size - 1:
        trainer.on("pre_backward", lambda event: os.kill(os.getpid(), signal.SIGTERM), once=2)
    with pytest.raises(Terminated) as caught:
        trainer.fit(loader())
    assert (caught.value.code, ends, trainer.state.updates) == (143, [2], 2)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_ranks_agree(trainer)


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "at",
    [
        "pre_step",
        "post_backward",
        "post_optimizer_step",
        "post_step",
        "on_eval_batch",
        "on_epoch_end",
    ],
)
def test_after_ctrl_c_another_fit_gives_the_uninterrupted_result(at):
    def run(interrupted):
        trainer, data = quiet(with_batch_norm(), accumulate=2), shuffled(24)
        starts, plan = record(trainer, "on_epoch_start"), trainer.explain()
        if interrupted:
            with trainer.on(at, press_ctrl_c, once=2), pytest.raises(KeyboardInterrupt):
                trainer.fit(data, loader(), epochs=3)
        trainer.fit(data, loader(), epochs=3)
        assert (starts, trainer.explain()) == ([0, 4, 8], plan)
        return trainer

    assert_same(run(True), run(False), tolerance=0)


def test_ctrl_c_waits_for_a_half_applied_update():
    trainer, data = line_trainer(), [rows(1)] * 3
    with (
        trainer.wrap("optimizer_step", lambda event, proceed: press_ctrl_c(proceed())),
        pytest.raises(KeyboardInterrupt),
    ):
        trainer.fit(data)
    trainer.fit(data)
    assert (trainer.model.w.item(), trainer.state.updates) == (-3, 3)


@pytest.mark.parametrize("indexable", [True, False])
def test_ctrl_c_inside_the_data_loses_no_batch(indexable):
    presses, seen = [3], []

    def collate(item):
        presses[0] -= 1
        if presses[0] == 0:
            raise KeyboardInterrupt
        return item

    source = list(Stream(8)) if indexable else Stream(8)
    data = DataLoader(source, batch_size=None, shuffle=indexable, collate_fn=collate)
    trainer = line_trainer()
    trainer.on("pre_backward", lambda event: seen.append(event.batch.item()))
    with pytest.raises(KeyboardInterrupt, match=r"raised in fetch, .* at step 3"):
        trainer.fit(data)
    trainer.fit(data)
    assert sorted(seen) == list(range(1, 9))


def test_an_error_reaches_every_listener_and_keeps_its_identity():
    trainer, error = quiet(Net(), mse), RuntimeError("mine")

    @trainer.on("post_backward", once=3)
    def fail(event):
        raise error

    trainer.on("on_exception", lambda event: 1 / 0)
    heard = record(trainer, "on_exception", lambda event: event.error)
    with pytest.raises(RuntimeError) as caught:
        trainer.fit(loader())
    assert heard == [caught.value] == [error]
    assert "post_backward, handler fail (loop/test_fit.py:" in error.__notes__[0]
    assert error.__notes__[0].endswith("at step 3, on rank 0")
    assert "ZeroDivisionError" in error.__notes__[1]


def test_a_handler_may_evaluate_but_not_fit():
    trainer = line_trainer()
    losses = record(trainer, "pre_optimizer_step", lambda _: trainer.evaluate([rows(1)])["loss"])
    assert trainer.train_step([rows(1)]) == {"loss": 0, "grad_norm": 1}
    trainer.on("post_step", lambda event: trainer.fit([rows(1)]))
    with pytest.raises(ConfigError, match="already training"):
        trainer.fit([rows(1)])
    assert losses == [0, -1]


@pytest.mark.ranks(1, 2)
def test_a_window_is_the_same_on_any_number_of_ranks(world_size):
    (trainer := quiet(Net(), window=4)).fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=4))
    with pytest.raises(ConfigError, match="Give one" if world_size == 1 else "a multiple of 2"):
        quiet(Net(), window=3, accumulate=3 - world_size)


def test_a_step_has_one_number_and_a_metric_one_name_at_every_signal():
    trainer = quiet(Net())
    signals = ("pre_step", "post_step", "on_metrics", "between_steps")
    counts = [record(trainer, name, lambda event: event.count) for name in signals]
    losses = record(trainer, "on_eval_end", lambda event: event.metrics["val/loss"])
    history = trainer.fit(loader(6), loader(6))
    assert [sorted(set(each)) for each in counts] == [history.steps["loss"]] * 4
    assert losses == history["val/loss"]
