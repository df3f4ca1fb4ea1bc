"""A sharded model's own ways of saving and merging are right, or refused."""

import pytest
import torch

import evtrain
from evtrain import ConfigError, split
from tests.helpers import Net, assert_same, sgd
from tests.sharding.backends import each, under
from tests.sharding.test_uneven import GATHERING, build

pytestmark = pytest.mark.ranks(2)
refused = pytest.raises(ConfigError, match=r"needs whole weights.*trainer\.export\(path\)")


def trained(backend, kind):
    trainer = under(backend, build(kind), lambda m, x: m(x, labels=x).loss, sgd, weight="rows")
    trainer.fit(split(list(torch.arange(12).view(2, 1, 6))))
    return trainer


@each(GATHERING, soak=["fairscale-fsdp"])
@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_saving_and_merging_are_refused_and_change_nothing(backend, kind, tmp_path):
    trainer = trained(backend, kind)
    model, before = trainer.model, trainer.full_state_dict()
    if evtrain.world().rank == 0:
        with refused:
            model.save_pretrained(tmp_path / "saved")
        for merge in ("merge_and_unload", "merge_adapter") if kind == "lora" else ():
            with refused:
                getattr(model, merge)()
    assert not (tmp_path / "saved").exists()
    assert_same(trainer, before, 0)


@each(GATHERING, soak=["fsdp", "zero3"])
@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_save_pretrained_with_the_full_state_dict(backend, kind, tmp_path):
    trainer = trained(backend, kind)
    state = trainer.full_state_dict()
    trainer.model.save_pretrained(tmp_path, state_dict=dict(state))
    trainer.world.barrier()
    base = build("llama")
    if kind == "lora":
        loaded = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path)
    else:
        loaded = type(base).from_pretrained(tmp_path)
    assert_same(loaded, state, 0)


@each(GATHERING)
def test_state_dict_never_gives_a_shard_as_a_plain_tensor(backend):
    trainer = under(backend, model := Net())
    trainer.layout.shards()
    if backend == "fsdp":
        assert_same({key: value.full_tensor() for key, value in model.state_dict().items()}, Net())
        return
    for module in (model, model.first, model.blocks[0].inner):
        with refused:
            module.state_dict()


@each(["zero3"])
def test_inside_gathered_parameters_they_are_whole(backend):
    import deepspeed

    trainer = under(backend, model := Net())
    trainer.layout.shards()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_same(model.state_dict(), Net())
