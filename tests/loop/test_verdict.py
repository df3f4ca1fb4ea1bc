"""The update is queued before the host reads the verdict, and a dropped one leaves no trace."""

import copy
import math
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.overrides import TorchFunctionMode

import evtrain
from evtrain import ConfigError, Signal, Trace, VetoIf, signals, split
from evtrain_plugins import EMA, SAM, ClipNorm, CSVLogger, Fused, Precision
from tests.helpers import (
    Net,
    assert_ranks_agree,
    assert_same,
    clip_norm,
    decay,
    groups,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    with_batch_norm,
)
from tests.sharding.backends import BACKENDS, each, pack

OPTIMIZERS = {
    "adam": lambda model: Adam(groups(model), 0.05, eps=0.1),
    "adamw": lambda model: AdamW(groups(model), 0.05, eps=0.1),
    "adamw-fused": lambda model: AdamW(groups(model), 0.05, eps=0.1, fused=True),
    "sgd": lambda model: SGD(groups(model), 0.05),
    "momentum": lambda model: SGD(groups(model), 0.05, momentum=0.9, dampening=0.5),
    "rmsprop": lambda model: torch.optim.RMSprop(groups(model), 0.01, eps=0.1),
}


def queued(*packs, model=None, optimizer="adamw", **options):
    model = (Net() if model is None else model).to(evtrain.world().device)
    built, packs = OPTIMIZERS[optimizer](model), [*packs, Fused(queue_on_cpu=True)]
    return quiet(model, mse, built, scheduler=decay(built), packs=packs, **options)


@contextmanager
def kernels_and_reads():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = function.__name__
            if name in ("item", "tolist", "__float__", "__int__", "__bool__", "equal"):
                seen.append("read")
            elif name.startswith("_fused_") and seen[-1:] != ["update"]:
                seen.append("update")
            return function(*args, **(kwargs or {}))

    seen = []
    with Spy():
        yield seen


def order_of_a_later_step(trainer):
    batch = next(iter(loader()))
    for _ in range(4):  # the first windows also make state, and check the weights
        trainer.train_step([batch])
    with kernels_and_reads() as seen:
        trainer.on("post_optimizer_step", lambda event: seen.append("post_optimizer_step"))
        trainer.train_step([batch])
    return seen[: seen.index("post_optimizer_step")]


def poisoned(size, *indices):
    batches = list(loader(size))
    for index in indices:
        batches[index][0][0, 0] = math.nan
    return split(batches)


@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name != "rmsprop"])
def test_the_update_is_queued_before_the_one_read(optimizer):
    trainer = queued(ClipNorm(0.1), optimizer=optimizer)
    assert order_of_a_later_step(trainer) == ["update", "read"]
    assert "update: queued before the host reads the verdict" in trainer.explain()


def test_loss_scaling_a_logger_and_an_average_join_in(tmp_path):
    precision = Precision("16-mixed", initial_scale=8)
    trainer = queued(ClipNorm(0.1), precision, CSVLogger(tmp_path), EMA())
    assert order_of_a_later_step(trainer) == ["update", "read"]


@pytest.mark.ranks(2)
@each(["ddp", "fsdp"])
def test_backends_join_in(backend):
    assert order_of_a_later_step(queued(ClipNorm(0.1), pack(backend))) == ["update", "read"]


def test_a_guard_that_returns_a_tensor_joins_in():
    trainer = queued(ClipNorm(0.1))
    trainer.veto("pre_optimizer_step", lambda event: event.norm > 100)
    assert order_of_a_later_step(trainer) == ["update", "read", "read"]


def test_a_guard_that_reads_the_norm_is_heard_first_and_named():
    trainer = queued(ClipNorm(0.1))
    trainer.veto("pre_optimizer_step", lambda event: event.grad_norm > 100, name="spikes")
    assert order_of_a_later_step(trainer) == ["read", "update"]
    assert "has read the verdict, because spikes reads event.grad_norm" in trainer.explain()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (partial(queued, optimizer="rmsprop"), "RMSprop has no fused kernel"),
        (lambda: queued(SAM()), "SAM.step runs on [optimizer_step]"),
        (lambda: queued(Trace()), "a trace records each verdict"),
        (lambda: quiet(Net(), device="cpu"), "that is quicker on a CPU"),
    ],
)
def test_explain_says_why_the_host_reads_first(build, cause):
    assert f"update: after the host has read the verdict, because {cause}" in build().explain()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_with_bad_windows_first_and_later_it_is_the_plain_loop(world_size, optimizer):
    trainer = queued(ClipNorm(0.3), optimizer=optimizer)
    skips = record(trainer, "on_skip", lambda event: (event.step, event.reason))
    trainer.fit(poisoned(18 * world_size, 0, 4 * world_size - 1))
    expected = plain_loop(
        Net(),
        loader(18 * world_size),
        window=world_size,
        optimizer=OPTIMIZERS[optimizer],
        schedule=decay,
        edit=clip_norm(0.3),
        skip=[0, 3],
    )
    assert_same(trainer, expected)
    assert skips == [(0, "non-finite gradients"), (3, "non-finite gradients")]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_window_that_the_device_drops_leaves_no_trace(optimizer, good_steps):
    def state():
        parts = [trainer.model.state_dict(), dict(trainer.optimizers[0].state_dict()["state"])]
        return copy.deepcopy(parts), trainer.schedules.all[0].scheduler.last_epoch

    trainer, data = queued(ClipNorm(0.3), model=with_batch_norm(), optimizer=optimizer), loader()
    trainer.fit(data, steps=good_steps)
    before = state()
    trainer.veto("pre_optimizer_step", lambda event: event.norm > 0)
    trainer.fit(data, steps=good_steps + 2)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)


def test_signals_keep_their_order():
    def run(trainer):
        seen = []
        for point in signals.ALL:
            if isinstance(point, Signal):
                trainer.on(point, lambda event, name=point.name: seen.append((name, event.step)))
        trainer.fit(poisoned(12, 2))
        return seen

    assert run(queued()) == run(quiet(Net(), without=["fused"]))


def test_an_overflow_backs_the_scale_off_as_when_read_first():
    def run(queue_on_cpu):
        precision = Precision("16-mixed", initial_scale=2**20, growth_interval=2)
        trainer = quiet(Net(), packs=[precision, ClipNorm(0.3), Fused(queue_on_cpu)])
        seen = record(trainer, "post_step", lambda e: (e.reason, precision.loss_scale.value()))
        trainer.fit(loader(36))
        return trainer, seen

    (trainer, seen), (read_first, expected) = run(True), run(False)
    assert seen == expected
    assert 0 < trainer.state.updates < trainer.state.step
    assert_same(trainer, read_first)


@pytest.mark.ranks(2)
@each(BACKENDS)
@pytest.mark.parametrize("other_rank", ["has no guard", "reads the norm", "vetoes on the host"])
def test_a_tensor_from_one_ranks_guard_drops_the_window_on_all(backend, other_rank):
    def picky(event):
        return VetoIf((event.norm > 0) & (event.step == 1), "too steep")

    trainer = queued(pack(backend), ClipNorm(0.3))
    if trainer.world.rank == 1:
        trainer.veto("pre_optimizer_step", picky)
    elif other_rank == "reads the norm":
        trainer.veto("pre_optimizer_step", lambda event: event.grad_norm > 100)
    elif other_rank == "vetoes on the host":
        trainer.veto("pre_optimizer_step", lambda event: event.step == 1 and "too steep")
    skips = record(trainer, "on_skip", lambda event: (event.step, event.reason))
    trainer.fit(loader(24))
    assert skips == [(1, "too steep")]
    options = {"window": 2, "schedule": decay, "edit": clip_norm(0.3), "skip": [1]}
    assert_same(trainer, plain_loop(Net(), loader(24), **options))
    assert_ranks_agree(trainer)


@pytest.mark.parametrize("stage", ["clip", "optimizer_step"])
def test_a_users_wrapper_never_meets_a_window_that_is_dropped(stage):
    trainer, steps = queued(), []
    trainer.wrap(stage, lambda event, proceed: steps.append(event.step) or proceed())
    trainer.fit(poisoned(9, 1))
    assert steps == [0, 2]


def test_a_reason_with_a_condition_works_at_any_guard_and_in_a_trace():
    trainer = queued(trace := Trace())
    trainer.veto("pre_step", lambda event: VetoIf(torch.tensor(event.step == 0), "early"))
    trainer.fit(poisoned(9, 2))
    assert [span.veto for span in trace.spans() if span.veto] == ["early", "non-finite gradients"]


def test_a_guard_must_return_one_boolean():
    trainer = queued()
    trainer.veto("pre_optimizer_step", lambda event: torch.zeros(2))
    with pytest.raises(ConfigError, match=r"tensor of shape \[2\]. Return one boolean"):
        trainer.fit(loader())
