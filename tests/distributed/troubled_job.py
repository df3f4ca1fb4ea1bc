"""A job that brings seeded faults upon itself, each once: `troubled_job RUN NOTES SEED COUNT`."""

import errno
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import evtrain
from evtrain.checkpoint import sharing
from evtrain_plugins import EMA, Checkpoint, JSONLogger
from tests.helpers import Net, dataset, quiet

STEPS, TIMEOUT = 160, 20
# Those that end the job, and those that it must live through.
FATAL = [
    "kill",
    "kill in a save",
    "error",
    "stop",
    "term",
    "term in a save",
    "term in validation",
    "term in stalled data",
    "term twice",
]
PASSING = ["storage error", "logger error", "slow logger", "slow rank"]


def faults(seed, count):
    """By step: the kind, and the rank that it hits. Each kind comes in its turn."""
    draw = random.Random(seed)
    kinds = (FATAL + PASSING * 2) * count
    steps = draw.sample(range(2, STEPS - 12), count)
    return {step: (kind, draw.randrange(2)) for step, kind in zip(steps, kinds, strict=False)}


class Trouble:
    def __init__(self, notes, planned):
        self.notes, self.planned, self.rank = notes, planned, evtrain.world().rank
        self.armed, self.process = set(), os.getpid()

    def note(self, name):
        (self.notes / name).write_text(json.dumps(time.time()))

    def signal(self, number, after=0.0):
        threading.Timer(after, os.kill, (self.process, number)).start()

    def is_due(self, kind):
        """Whether a fault was waiting for this place. If so, it happens now."""
        due = {step for step in self.armed if self.planned[step][0] == kind}
        for step in due:
            self.note(f"fault-{step}")
        self.armed -= due
        return bool(due)

    def arm(self, event):
        for step, (kind, rank) in self.planned.items():
            is_ours = self.rank == (0 if "logger" in kind else rank)
            if is_ours and step <= event.step and not (self.notes / f"fault-{step}").exists():
                self.armed.add(step)

    def in_step(self, event):
        if self.is_due("kill"):
            os.kill(self.process, signal.SIGKILL)
        elif self.is_due("error"):
            raise ValueError("an injected error")
        elif self.is_due("stop"):
            os.kill(self.process, signal.SIGSTOP)
        elif self.is_due("term"):
            self.signal(signal.SIGTERM)
        elif self.is_due("slow rank"):
            time.sleep(0.5)
        elif self.is_due("term twice"):
            self.signal(signal.SIGTERM), self.signal(signal.SIGTERM, after=2.5)
            time.sleep(3600)

    def in_storage(self, write):
        def troubled(*arguments, **options):
            if self.is_due("kill in a save"):
                self.signal(signal.SIGKILL, after=random.SystemRandom().random() / 100)
            elif self.is_due("term in a save"):
                self.signal(signal.SIGTERM)
            elif self.is_due("storage error"):
                raise OSError(errno.ESTALE, "Stale file handle")
            return write(*arguments, **options)

        return troubled


class Samples:
    def __init__(self, size, trouble, kind):
        self.samples, self.trouble, self.kind = dataset(size), trouble, kind

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x, y = self.samples[index]
        x = x + torch.rand(5) / 10
        if self.trouble.is_due(self.kind):
            self.trouble.signal(signal.SIGTERM)
            time.sleep(3600)
        return x, y


def main(run, notes, seed, count):
    world = evtrain.world(timeout=TIMEOUT)
    trouble = Trouble(notes, faults(seed, count))

    class Log(JSONLogger):
        background = True

        def write(self, row):
            if trouble.is_due("logger error"):
                raise OSError(errno.ENOSPC, "No space left on device")
            time.sleep(2 * trouble.is_due("slow logger"))
            super().write(row)

    sharing.write_tensors = trouble.in_storage(sharing.write_tensors)
    evtrain.seed(0)
    model = nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.Dropout(0.2), Net())
    packs = ["fsdp", EMA(), Checkpoint(run, every=3, keep=2), Log(notes / "log.jsonl", every=2)]
    trainer = quiet(model, packs=packs, scheduler=cosine)
    trainer.on("pre_step", trouble.arm)
    trainer.on("pre_backward", trouble.in_step)
    train = DataLoader(Samples(58, trouble, "term in stalled data"), 2, shuffle=True)
    val = DataLoader(Samples(6, trouble, "term in validation"), 2)
    try:
        history = trainer.fit(train, val, steps=STEPS, val_every=5)
    except ValueError:
        trainer.save(f"{run}-rescued")  # as users do, though the other rank is in mid-pass
        raise
    finally:
        trouble.note(f"end-{world.rank}-{os.getpid()}")
    result = trainer.full_state_dict(), dict(history)
    if world.rank == 0:
        torch.save(result, notes / "result.pt")


def cosine(optimizer, steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
