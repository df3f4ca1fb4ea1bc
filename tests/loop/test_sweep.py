from unittest import mock

import pytest
import torch
from torch import nn

from evtrain import ConfigError
from evtrain_plugins import EMA, Checkpoint, JSONLogger, SpikeGuard
from tests.helpers import Net, assert_same, line_trainer, loader, mse, quiet, rows, shuffled
from tests.loop.test_planned import warm_up
from tests.sharding.backends import each_on_ranks, under


def test_it_finds_the_rate_that_a_parabola_allows():
    # Gradient descent on (w - 1)^2 diverges at rates above 1.
    trainer = line_trainer(loss=lambda model, batch: (model.w - batch).square().mean())
    sweep = trainer.find_lr([rows(1)], 1e-4, 1e4, steps=81)
    assert sweep.rates[:11:10] == pytest.approx([1e-4, 1e-3])
    assert sweep.losses[0] == pytest.approx((0.8 + (1 - 2e-4) ** 2) / 1.8)
    assert 1 < sweep.rates[-1] < 100
    assert 0.05 < sweep.suggestion < 1
    assert (trainer.model.w.item(), trainer.optimizers[0].param_groups[0]["lr"]) == (0, 1)
    pytest.importorskip("plotly")
    assert sweep.plot().data[0].y == tuple(sweep.losses)


@each_on_ranks(["ddp", "fsdp", "zero2"], plain=True)
def test_a_run_is_the_same_with_sweeps_before_it_and_in_its_middle(backend, tmp_path):
    def run(sweeps):
        folder = tmp_path / str(sweeps)
        model = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), Net())
        logger = JSONLogger(folder, every=2)
        packs = [EMA(), SpikeGuard(warmup=2), Checkpoint(folder, every=3, keep=None), logger]
        trainer, data = under(backend, model, packs=packs, scheduler=warm_up), shuffled(24)
        trainer.on("post_step", lambda event: trainer.stop(), once=True, when=lambda e: e.step == 2)
        for _ in range(2):
            if sweeps:
                assert len(trainer.find_lr(data, steps=12).rates) > 4
            history = trainer.fit(data, loader(), steps=10)
        logged = (
            [(r.step, r.values.get("loss")) for r in logger.rows()]
            if folder.exists() and not trainer.world.rank
            else []
        )
        return trainer, (history, trainer.state, logged, len(list(folder.glob("*-step-*"))))

    (swept, seen), (plain, expected) = run(True), run(False)
    assert_same(swept, plain, tolerance=0)
    assert seen == expected


def test_an_error_or_ctrl_c_leaves_the_trainer_as_it_was(tmp_path):
    for error in (ValueError, KeyboardInterrupt):
        trainer = quiet(Net())

        @trainer.on("pre_backward", once=4)
        def fail(event, error=error):
            raise error

        with pytest.raises(error):
            trainer.find_lr(loader(), 0.1, scratch=tmp_path / "new")
        assert_same(trainer, Net(), tolerance=0)
        assert (trainer.state.step, list((tmp_path / "new").iterdir())) == (0, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((iter(loader()),), "one-shot"),
        (([],), "is empty"),
        ((loader(), 1, 0.1), "higher high"),
        ((loader(), 0), "above zero"),
        (([(torch.full((2, 5), torch.nan), torch.ones(2, 3))],), "not finite"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ConfigError, match=message):
        quiet(Net(), mse).find_lr(*arguments)


def test_if_going_back_is_interrupted_the_weights_are_not_lost(tmp_path):
    trainer = quiet(Net())
    with (
        mock.patch("evtrain.loop.model_state.ModelState.read", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        trainer.find_lr(loader(), 0.1, steps=4, scratch=tmp_path)
    (kept,) = tmp_path.iterdir()
    assert str(kept) in caught.value.__notes__[-1]
    trainer.load(kept)
    assert_same(trainer, Net(), tolerance=0)


@pytest.mark.parametrize("name", ["lookahead_momentum", "lamb"])
def test_it_leaves_nothing_in_a_wrapped_optimizer_or_in_its_groups(name):
    create = pytest.importorskip("timm.optim").create_optimizer_v2

    def train(sweep):
        model = Net()
        trainer = quiet(model, optimizer=create(model, name, lr=0.1))
        if sweep:
            trainer.find_lr(loader(), high=0.1, steps=4)
        trainer.fit(loader())
        return trainer

    assert_same(train(True), train(False), 0)


def test_modes_that_a_handler_has_switched_follow_it_and_a_resume(tmp_path):
    def train(steps):
        trainer = quiet(model := Net(), packs=[Checkpoint(tmp_path)])
        model.blocks.eval()
        trainer.on("post_step", lambda event: (model.train(), model.head.eval()), once=2)
        if steps == 3:
            trainer.find_lr(loader(), high=0.1, steps=4)
            assert (model.blocks[0].training, model.head.training) == (False, True)
        trainer.fit(loader(), steps=steps)
        return model.blocks[0].training, model.head.training

    assert train(3) == train(4) == train(5) == (True, False)
