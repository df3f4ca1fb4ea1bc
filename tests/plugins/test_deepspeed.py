import importlib.util
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from evtrain import ConfigError, Trainer, split
from evtrain_plugins import ClipNorm, ClipValue, DeepSpeed, Precision
from tests.helpers import (
    Net,
    adam,
    assert_same,
    clip_norm,
    decay,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    run_python,
)

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]
AUTOMATIC = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"},
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none"},
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.mark.device
@pytest.mark.ranks(2)
def test_auto_values_come_from_the_trainer_and_its_packs():
    trainer = quiet(Net(), packs=[DeepSpeed(config=AUTOMATIC), ClipNorm(0.3), "fp32"], accumulate=2)
    assert "DeepSpeed(stage=3) claimed Clipping" in trainer.explain()
    assert "DeepSpeed(stage=3) claimed Dtypes" in trainer.explain()
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=4, edit=clip_norm(0.3)))
    assert F.linear is torch._C._nn.linear


@pytest.mark.device
@pytest.mark.ranks(2)
def test_the_config_can_bring_optimizer_scheduler_and_clipping():
    warm_up = {"warmup_num_steps": 2, "warmup_type": "linear", "warmup_max_lr": "auto"}
    config = {
        "zero_optimization": {"stage": 1},
        "optimizer": {"type": "Adam", "params": {"lr": 0.05, "eps": 0.1, "betas": [0.8, 0.9]}},
        "scheduler": {"type": "WarmupDecayLR", "params": {**warm_up, "total_num_steps": "auto"}},
        "gradient_clipping": 0.3,
        "train_batch_size": 6,
    }
    trainer = Trainer(Net(), mse, None, packs=[DeepSpeed(config=config)], without=["progress"])
    trainer.fit(loader(36))
    # DeepSpeed's schedulers hold the first rate for two steps.
    factors = [0, 0, 0.5, 1, 0.75, 0.5, 0.25]
    expected = plain_loop(
        Net(),
        loader(36),
        window=2,
        optimizer=lambda m: torch.optim.Adam(m.parameters(), 0.05, (0.8, 0.9), 0.1),
        schedule=lambda o: torch.optim.lr_scheduler.LambdaLR(o, factors.__getitem__),
        edit=clip_norm(0.3),
    )
    assert_same(trainer, expected)


def fp16_allowed():
    """torch emulates fp16 on any CPU, slowly, which is enough for the wiring."""
    from deepspeed.accelerator import get_accelerator

    return mock.patch.object(type(get_accelerator()), "is_fp16_supported", return_value=True)


@pytest.mark.device
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("packs", [[], ["16-mixed"]], ids=["alone", "with-precision"])
def test_in_fp16_the_engine_scales_the_loss_and_the_trainer_judges(stage, packs):
    config = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    batches = list(loader(24))
    batches[2][1] *= 1e3
    with fp16_allowed():
        sharding = DeepSpeed(stage, config)
        trainer = quiet(Net(), packs=[sharding, ClipNorm(0.3), *packs])
        skips = record(trainer, "on_skip", lambda event: event.reason)
        trainer.fit(split(batches))
    assert skips == ["fp16 overflow at loss scale 256; non-finite gradients"]
    assert sharding.engine.optimizer.loss_scale == 128
    expected = plain_loop(Net(), loader(24), window=2, skip=[1], edit=clip_norm(0.3))
    assert_same({k: v.float() for k, v in trainer.full_state_dict().items()}, expected, 1e-3)


@pytest.mark.device
@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_16_true_scales_no_loss(stage):
    config = {"fp16": AUTOMATIC["fp16"]} if stage == 2 else None
    with fp16_allowed():
        trainer = quiet(Net(), packs=[DeepSpeed(stage, config), ClipNorm(0.3), "16-true"])
        trainer.fit(loader(24))
    assert (trainer.state.updates, trainer.layout.engine.optimizer.loss_scale) == (4, 1)
    expected = plain_loop(Net(), loader(24), window=2, edit=clip_norm(0.3))
    assert_same({k: v.float() for k, v in trainer.full_state_dict().items()}, expected, 1e-3)


@pytest.mark.device
@pytest.mark.ranks(2)
def test_the_engines_scale_moves_as_precision_says():
    def scales(*packs):
        precision = Precision("16-mixed", initial_scale=100, growth_interval=2)
        trainer = quiet(Net(), packs=[*packs, precision])
        seen = record(trainer, "post_step", lambda event: precision.loss_scale.value())
        trainer.fit(split(batches))
        return seen

    batches = list(loader(42))
    batches[6][1] *= 1e4
    with fp16_allowed():
        engines = scales(DeepSpeed(2, {"fp16": {"enabled": True}}))
        assert engines == scales() == [100, 200, 200, 100, 100, 200, 200]
        for setting in ("initial_scale_power", "loss_scale_window", "loss_scale"):
            with pytest.raises(ConfigError, match=r"contradicts Precision\((initial|growth)"):
                scales(DeepSpeed(2, {"fp16": {"enabled": True, setting: 8}}))
        with pytest.raises(ConfigError, match="scales no loss"):
            quiet(Net(), packs=[DeepSpeed(2, {"fp16": {"loss_scale": 8}}), "16-true"])


@pytest.mark.ranks(2)
def test_notes_and_features_that_are_off_do_no_harm():
    config = {
        "_comment": "for two GPUs",
        "zero_optimization": {"stage": 2, "//": "no offload"},
        "compile": {"deepcompile": False},
        "comms_config": {"enabled": True},
        "elasticity": {"enabled": False, "min_gpus": 2},
        "tensor_parallel": {"autotp_size": 1},
    }
    trainer = quiet(Net(), packs=[DeepSpeed(config=config)])
    trainer.fit(loader(12))
    assert_same(trainer, plain_loop(Net(), loader(12), window=2))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"type": "Adam", "Params": {"lr": 1}}}, "'Params'. Did you mean 'params'"),
        ({"optimizer": {"params": {"adam_w_mode": "false"}}}, "params.adam_w_mode = 'false'"),
        ({"optimizer": {"params": {"lr": "1e-2"}}}, "optimizer.params.lr = '1e-2', which is text"),
        ({"optimizer": {"params": {"betas": [0.9, "0.99"]}}}, "optimizer.params.betas"),
        ({"scheduler": {"params": [1]}}, r"scheduler.params = \[1\]"),
        ({"prescale_gradients": "False"}, "prescale_gradients = 'False'"),
        ({"zero_optimization": {"cpu_offload": "false"}}, "cpu_offload = 'false'"),
        ({"compile": {"deepcompile": True}}, "add the Compile pack"),
        ({"pipeline": {"stages": 2}}, "Only data parallelism"),
        ({"author": "me"}, "begin its name with an underscore"),
    ],
)
def test_a_mistake_in_the_config_is_named(config, message):
    with pytest.raises(ConfigError, match=message):
        DeepSpeed(config=config)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("config", "packs", "message"),
    [
        (
            {"zero_optimization": {"stage": 3}},
            [],
            r"stage = 3, which contradicts DeepSpeed\(stage=2",
        ),
        ({"bf16": {"enabled": True}}, ["fp32"], r"bf16.enabled = true.*Precision\('32-true'\)"),
        ({"bf16": {"enabled": False}}, ["bf16-true"], r"bf16.enabled = false.*bf16-true"),
        ({"bf16": {"enabled": "true"}}, [], "Write true, false"),
        (
            {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
            [],
            r"Add Precision\('bf16'\)",
        ),
        ({"gradient_clipping": 2}, [ClipNorm(1)], r"gradient_clipping = 2.*ClipNorm\(1.0\)"),
        ({"gradient_clipping": 0}, [ClipNorm(1)], r"gradient_clipping = 0.*ClipNorm\(1.0\)"),
        ({"gradient_clipping": 1}, [ClipValue(1)], r"ClipValue\(1.0\)"),
        ({"gradient_accumulation_steps": 4}, [], "steps = 4.*accumulate=1"),
        ({"train_batch_size": 7}, [], "train_batch_size = 7.*2 ranks"),
        ({"train_batch_size": 64}, [], "micro-batches of 32.*batch_size=3"),
        ({"optimizer": {"type": "SGD"}}, [], "optimizer.type = SGD.*trainer's AdamW"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1}}}, [], "lr = 1.*lr=0.05"),
        ({"scheduler": {"type": "WarmupLR"}}, [], "trainer's own scheduler"),
        ({"zero_optimisation": {}}, [], "Did you mean 'zero_optimization'"),
        ({"tensor_parallel": {"autotp_size": 2}}, [], "Only data parallelism"),
        ({"zero_optimization": {"overlap_com": True}}, [], "overlap_com"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, [], "needs ZeRO stage 3"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, [], 'Only "cpu"'),
    ],
)
def test_a_contradiction_names_both_sides(config, packs, message):
    def train():
        chosen = [DeepSpeed(2, config), *packs]
        quiet(model, mse, optimizer, scheduler=decay(optimizer), packs=chosen).fit(loader())

    optimizer = adam(model := Net())
    with pytest.raises(ConfigError, match=message):
        train()
    assert_same(model, Net(), tolerance=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "message"),
    [("backward", "both replace the backward"), ("optimizer_step", "holds shards")],
)
def test_replacing_a_stage_that_the_engine_owns_is_refused(stage, message):
    trainer = quiet(Net(), packs=["zero2"])
    trainer.replace(stage, lambda event: None)
    with pytest.raises(ConfigError, match=message):
        trainer.fit(loader())


def test_a_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "config.json"
    text = json.dumps(AUTOMATIC, indent=2)
    commented = text.replace("{", "{ // a note", 1).replace('"auto"\n}', '"auto",\n}')
    for content, encoding, newline in [(text, "utf-8-sig", "\r\n"), (commented, "utf-8", "\n")]:
        path.write_text(content, encoding=encoding, newline=newline)
        assert DeepSpeed(config="~/config.json").config.given == AUTOMATIC
    for content, message in [
        (text.encode("utf-16"), "UTF-8"),
        (text[:-20].encode(), r"line \d+"),
        (b'{"bf16": {}, "bf16": {}}', "twice"),
        (b"[]", "must be a JSON object"),
        (b"", "is empty"),
        (b" " * 2**21, "over 1 MiB"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            DeepSpeed(config=str(path))


def test_it_needs_no_compiler_and_prints_nothing(tmp_path):
    script = """if True:
        from tests.helpers import *
        from evtrain_plugins import DeepSpeed
        for stage in (2, 3):
            quiet(Net(), packs=[DeepSpeed(stage, offload_optimizer=stage == 2)]).fit(loader(6))
    """
    result = run_python("-c", script, env={"CXX": "false", "TORCH_EXTENSIONS_DIR": str(tmp_path)})
    assert (result.stdout, result.stderr, list(tmp_path.iterdir())) == ("", "", [])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 2, "round_robin_gradients": True, "cpu_offload": True},
        {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 20, "contiguous_gradients": False},
        {"stage": 1, "overlap_comm": True},
        {"stage": 3, "sub_group_size": 30, "stage3_param_persistence_threshold": 0},
    ],
)
def test_settings_for_speed_change_no_result(zero, tmp_path):
    def loss(model, batch):
        return mse(model, batch) if len(batch[0]) == 3 else model.first(batch[0]).mean()

    config = {"zero_optimization": zero, "sparse_gradients": False}
    # The second micro-batch of each rank does not reach the later layers.
    batches = [*loader(6), *loader(4, 2)]
    trainers = [
        quiet(Net(), loss, packs=packs, accumulate=2) for packs in ([DeepSpeed(config=config)], [])
    ]
    if zero["stage"] == 3:
        batches = list(loader(12))
    for trainer in trainers:
        trainer.fit(split(batches), epochs=2)
    assert_same(*trainers)
    trainers[0].save(tmp_path)
    trainers[1].load(tmp_path)
    assert_same(*trainers, tolerance=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_overflow_in_another_phases_gradients_loses_no_update(stage):
    class Product(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = torch.nn.Parameter(torch.ones(2))
            self.critic = torch.nn.Parameter(torch.full((2,), 2.0**-10))

        def forward(self):
            return self.actor.float() @ self.critic.float()

    # The actor's loss gives it a gradient of 1, and the critic one of 1024: too much once scaled.
    losses = {"critic": lambda model, _: model() * 0, "actor": lambda model, _: model() * 1024}
    model = Product()
    optimizers = {name: torch.optim.SGD([p], 0.125) for name, p in model.named_parameters()}
    config = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    with fp16_allowed():
        trainer = quiet(model, losses, optimizers, packs=[DeepSpeed(stage, config)])
        seen = record(trainer, "post_step", lambda event: model.actor.tolist())
        trainer.fit(split([torch.ones(1)] * 8))
    assert seen == [[weight] * 2 for weight in (0.875, 0.75, 0.625, 0.5)]
