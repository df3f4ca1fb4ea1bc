"""Other people's models and optimizers against the plain loop: accumulate, stop, resume, compare.

A test that passes is a cell that is right. One that is skipped as "refused" got a ConfigError.
"""

import copy
import warnings

import pytest
import torch
from torch import nn

from evtrain import ConfigError, split
from evtrain.distributed.randomness import seed_all
from evtrain_plugins import Checkpoint
from tests.helpers import mse, quiet, weights
from tests.sharding.backends import each
from tests.zoo import models, optimizers

pytestmark = [pytest.mark.cpu, pytest.mark.ranks(2), each(["ddp", "fsdp", "zero2", "zero3"])]
WINDOW = 4
QUICK = {"mixtral", "whisper", "timm/resnet10t", "torch.optim.Adafactor", "pytorch_optimizer.SPAM"}
QUICK |= {f"pytorch_optimizer.{name}" for name in ("Prodigy", "Lookahead", "MADGRAD", "AdaShift")}


def sampled(names):
    return [pytest.param(n, marks=[] if n in QUICK else pytest.mark.soak) for n in names]


def seeded(build, seed=0):
    seed_all(seed)
    return build()


def plain_loop(build, make, loss, batches, halves=((0, 2), (1, 3))):
    """It sums each window's gradients in two halves, and so rounds as two ranks do."""
    model = seeded(build)
    optimizer = make(model)
    getattr(optimizer, "train", bool)()
    for start in range(0, len(batches), WINDOW):
        sums = {}
        for half in halves:
            model.zero_grad()
            for index in half:
                # Batch statistics are those of the first rank, which has every other batch.
                buffers = [(b, b.clone()) for b in model.buffers()] if index % 2 else []
                (loss(model, copy.deepcopy(batches[start + index])) / WINDOW).backward()
                for buffer, before in buffers:
                    buffer.data.copy_(before)
            sums |= {p: sums.get(p, 0) + p.grad for p in model.parameters() if p.grad is not None}
        for parameter, gradient in sums.items():
            parameter.grad = gradient
        optimizer.step()
    getattr(optimizer, "eval", bool)()
    return weights(model)


def stopped_and_resumed(backend, build, make, loss, batches, folder):
    steps = len(batches) // WINDOW
    for seed, limit in ((0, steps // 2), (1, steps)):
        model = seeded(build, seed)
        packs = [backend, Checkpoint(folder)]
        trainer = quiet(model, loss, make(model), packs=packs, accumulate=2)
        trainer.fit(split(copy.deepcopy(batches)), steps=limit)
    assert trainer.state.updates == steps
    return trainer.full_state_dict()


def distance(first, second):
    assert list(first) == list(second)
    assert [t.shape for t in first.values()] == [t.shape for t in second.values()]
    return torch.stack([(first[key].double() - second[key]).norm() for key in first]).norm().item()


@pytest.mark.parametrize("name", sampled(models.NAMES))
def test_an_architecture(backend, name, tmp_path):
    def make(model):
        return torch.optim.AdamW(model.parameters(), 0.01, eps=0.1)

    build, loss, draw = models.architecture(name)
    generator = torch.Generator().manual_seed(1)
    batches = [draw(generator) for _ in range(4 * WINDOW)]
    assert max(parameter.numel() for parameter in seeded(build).parameters()) > 100_000
    try:
        actual = stopped_and_resumed(backend, build, make, loss, batches, tmp_path)
    except ConfigError as error:
        if backend in ("ddp", "fsdp"):
            raise
        pytest.skip(f"refused under {backend}: {error}")
    expected = plain_loop(build, make, loss, batches)
    assert distance(actual, expected) < 1e-3 * distance(expected, weights(seeded(build)))


def perceptron():
    sizes = [(5, 321), (321, 317), (317, 3)]
    return nn.Sequential(*(m for size in sizes for m in (nn.Linear(*size), nn.Tanh())))


@pytest.mark.parametrize("name", sampled(optimizers.CLASSES))
def test_an_optimizer(backend, name, tmp_path):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(8, 5, generator=generator) for _ in range(12 * WINDOW)]
    batches, first = [(x, x[:, :3].sin()) for x in inputs], weights(seeded(perceptron))
    with warnings.catch_warnings(action="ignore"):
        for make in optimizers.constructions(name):
            try:
                expected = plain_loop(perceptron, make, mse, batches)
                if (trained := distance(expected, first)) > 0:
                    break
            except Exception:  # the next way to build it may do
                continue
        else:
            pytest.skip("it does not run in a plain loop")
        try:
            actual = stopped_and_resumed(backend, perceptron, make, mse, batches, tmp_path)
        except ConfigError:
            pytest.skip(f"refused under {backend}")
        if (error := distance(actual, expected)) > 1e-3 * trained:
            # Some magnify rounding. The plain loop then differs as much from itself.
            reordered = plain_loop(perceptron, make, mse, batches, ((0, 1), (2, 3)))
            assert error < 3 * distance(reordered, expected)
