"""A handler's changes to weights and gradients count under every backend, or are refused."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from evtrain import ConfigError
from evtrain_plugins import EMA, DeepSpeed
from tests.helpers import Net, assert_same, loader, mse, plain_loop, quiet
from tests.sharding.backends import ALIKE, BACKENDS, each, pack

pytestmark = pytest.mark.ranks(2)
everywhere = each([*BACKENDS, "ddp-torch", "zero2-offload"], soak=ALIKE)


def sgd(model):
    """Neither scale-invariant nor clipped, so that every wrong gradient shows."""
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def build(backend, model=None, loss=mse, packs=(), optimizer=sgd):
    model = Net() if model is None else model
    # At its default threshold, ZeRO-3 keeps parameters this small whole, and so editable.
    chosen = DeepSpeed(3) if backend == "zero3" else pack(backend)
    return quiet(model, loss, optimizer(model), packs=[chosen, *packs])


def expected(before=None, after=None, model=None, loss=mse):
    def make(model):
        optimizer = sgd(model)
        if after:
            optimizer.register_step_post_hook(lambda *_: after(model))
        return optimizer

    model = Net() if model is None else model
    return plain_loop(model, loader(18), window=2, optimizer=make, edit=before, loss=loss)


def attach(trainer, where, edit):
    verb, point = where.split()

    def before(event, proceed):
        edit(event.model)
        proceed()

    def after(event, proceed):
        proceed()
        edit(event.model)

    if verb in ("before", "after"):
        trainer.wrap(point, before if verb == "before" else after)
    else:
        getattr(trainer, verb)(point, lambda event: edit(event.model))


@torch.no_grad()
def shrink(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def assign(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9


def clamp_gradients(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.clamp_(-0.02, 0.02)


def assign_gradients(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data = parameter.grad.data * 0.5


@everywhere
@pytest.mark.parametrize(
    "where", ["after finish_gradients", "replace clip", "before optimizer_step"]
)
def test_an_edit_of_gradients_counts(backend, where):
    attach(trainer := build(backend), where, clamp_gradients)
    trainer.fit(loader(18))
    assert_same(trainer, expected(before=clamp_gradients))


@everywhere
@pytest.mark.parametrize(
    ("where", "when"),
    [
        ("on pre_optimizer_step", "before"),
        ("before optimizer_step", "before"),
        ("on post_backward", "before"),
        ("after optimizer_step", "after"),
        ("after step", "after"),
        ("on on_metrics", "after"),
    ],
)
def test_an_edit_of_weights_counts(backend, where, when):
    attach(trainer := build(backend), where, shrink)
    trainer.fit(loader(18))
    assert_same(trainer, expected(**{when: shrink}))


@everywhere
def test_an_edit_between_two_optimizers_undoes_neither(backend):
    def pair(model):
        parameters = list(model.parameters())
        return [
            torch.optim.SGD(part, 0.1, momentum=0.5) for part in (parameters[:3], parameters[3:])
        ]

    def run(name):
        attach(trainer := build(name, optimizer=pair), "after optimizer_step", shrink)
        trainer.fit(loader(18))
        return trainer

    assert_same(run(backend), run("ddp"))


@everywhere
def test_an_average_is_of_the_edited_weights(backend):
    def run(name):
        attach(trainer := build(name, packs=[ema := EMA(0.5)]), "on post_optimizer_step", shrink)
        trainer.fit(loader(18))
        return ema.full_state_dict()

    assert_same(run(backend), run("ddp"))


@everywhere
@pytest.mark.parametrize("what", ["weights", "gradients"])
def test_assigned_data_is_trained_and_saved(backend, what, tmp_path):
    trainer = build(backend)
    if what == "weights":
        attach(trainer, "on post_step", assign)
    else:
        attach(trainer, "on pre_optimizer_step", assign_gradients)
    if backend == "fsdp":
        with pytest.raises(ConfigError, match="data was assigned"):
            trainer.fit(loader(18))
        return
    trainer.fit(loader(18))
    trainer.save(tmp_path)
    (loaded := quiet(Net())).load(tmp_path, weights_only=True)
    edits = {"after": assign} if what == "weights" else {"before": assign_gradients}
    assert_same(loaded, expected(**edits))


@each(["zero0", "zero1", "sddp"])
def test_a_handlers_own_backward_pass_is_refused_where_it_would_not_be_reduced(backend):
    trainer = build(backend)
    trainer.on("post_backward", lambda event: mse(event.model, event.batch).backward())
    with pytest.raises(ConfigError, match="backward pass besides the trainer's"):
        trainer.fit(loader(18))
    assert_same(trainer, Net(), tolerance=0)


class Reentrant(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


@each(["ddp", "fsdp", "zero1", "sddp"])
def test_reentrant_checkpointing_of_two_calls(backend):
    def twice(model, batch):
        return mse(model, batch) + model(2 * batch[0]).square().mean()

    trainer = build(backend, Reentrant(), twice)
    if backend == "sddp":
        with pytest.raises(ConfigError, match="use_reentrant=False"):
            trainer.fit(loader(18))
        return
    trainer.fit(loader(18))
    assert_same(trainer, expected(model=Reentrant(), loss=twice))


@each(["fsdp"])
def test_a_hook_that_would_be_lost_is_refused(backend):
    (model := Net()).head.weight.register_hook(lambda gradient: gradient / 2)
    with pytest.raises(ConfigError, match=r"head\.weight has a gradient hook"):
        build(backend, model).fit(loader())


def test_an_embedding_that_changes_itself_is_refused():
    with pytest.raises(ConfigError, match="0 has max_norm"):
        build("ddp", nn.Sequential(nn.Embedding(3, 2, max_norm=1)))


@each(["zero2"])
def test_an_edit_by_a_handler_that_then_removes_itself_counts(backend):
    def run(name):
        trainer = build(name)
        handle = trainer.on("post_step", lambda event: (shrink(event.model), handle.remove()))
        trainer.fit(loader(18))
        return trainer

    assert_same(run(backend), run("ddp"))


@each(["zero1", "zero3", "oss", "sddp"], soak=["oss"])
@pytest.mark.parametrize("edit", [shrink, assign])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("by", ["hook", "wrapper"])
def test_an_edit_right_around_the_optimizer_counts(backend, edit, when, by):
    trainer = build(backend)
    (optimizer,) = trainer.optimizers
    if by == "wrapper":
        attach(trainer, f"{when} optimizer_step", edit)
    elif when == "after":
        optimizer.register_step_post_hook(lambda *_: edit(trainer.model))
    else:
        optimizer.register_step_pre_hook(lambda *_: shrink(trainer.model))
    trainer.fit(loader(18))
    assert_same(trainer, expected(**{when: shrink}))


@each(["zero1", "zero3"])
@pytest.mark.parametrize("where", ["on pre_optimizer_step", "before optimizer_step"])
def test_an_edit_through_the_optimizers_groups_is_not_undone(backend, where):
    def shrink_held(model):
        for parameter in trainer.optimizers[0].param_groups[0]["params"]:
            parameter.data.mul_(0.9)

    attach(trainer := build(backend), where, shrink_held)
    trainer.fit(loader(18))
    assert_same(trainer, expected(before=shrink))


@each(["zero2"])
@pytest.mark.parametrize("options", [{}, {"fillers": True}, {"concern": int}])
def test_an_edit_counts_whatever_the_handlers_options(backend, options):
    trainer = build(backend)
    trainer.wrap("backward", lambda event, proceed: (proceed(), shrink(event.model)), **options)
    trainer.fit(loader(18))
    assert_same(trainer, expected(before=shrink))


@each(["fsdp", "zero1", "zero3"], soak=["fsdp", "zero1"])
@pytest.mark.ranks(1, 2)
@pytest.mark.isolated
@pytest.mark.parametrize("vetoed", ["pre_backward", "pre_optimizer_step"])
@pytest.mark.parametrize("where", ["before micro_batch", "after step", "on on_skip"])
def test_an_edit_in_a_vetoed_window_counts(backend, vetoed, where):
    def run(name):
        attach(trainer := build(name), where, shrink)
        trainer.veto(vetoed, lambda event: event.step == 1)
        trainer.fit(loader(18))
        return trainer

    assert_same(run(backend), run("ddp"))


def halves(stage):
    return DeepSpeed(stage, {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}})


@each(["zero2", "zero3"])
@pytest.mark.parametrize("where", ["on post_backward", "before optimizer_step", "on post_step"])
@pytest.mark.parametrize("through", ["the model", "the groups", "both"])
def test_with_master_copies_an_edit_of_either_side_counts(backend, where, through):
    def edit(model):
        if through != "the groups":
            model.head.bias.data.fill_(2)
        if through != "the model":
            optimizer.param_groups[0]["params"][0].data.fill_(
                3 + 2**-12
            )  # which 16 bits cannot hold

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    trainer = quiet(model, mse, optimizer, packs=[halves(int(backend[-1]))])
    attach(trainer, where, edit)
    trainer.fit(loader(12))
    first = optimizer.param_groups[0]["params"][0]
    trainer.layout.publish()
    assert (trainer.full_state_dict()["head.bias"] == 2).all() == (through != "the groups")
    assert (first == 3 + 2**-12).all() == (through != "the model")


@each(["zero1", "zero2", "zero3"], soak=["zero1"])
@pytest.mark.parametrize("bits", [pytest.param(32, marks=pytest.mark.soak), 16])
def test_a_listener_that_only_looks_costs_no_operation_and_no_message(backend, bits):
    def cost(listening):
        chosen = halves(int(backend[-1])) if bits == 16 else backend
        trainer, data = quiet(Net(), packs=[chosen]), loader(24)
        for signal in ("pre_step", "post_backward", "post_optimizer_step", "post_step"):
            if listening:
                trainer.on(signal, lambda event: None)
        trainer.fit(data, steps=3)
        before = trainer.world.exchanges
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.fit(data, steps=4)
        names = (event.name for event in profile.events())
        return trainer.world.exchanges - before, sum(name.startswith("aten::") for name in names)

    assert cost(listening=True) == cost(listening=False)


@each(["zero1", "zero2"])
def test_in_float32_the_shards_are_the_models_own_memory(backend):
    layout = build(backend).layout
    for name, shard in layout.shards().items():
        if shard.weight.numel():
            assert shard.weight.data_ptr() == shard.cut(layout.parameters[name]).data_ptr()


@each(["zero1", "zero3"])
def test_an_edit_by_an_optimizer_hook_that_is_added_later_counts(backend):
    def run(name):
        trainer, data = build(name), loader(18)
        trainer.fit(data, steps=1)
        trainer.optimizers[0].register_step_post_hook(lambda *_: shrink(trainer.model))
        trainer.fit(data)
        return trainer

    assert_same(run(backend), run("ddp"))
