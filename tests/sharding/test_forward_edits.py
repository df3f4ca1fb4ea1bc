"""What a forward pass changes in its weights is kept under every backend, or refused."""

import pytest
import torch
from torch import nn

import evtrain
from evtrain import ConfigError
from evtrain_plugins import ActivationCheckpointing, DeepSpeed
from tests.helpers import Net, assert_same, loader, mse, plain_loop, quiet
from tests.sharding.backends import ALIKE, BACKENDS, each, each_on_ranks, under

two_ranks = pytest.mark.ranks(2)
GATHERING = ["fsdp", "zero3", "fairscale-fsdp"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


@torch.no_grad()
def limit(weight, way):
    """A max-norm constraint on the columns, which cross the shards."""
    limited = weight.renorm(2, 1, 0.3)
    if way == "in place":
        weight.copy_(limited)
    elif way == "data":
        weight.data.copy_(limited)
    else:
        weight.data = limited


def constrained(edit):
    model = Net()
    for layer in (model.first, model.blocks[0].inner, model.blocks[1].inner):
        layer.register_forward_pre_hook(lambda layer, inputs: edit(layer.weight))
    return model


@each_on_ranks([*BACKENDS[1:], "fsdp-offload", "zero2-offload", "zero3-offload"], soak=ALIKE)
@pytest.mark.parametrize("way", ["in place", "data", "assigned"])
def test_a_max_norm_layer(backend, way):
    trainer = under(backend, constrained(lambda w: limit(w, way)), optimizer=sgd)
    trainer.fit(loader(30))
    expected = constrained(lambda w: limit(w, way))
    plain_loop(expected, loader(30), window=trainer.world.size, optimizer=sgd)
    assert_same(trainer, expected)
    trainer.evaluate(loader(6))
    expected(torch.zeros(5, device=trainer.device))
    assert_same(trainer, expected)


@two_ranks
@each(GATHERING)
def test_with_accumulation_and_recomputation_a_change_that_begins_late(backend):
    def build():
        return constrained(lambda weight: limit(weight, "assigned") if begun else None)

    def loss(model, batch):
        begun[:] = [True] * (next(steps) > 3)
        return mse(model, batch)

    begun, steps = [], iter(sorted([*range(6)] * 2))
    trainer = under(backend, build(), loss, sgd, [ActivationCheckpointing()], accumulate=2)
    trainer.fit(loader(72))
    steps = iter(range(6))
    assert_same(trainer, plain_loop(build(), loader(72), window=4, optimizer=sgd, loss=loss))


@two_ranks
@each(["zero2", "zero3"])
def test_a_master_copy_takes_the_change_and_keeps_its_other_bits(backend):
    def loss(model, batch):
        return mse(model, batch) * 0

    model = constrained(lambda weight: weight.data[0].fill_(2))
    trainer = under(backend, model, loss, sgd, ["bf16-true"])
    with trainer.layout.changing_shards() as shards:
        shards["first.weight"].weight.fill_(1 + 2**-12)
    trainer.fit(loader(12))
    shard = trainer.layout.shards()["first.weight"]
    master = trainer.layout.assemble(shard, shard.weight)
    assert (master[0].unique().tolist(), master[1:].unique().tolist()) == ([2], [1 + 2**-12])


@two_ranks
@each(BACKENDS[1:])
def test_a_change_that_differs_between_the_ranks_is_refused(backend):
    model = Net()
    model.blocks[1].inner.register_forward_pre_hook(
        lambda layer, inputs: setattr(
            layer.weight, "data", layer.weight.data * inputs[0].std().item()
        )
    )
    trainer = under(backend, model)
    with pytest.raises(ConfigError, match=r"blocks\.1\.inner\.weight differs between the ranks"):
        trainer.fit(loader())
    assert trainer.state.updates == 0


@two_ranks
@each(["fsdp", "zero2", "zero3"])
def test_a_frozen_embedding_may_limit_the_rows_that_it_reads(backend):
    def build():
        model = Net()
        model.table = nn.Embedding(40, 5, max_norm=0.5).requires_grad_(False)
        return model

    def loss(model, batch):
        return mse(model, (model.table((batch[0][:, 0].abs() * 9).long()), batch[1]))

    trainer = under(backend, build(), loss, sgd)
    trainer.fit(loader(18))
    expected = plain_loop(build(), loader(18), window=2, optimizer=sgd, loss=loss)
    assert_same({"head": trainer.full_state_dict()["head.weight"]}, {"head": expected.head.weight})


def halve(weight, way):
    if way == "data":
        weight.data.mul_(0.5)
    else:
        weight.data = weight.data * 0.5


@two_ranks
@each(GATHERING)
@pytest.mark.parametrize("way", ["data", "assigned"])
@pytest.mark.parametrize("block", [0, 1], ids=["then-called", "never-called"])
def test_a_change_to_a_block_from_outside_it(backend, way, block):
    def loss(model, batch):
        halve(next(model.blocks[block].parameters()), way)
        return model.head(model.blocks[0](model.first(batch[0]))).square().mean()

    trainer = under(backend, loss=loss, optimizer=sgd)
    if backend == "zero3" or (backend, way) == ("fsdp", "assigned"):
        with pytest.raises(ConfigError, match=rf"blocks\.{block}\.inner\.weight.* assigned"):
            trainer.fit(loader(18))
        assert trainer.state.updates == 0
        return
    trainer.fit(loader(18))
    assert_same(trainer, plain_loop(Net(), loader(18), window=2, optimizer=sgd, loss=loss))


@two_ranks
@each(["fsdp"])
def test_a_handlers_change_to_a_weight_that_is_still_gathered(backend):
    trainer = under(backend, optimizer=sgd)
    trainer.on("pre_backward", lambda event: halve(event.model.head.bias, "data"))
    trainer.fit(loader(18))
    edit = {"edit": lambda model: halve(model.head.bias, "data")}
    assert_same(trainer, plain_loop(Net(), loader(18), window=2, optimizer=sgd, **edit))


@two_ranks
@each(["zero3"])
@pytest.mark.parametrize("way", ["data", "assigned", "whole"])
def test_a_listeners_change_to_an_empty_parameter_is_refused(backend, way):
    def edit(event):
        weight = event.model.first.weight
        if way == "whole":
            weight.data = weight.new_ones(7, 5)
        else:
            halve(weight, way)

    trainer = under(backend)
    trainer.on("post_optimizer_step", lambda event: event.model.first.weight.data.shape)
    trainer.on("post_optimizer_step", edit, once=2)
    with pytest.raises(ConfigError, match=r"first\.weight was changed.*GatheredParameters"):
        trainer.fit(loader(24))
    assert trainer.state.updates == 2


@two_ranks
@each(["zero3"])
@pytest.mark.parametrize("offload", [False, True])
def test_a_change_inside_gathered_parameters_is_kept(backend, offload):
    def edit(model):
        for parameter in (model.first.bias, model.first.weight):
            halve(parameter, "data")

    def gather_and_edit(event):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.first.parameters())[::-1], 0):
            if evtrain.world().rank == 0:
                edit(model)

    config = {"zero_optimization": {"stage3_param_persistence_threshold": 10}}
    model, sharding = Net(), DeepSpeed(3, config, offload_optimizer=offload)
    trainer = quiet(model, mse, sgd(model), packs=[sharding])
    trainer.on("pre_optimizer_step", gather_and_edit)
    trainer.fit(loader(18))
    assert_same(trainer, plain_loop(Net(), loader(18), window=2, optimizer=sgd, edit=edit))
