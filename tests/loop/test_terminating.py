"""Wherever SIGTERM lands, a checkpoint follows at once, from which the run resumes exactly."""

import os
import random
import signal
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import evtrain
from evtrain import Terminated, split
from evtrain.loop import interrupts
from evtrain_plugins import EMA, Checkpoint, EarlyStop
from tests.helpers import Net, assert_same, dataset, loader, quiet, record

pytestmark = pytest.mark.cpu

HOUR = 3600


class Samples:
    """They draw random numbers. Reading the one at `stall` takes an hour, on the last rank."""

    def __init__(self, stall=None, signalled=None):
        self.samples, self.stall = dataset(24), stall
        self.trainer_process, world = os.getpid(), evtrain.world()
        self.stalls, self.signals = world.rank == world.size - 1, signalled in (None, world.rank)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        x, y = self.samples[index]
        x = x + torch.rand(5) * random.random()
        if self.stall is not None and index in self.stall:
            self.stall = None
            if self.signals:
                os.kill(self.trainer_process, signal.SIGTERM)
            time.sleep(HOUR * self.stalls)
        return x, y


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(24))


class Stateful:
    def __init__(self, samples):
        self.samples, self.state = samples, {"next": 0}

    def __iter__(self):
        while (start := self.state["next"]) < 24:
            self.state["next"] += 2
            yield torch.utils.data.default_collate([self.samples[start], self.samples[start + 1]])
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


DATA = {
    "indexed": lambda samples: DataLoader(samples, 2),
    "workers": lambda samples: DataLoader(samples, 2, num_workers=1, prefetch_factor=1),
    "stream": lambda samples: split(DataLoader(Stream(samples), 2)),
    "stateful": lambda samples: split(Stateful(samples)),
}


def start(folder, *packs, **options):
    evtrain.seed(0)
    model = nn.Sequential(nn.Dropout(), Net())
    return quiet(model, packs=[Checkpoint(folder, 100, **options), *packs], accumulate=2)


# Not a fixture, since those do not reach the ranks.
def impatient(test):
    test = mock.patch.object(interrupts, "STALL_SECONDS", 0.1)(test)
    return mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)(test)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stall", [(0, 2), (12, 14)], ids=["first", "midway"])
@pytest.mark.parametrize("kind", DATA)
@impatient
def test_in_stalled_data(kind, stall, world_size, tmp_path):
    (whole := start(tmp_path / "whole")).fit(DATA[kind](Samples()), epochs=2)
    # On two ranks, only the one that does not stall gets the signal.
    with pytest.raises(Terminated):
        start(tmp_path / "run").fit(DATA[kind](Samples(stall, signalled=0)), epochs=2)
    assert bool(list((tmp_path / "run").glob("*-step-*"))) or stall == (0, 2)
    (resumed := start(tmp_path / "run")).fit(DATA[kind](Samples()), epochs=2)
    assert_same(resumed, whole, tolerance=0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("val_every", [None, 2])
@pytest.mark.parametrize("stalls", [False, True])
@impatient
def test_in_a_validation(val_every, stalls, tmp_path):
    def run(folder, stall=None):
        trainer = start(tmp_path / folder, EMA(), EarlyStop(patience=9), best="val/loss")
        samples = Samples(stall, signalled=0)
        samples.stalls &= stalls
        batches.append(record(trainer, "on_eval_batch"))
        history = trainer.fit(loader(24), DataLoader(samples, 2), epochs=2, val_every=val_every)
        return trainer, history, trainer.packs[0].best.rpartition("-step-")[2]

    batches = []
    whole, *expected = run("whole")
    with pytest.raises(Terminated):
        run("run", stall=(4, 6))
    assert len(batches[-1]) <= 2
    resumed, *seen = run("run")
    assert_same(resumed, whole, tolerance=0)
    assert seen == expected
