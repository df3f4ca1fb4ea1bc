import pytest
import torch
from torch import nn

import evtrain
from evtrain import DEFAULT_PACKS, ConfigError, NonFiniteError, Trainer, per_rank
from evtrain_plugins import (
    ActivationCheckpointing,
    ClipNorm,
    Compile,
    NonFinite,
    Precision,
    Teacher,
)
from tests.helpers import (
    Net,
    assert_ranks_agree,
    assert_same,
    decay,
    line_trainer,
    loader,
    mse,
    quiet,
    record,
    rows,
    sgd,
)
from tests.sharding.backends import each_on_ranks, under

MODES = {
    "32-true": (torch.float32, None),
    "16-true": (torch.float16, None),
    "bf16-true": (torch.bfloat16, None),
    "16-mixed": (torch.float32, torch.float16),
    "bf16-mixed": (torch.float32, torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_the_hand_written_loop_bit_for_bit(mode):
    dtype, autocast = MODES[mode]
    model = Net()
    packs = [Precision(mode, initial_scale=2.0**19, growth_interval=2), ClipNorm(0.5)]
    trainer = Trainer(model, mse, sgd(model), packs=packs, without=DEFAULT_PACKS)
    trainer.fit(loader(), epochs=2)

    device = trainer.device
    expected = Net().to(device, dtype)
    optimizer = sgd(expected)
    scaler = torch.GradScaler(device.type, 2.0**19, growth_interval=2, enabled=mode == "16-mixed")
    for batch in [*loader(), *loader()]:
        optimizer.zero_grad()
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            prediction = expected(batch[0].to(device, dtype))
            loss = nn.functional.mse_loss(prediction.float(), batch[1].to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert_same(trainer, expected, tolerance=0)
    assert (trainer.state.updates < trainer.state.step) == (mode == "16-mixed")
    assert trainer.predict(loader())[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "mode"), [("fp32", "32-true"), ("fp16", "16-mixed"), ("bf16", "bf16-mixed")]
)
def test_short_names(name, mode):
    assert Precision(name).dtypes == Precision(mode).dtypes
    assert f"Precision('{mode}')" in line_trainer(packs=[name]).explain()


def test_an_unknown_mode_is_refused():
    with pytest.raises(
        ConfigError, match=r"Unknown precision 'bf16-mix'. Did you mean 'bf16-mixed'"
    ):
        Precision("bf16-mix")


def test_adam_whose_eps_vanishes_in_fp16_is_refused():
    model = Net()
    trainer = quiet(model, mse, torch.optim.Adam(model.parameters()), packs=["16-true"])
    with pytest.raises(ConfigError, match="eps=1e-08 is zero in float16"):
        trainer.fit(loader())
    assert_same(model, Net(), tolerance=0)


def test_a_module_can_be_built_in_the_target_dtype():
    with Precision("bf16-true").init_context():
        layer = nn.Linear(2, 2)
    assert (layer.weight.dtype, torch.get_default_dtype()) == (torch.bfloat16, torch.float32)


def test_mixed_precision_widens_only_what_trains():
    model = Net().bfloat16()
    model.first.requires_grad_(False)
    quiet(model, packs=["bf16-mixed"]).fit(loader(3))
    assert (model.first.weight.dtype, model.head.weight.dtype) == (torch.bfloat16, torch.float32)


def test_optimizer_state_follows_the_conversion():
    model = Net()
    optimizer = sgd(model)
    quiet(model, mse, optimizer).fit(loader(3))
    quiet(model, mse, optimizer, packs=["bf16-true"]).fit(loader(3))
    assert optimizer.state[model.head.bias]["momentum_buffer"].dtype == torch.bfloat16


def test_optimizer_state_with_a_dtype_of_its_own_keeps_it():
    model = Net().bfloat16()
    optimizer = sgd(model)
    own = {"master": model.head.bias.detach().float(), "mask": model.head.bias > 0}
    optimizer.state[model.head.bias].update(own)
    quiet(model, mse, optimizer, packs=["bf16-true"]).fit(loader(3))
    assert all(optimizer.state[model.head.bias][key] is value for key, value in own.items())


@pytest.mark.ranks(1, 2)
def test_an_overflow_on_one_rank_skips_one_step_on_all(world_size):
    model, precision = Net(), Precision("16-mixed", initial_scale=256)
    optimizer = sgd(model)
    scheduler = decay(optimizer)
    trainer = quiet(model, mse, optimizer, scheduler=scheduler, packs=[precision])
    batches = list(loader(15))
    if trainer.world.rank == world_size - 1:
        batches[2][1] *= 1e4
    trainer.fit(per_rank(batches))
    assert (trainer.state.updates, scheduler.last_epoch, precision.loss_scale.value()) == (
        4,
        4,
        128,
    )
    assert_ranks_agree(trainer)


@pytest.mark.parametrize("signal", ["pre_step", "pre_backward", "pre_optimizer_step"])
def test_a_users_veto_is_no_overflow(signal):
    precision = Precision("16-mixed")
    trainer = line_trainer(packs=[precision])
    trainer.train_step([rows(float("inf"))])
    trainer.veto(signal, lambda event: "mine")
    trainer.train_step([rows(1)])
    assert precision.loss_scale.value() == 32768


@pytest.mark.ranks(1, 2)
def test_clipping_sees_unscaled_gradients(world_size):
    trainer = line_trainer(2, packs=[ClipNorm(1.0), "16-mixed"])
    trainer.train_step(
        [rows([3, 4] if world_size == 1 else [[6, 0], [0, 8]][evtrain.world().rank])]
    )
    assert trainer.model.w.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)


def test_overflows_count_as_bad_steps_only_at_the_floor():
    trainer = line_trainer(packs=[Precision("16-mixed", initial_scale=16), NonFinite(limit=3)])
    skips = record(trainer, "on_skip", before="nonfinite")
    with pytest.raises(NonFiniteError):
        trainer.fit([rows(float("nan"))] * 20)
    assert len(skips) == 4 + 3


def test_the_order_of_packs_changes_neither_weights_nor_logs():
    runs = []
    for order in [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2), (2, 0, 3, 1)]:
        packs = [Precision("16-mixed", initial_scale=2.0**17), ClipNorm(0.5), "nonfinite", "fused"]
        trainer = quiet(Net(), packs=[packs[index] for index in order], accumulate=2)
        logs = record(trainer, "on_metrics", lambda event: repr(event.metrics))
        trainer.fit(loader())
        runs.append((trainer, logs))
    for trainer, logs in runs:
        assert_same(trainer, runs[0][0], tolerance=0)
        assert logs == runs[0][1]
    assert trainer.train_step([next(iter(loader()))])["loss"] < 10


class Positions(nn.Module):
    """Constants of each kind, between layers that take one dtype."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.norm.running_var.uniform_(1, 2)
        self.register_buffer("theta", torch.rand(4), persistent=False)
        self.register_buffer("schedule", torch.rand(1, 4))
        self.register_buffer("angles", torch.rand(3, 4) * 4096)
        self.register_buffer("graph", torch.rand(4, 4))

    def forward(self, x):
        x = self.norm(self.first(x) @ self.graph)
        return self.last(x * (4096 * self.theta).cos() * self.schedule + self.angles[0].sin())


@each_on_ranks(["fsdp", "zero2"], plain=True)
def test_constants_keep_their_precision_whatever_their_names(backend):
    trainer = under(backend, Positions(), packs=["bf16-true"])
    trainer.fit(loader(12))
    assert trainer.state.updates == trainer.state.step
    for name in ("theta", "schedule", "angles"):
        assert torch.equal(getattr(trainer.model, name).cpu(), getattr(Positions(), name))


@each_on_ranks(["fsdp", "zero3"], plain=True)
def test_numbers_that_never_enter_the_model_keep_their_precision(backend):
    def loss(model, batch):
        x, reference = batch
        assert model(x).dtype == torch.bfloat16
        margin = (reference[:, 0] - reference[:, 1]).mean()
        return {"loss": model(x).mean() * margin, "margin": margin}

    trainer = under(backend, loss=loss, packs=["bf16-true", ActivationCheckpointing()])
    batch = torch.ones(2, 5), torch.tensor([[-1000.0, -1001.5]] * 2)
    assert trainer.train_step([batch])["margin"] == 1.5


@pytest.mark.parametrize("packs", [[], [Compile(backend="eager", fullgraph=True)]])
def test_inputs_are_narrowed_wherever_they_enter(packs):
    def loss(model, batch):
        x = batch[0]
        hidden = model.first(x) + teacher(x) + model.blocks[0](torch.ones(7, device=x.device))
        return (model.head(hidden) + model(x=x)).mean()

    teacher = nn.utils.parametrizations.weight_norm(nn.Linear(5, 7, bias=False))
    trainer = quiet(Net(), loss, packs=["bf16-true", Teacher(teacher), *packs])
    trainer.fit(loader(6))
    assert trainer.state.updates == 2
    assert trainer.model.float()(torch.ones(5, device=trainer.device)).dtype == torch.float32


@pytest.mark.parametrize("name", ["l1", "smooth_l1", "binary_cross_entropy_with_logits"])
def test_torchs_losses_take_a_float32_target(name):
    criterion = getattr(nn.functional, name, None) or getattr(nn.functional, f"{name}_loss")
    trainer = quiet(Net(), lambda m, b: criterion(m(b[0]), b[1].sigmoid()), packs=["bf16-true"])
    trainer.fit(loader(3))
    assert trainer.state.updates == 1


def test_a_number_that_meets_a_weight_by_hand_gets_advice():
    trainer = quiet(Net(), lambda m, b: (b[0] @ m.first.weight.T).mean(), packs=["bf16-true"])
    with pytest.raises(RuntimeError, match="only what enters the model"):
        trainer.fit(loader(3))
