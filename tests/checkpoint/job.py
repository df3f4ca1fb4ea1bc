"""A job for the tests to kill: `python -m tests.checkpoint.job FOLDER STEPS [die-at-step]`."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import evtrain
from evtrain_plugins import Checkpoint
from tests.helpers import Net, loader, quiet


def build(packs=(), workers=0):
    torch.set_num_threads(1)
    trainer = quiet(nn.Sequential(Net(), nn.Dropout(0.2)), packs=packs, device="cpu")
    return trainer, loader(shuffle=True, num_workers=workers)


def main(folder, steps, workers=0, every=2, die_at=None):
    trainer, data = build([Checkpoint(folder, every=every, keep=1)], workers)
    trainer.on(
        "post_step",
        lambda _: Path(f"{folder}.pid{evtrain.world().rank}").write_text(str(os.getpid())),
        once=3,
    )
    died = Path(f"{folder}.died")
    if die_at and trainer.world.rank == 1 and not died.exists():
        trainer.on(
            "pre_backward",
            lambda _: (died.touch(), signal.raise_signal(signal.SIGKILL)),
            once=die_at,
        )
    trainer.fit(data, steps=steps)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
