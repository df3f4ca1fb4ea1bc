"""Models that are never whole on a rank, and the blocks that they are divided into."""

import copy

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import evtrain
from evtrain import ConfigError
from evtrain.sharding import find_blocks
from evtrain_plugins import FSDP, DeepSpeed, Pretrained
from tests.helpers import Block, Net, assert_same, loader, plain_loop, quiet, weights
from tests.sharding.backends import BACKENDS, each, pack

pytestmark = pytest.mark.cpu


def on_meta(build=Net):
    with torch.device("meta"):
        return build()


@pytest.mark.device
@pytest.mark.ranks(2)
@each(BACKENDS)
def test_a_meta_model_gets_the_same_weights_under_every_backend(backend):
    start = weights(quiet(on_meta()))
    assert not torch.equal(start["blocks.0.inner.weight"], start["blocks.1.inner.weight"])
    trainer = quiet(on_meta(lambda: Net(seed=evtrain.world().rank)), packs=[pack(backend)])
    assert_same(trainer, start, tolerance=0)
    trainer.fit(loader())
    (expected := Net()).load_state_dict(start)
    assert_same(trainer, plain_loop(expected, loader(), window=2))


@pytest.mark.ranks(2)
@each(["fsdp", "zero3", "fairscale-fsdp"])
def test_only_one_block_is_whole_at_a_time(backend):
    model = on_meta(lambda: nn.Sequential(*(Block() for _ in range(4))))
    trainer, whole = quiet(model, packs=[pack(backend)]), []

    @trainer.wrap("initialize")
    def count(event, proceed):
        pieces = [getattr(p, "_local_tensor", p) for p in model.parameters() if not p.is_meta]
        whole.append(sum(piece.shape == (7, 7) for piece in pieces))
        proceed()

    trainer.full_state_dict()
    assert max(whole) == 1


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero3"])
def test_pretrained_weights_fill_a_meta_model(backend, tmp_path):
    if evtrain.world().rank == 0:
        save_model(Net(seed=5), tmp_path / "model.safetensors")
    evtrain.world().barrier()
    trainer = quiet(on_meta(), packs=[pack(backend), Pretrained(tmp_path)])
    assert_same(trainer, Net(seed=5), tolerance=0)


def test_pretrained_refuses_what_it_cannot_fill(tmp_path):
    def other_head():
        model = Net()
        model.head = nn.Linear(7, 2)
        return model

    save_model(Net(seed=5), path := tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"has no head.weight of shape \[2, 7\]"):
        quiet(on_meta(other_head), packs=[Pretrained(path)])
    state = weights(quiet(on_meta(other_head), packs=[Pretrained(path, fresh=["head"])]))
    assert torch.equal(state["first.bias"], Net(seed=5).first.bias)
    assert_same(quiet(Net(), packs=[Pretrained(path)]), Net(seed=5), tolerance=0)
    path.write_bytes(b"not tensors")
    with pytest.raises(ConfigError, match="Cannot read"):
        quiet(on_meta(), packs=[Pretrained(path)])


@pytest.mark.hub
@pytest.mark.ranks(2)
def test_a_transformers_model_loads_shard_by_shard():
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig, AutoModelForCausalLM

    name, sharding = "distilbert/distilgpt2", FSDP()
    with sharding.init_context():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    path = hf_hub_download(name, "model.safetensors")
    trainer = quiet(model, packs=[sharding, Pretrained(path)])
    assert_same(trainer, AutoModelForCausalLM.from_pretrained(name), tolerance=0)


def test_a_meta_tensor_that_nothing_initialises_is_refused():
    def build():
        model = Net()
        model.head.register_buffer("positions", torch.arange(3))
        return model

    with pytest.raises(ConfigError, match=r"head\.positions was built on the meta device"):
        quiet(on_meta(build)).fit(loader())


def with_a_constructors_own_values():
    model = Net()
    nn.init.zeros_(model.head.weight)
    nn.init.trunc_normal_(model.first.weight, mean=5, std=0.1, a=4, b=6)
    model.first.bias.data[:2] = 3
    nn.init.constant_(model.blocks[0].inner.bias, 2)
    model.blocks[1] = copy.deepcopy(model.blocks[0])
    return model


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero3"])
def test_what_a_constructor_writes_inside_the_init_context_is_kept(backend):
    with FSDP().init_context():
        model = with_a_constructors_own_values()
    state = weights(quiet(model, packs=[pack(backend)]))
    assert not state["head.weight"].any()
    assert 4 < state["first.weight"].min() < state["first.weight"].max() < 6
    assert (state["first.bias"] == 3).tolist() == [True] * 2 + [False] * 5
    assert state["blocks.0.inner.bias"].tolist() == state["blocks.1.inner.bias"].tolist() == [2] * 7


def test_it_is_kept_through_a_change_of_dtype():
    with FSDP().init_context():
        (model := Net()).head.bias.data.zero_()
        model.double()
    assert not weights(quiet(model, packs=["bf16-true"]))["head.bias"].any()


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero3"])
def test_a_write_that_was_not_noted_is_refused_unless_weights_are_loaded(backend, tmp_path):
    def build():
        nn.init.zeros_((model := Net()).blocks[1].inner.weight)
        return model

    with pytest.raises(ConfigError, match=r"constructor changed blocks\.1\.inner\.weight"):
        quiet(on_meta(build), packs=[pack(backend)]).fit(loader())
    quiet(Net()).save(tmp_path / "run")
    if evtrain.world().rank == 0:
        save_model(Net(), tmp_path / "model.safetensors")
    evtrain.world().barrier()
    loaded = quiet(on_meta(build), packs=[pack(backend)])
    loaded.load(tmp_path / "run", weights_only=True)
    for trainer in (loaded, quiet(on_meta(build), packs=[pack(backend), Pretrained(tmp_path)])):
        trainer.fit(loader(6))
        assert_same(trainer, plain_loop(Net(), loader(6), window=2))


@pytest.mark.parametrize("way", ["data", "parameter"])
def test_so_is_a_value_that_is_assigned_inside_the_init_context(way):
    with FSDP().init_context():
        model = Net().bfloat16().float()
        if way == "data":
            model.head.bias.data = torch.ones(3)
        else:
            model.head.bias = nn.Parameter(torch.ones(3))
    with pytest.raises(ConfigError, match=r"constructor changed head\.bias"):
        quiet(model).fit(loader())


def test_what_an_initialiser_above_the_blocks_does_to_them_is_kept():
    class Deep(Net):
        def reset_parameters(self):
            self.blocks[1].inner.bias.data.zero_()

    state = weights(quiet(on_meta(Deep)))
    assert state["blocks.0.inner.bias"].all()
    assert not state["blocks.1.inner.bias"].any()


def test_a_constructor_may_reset_its_layer_again():
    class Twice(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.reset_parameters()

    trainer = quiet(on_meta(Twice))
    trainer.fit(loader(3))
    assert trainer.state.updates == 1


@pytest.mark.ranks(2)
@each(["fsdp"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_lora_adapter_starts_at_zero(backend, inside):
    peft = pytest.importorskip("peft")

    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["inner", "head"]))

    model = on_meta(lambda: adapt(Net())) if inside else adapt(on_meta())
    trainer = quiet(model, packs=[pack(backend)])
    nonzero = [bool(w.any()) for name, w in weights(trainer).items() if "lora_" in name]
    assert nonzero == [True, False] * 3
    trainer.fit(loader(6))
    assert all(w.any() for w in weights(trainer).values())


@pytest.mark.ranks(2)
@each(["zero3"])
def test_a_model_built_inside_zero_init_keeps_its_constructors_weights(backend):
    sharding = DeepSpeed(3)
    with sharding.init_context():
        model = Net()
    assert model.first.weight.numel() == 0

    def one_group(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    trainer = quiet(model, optimizer=one_group(model), packs=[sharding])
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=2, optimizer=one_group))


@pytest.mark.ranks(2)
@each(["zero3"])
def test_what_is_written_after_zero_init_has_sharded_a_module_is_kept(backend):
    peft = pytest.importorskip("peft")

    def build():
        model = Net()
        nn.init.zeros_(model.head.weight)
        nn.init.normal_(model.first.weight, mean=5)
        model.first.bias.data[:2] = 3
        model.first.bias.detach()[2:4].fill_(1).add_(1)
        model.blocks[0].inner.weight.data *= 0.5
        model.blocks[1].inner.weight.data.copy_(model.blocks[0].inner.weight)
        model.head.bias.data = torch.arange(3.0)
        model.blocks[1].inner.bias.data = model.first.bias.data
        return peft.get_peft_model(model.float(), peft.LoraConfig(target_modules=["inner"]))

    with (sharding := DeepSpeed(3)).init_context():
        model = build()
        with pytest.raises(ConfigError, match="change it in place"):
            model.head.bias.data = 2 * model.head.bias.data
    assert_same(quiet(model, packs=[sharding]), build(), tolerance=0)


@pytest.mark.ranks(2)
@each(["zero3"])
def test_a_class_that_is_defined_inside_zero_init_keeps_its_decorator(backend):
    def decorated(kind):
        def construct(self, bare=kind.__init__):
            bare(self)
            self.is_decorated = True

        kind.__init__ = construct
        return kind

    with DeepSpeed(3).init_context():

        @decorated
        class Late(nn.Linear):
            def __init__(self):
                super().__init__(3, 3)

        assert Late().weight.numel() == 0
    assert (Late().is_decorated, Late().weight.numel()) == (True, 9)
    with DeepSpeed(3).init_context():
        assert (Late().is_decorated, Late().weight.numel()) == (True, 0)


def test_blocks_by_default_by_class_and_by_test():
    model = Net()
    assert find_blocks(model) == find_blocks(model, Block) == list(model.blocks)
    assert find_blocks(model, lambda module: module is model.head) == [model.head]
    nested = find_blocks(model, [Block, nn.Linear], untied=True)
    assert nested[1:3] == [model.blocks[0].inner, model.blocks[0]]
    assert model.mix not in nested
    with pytest.raises(ConfigError, match="No submodule"):
        find_blocks(model, nn.Conv1d)


def test_lists_that_are_never_called_are_no_blocks():
    model = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    assert find_blocks(model) == [block for pair in model for block in pair]


def test_a_declared_layer_is_a_block_though_it_stands_alone():
    model = nn.ModuleDict({"only": nn.Sequential(nn.ModuleList([Block(), Block()]))})
    assert len(find_blocks(model)) == 2
    model._no_split_modules = ["Sequential"]
    assert find_blocks(model) == [model["only"]]
