import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import evtrain
from tests.helpers import assert_same, loader, quiet, record, weights


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


class Augmented:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([*draws(), 0, 0], dtype=torch.float32), torch.zeros(3)


def model():
    return nn.Sequential(nn.Linear(5, 40), nn.Dropout(), nn.Linear(40, 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("workers", [0, 1])
def test_the_same_weights_and_different_dropout_and_augmentation(workers):
    def run():
        evtrain.seed(3)
        built, masks = model(), []
        start = weights(built)
        built[1].register_forward_hook(lambda m, x, y: masks.append((y == 0).tolist()))
        trainer = quiet(built)
        batches = record(trainer, "pre_backward", lambda event: event.batch[0][0, :3].tolist())
        trainer.fit(DataLoader(Augmented(), shuffle=True, num_workers=workers))
        return start["0.weight"].tolist(), masks, batches

    first, second = evtrain.world().all_gather(own := run())
    assert first[0] == second[0]
    assert first[1][0] != second[1][0]
    assert len({value for rank in (first, second) for batch in rank[2] for value in batch}) == 12
    assert run() == own


@pytest.mark.ranks(2)
def test_seeding_after_the_first_use_does_not_spoil_a_resume(tmp_path):
    evtrain.seed(3)
    whole = quiet(model())
    whole.on("between_steps", lambda event: whole.save(tmp_path), once=2)
    whole.fit(loader())
    resumed = quiet(model())
    resumed.evaluate(loader())
    evtrain.seed(3)
    resumed.load(tmp_path)
    resumed.fit(loader())
    assert_same(resumed, whole, tolerance=0)


def test_one_process_draws_what_the_libraries_own_seeds_give():
    random.seed(5), numpy.random.seed(5), torch.manual_seed(5)
    expected = model(), draws()
    evtrain.seed(numpy.int64(5))
    trainer = quiet(model())
    assert_same(trainer, expected[0], tolerance=0)
    assert draws() == expected[1]
    with pytest.raises(evtrain.ConfigError, match="whole number"):
        evtrain.seed("5")
