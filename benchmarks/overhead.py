"""The trainer beside a hand-written loop, with AdamW and norm clipping."""

import contextlib
import io

import torch
import torch.nn.functional as F
from torch import nn

import evtrain
from benchmarks.timing import interleaved, report
from evtrain_plugins import ClipNorm

WORKLOADS = {
    "Linear(8, 2), batch 4": ([8, 2], 4, 500),
    "MLP 784-256-256-10, batch 64": ([784, 256, 256, 10], 64, 100),
    "MLP of 40 layers of width 32, batch 16": ([32] * 41, 16, 40),
}


def loss(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


def build(widths):
    torch.manual_seed(0)
    layers = [nn.Linear(widths[i], widths[i + 1]) for i in range(len(widths) - 1)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))[:-1]
    return model, torch.optim.AdamW(model.parameters(), 1e-3)


def by_hand(widths, batches):
    model, optimizer = build(widths)

    def epoch():
        for batch in batches:
            optimizer.zero_grad()
            loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return epoch


def trainer(widths, **options):
    model, optimizer = build(widths)
    return evtrain.Trainer(model, loss, optimizer, packs=[ClipNorm(1.0)], device="cpu", **options)


def measure(title, widths, batch_size, steps):
    batches = [
        (torch.randn(batch_size, widths[0]), torch.randint(widths[-1], (batch_size,)))
        for _ in range(steps)
    ]
    bare, default = trainer(widths, without=evtrain.DEFAULT_PACKS), trainer(widths)
    stepped = trainer(widths)
    contenders = {
        "hand-written loop": by_hand(widths, batches),
        "bare fit": lambda: bare.fit(batches),
        "default fit": lambda: default.fit(batches),
        "default train_step": lambda: [stepped.train_step([batch]) for batch in batches],
    }
    with contextlib.redirect_stderr(io.StringIO()):
        times = interleaved(contenders, rounds=21)
    report(title, times, steps)


if __name__ == "__main__":
    for title, workload in WORKLOADS.items():
        measure(title, *workload)
