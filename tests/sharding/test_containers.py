"""Blocks that take and return their tensors in containers, and change their inputs in place."""

import dataclasses
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from evtrain import ConfigError
from tests.helpers import quiet
from tests.sharding.backends import each, pack


class Block(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.work = work

    def forward(self, /, *args, **kwargs):
        return self.work(self.layers, *args, **kwargs)


def appends(layers, x, penalties):
    penalties.append(layers(x).square().mean())
    return layers(x)


def sum_of_penalties(blocks, batch):
    x, penalties = batch["x"], []
    for block in blocks:
        x = block(block(x, penalties), penalties=penalties)
    return x.mean() + sum(penalties)


def pops(layers, x, skips):
    return layers(x + skips.pop())


def through_skips(blocks, batch):
    x = blocks[0](batch["x"], [1.0])
    skips = [x.sin(), x.cos(), x.exp(), x.neg()]
    return blocks[2](blocks[1](x, skips), skips).square().mean()


def updates(layers, features):
    features["y"] = layers(features["y"])
    return features


def in_the_batch(blocks, batch):
    batch["y"], features = batch["x"], batch
    for index, block in enumerate(blocks):
        features = block(features)
        batch[f"after {index}"] = features["y"]
    return batch["y"].square().mean()


@dataclasses.dataclass
class Hidden:
    y: torch.Tensor


def assigns(layers, hidden):
    hidden.y = layers(hidden.y)


def in_a_dataclass(blocks, batch):
    hidden = Hidden(batch["x"])
    for block in blocks:
        block(hidden)
    return hidden.y.square().mean()


def ignores(layers, query, key, unused):
    return layers(query) * (2 if query is key else 1)


def with_an_unused_input(blocks, batch):
    x, unused = (block(batch["x"], None, None) for block in (blocks[0], blocks[1]))
    return blocks[2](x, x, unused).square().mean()


def accumulates(layers, x, total):
    total.add_(y := layers(x))
    return y


def of_the_total(blocks, batch):
    x, total = batch["x"], torch.zeros(2, 4)
    for block in blocks:
        x = block(x, total)
    return (x + total).square().mean()


def draws(layers, x, state, generator):
    state.gate = layers(x * state.gate * torch.rand(4, generator=generator)).sigmoid()
    return x + state.gate


def with_state(blocks, batch):
    x, state, generator = batch["x"], SimpleNamespace(gate=1.0), torch.Generator().manual_seed(0)
    for block in blocks:
        x = block(x, state, generator)
    return x.square().mean()


def steered(blocks, batch):
    x = batch["x"]
    for block in blocks:
        block.work = lambda layers, x: layers(x)
        with block.layers[0].register_forward_hook(lambda layer, inputs, output: output + 1):
            x = block(x)
    return x.square().mean()


def boxed(box, unbox):
    def loss(blocks, batch):
        x = batch["x"]
        for block in blocks:
            x = unbox(block(x))
        return UserDict(loss=x.square().mean())

    return lambda layers, x: box(y=layers(x)), loss


JOBS = {
    "appends": (appends, sum_of_penalties),
    "pops": (pops, through_skips),
    "updates": (updates, in_the_batch),
    "assigns": (assigns, in_a_dataclass),
    "ignores": (ignores, with_an_unused_input),
    "accumulates": (accumulates, of_the_total),
    "draws": (draws, with_state),
    "steered": (None, steered),
    "mapping": boxed(UserDict, lambda output: output["y"]),
    "distribution": boxed(lambda y: torch.distributions.Normal(y, 1), lambda output: output.mean),
    "dataclass": boxed(Hidden, lambda output: output.y),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("job", JOBS)
@each(["fsdp", "zero3", "fairscale-fsdp"])
def test_containers_behave_as_in_a_plain_loop(backend, job):
    if (backend, job) == ("fairscale-fsdp", "assigns"):
        with pytest.raises(ConfigError, match="outputs that it can find"):
            compare(job, pack(backend))
    else:
        compare(job, pack(backend))


@pytest.mark.parametrize("job", ["pops", "updates", "assigns", "draws", "steered"])
def test_a_recomputed_block_gets_its_containers_as_they_were(job):
    compare(job, "activation-checkpointing")


def compare(job, *packs):
    work, loss = JOBS[job]

    def build():
        torch.manual_seed(0)
        model = nn.ModuleList(Block(work) for _ in range(3))
        return (
            model,
            torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1),
            {"x": torch.randn(2, 4)},
        )

    plain, optimizer, batch = build()
    for _ in range(2):
        optimizer.zero_grad()
        output = loss(plain, batch)
        (output["loss"] if isinstance(output, UserDict) else output).backward()
        optimizer.step()

    model, optimizer, batch = build()
    trainer = quiet(model, loss, optimizer, packs=packs)
    for _ in range(2):
        trainer.train_step([batch])
    torch.testing.assert_close(trainer.full_state_dict(), plain.state_dict())


def test_a_recomputed_block_keeps_the_keys_that_gemmas_layers_share(monkeypatch):
    shared = pytest.importorskip("transformers.cache_utils").KVSharingDict
    job = updates, lambda blocks, batch: in_the_batch(blocks, shared(batch))
    monkeypatch.setitem(JOBS, "shared", job)
    compare("shared", "activation-checkpointing")
