"""A load into a trainer that has moved on leaves nothing of the steps that it undoes."""

import pytest

from evtrain_plugins import EMA, Checkpoint
from tests.helpers import Net, assert_same, loader, quiet, record


@pytest.mark.parametrize("every", [None, 4])
@pytest.mark.parametrize("epochs", [2, 4])
def test_the_newest_checkpoint_is_the_run_as_it_ended(every, epochs, tmp_path):
    trainer = quiet(Net(), packs=[Checkpoint(tmp_path, every, keep=None)])
    trainer.fit(data := loader(6), epochs=4)
    trainer.load(next(tmp_path.glob("*-step-4")))
    trainer.set_lr(1e-4)
    trainer.fit(data, epochs=epochs)
    (loaded := quiet(Net())).load(tmp_path)
    assert_same(loaded, trainer, tolerance=0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_an_average_does_not_outlive_a_load_that_brings_none(weights_only, tmp_path):
    (plain := quiet(Net(seed=1))).save(tmp_path)
    trainer = quiet(Net(), packs=[EMA(0.5)])
    trainer.fit(loader())
    trainer.load(tmp_path, weights_only=weights_only)
    assert trainer.evaluate(loader()) == plain.evaluate(loader())


def test_a_metric_from_an_undone_step_is_not_reported(tmp_path):
    trainer, data = quiet(Net()), loader(24)
    trainer.on("post_step", lambda event: trainer.log("late", 1), every=8)
    seen = record(trainer, "on_metrics", lambda event: "late" in event.metrics, every=2)
    trainer.fit(data, steps=2)
    trainer.save(tmp_path)
    trainer.fit(data, steps=8)
    trainer.load(tmp_path)
    seen.clear()
    trainer.fit(data, steps=8)
    assert seen == [False, False, True]
