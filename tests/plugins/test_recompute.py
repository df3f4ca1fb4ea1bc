import random

import numpy
import pytest
import torch
from torch import nn

import evtrain
from evtrain_plugins import ActivationCheckpointing, Compile
from tests.helpers import Net, assert_same, loader, quiet


class ByKeyword(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x=x)
        return self.head(x)


def test_a_block_called_by_keyword_draws_the_same_dropout_again():
    def run(packs):
        model = ByKeyword()
        for block in model.blocks:
            block.inner = nn.Sequential(block.inner, nn.Dropout(0.5))
        trainer = quiet(model, packs=packs)
        trainer.fit(loader())
        return trainer

    assert_same(run([ActivationCheckpointing()]), run([]))


class Restless(nn.Module):
    """Each call changes its buffers, and draws from generators that torch does not know."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.register_buffer("large", torch.ones(2**17))
        self.register_buffer("constant", torch.ones(2**17))

    def forward(self, x):
        scale = random.random() + numpy.random.rand() + self.large.mean() * self.constant.mean()
        self.large.data.mul_(0.5)
        return self.layer(x * scale).tanh()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_the_second_run_has_the_buffers_and_random_numbers_of_the_first(compiled):
    def train(*packs):
        evtrain.seed(0)
        model = nn.Sequential(block := Restless(), Restless(), block, nn.Linear(5, 3))
        (trainer := quiet(model, packs=packs)).fit(loader(9))
        return trainer, block.constant._version, random.random()

    packs = [
        ActivationCheckpointing(Restless),
        *[Compile(Restless, backend="aot_eager")] * compiled,
    ]
    (actual, writes, after), expected = train(*packs), train()
    assert_same(actual, expected[0], 0)
    assert after == expected[2]
    assert writes == expected[1]  # a large constant is never put back


def test_the_second_run_has_the_attributes_and_stand_in_weights_of_the_first():
    def loss(model, batch):
        model.blocks[0].inner[1].negative_slope = 0.5
        halved = {name: weight / 2 for name, weight in model.named_parameters()}
        first = torch.func.functional_call(model, halved, batch[0])
        model.blocks[0].inner[1].negative_slope = 0.1
        return (first + model(batch[0]) - batch[1]).square().mean()

    def run(*packs):
        model = Net()
        model.blocks[0].inner = nn.Sequential(model.blocks[0].inner, nn.LeakyReLU())
        (trainer := quiet(model, loss, packs=packs)).fit(loader())
        return trainer

    assert_same(run(ActivationCheckpointing()), run())


@pytest.mark.cpu
def test_a_filled_cache_reaches_the_blocks():
    tf = pytest.importorskip("transformers")

    def loss(model, ids):
        with torch.no_grad():
            cache = model(ids[:, :3]).past_key_values
        return model(ids[:, 3:], cache).logits.square().mean()

    def run(*packs):
        torch.manual_seed(0)
        model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2))
        return quiet(model, loss, packs=packs, weight="rows").train_step([torch.arange(4)[None]])

    with pytest.warns(UserWarning, match="filled transformers cache"):
        assert run(ActivationCheckpointing()) == run()
