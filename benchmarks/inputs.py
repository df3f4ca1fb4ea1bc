"""The trainer's calls beside a plain loop, on the kinds of batches and data that users bring."""

import contextlib
import io
import statistics
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.timing import interleaved
from benchmarks.workloads import classify, mlp, samples
from evtrain import Trainer
from evtrain_plugins import Checkpoint

STEPS, ROWS, WIDTH = 300, 4, 16


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def next_token(model, batch):
    logits = model(batch["input_ids"])
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def kinds_of_data():
    """For each name: the data, the loss, and the layers that come before the MLP."""
    items = list(zip(*samples(STEPS * ROWS, [WIDTH], WIDTH), strict=True))
    tokens = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}
        for ids in torch.randint(WIDTH, (STEPS, ROWS, 8))
    ]
    return {
        "pairs": (list(DataLoader(items, ROWS)), classify, nn.Identity),
        "tokens": (tokens, next_token, partial(nn.Embedding, WIDTH, WIDTH)),
        "loader": (DataLoader(items, ROWS, shuffle=True), classify, nn.Identity),
        "stream": (DataLoader(Stream(items), ROWS), classify, nn.Identity),
    }


def contenders(data, loss, build, folder):
    def trainer(*packs):
        return Trainer(model := build(), loss, torch.optim.AdamW(model.parameters()), packs=packs)

    optimizer = torch.optim.AdamW((model := build()).parameters())

    def train():
        for batch in data:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

    @torch.no_grad()
    def infer():
        return [loss(model, batch).item() for batch in data]

    resumable, by_step = trainer(Checkpoint(folder, every=10**9)), trainer()
    resumable.veto("on_save", lambda event: True)  # what is timed is being ready to save
    return {
        "fit": (partial(trainer().fit, data), train),
        "with Checkpoint": (partial(resumable.fit, data), train),
        "train_step": (lambda: [by_step.train_step([batch]) for batch in data], train),
        "evaluate": (partial(trainer().evaluate, data), infer),
        "predict": (partial(trainer().predict, data, loss), infer),
    }


def measure(name, layers, data, loss, first):
    def build():
        return nn.Sequential(first(), mlp(*[WIDTH] * (layers + 1)))

    cells = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        for call, (ours, plain) in contenders(data, loss, build, folder).items():
            times = interleaved({"ours": ours, "plain": plain}, rounds=5)
            ratio = statistics.median(a / b for a, b in zip(*times.values(), strict=True))
            each = statistics.median(times["ours"]) / STEPS * 1e6
            cells.append(f"{call} {ratio:.2f} ({each:.0f} µs)")
    print(f"{name}, {layers} layers: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    print("evtrain's time over the plain loop's, and evtrain's time for a batch")
    for layers in (2, 20):
        for name, kind in kinds_of_data().items():
            measure(name, layers, *kind)
