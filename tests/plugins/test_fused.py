import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import DataLoader, Subset, TensorDataset

from evtrain import Trace
from evtrain_plugins import ClipNorm
from tests.helpers import (
    Net,
    assert_same,
    clip_norm,
    dataset,
    decay,
    groups,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
)


def kernels_used(trainer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.fit(loader(3))
    return {event.name for event in profile.events() if "_fused_" in event.name}


def sometimes_unused(model, batch):
    """The head gets its first gradient late, and the last batch is short."""
    if len(batch[0]) == 3:
        return model.first(batch[0]).square().mean()
    return mse(model, batch)


@pytest.mark.parametrize(
    "make",
    [
        partial(Adam, eps=0.1),
        partial(Adam, eps=0.1, amsgrad=True, maximize=True, lr=0.001),
        partial(Adam, eps=0.1, decoupled_weight_decay=True),
        partial(AdamW, eps=0.1, betas=(0.8, 0.9)),
        SGD,
        partial(SGD, momentum=0.9, dampening=0.3),
        partial(SGD, momentum=0.9, nesterov=True),
    ],
)
@pytest.mark.parametrize("loss", [mse, sometimes_unused])
def test_the_kernel_gives_the_optimizers_own_weights_and_state(make, loss):
    def run(without):
        model = Net()
        optimizer = make(groups(model))
        trainer = quiet(model, loss, optimizer, scheduler=decay(optimizer), without=without)
        trainer.fit(loader(), epochs=2)
        return trainer, optimizer.state_dict()

    (fast, fast_state), (slow, slow_state) = run([]), run(["fused"])
    assert_same(fast, slow)
    assert fast_state["param_groups"] == slow_state["param_groups"]
    torch.testing.assert_close(
        {key: state for key, state in fast_state["state"].items() if state},
        slow_state["state"],
        check_device=False,
    )
    assert len(kernels_used(fast)) == 1


class Subclass(AdamW):
    pass


def hooked(parameters):
    optimizer = AdamW(parameters)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        Subclass,
        hooked,
        partial(AdamW, fused=False),
        partial(AdamW, foreach=True),
        partial(AdamW, lr=torch.tensor(0.01), foreach=False),
        torch.optim.RMSprop,
    ],
)
def test_it_steps_aside_for_what_the_user_chose(make):
    model = Net()
    trainer = quiet(model, mse, make(model.parameters()))
    assert kernels_used(trainer) == set()
    expected = plain_loop(Net(), loader(3), optimizer=lambda model: make(model.parameters()))
    assert_same(trainer, expected, tolerance=0)


@pytest.mark.parametrize("oddity", ["gradient", "parameter", "state", "channels_last"])
def test_unusual_memory_layouts_are_updated_rightly(oddity):
    def turned(tensor):
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)

    def run(without):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2)
        if oddity == "parameter":
            model.weight.data = turned(model.weight.data)
        if oddity == "channels_last":
            model.to(memory_format=torch.channels_last)
        optimizer = AdamW(model.parameters(), 0.1, eps=0.1)
        trainer = quiet(model, lambda m, x: m(x).square().mean(), optimizer, without=without)

        @trainer.on("pre_optimizer_step")
        def disturb(event):
            if oddity == "gradient":
                model.weight.grad = turned(model.weight.grad)
            if oddity == "state" and (state := optimizer.state.get(model.weight)):
                state["exp_avg"] = turned(state["exp_avg"])

        trainer.fit([torch.randn(2, 3, 4, 4) for _ in range(3)])
        return trainer

    assert_same(run([]), run(["fused"]))


def test_it_follows_state_and_groups_that_are_replaced_between_steps():
    def run(without):
        optimizer = AdamW((model := Net()).head.parameters(), 0.05, eps=0.1)
        trainer = quiet(model, mse, optimizer, without=without)
        changes = [
            lambda: optimizer.add_param_group({"params": list(model.first.parameters())}),
            lambda: optimizer.state[model.head.bias].update(
                exp_avg=torch.ones_like(model.head.bias)
            ),
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
            lambda: optimizer.param_groups[0].update(lr=0.2, betas=(0.5, 0.6)),
            lambda: setattr(model.head.weight, "data", model.head.weight.data / 2),
            lambda: optimizer.state.clear(),
        ]
        trainer.on("post_step", lambda event: changes[event.step % 6]() if event.step < 6 else None)
        trainer.fit(loader())
        return trainer

    assert_same(run([]), run(["fused"]))


@pytest.mark.parametrize("subset", [False, True])
def test_a_tensor_dataset_gives_the_loaders_own_batches_and_random_numbers(subset):
    def run(without):
        data = Subset(dataset(), range(-3, 14)) if subset else dataset()
        trainer = quiet(Net(), without=without)
        seen = record(trainer, "pre_backward", lambda event: (event.batch, torch.rand(1)))
        with mock.patch.object(
            TensorDataset, "__getitem__", autospec=True, side_effect=lookup
        ) as calls:
            trainer.fit(DataLoader(data, 3, shuffle=True), epochs=2)
        return seen, calls.call_count

    lookup = TensorDataset.__getitem__
    (fast, no_lookups), (slow, lookups) = run([]), run(["fused"])
    torch.testing.assert_close(fast, slow, atol=0, rtol=0)
    assert no_lookups == 0 < lookups


def test_a_users_replacement_takes_its_place():
    trainer = quiet(Net())
    trainer.replace("optimizer_step", lambda event: None)
    trainer.fit(loader(3))
    assert_same(trainer, Net(), tolerance=0)


def passing(event, proceed):
    return proceed()


@pytest.mark.parametrize("make", [AdamW, partial(SGD, lr=0.1, momentum=0.9), Subclass])
@pytest.mark.parametrize("onlooker", ["clip", "optimizer_step", "trace"])
def test_clipping_in_the_kernel_gives_the_same_bits_as_clipping_in_view(make, onlooker, tmp_path):
    def run(watched):
        model = Net()
        traces = [Trace(tmp_path, watch=True)] if watched and onlooker == "trace" else []
        trainer = quiet(model, mse, make(model.parameters()), packs=[ClipNorm(0.01), *traces])
        if watched and not traces:
            trainer.wrap(onlooker, passing)
        norms = record(trainer, "post_optimizer_step", lambda event: norm_of(model))
        trainer.fit(loader())
        assert norms == pytest.approx([0.01] * len(norms), rel=1e-4)
        return trainer

    assert_same(run(False), run(True), tolerance=0)


def norm_of(model):
    return nn.utils.get_total_norm(
        [p.grad for p in model.parameters() if p.grad is not None]
    ).item()


@pytest.mark.parametrize("stage", ["clip", "optimizer_step"])
def test_a_wrapper_finds_the_gradients_clipped(stage):
    trainer, norms = quiet(Net(), packs=[ClipNorm(0.01)]), []

    @trainer.wrap(stage)
    def look(event, proceed):
        if stage == "clip":
            proceed()
        norms.append(norm_of(event.model))
        if stage != "clip":
            proceed()

    trainer.fit(loader(3))
    assert norms == pytest.approx([0.01] * trainer.state.step, rel=1e-4)


def test_a_loss_of_a_tensor_subclass_has_its_own_backward_called():
    calls = []

    class Counted(torch.Tensor):
        def backward(self, **options):
            calls.append(options)
            super().backward(**options)

    trainer = quiet(Net(), lambda model, batch: mse(model, batch).as_subclass(Counted))
    trainer.fit(loader(3))
    assert len(calls) == trainer.state.step > 0


@pytest.mark.parametrize("first", [torch.contiguous_format, torch.channels_last])
def test_a_parameter_whose_memory_layout_changes_mid_run_is_updated_rightly(first):
    other = torch.channels_last if first == torch.contiguous_format else torch.contiguous_format

    def run(without):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=first)
        optimizer = AdamW(model.parameters(), 0.1, eps=0.1)
        trainer = quiet(model, lambda m, x: m(x).square().mean(), optimizer, without=without)

        @trainer.on("pre_optimizer_step", when=lambda event: event.step)
        def turn(event):
            model.weight.data = model.weight.data.contiguous(memory_format=other)
            model.weight.grad = model.weight.grad.contiguous()

        trainer.fit([torch.randn(2, 3, 4, 4) for _ in range(3)])
        return trainer

    assert_same(run([]), run(["fused"]))


@pytest.mark.parametrize("edit_first", [False, True])
def test_a_users_clip_may_edit_before_or_after_the_trainers_own(edit_first):
    def edit_and_clip(model, clip):
        steps = [lambda: [p.grad.add_(0.1) for p in model.parameters()], clip]
        for step in steps if edit_first else reversed(steps):
            step()

    trainer = quiet(Net())
    trainer.replace(
        "clip",
        lambda e: edit_and_clip(e.model, partial(e.gradients.clip, ClipNorm(0.1).clipping)),
    )
    trainer.fit(loader())
    expected = plain_loop(
        Net(), loader(), edit=lambda m: edit_and_clip(m, partial(clip_norm(0.1), m))
    )
    assert_same(trainer, expected)
