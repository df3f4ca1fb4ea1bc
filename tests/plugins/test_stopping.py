import math
from datetime import timedelta
from types import SimpleNamespace

import pytest

from evtrain import ConfigError, split, world
from evtrain_plugins import Checkpoint
from evtrain_plugins.stopping import EarlyStop, TimeLimit
from tests.helpers import Net, assert_same, line_trainer, loader, plain_loop, quiet, record, rows
from tests.sharding.backends import each, pack

DATA = [rows(1)] * 2


def scored(trainer, scores):
    trainer.on("on_eval_end", lambda event: trainer.log("score", scores[event.epoch]))
    return trainer


@pytest.mark.parametrize(
    ("options", "scores", "epochs", "best"),
    [
        ({}, [5, 6, 4, 4, 7, 1], 5, 4),
        ({"mode": "max"}, [5, 6, 4, 4, 7, 1], 4, 6),
        ({"min_delta": 1}, [5, 4.5, 4.2, 1, 1, 1], 3, 5),
        ({}, [math.nan, 3, math.nan, math.nan, 1, 1], 4, 3),
    ],
)
def test_it_stops_after_its_patience(options, scores, epochs, best):
    stop = EarlyStop("score", patience=2, **{"mode": "min", **options})
    trainer = scored(line_trainer(packs=[stop]), scores)
    trainer.on("on_epoch_end", lambda event: trainer.evaluate(DATA), once=1)
    trainer.fit(DATA, DATA, epochs=6)
    assert (trainer.state.epoch, stop.best) == (epochs, best)


def test_resumes_stop_where_one_run_would_and_stay_stopped(tmp_path, caplog):
    for steps in (1, 3, 4, 5, 7, 20, 20):
        packs = [Checkpoint(tmp_path), EarlyStop("score", "min", patience=3)]
        trainer = scored(line_trainer(packs=packs), [1, 2, 3, 4, 5, 6])
        trainer.fit(DATA, DATA, steps=steps)
        assert trainer.state.step == min(steps, 8)
    assert "Raise its patience" in caplog.text


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero3", "oss"])
def test_all_ranks_stop_with_the_plain_loops_weights(backend):
    trainer = quiet(Net(), packs=[pack(backend), EarlyStop(patience=1, min_delta=100)])
    trainer.fit(loader(), loader(5), epochs=9)
    assert_same(trainer, plain_loop(Net(), loader(), window=2, epochs=2))


def test_early_stopping_reads_no_window(monkeypatch):
    trainer = line_trainer(packs=[EarlyStop()])
    seen = record(trainer, "on_metrics", every=10**6)
    monkeypatch.setattr("evtrain.loop.reporting.MetricsEvent.sampled", lambda self, _: self)
    trainer.fit(DATA * 3, DATA)
    assert seen == [6]


def test_only_a_loss_needs_no_mode():
    assert {EarlyStop(name).mode for name in ("val/loss", "val/task_loss", "val/1.loss")} == {"min"}
    for name in ("val/accuracy", "val/loss_reduction", "val/gloss"):
        with pytest.raises(ConfigError, match='mode="min" or mode="max"'):
            EarlyStop(name)


def test_bad_input_is_refused():
    for options in ({"mode": "least"}, {"patience": 0}, {"min_delta": -1}, {"metric": None}):
        with pytest.raises(ConfigError):
            EarlyStop(**options)
    for limit in (0, "1h", timedelta(0), math.nan):
        with pytest.raises(ConfigError, match="above zero"):
            TimeLimit(limit)
    with pytest.raises(ConfigError, match="Pass validation data"):
        line_trainer(packs=[EarlyStop()]).fit(DATA)
    with pytest.raises(ConfigError, match="Did you mean 'val/loss'"):
        line_trainer(packs=[EarlyStop("loss")]).fit(DATA, DATA)
    with pytest.raises(ConfigError, match=r"Call fit\(\)"):
        line_trainer(packs=[TimeLimit(1)]).train_step(DATA)


def timed(*packs, pace=10, steps=50):
    """The step at which a fit ends, if each takes `pace` seconds."""
    trainer, clock = line_trainer(packs=packs), [0]
    trainer.on("post_step", lambda event: clock.append(clock.pop() + pace))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evtrain_plugins.stopping.time", SimpleNamespace(monotonic=lambda: clock[0]))
        trainer.fit(split(DATA), steps=steps)
    return trainer.state.step


@pytest.mark.parametrize(("total", "ends"), [(True, [2, 6, 6]), (False, [2, 8, 14])])
def test_time_is_a_total_over_resumes_unless_asked(tmp_path, total, ends):
    def run(steps):
        return timed(
            TimeLimit(timedelta(minutes=1), total=total), Checkpoint(tmp_path), steps=steps
        )

    assert [run(2), run(50), run(50)] == ends


@pytest.mark.ranks(2)
def test_one_ranks_clock_stops_all():
    assert timed(TimeLimit(30), pace=10 * world().rank) == 3
