import dataclasses
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import evtrain
from evtrain import ConfigError
from evtrain_plugins import Checkpoint, Compile, Float8, Precision
from tests.helpers import assert_same, loader, mse, plain_loop, quiet, sgd, weights
from tests.sharding.backends import each_on_ranks, under

float8 = pytest.importorskip("torchao.float8")
pytestmark = [
    pytest.mark.device,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
        reason="needs a GPU with float8",
    ),
]


def net():
    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(2)))
    return nn.Sequential(nn.Linear(5, 32), blocks, nn.Linear(32, 3))


def in_bf16(model, batch):
    with torch.autocast(batch[0].device.type, torch.bfloat16):
        return mse(model, batch).float()


def gap(first, second):
    first, second = weights(first), weights(second)
    return max((first[name] - second[name]).abs().max() for name in first)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_it_is_torchaos_plain_loop_and_not_the_bf16_one(recipe, caplog):
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    on_cpu = evtrain.world().device.type == "cpu"
    config = dataclasses.replace(config, emulate=on_cpu, pad_inner_dim=True)
    float8.convert_to_float8_training((reference := net())[1], config=config)
    model, calls = net(), []
    model[1][0][0].register_forward_hook(lambda *_: calls.append(1))
    trainer = quiet(
        model, mse, sgd(model), packs=[Float8("1", recipe), "bf16-mixed"], without=["fused"]
    )
    trainer.fit(loader())
    assert_same(trainer, plain_loop(reference, loader(), optimizer=sgd, loss=in_bf16))
    assert 1e-4 < gap(trainer, plain_loop(net(), loader(), optimizer=sgd, loss=in_bf16)) < 2e-2
    assert len(calls) == 8
    assert "in *.*.* (2)" in caplog.text


@each_on_ranks(["fsdp", "zero2", "zero3"])
def test_under_sharding_it_is_what_ddp_gives(backend):
    def run(name, *packs):
        (trainer := under(name, net(), optimizer=sgd, packs=["bf16-mixed", *packs])).fit(
            loader(), steps=1
        )
        return trainer

    sharded = run(backend, Float8("1"))
    assert gap(sharded, run("ddp", Float8("1"))) < gap(sharded, run("ddp")) / 3


def test_a_run_can_switch_it_on_and_off_and_its_export_is_plain(tmp_path):
    for steps, packs in enumerate([[], [Float8("1"), Compile(backend="eager")], []], 1):
        trainer = quiet(
            net(), packs=[*packs, Precision("bf16-mixed"), Checkpoint(tmp_path / "run")]
        )
        trainer.fit(loader(), steps=2 * steps)
        trainer.export(tmp_path / "model.safetensors")
        (plain := net()).load_state_dict(load_file(tmp_path / "model.safetensors"))
        assert_same(plain, trainer, tolerance=0)
    assert trainer.state.micro_steps == 6


def test_a_converted_model_pickles_takes_no_rows_and_serves_a_second_trainer():
    quiet(model := net(), packs=[Float8("1"), "bf16-mixed"]).fit(loader(3))
    model = pickle.loads(pickle.dumps(model))
    trainer = quiet(model, packs=[pack := Float8("1", "rowwise"), "bf16-mixed"])
    trainer.fit(loader(3))
    assert pack.converted == ["1.0.0", "1.1.0"]
    assert model(torch.ones(0, 5, device=trainer.device)).shape == (0, 3)


def test_by_default_it_takes_the_large_layers_and_no_head():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=8)
        )
    lines = quiet(model, packs=["float8"]).explain()
    assert "model.layers.*.mlp.down_proj (2)" in lines
    assert [name for name in ("q_proj", "k_proj", "lm_head") if name in lines] == ["q_proj"]
    assert "no linear layer is large enough" in quiet(net(), packs=["float8"]).explain()


@pytest.mark.parametrize(
    ("packs", "message"),
    [
        (lambda: [Float8("head")], "Unknown linear layer 'head'"),
        (
            lambda: [Float8(lambda name, layer: True)],
            "0 is 5 by 32, and float8 needs multiples of 16",
        ),
        (lambda: [Float8(recipe="rowise")], "Did you mean 'rowwise'"),
        (lambda: [Float8("1"), "16-mixed"], 'Add "bf16-mixed"'),
        (lambda: [Float8("1")], 'Add "bf16-mixed"'),
    ],
)
def test_bad_input(packs, message):
    with pytest.raises(ConfigError, match=message):
        quiet(net(), packs=packs()).fit(loader())


def test_an_older_gpu_is_refused():
    trainer = mock.Mock(device=torch.device("cuda", 0), model=net())
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        pytest.raises(ConfigError, match="cannot multiply"),
    ):
        Float8().setup(trainer)
