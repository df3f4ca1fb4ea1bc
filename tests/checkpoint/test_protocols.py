"""Modules, optimizers and schedulers are saved and loaded by their own methods."""

import copy
import warnings
from collections import deque

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import evtrain
from evtrain import CheckpointError, ConfigError, on_metric
from evtrain.cli import main
from evtrain_plugins import Checkpoint
from tests.conftest import on_ranks
from tests.helpers import (
    Net,
    assert_ranks_agree,
    assert_same,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
)
from tests.sharding.backends import BACKENDS, each, pack, under


class Forgetful(torch.optim.SGD):
    """It has a count that its state_dict lacks, one under no parameter, and a history in each."""

    def __init__(self, parameters, damping=0.5):
        super().__init__(parameters, 0.05)
        self.count, self.damping = 0, damping

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.state["total"] = self.state.get("total", 0) + 2
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            history = self.state[parameter].setdefault("history", deque(maxlen=2))
            history.append(parameter.grad.clone())
            parameter -= history[0] * self.damping / (self.count + self.state["total"])


class Averaging(torch.optim.Optimizer):
    """A wrapper that shares its groups with what it wraps, and has a state_dict of its own."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.05, eps=0.1)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for parameter, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow = state["slow"]


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def job(kind, folder, steps, backend="ddp", **options):
    optimizer = kind((model := Net()).parameters(), **options)
    packs = [pack(backend), Checkpoint(folder)]
    trainer = quiet(model, mse, optimizer, scheduler=halving(optimizer), packs=packs)
    trainer.fit(loader(24), steps=steps)
    return trainer


def resume(kind, backend, folder):
    trainer = [job(kind, folder, steps, backend) for steps in (2, 4)][-1]
    options = {"optimizer": lambda model: kind(model.parameters()), "schedule": halving}
    assert_same(trainer, plain_loop(Net(), loader(24), window=2, **options))


@pytest.mark.ranks(2)
@each(["ddp", "fsdp", "zero2", "oss"])
def test_state_outside_the_usual_form_resumes(backend, tmp_path):
    resume(Forgetful, backend, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.cpu
def test_a_wrapper_resumes_with_its_schedule(tmp_path):
    resume(Averaging, "ddp", tmp_path)


def begin(folder, backend):
    job(Forgetful, folder, 2, backend)


@pytest.mark.cpu
def test_state_that_cannot_be_divided_anew_is_refused_on_another_layout(tmp_path):
    on_ranks(2, begin, folder=tmp_path / "flat", backend="zero2")
    with pytest.raises(CheckpointError, match="Forgetful has state that cannot be divided"):
        job(Forgetful, tmp_path / "flat", 4)
    on_ranks(2, begin, folder=tmp_path / "whole", backend="ddp")
    assert job(Forgetful, tmp_path / "whole", 4).optimizers[0].count == 4


def test_an_attribute_that_never_changed_stays_the_scripts_and_others_roll_back(tmp_path):
    optimizer = Forgetful((model := Net()).parameters())
    (trainer := quiet(model, mse, optimizer)).save(tmp_path / "start")
    trainer.fit(loader(6))
    trainer.load(tmp_path / "start")
    assert optimizer.count == 0
    job(Forgetful, tmp_path / "run", 2)
    assert job(Forgetful, tmp_path / "run", 3, damping=0.1).optimizers[0].damping == 0.1


def test_state_that_cannot_be_stored_is_never_resumed_without(tmp_path):
    trainer = quiet(Net())
    trainer.fit(loader(3))
    trainer.optimizers[0].state[trainer.model.head.bias]["rule"] = lambda: 1
    trainer.save(tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks the optimizer's .*head\.bias.*rule"):
        quiet(Net()).load(tmp_path)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * (parameter.grad + torch.randn_like(parameter))


@pytest.mark.ranks(2)
def test_an_optimizer_that_draws_random_numbers_keeps_the_ranks_equal(tmp_path):
    def run(folder, steps):
        model = Net()
        torch.manual_seed(evtrain.world().rank + steps * (folder.name == "resumed" and steps > 2))
        trainer = quiet(model, mse, Noisy(model.parameters()), packs=[Checkpoint(folder)])
        trainer.fit(loader(24), steps=steps)
        return trainer

    resumed = [run(tmp_path / "resumed", steps) for steps in (2, 4)][-1]
    assert_ranks_agree(resumed)
    assert_same(resumed, run(tmp_path / "whole", 4), tolerance=0)


class Capped(torch.optim.Optimizer):
    """The cap hides its norms for as long as gradients are small."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            ratio = min(parameter.norm().item() / parameter.grad.norm().item(), 3.0)
            parameter -= self.param_groups[0]["lr"] * ratio * parameter.grad


@pytest.mark.ranks(2)
@each(["fsdp", "zero2", "oss"])
def test_an_optimizer_with_norms_is_right_or_refused(backend):
    def make(model):
        return Capped(model.parameters())

    if backend == "zero2":
        with pytest.raises(ConfigError, match="Capped needs whole parameters"):
            under(backend, optimizer=make)
        return
    (trainer := under(backend, optimizer=make)).fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=2, optimizer=make))


def renaming(seed=0):
    """Its keys leave a wrapper out, and one weight is stored in two halves."""

    def split_head(module, state, prefix, metadata):
        weight = state.pop(f"{prefix}weight")
        state[f"{prefix}left"], state[f"{prefix}right"] = weight[..., :3], weight[..., 3:]

    model = Net(seed)
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    model.blocks[0].inner.register_buffer("calls", torch.zeros(()))
    model.blocks[0].inner.register_forward_hook(lambda module, *_: module.calls.fill_(7) * 0 + _[1])
    model.head.register_state_dict_post_hook(split_head)
    return model


@pytest.mark.ranks(2)
@each(BACKENDS)
def test_a_model_that_renames_and_reshapes_its_entries(backend, tmp_path):
    for seed, steps in ((0, 2), (1, 4)):
        trainer = under(backend, renaming(seed), packs=[Checkpoint(tmp_path)])
        trainer.fit(loader(24), steps=steps)
    assert_same(trainer, plain_loop(renaming(), loader(24), window=2))


def quantised():
    with warnings.catch_warnings(action="ignore"):
        from torch.ao import quantization

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        return quantization.prepare_qat(model)


def lazy():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3))


def filling_in():
    def remember(module, inputs, output):
        if module.first is None:
            module.first = output.detach().mean(0)
        return output - module.first

    model = nn.Sequential(Net())
    model.register_buffer("first", None)
    model.register_forward_hook(remember)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [quantised, lazy, filling_in])
@pytest.mark.cpu
def test_tensors_that_take_shape_at_their_first_use(build, tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    for steps in (3, 8):
        trainer = quiet(model := build(), mse, sgd(model), packs=[Checkpoint(tmp_path)])
        trainer.fit(loader(24), steps=steps)
    assert_same(trainer, plain_loop(build(), loader(24), optimizer=sgd))


def test_a_buffer_that_the_model_does_not_take_changes_nothing(tmp_path):
    def build(size):
        model = Net(size)
        model.register_buffer("alike", torch.full((1,), size))
        model.register_buffer("table", torch.zeros(size))
        return model

    quiet(build(2)).save(tmp_path)
    with pytest.raises(CheckpointError, match=r"buffer table is .*2.* there, and .*3"):
        (trainer := quiet(build(3))).load(tmp_path)
    assert_same(trainer, build(3), tolerance=0)


@pytest.mark.cpu
def test_a_layer_that_is_replaced_after_a_fit_is_saved_as_it_is(tmp_path):
    (trainer := quiet(model := Net())).fit(loader())
    model.head = nn.Linear(7, 5)
    trainer.save(tmp_path)
    (other := copy.deepcopy(model)).head.reset_parameters()
    (loaded := quiet(other)).load(tmp_path, weights_only=True)
    assert_same(loaded, model, tolerance=0)
    assert_same(trainer, model, tolerance=0)
    with pytest.raises(ConfigError, match="that is not the model's"):
        trainer.fit(loader())


@pytest.mark.ranks(2)
@each(["fsdp", "zero2", "zero3", "oss"])
def test_under_sharding_a_replaced_layer_is_refused(backend, tmp_path):
    (trainer := under(backend)).fit(loader(6))
    trainer.model.head = nn.Linear(7, 5)
    with pytest.raises(ConfigError, match="replaced after the model was sharded"):
        trainer.save(tmp_path)


@pytest.mark.parametrize("by_epoch", [False, True])
def test_a_timm_scheduler_runs_and_resumes(by_epoch, tmp_path):
    schedulers = pytest.importorskip("timm.scheduler")

    def build():
        optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
        options = {"t_initial": 9, "warmup_t": 2, "t_in_epochs": by_epoch}
        return model, optimizer, schedulers.CosineLRScheduler(optimizer, **options)

    def note(event):
        rates.append(optimizer.param_groups[0]["lr"])

    rates = []
    for steps in (3, 8):
        model, optimizer, scheduler = build()
        trainer = quiet(model, mse, optimizer, scheduler=scheduler, packs=[Checkpoint(tmp_path)])
        trainer.on("pre_step", note)
        trainer.fit(loader(6), steps=steps)
    actual, rates, (_, optimizer, scheduler) = rates, [], build()
    for step in range(1, 9):
        note(None)
        scheduler.step_update(step)
        if step % 2 == 0:
            scheduler.step(step // 2)
    assert actual == rates != [rates[0]] * 8
    plateau = schedulers.PlateauLRScheduler(optimizer)
    with pytest.raises(ConfigError, match="steps on a metric"):
        quiet(_, mse, optimizer, scheduler=plateau)
    quiet(_, mse, optimizer, scheduler=on_metric(plateau, "val/loss")).fit(loader(6), loader(6))
    assert plateau.lr_scheduler.last_epoch == 1


def test_a_scheduler_that_cannot_be_stepped_is_refused_at_once():
    class Needy:
        def step(self, epoch):
            pass

    with pytest.raises(ConfigError, match=r"Needy.step takes \(epoch\)"):
        quiet(Net(), scheduler=Needy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.001}, "lr of group 0 was 0.1, and is 0.001"),
        ({"weight_decay": 0.5}, "weight_decay of group 0 was 0.01, and is 0.5"),
        ({"gamma": 0.8}, "gamma of scheduler 0 was 0.9, and is 0.8"),
    ],
)
def test_a_resume_says_when_the_scripts_settings_have_changed(change, message, tmp_path):
    def run(steps, gamma=0.9, lr=0.1, **options):
        optimizer = torch.optim.AdamW((model := Net()).parameters(), lr, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
        trainer = quiet(model, mse, optimizer, scheduler=scheduler, packs=[Checkpoint(tmp_path)])
        trainer.on("post_step", lambda event: trainer.set_lr(0.3), once=1)
        trainer.fit(loader(), steps=steps)
        return trainer

    run(2)
    with pytest.raises(CheckpointError, match=f"{message}.*Put that back.*keep_schedule=True"):
        run(4, **change)
    assert run(4, foreach=False).state.step == 4


def test_a_rollback_gives_a_handler_its_one_turn_back_but_not_the_one_that_rolls_back(tmp_path):
    trainer = quiet(Net())
    early, late = (
        record(trainer, "pre_step", once=True, when=lambda event, n=n: event.step >= n)
        for n in (0, 3)
    )
    trainer.on("between_steps", lambda event: trainer.save(tmp_path), once=2)
    trainer.on(
        "between_steps", lambda e: trainer.load(tmp_path), once=True, when=lambda e: e.step == 5
    )
    trainer.fit(loader())
    assert (early, late) == ([0], [3, 3])


def test_an_export_has_the_models_own_keys(tmp_path):
    def build():
        return nn.Sequential(checkpoint_wrapper(Net()))

    (trainer := quiet(build())).fit(loader(6))
    trainer.save(tmp_path / "saved")
    assert main(["checkpoint", "export", *(str(tmp_path / n) for n in ("saved", "out"))]) == 0
    (loaded := build()).load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    assert_same(loaded, trainer, tolerance=0)


def test_the_best_checkpoint_by_anything_but_a_loss_needs_a_mode(tmp_path):
    with pytest.raises(ConfigError, match="best when low or when high"):
        Checkpoint(tmp_path, best="val/accuracy")
