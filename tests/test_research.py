"""Unusual loops, against hand-written ones, on one process and under every backend."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import evtrain
from evtrain import ConfigError, every, split
from evtrain_plugins import SAM, Checkpoint, ClipNorm, Precision, Teacher
from tests.helpers import (
    Net,
    adam,
    assert_same,
    clip_norm,
    decay,
    groups,
    large_batches,
    line_trainer,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    rows,
    sgd,
)
from tests.sharding.backends import everywhere, pack, under


def windows(size=24):
    return large_batches(loader(size), evtrain.world().size)


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = Net()
        self.critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def critic_loss(self, batch):
        noise, real = batch
        fake = self.generator(noise).detach()
        return (F.softplus(self.critic(fake)) + F.softplus(-self.critic(real))).mean()

    def generator_loss(self, batch):
        return F.softplus(-self.critic(self.generator(batch[0]))).mean()

    def optimizers(self):
        return {"d": sgd(self.critic), "g": adam(self.generator)}


@everywhere
def test_a_gan_with_a_cadence_schedule_and_clip_for_each_phase(backend, tmp_path):
    for steps in (3, 8):
        optimizers = (model := GAN()).optimizers()
        trainer = quiet(
            model,
            {"d": GAN.critic_loss, "g": every(2, GAN.generator_loss)},
            optimizers,
            scheduler={name: decay(optimizer) for name, optimizer in optimizers.items()},
            packs=[pack(backend), ClipNorm({"d": 0.1, "g": 0.05}), Checkpoint(tmp_path)],
        )
        trainer.fit(loader(24 * trainer.world.size), steps=steps)

    optimizers = (expected := GAN()).optimizers()
    schedulers = {name: decay(optimizer) for name, optimizer in optimizers.items()}
    phases = {
        "d": (expected.critic_loss, expected.critic, 0.1),
        "g": (expected.generator_loss, expected.generator, 0.05),
    }
    for step, batch in enumerate(windows(24 * trainer.world.size), 1):
        for name in "d" if step % 2 else "dg":
            loss, module, limit = phases[name]
            expected.zero_grad()
            loss(batch).backward()
            clip_norm(limit)(module)
            optimizers[name].step()
            schedulers[name].step()
    assert_same(trainer, expected)
    assert (trainer.state.phase_updates, trainer.state.updates) == ({"d": 8, "g": 4}, 12)
    assert trainer.evaluate(loader(6)).keys() == {"d/loss", "g/loss"}


@everywhere
def test_an_overflow_in_one_phase_skips_that_phase_alone(backend):
    def critic_loss(model, batch):
        return model.critic_loss(batch) * (1e6 if trainer.state.step == 4 else 1)

    model, precision = GAN(), Precision("16-mixed", initial_scale=64)
    losses = {"d": critic_loss, "g": GAN.generator_loss}
    trainer = quiet(model, losses, model.optimizers(), packs=[pack(backend), precision])
    skips = record(trainer, "on_skip", lambda event: (event.step, event.phase))
    names = record(trainer, "on_metrics", lambda event: set(event.metrics))
    trainer.fit(loader(), steps=10)
    assert (trainer.state.phase_updates, skips) == ({"d": 9, "g": 10}, [(4, "d")])
    assert [precision.loss_scale.value(phase) for phase in "dg"] == [32, 64]
    assert names[0] == {"d/loss", "d/grad_norm", "g/loss", "g/grad_norm"}


@everywhere
def test_phases_may_share_a_trunk(backend, tmp_path):
    def actor(model, batch):
        return model(batch[0]).square().mean()

    for steps in (1, 24):
        optimizers = {"critic": adam(model := Net()), "actor": adam(model.blocks)}
        packs = [pack(backend), Checkpoint(tmp_path)]
        trainer = quiet(model, {"critic": mse, "actor": actor}, optimizers, packs=packs)
        trainer.fit(loader(24), steps=steps, epochs=1)
    phases = [(mse, adam(expected := Net())), (actor, adam(expected.blocks))]
    for batch, (loss, optimizer) in itertools.product(windows(), phases):
        expected.zero_grad()
        loss(expected, batch).backward()
        optimizer.step()
    assert_same(trainer, expected)


def test_wrong_phases_are_refused():
    optimizers = (model := GAN()).optimizers()
    with pytest.raises(ConfigError, match=r"loss has the phases \['d'\].*\['d', 'g'\]"):
        quiet(model, {"d": GAN.critic_loss}, optimizers)
    with pytest.raises(ConfigError, match="Unknown phase 'gen'"):
        quiet(model, dict.fromkeys("dg", GAN.critic_loss), optimizers, packs=[ClipNorm({"gen": 1})])


@everywhere
def test_sam_with_a_warm_up(backend):
    warm_up = partial(lr_scheduler.LinearLR, start_factor=0.2, total_iters=3)
    optimizer = sgd(model := Net())
    packs = [SAM(0.1), pack(backend), ClipNorm(0.3)]
    trainer = quiet(model, mse, optimizer, scheduler=(scheduler := warm_up(optimizer)), packs=packs)
    trainer.fit(loader(24))

    def second_gradient(model):
        batch, before = next(batches), copy.deepcopy(model.state_dict())
        norm = clip_norm(torch.inf)(model)
        for parameter in model.parameters():
            parameter.data += 0.1 * parameter.grad / norm
        model.zero_grad()
        mse(model, [part.to(trainer.device) for part in batch]).backward()
        model.load_state_dict(before)
        clip_norm(0.3)(model)

    batches, size = windows(), trainer.world.size
    expected = plain_loop(
        Net(), loader(24), window=size, optimizer=sgd, schedule=warm_up, edit=second_gradient
    )
    assert_same(trainer, expected)
    assert trainer.state.updates == scheduler.last_epoch == 8 // size


@everywhere
def test_a_schedule_free_optimizer_is_evaluated_and_left_in_eval_mode(backend):
    def make(model):
        kind = pytest.importorskip("schedulefree").AdamWScheduleFree
        return kind(groups(model), lr=0.05, eps=0.1)

    trainer = under(backend, optimizer=make)
    losses = record(trainer, "on_eval_end", lambda event: event.metrics["loss"])
    trainer.fit(loader(24), loader(6, 6), epochs=2)
    optimizer, expected_losses = make(expected := Net()), []
    for _ in range(2):
        optimizer.train()
        for batch in windows():
            optimizer.zero_grad()
            mse(expected, batch).backward()
            optimizer.step()
        optimizer.eval()
        expected_losses.append(mse(expected, next(iter(loader(6, 6)))).item())
    assert_same(trainer, expected)
    assert losses == pytest.approx(expected_losses, abs=1e-6)


@everywhere
def test_freeze_unfreeze_and_set_lr_from_one_rank_survive_a_resume(backend, tmp_path):
    def build():
        model = Net()
        model.mix.requires_grad_(False)  # as the base of a LoRA model
        return model

    def change(event):
        trainer = event.trainer
        {
            0: partial(trainer.freeze, "blocks.0", "head.b*"),
            2: partial(trainer.set_lr, 0.1),
            3: trainer.unfreeze,
        }.get(event.step, list)()

    for steps in (1, 3, 6):
        optimizer = adam(model := build())
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
        trainer = quiet(
            model, mse, optimizer, scheduler=scheduler, packs=[pack(backend), Checkpoint(tmp_path)]
        )
        trainer.freeze("first")
        if trainer.world.rank == 0:
            trainer.on("post_backward", change)
        trainer.fit(loader(36), steps=steps)

    optimizer = adam(expected := build())
    for step, batch in enumerate(itertools.islice(windows(36), 6)):
        expected.first.requires_grad_(step > 3)
        for part in (expected.blocks[0], expected.head.bias):
            part.requires_grad_(not 1 <= step <= 3)
        for group, base in zip(optimizer.param_groups, (0.05, 0.03), strict=True):
            group["lr"] = base / (step + 1) * (8 if step >= 3 else 1)
        optimizer.zero_grad()
        mse(expected, batch).backward()
        optimizer.step()
    assert_same(trainer, expected)


@pytest.mark.parametrize(
    "make",
    [
        decay,
        partial(lr_scheduler.CosineAnnealingLR, T_max=8, eta_min=0.01),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), decay(o)], [5]),
    ],
)
def test_set_lr_rescales_any_schedule(make):
    def rates(value):
        optimizer = sgd(model := Net())
        trainer = quiet(model, mse, optimizer, scheduler=make(optimizer))
        seen = record(trainer, "pre_step", lambda _: [g["lr"] for g in optimizer.param_groups])
        if value:
            trainer.on("post_step", lambda event: trainer.set_lr(value), once=2)
        trainer.fit(loader())
        return torch.tensor(seen[2:], dtype=torch.float64)

    plain = rates(None)
    torch.testing.assert_close(rates(0.002), plain * 0.002 / plain[0, 0])


def test_wrong_changes_are_refused():
    trainer = quiet(model := Net(), mse, torch.optim.SGD(model.head.parameters()))
    for change, message in [
        (lambda: trainer.freeze("hed.weight"), "Did you mean 'head.weight'"),
        (lambda: trainer.unfreeze("first"), "first.bias is in no optimizer"),
        (lambda: trainer.set_lr(0), "above zero"),
        (lambda: trainer.set_lr(1, phase="g"), "Unknown phase"),
    ]:
        with pytest.raises(ConfigError, match=message):
            change()


@everywhere
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("bf16-true", 8e-3)])
def test_a_teacher_is_frozen_placed_and_cast(backend, precision, tolerance):
    def distil(teacher):
        return lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]))

    teacher = nn.Sequential(Net(seed=5), nn.Dropout())
    trainer = under(backend, loss=distil(teacher), packs=[Teacher(teacher), precision])
    trainer.fit(loader(12))
    reference = distil(Net(seed=5).to(trainer.device))
    expected = plain_loop(Net(), loader(12), window=trainer.world.size, loss=reference)
    assert_same({k: v.float() for k, v in trainer.full_state_dict().items()}, expected, tolerance)
    assert not any(parameter.requires_grad for parameter in teacher.parameters())


@pytest.mark.ranks(1, 2)
def test_counters_of_micro_steps_and_items(world_size):
    trainer = line_trainer(accumulate=2)
    trainer.fit(split([rows(1, 1), rows(1), rows(1, 1, 1)]), epochs=2)
    assert (trainer.state.micro_steps, trainer.state.items) == (6, 12)


def test_a_load_brings_back_what_was_frozen(tmp_path):
    def trained():
        return {name for name, module in trainer.model.named_children() if is_trained(module)}

    def is_trained(module):
        return all(parameter.requires_grad for parameter in module.parameters())

    trainer = quiet(Net())
    trainer.freeze("first")
    trainer.fit(loader(6))
    trainer.save(tmp_path)
    saved = trained()
    trainer.unfreeze()
    trainer.freeze("head")
    trainer.load(tmp_path)
    assert trained() == saved == {"blocks", "mix", "unmix", "head"}

    trainer = quiet(Net())
    trainer.freeze("head")  # as a script for a second stage would
    trainer.load(tmp_path)
    assert trained() == saved - {"head"}
    trainer.unfreeze()
    assert trained() == saved | {"first"}


def test_set_lr_scales_a_tensor_once_though_groups_share_it():
    model = Net()
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=torch.tensor(0.5))
    quiet(model, optimizer=optimizer).set_lr(0.25)
    assert {float(group["lr"]) for group in optimizer.param_groups} == {0.25}
