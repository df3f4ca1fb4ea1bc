"""A checkpoint in format 1, written by two FSDP ranks, which every later release must open."""

from pathlib import Path

import pytest
import torch

from evtrain.cli import main
from evtrain_plugins import EMA, Precision
from tests.helpers import Net, adam, assert_same, decay, mse, plain_loop, quiet, record, shuffled

pytestmark = pytest.mark.cpu

FIXTURE = Path(__file__).parent / "version-1"
NOTE = {"labels": {1: ("a", float("inf"))}}


def data():
    return shuffled(30)


def build(packs=(), seed=0, accumulate=1):
    optimizer = adam(model := Net(seed))
    packs = [*packs, EMA(0.5), Precision("32-true")]
    trainer = quiet(
        model, mse, optimizer, scheduler=decay(optimizer), packs=packs, accumulate=accumulate
    )
    trainer.on("on_save", lambda event: event.checkpoint.update(NOTE))
    return trainer


def test_a_version_1_checkpoint_opens_whole():
    assert main(["checkpoint", "verify", str(FIXTURE)]) == 0
    resumed, whole = build(seed=1, accumulate=2), build(accumulate=2)
    notes = record(resumed, "on_load", lambda event: dict(event.checkpoint))
    resumed.load(FIXTURE)
    assert (resumed.state.step, notes) == (3, [NOTE])
    for trainer in (resumed, whole):
        trainer.fit(data(), epochs=2)
    assert_same(resumed, plain_loop(Net(), data(), window=2, epochs=2, schedule=decay))
    torch.testing.assert_close(resumed.predict(data()), whole.predict(data()))
