from datetime import timedelta

import pytest
import torch

from evtrain import CheckpointError, ConfigError
from evtrain_plugins import Checkpoint
from tests.helpers import (
    Line,
    Net,
    assert_same,
    line_loss,
    line_trainer,
    loader,
    quiet,
    record,
    rows,
)

DATA = [rows(1)] * 4


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (3, [3, 6, 9, 10]),
        (5, [5, 10]),
        (None, [4, 8, 10]),
        (timedelta(0), list(range(1, 11))),
        (timedelta(1), [10]),
    ],
)
def test_when_it_saves(every, expected, tmp_path):
    line_trainer(packs=[Checkpoint(tmp_path, every, keep=None)]).fit(DATA, steps=10)
    assert names(tmp_path) == [f"{n:04d}-step-{step}" for n, step in enumerate(expected, 1)]


def test_pruning_removes_only_what_evtrain_wrote(tmp_path):
    trainer = line_trainer(packs=[Checkpoint(tmp_path, every=1, keep=1)])
    trainer.fit(DATA, steps=1)
    mine = [tmp_path / "0001-step-1/notes.txt", tmp_path / "0000-step-0/model.pt", tmp_path / "log"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    trainer.fit(DATA)
    assert names(tmp_path) == ["0000-step-0", "0001-step-1", "0004-step-4", "log"]
    assert names(tmp_path / "0001-step-1") == ["notes.txt"]
    assert all(path.exists() for path in mine)


@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 8)])
def test_the_best_is_kept_across_runs(mode, best, tmp_path):
    def loss(model, batch):
        return {"loss": line_loss(model, batch), "error": (model.w + 3).abs().sum()}

    for steps in (5, 8):
        saving = Checkpoint(tmp_path, every=100, keep=1, best="val/error", mode=mode)
        line_trainer(loss=loss, packs=[saving]).fit(DATA, DATA, steps=steps, val_every=1)
    assert (saving.best.endswith(f"step-{best}"), saving.latest.endswith("step-8")) == (True, True)
    assert len(names(tmp_path)) == len({best, 8})


def test_a_finished_run_is_left_alone_and_says_so(tmp_path, caplog):
    for _ in range(2):
        trainer = line_trainer(packs=[Checkpoint(tmp_path)])
        trainer.fit(DATA, epochs=1)
    assert (names(tmp_path), trainer.model.w.item()) == (["0001-step-4"], -4)
    assert "Resumed from" in caplog.text
    assert "nothing to do" in caplog.text


def test_a_restarted_fine_tuning_job_resumes_and_a_rollback_stands(tmp_path):
    line_trainer().save(tmp_path / "base")

    def job(start, steps, **options):
        trainer = line_trainer(packs=[Checkpoint(tmp_path / "run", every=1, keep=None)])
        steps_run = record(trainer, "pre_step")
        trainer.load(tmp_path / start, **options)
        trainer.fit(DATA, steps=steps)
        return steps_run

    assert job("base", 3, weights_only=True) == [0, 1, 2]
    assert job("base", 4, weights_only=True) == [3]
    assert job("run/0001-step-1", 2) == [1]
    assert job("base", 3) == [2]


def test_a_loop_of_ones_own_saves_and_resumes(tmp_path):
    for _ in range(2):
        trainer = line_trainer(packs=[Checkpoint(tmp_path, every=2)])
        for _ in range(3):
            trainer.train_step([rows(1)])
    assert (trainer.state.step, trainer.model.w.item()) == (5, -5)


def test_a_save_can_be_vetoed_or_written_otherwise(tmp_path):
    trainer = line_trainer(packs=[Checkpoint(tmp_path, every=1, keep=None)])
    trainer.veto("on_save", lambda event: event.step % 2 == 1)
    paths = []
    trainer.wrap("write_checkpoint", lambda event, proceed: paths.append((proceed(), event.path)))
    trainer.fit(DATA)
    assert [path for _, path in paths] == [str(tmp_path / name) for name in names(tmp_path)]
    assert names(tmp_path) == ["0001-step-2", "0002-step-4"]


def test_two_trainers_cannot_write_one_folder_at_once(tmp_path):
    outer = line_trainer(packs=[Checkpoint(tmp_path)])
    outer.on("post_step", lambda _: line_trainer(packs=[Checkpoint(tmp_path)]).fit(DATA))
    with pytest.raises(CheckpointError, match="Another job is writing"):
        outer.fit(DATA)
    line_trainer(packs=[Checkpoint(tmp_path)]).fit(DATA)


def test_its_place_among_the_packs_makes_no_difference(tmp_path):
    def job(folder, steps, first):
        others = ["16-mixed", "clip"]
        saving = [Checkpoint(tmp_path / folder, every=2)]
        trainer = quiet(Net(), packs=saving + others if first else others + saving)
        trainer.fit(loader(), steps=steps)
        return trainer

    job("a", 3, True)
    assert_same(job("a", 7, False), job("b", 7, True), tolerance=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every is 0"),
        ({"keep": 0}, "keep is 0"),
        ({"mode": "low"}, "Unknown mode"),
        ({"best": "loss"}, "Did you mean 'val/loss'"),
    ],
)
def test_wrong_settings_are_refused(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        line_trainer(packs=[Checkpoint(tmp_path, **options)]).fit(DATA, DATA)


def test_a_new_schedule_is_kept_once_and_then_resumed(tmp_path):
    def job(rate, steps):
        optimizer = torch.optim.SGD((model := Line()).parameters(), rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        saving = Checkpoint(tmp_path, keep_schedule=True)
        trainer = quiet(model, line_loss, optimizer, scheduler=scheduler, packs=[saving])
        rates = record(trainer, "pre_step", lambda event: optimizer.param_groups[0]["lr"])
        trainer.fit(DATA, steps=steps)
        return rates

    assert [job(1.0, 2), job(8.0, 4), job(8.0, 6)] == [[1, 0.5], [8, 4], [2, 1]]


def test_other_data_is_refused_before_anything_is_loaded_unless_it_may_restart(tmp_path):
    line_trainer(packs=[Checkpoint(tmp_path)]).fit(DATA, steps=3)
    trainer = line_trainer(packs=[Checkpoint(tmp_path)])
    with pytest.raises(CheckpointError, match="restart_data=True"):
        trainer.fit(DATA[:2])
    assert (trainer.state.step, trainer.model.w.item()) == (0, 0)
    (trainer := line_trainer(packs=[Checkpoint(tmp_path, restart_data=True)])).fit(DATA[:2])
    assert trainer.state.step == 5
