import copy

import pytest
import torch
from torch import nn

from evtrain import ConfigError
from evtrain_plugins.own_losses import OwnLosses, SetAttribute
from tests.helpers import Block, Net, assert_same, loader, mse, plain_loop, quiet, record
from tests.sharding.backends import BACKENDS, each, pack


class Sparse(Block):
    strength = 0.0

    def forward(self, x):
        hidden = self.inner(x).tanh()
        self.loss, self.scalar = self.strength * hidden.square().mean(), self.strength
        return x + hidden


def sparse_net():
    model = Net()
    model.blocks = nn.ModuleList(Sparse() for _ in range(2))
    return model


@pytest.mark.ranks(2)
@each(BACKENDS, soak=["zero0", "zero1", "zero2", "oss", "sddp"])
def test_own_losses_and_a_scheduled_attribute_train_as_the_plain_loop_does(backend):
    strengths = iter([1.0, 2.0, 3.0, 4.0])

    def by_hand(model, batch):
        model.blocks[0].strength = model.blocks[1].strength = next(strengths)
        return mse(model, batch) + sum(block.loss for block in model.blocks)

    packs = [pack(backend), SetAttribute("strength", lambda state: state.step + 1.0)]
    trainer = quiet(sparse_net(), OwnLosses(mse), packs=packs)
    logged = record(trainer, "on_metrics", lambda event: event.metrics)
    trainer.fit(loader())
    assert_same(trainer, plain_loop(sparse_net(), loader(), window=2, loss=by_hand))
    assert [row["blocks.1.scalar"] for row in logged] == [1, 2, 3, 4]
    parts = [logged[-1][name] for name in ("task_loss", "blocks.0.loss", "blocks.1.loss")]
    assert logged[-1]["loss"] == pytest.approx(sum(parts))
    assert trainer.evaluate(loader(5))["blocks.0.scalar"] == 5


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        self.loss, self.scalar = self.w * x, 0


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.loss, self.scalar = Branch(), Branch(), nn.MSELoss(), 2

    def forward(self, x):
        (self.a if x > 0 else self.b)(x * self.scalar)


def test_only_what_this_forward_pass_assigned_counts():
    model, loss = Switch(), OwnLosses()
    model(torch.tensor(5.0))
    for _ in range(2):
        assert loss(model, torch.tensor(-1.0)) == {"b.loss": -2, "b.scalar": 0, "loss": -2}
    assert loss(model, torch.tensor(3.0)) == {"a.loss": 6, "a.scalar": 0, "loss": 6}
    assert (model.scalar, type(model.scalar)) == (2, int)
    assert copy.deepcopy(model).a.loss == 6


@pytest.mark.cpu
def test_the_step_goes_into_a_buffer_in_place():
    model = Net()
    model.head.register_buffer("age", buffer := torch.zeros(()))
    trainer = quiet(model, packs=[SetAttribute("age")])
    seen = record(trainer, "pre_backward", lambda event: buffer.item())
    trainer.fit(loader(9))
    assert seen == [0, 1, 2]


def test_bad_input_is_refused():
    with pytest.raises(ConfigError, match="found no loss"):
        OwnLosses()(Net(), torch.ones(1, 5))
    with pytest.raises(ConfigError, match=r"model.loss is a tensor of shape \[2\]"):
        OwnLosses()(Branch(), torch.ones(2))
    with pytest.raises(ConfigError, match="No submodule has the attribute 'heat'"):
        quiet(Net(), packs=[SetAttribute("heat", 1)])
    with pytest.raises(ConfigError, match="would overwrite"):
        quiet(Net(), packs=[SetAttribute("weight", 1)])
