import pickle

import pytest

from evtrain import ConfigError, split
from evtrain.loop import history as module
from tests.helpers import line_trainer, rows


def counting(model, batch):
    return {"loss": (model.w * 0).sum() + batch.mean(), "<b>twice": 2 * batch.mean()}


@pytest.mark.ranks(1, 2)
def test_it_has_each_step_and_each_validation_of_the_whole_run(world_size):
    trainer = line_trainer(loss=counting, accumulate=2 // world_size)
    data = split([rows(value) for value in range(8)])
    first = trainer.fit(data, split([rows(5), rows(7)]), steps=2, val_every=2)
    trainer.evaluate(split([rows(100)] * 2))
    history = trainer.fit(data, split([rows(1), rows(3)]), steps=4, val_every=2)
    assert (history["loss"], history.steps["loss"]) == ([0.5, 2.5, 4.5, 6.5], [1, 2, 3, 4])
    assert (history["val/loss"], history.steps["val/loss"]) == ([6, 2], [2, 4])
    assert first["loss"] == [0.5, 2.5]
    assert pickle.loads(pickle.dumps(history)).steps == history.steps


def test_a_long_run_has_means_over_more_and_more_steps(monkeypatch):
    monkeypatch.setattr(module, "MOST_ENTRIES", 4)
    history = line_trainer(loss=counting).fit([rows(n) for n in range(14)], [rows(1)], val_every=1)
    assert (history["loss"], history.steps["loss"]) == ([1.5, 5.5, 9.5, 12.5], [4, 8, 12, 14])
    assert len(history["val/loss"]) == 14


def test_as_a_frame_and_a_plot():
    pytest.importorskip("plotly")
    history = line_trainer(loss=counting).fit([rows(1), rows(3)], [rows(5)])
    frame = history.to_frame()
    assert frame["loss"].to_dict() == {1: 1, 2: 3}
    assert frame["val/loss"].dropna().to_dict() == {2: 5}
    lines = [(line.name, line.x, line.y) for line in history.plot().data]
    assert lines == [("loss", (1, 2), (1, 3)), ("val/loss", (2,), (5,))]
    assert history.plot("<b>twice").data[0].name == "&lt;b&gt;twice"
    with pytest.raises(ConfigError, match="Did you mean 'val/loss'"):
        history.plot("val_loss")
