import math

import pytest
from torch.utils.data import DataLoader

from evtrain import ConfigError, world
from evtrain_plugins import Checkpoint
from evtrain_plugins.spikes import SpikeGuard
from tests.helpers import (
    Net,
    assert_same,
    dataset,
    line_loss,
    line_trainer,
    plain_loop,
    quiet,
    record,
    rows,
)
from tests.sharding.backends import each, pack


def dropped(gradients, losses=None, *, packs=(), steps=None, **options):
    def loss(model, batch):
        slope = line_loss(model, batch)
        return slope - slope.detach() + (losses[trainer.state.step] if losses else 1)

    trainer = line_trainer(loss=loss, packs=[SpikeGuard(warmup=5, **options), *packs])
    skipped = record(trainer, "on_skip")
    trainer.fit([rows(value) for value in gradients], steps=steps)
    return skipped


def test_a_spike_in_either_is_dropped_and_hides_no_other(caplog):
    assert dropped([1] * 6 + [1e6, 1, 9, 1]) == [6, 8]
    assert dropped([1] * 8, [-5] * 6 + [3, -5]) == [6]
    assert "loss is 3, above -3.5" in caplog.text


def test_ripples_falls_and_the_warmup_pass():
    assert dropped([1, 50, 1, 1, 1, 1]) == []
    assert dropped([1] * 6 + [1.2, 0.001, 1]) == []
    assert dropped([0] * 6 + [1, 1]) == []


def test_a_lasting_rise_becomes_the_level():
    assert dropped([1] * 30 + [100] * 150 + [1000], patience=3) == [30, 31, 32, 180]


def test_a_rise_in_every_other_window_is_learnt_too():
    assert 0 < max(dropped([1] * 30 + [100, 1] * 100)) < 130


def test_nan_does_not_blind_it():
    assert dropped([1] * 5 + [math.nan, 1, 50]) == [5, 7]


def test_its_history_and_its_run_survive_a_resume(tmp_path):
    gradients = [1] * 6 + [100] * 6
    runs = [dropped(gradients, packs=[Checkpoint(tmp_path)], steps=steps) for steps in (4, 8, 12)]
    assert runs == [[], [6, 7], [8]]


def test_a_bad_micro_batch_is_dropped_as_by_the_plain_loop():
    check_against_the_plain_loop("ddp")


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero2", "sddp"])
def test_two_ranks_reach_the_same_verdict(backend):
    check_against_the_plain_loop(backend)


def check_against_the_plain_loop(backend):
    data = dataset(45)
    data.tensors[1][33] *= 100
    trainer = quiet(
        Net(), packs=[pack(backend), SpikeGuard(warmup=4)], accumulate=2 // world().size
    )
    trainer.fit(DataLoader(data, 3))
    assert_same(trainer, plain_loop(Net(), DataLoader(data, 3), window=2, skip=[5]))


@pytest.mark.parametrize("options", [{"sigmas": 0}, {"warmup": 1}, {"history": 5}, {"patience": 0}])
def test_bad_input_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        SpikeGuard(**options)
