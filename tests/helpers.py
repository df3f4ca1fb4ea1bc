"""Small models, and the plain loops that the trainer is compared with."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evtrain
from evtrain import Trainer
from evtrain_plugins import Fused
from tests.pool import free_port

ROOT = Path(__file__).parent.parent


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(7, 7)

    def forward(self, x):
        return x + self.inner(x).tanh()


class Net(nn.Module):
    """Odd sizes, repeated blocks and a tied weight."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(5, 7)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.mix = nn.Linear(7, 7, bias=False)
        self.unmix = nn.Linear(7, 7, bias=False)
        self.unmix.weight = self.mix.weight
        self.head = nn.Linear(7, 3)

    def forward(self, x):
        x = self.mix(self.first(x))
        for block in self.blocks:
            x = block(x)
        return self.head(self.unmix(x))


class Line(nn.Module):
    """Weights that start at zero. With `line_loss`, the gradient is the batch's mean."""

    def __init__(self, *shape):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(shape or (1,)))


def line_loss(model, batch):
    return (batch * model.w).sum(-1).mean()


def line_trainer(*shape, lr=1.0, loss=line_loss, **options):
    model = Line(*shape)
    return quiet(model, loss, torch.optim.SGD(model.parameters(), lr=lr), **options)


def rows(*values):
    """A batch for `line_loss`."""
    return torch.tensor(values, dtype=torch.float32).reshape(len(values), -1)


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))


def mse(model, batch):
    x, y = batch
    return F.mse_loss(model(x), y)


def groups(model):
    parameters = list(model.parameters())
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.03},
    ]


def adam(model):
    # A large eps keeps Adam from hiding a wrong gradient scale.
    return torch.optim.AdamW(groups(model), lr=0.05, eps=0.1)


def sgd(model):
    return torch.optim.SGD(groups(model), lr=0.05, momentum=0.9)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def dataset(size=23):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(size, width, generator=generator) for width in (5, 3)))


def loader(size=23, batch_size=3, **options):
    return DataLoader(dataset(size), batch_size, **options)


def shuffled(size=23, batch_size=3, **options):
    generator = torch.Generator().manual_seed(2)
    return loader(size, batch_size, shuffle=True, generator=generator, **options)


def quiet(model, loss=mse, optimizer=None, *, without=(), packs=(), **options):
    optimizer = adam(model) if optimizer is None else optimizer
    # Several ranks mean GPUs to users, so those tests take the order of work that a GPU gets.
    if evtrain.world().size > 1 and "fused" not in without:
        packs = [packs] if any(isinstance(p, Fused) for p in packs) else [packs, Fused(True)]
    return Trainer(model, loss, optimizer, without=["progress", *without], packs=packs, **options)


def large_batches(data, window):
    """Each run of `window` batches, joined into one."""
    batches = list(data)
    for start in range(0, len(batches), window):
        yield [torch.cat(parts) for parts in zip(*batches[start : start + window], strict=True)]


def plain_loop(
    model, data, *, window=1, epochs=1, optimizer=adam, loss=mse, edit=None, skip=(), schedule=None
):
    """The reference: one process, one large batch a step. `edit(model)` runs before the update."""
    device = evtrain.world().device
    optimizer = optimizer(model.to(device))
    scheduler = schedule and schedule(optimizer)
    batches = (batch for _ in range(epochs) for batch in large_batches(data, window))
    for step, batch in enumerate(batches):
        if step in skip:
            continue
        optimizer.zero_grad()
        loss(model, [part.to(device) for part in batch]).backward()
        if edit:
            edit(model)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def clip_norm(limit, order=2):
    return lambda model: nn.utils.clip_grad_norm_(model.parameters(), limit, order)


def clip_value(limit):
    return lambda model: nn.utils.clip_grad_value_(model.parameters(), limit)


def weights(holder):
    if isinstance(holder, Trainer):
        return holder.full_state_dict()
    state = holder.state_dict() if isinstance(holder, nn.Module) else holder
    return {name: value.detach().cpu().clone() for name, value in state.items()}


def assert_same(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(weights(actual), weights(expected), atol=tolerance, rtol=0)


def assert_ranks_agree(trainer):
    first, *others = trainer.world.all_gather(weights(trainer))
    for other in others:
        assert_same(other, first, tolerance=0)


def record(trainer, signal, read=lambda event: event.step, **options):
    seen = []
    trainer.on(signal, lambda event: seen.append(read(event)), **options)
    return seen


def command(*arguments, ranks=1):
    if ranks == 1:
        return [sys.executable, *map(str, arguments)]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, *launcher, *loopback, *map(str, arguments)]


def run_python(*arguments, ranks=1, check=True, env=None):
    """Run a script as a user would, under torchrun if there are several ranks."""
    environment = {**os.environ, **(env or {})}
    if torch.cuda.device_count() < ranks:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(
        command(*arguments, ranks=ranks),
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=environment,
        timeout=400,
    )
    assert not check or result.returncode == 0, result.stderr
    return result
