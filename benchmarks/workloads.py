"""The models and data that every contender trains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evtrain.cli.demo import GPT


@dataclass
class Workload:
    title: str
    model: Callable[[], nn.Module]
    data: Callable[[int], Iterable]  # of so many batches, the same each time
    steps: int
    rounds: int
    small: bool = False


def classify(model, batch):
    x, y = batch
    output = model(x)
    logits = getattr(output, "logits", output)
    return F.cross_entropy(
        logits if y.ndim == 1 else logits.flatten(0, 1), y if y.ndim == 1 else y.flatten()
    )


def mlp(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return layers[0] if len(widths) == 2 else nn.Sequential(*layers[:-1])


def samples(count, shape, classes):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, *shape, generator=generator), torch.randint(
        classes, (count,), generator=generator
    )


class Ready:
    """Batches in memory. Lightning would take a plain list for a list of loaders."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def ready(size, shape, classes):
    return lambda steps: Ready(
        zip(*(t.split(size) for t in samples(steps * size, shape, classes)), strict=True)
    )


def shuffled(size, shape, classes):
    def loader(steps):
        dataset = TensorDataset(*samples(steps * size, shape, classes))
        return DataLoader(dataset, size, shuffle=True, generator=torch.Generator().manual_seed(0))

    return loader


def tokens(size, length, vocabulary):
    def batches(steps):
        text = torch.randint(
            vocabulary, (steps, size, length + 1), generator=torch.Generator().manual_seed(0)
        )
        return Ready((each[:, :-1].contiguous(), each[:, 1:].contiguous()) for each in text)

    return batches


def convnet():
    stages = [
        nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)
        )
        for a, b in pairwise([3, 32, 64, 128])
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    return AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_cache=False, **rates
    ).train()


WORKLOADS = {
    "linear": Workload("Linear(8, 2), batch 4", lambda: mlp(8, 2), ready(4, [8], 2), 300, 11, True),
    "mlp": Workload(
        "MLP 784-256-256-10, batch 64",
        lambda: mlp(784, 256, 256, 10),
        ready(64, [784], 10),
        60,
        11,
        True,
    ),
    "loader": Workload(
        "The same MLP from a shuffled DataLoader",
        lambda: mlp(784, 256, 256, 10),
        shuffled(64, [784], 10),
        60,
        11,
        True,
    ),
    "narrow": Workload(
        "GPT, 12 layers of width 16, 2 x 16 tokens",
        lambda: GPT(16, 12),
        tokens(2, 16, 256),
        60,
        11,
        True,
    ),
    "gpt": Workload(
        "GPT, 4 layers of width 128, 8 x 64 tokens", lambda: GPT(128, 4), tokens(8, 64, 256), 6, 7
    ),
    "conv": Workload(
        "3 convolutions with BatchNorm, 32 images", convnet, ready(32, [3, 32, 32], 10), 6, 7
    ),
    "distilgpt2": Workload("distilgpt2, 2 x 64 tokens", distilgpt2, tokens(2, 64, 50257), 4, 5),
}
