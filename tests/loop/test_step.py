import copy

import pytest
import torch
from torch import nn

import evtrain
from evtrain import DEFAULT_PACKS, ConfigError, Signal, Trainer, per_rank, signals, split
from evtrain_plugins import ClipNorm
from tests.helpers import (
    Net,
    adam,
    assert_ranks_agree,
    assert_same,
    clip_norm,
    decay,
    line_loss,
    line_trainer,
    loader,
    mse,
    plain_loop,
    quiet,
    record,
    rows,
    sgd,
    shuffled,
    with_batch_norm,
)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_bare_loop_is_the_hand_written_loop_bit_for_bit(accumulate, workers):
    device = evtrain.world().device

    def build():
        model = nn.Sequential(Net(), nn.Dropout(0.3), nn.BatchNorm1d(3)).to(device)
        optimizer = adam(model)
        train = loader(24, 4, shuffle=True, num_workers=workers)
        return model, optimizer, decay(optimizer), train, loader()

    model, optimizer, scheduler, train, val = build()
    trainer = Trainer(
        model,
        mse,
        optimizer,
        scheduler=scheduler,
        packs=[ClipNorm(0.5)],
        without=DEFAULT_PACKS,
        accumulate=accumulate,
    )
    trainer.fit(train, val, epochs=3)

    model, optimizer, scheduler, train, val = build()
    for _ in range(3):
        for index, batch in enumerate(train, 1):
            (mse(model, [part.to(device) for part in batch]) / accumulate).backward()
            if index % accumulate == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        list(val)
    assert_same(trainer, model, tolerance=0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize("optimizer", [adam, sgd])
def test_a_window_is_one_large_batch(world_size, accumulate, optimizer):
    model = Net()
    built = optimizer(model)
    trainer = quiet(
        model, mse, built, scheduler=decay(built), accumulate=accumulate, packs=[ClipNorm(0.5)]
    )
    trainer.fit(shuffled(20), epochs=2)
    expected = plain_loop(
        Net(),
        shuffled(20),
        window=accumulate * world_size,
        epochs=2,
        optimizer=optimizer,
        schedule=decay,
        edit=clip_norm(0.5),
    )
    assert_same(trainer, expected)
    assert_ranks_agree(trainer)


def test_signals_come_in_the_documented_order():
    trainer, seen = line_trainer(accumulate=2), []
    for point in signals.ALL:
        if isinstance(point, Signal):
            trainer.on(point, lambda event, name=point.name: seen.append(name))
    trainer.veto("pre_optimizer_step", lambda event: event.step == 1)
    trainer.fit([rows(1)] * 3, [rows(1)])
    batch = "pre_backward post_backward"
    expected = f"""
        pre_train on_fit_start on_epoch_start
        pre_step {batch} {batch} pre_optimizer_step post_optimizer_step post_step on_metrics
        between_steps
        pre_step {batch} pre_optimizer_step on_skip post_step on_metrics
        on_eval_start on_eval_batch on_eval_end on_metrics on_epoch_end between_steps on_fit_end
    """
    assert seen == expected.split()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("signal", ["pre_step", "pre_backward", "pre_optimizer_step"])
def test_a_veto_on_one_rank_drops_the_window_on_all(world_size, signal):
    model = Net()
    optimizer = adam(model)
    trainer = quiet(model, mse, optimizer, scheduler=decay(optimizer), accumulate=2)
    if trainer.world.rank == world_size - 1:
        trainer.veto(signal, lambda event: "no", once=2)
    skips = record(trainer, "on_skip", lambda event: (event.step, event.reason))
    trainer.fit(loader(35))
    expected = plain_loop(Net(), loader(35), window=2 * world_size, skip=[1], schedule=decay)
    assert_same(trainer, expected)
    assert skips == [(1, "no")]
    assert trainer.state.updates == trainer.state.step - 1


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("signal", ["pre_step", "pre_backward", "pre_optimizer_step"])
def test_a_vetoed_window_leaves_no_trace(signal):
    model = with_batch_norm()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    optimizer = adam(model)
    scheduler = decay(optimizer)
    trainer = quiet(model, mse, optimizer, scheduler=scheduler, accumulate=2)
    trainer.fit(data := loader(36), steps=1)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    trainer.veto(signal, lambda event: trainer.world.rank == 0)
    trainer.fit(data, steps=3)
    after = [model.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert scheduler.last_epoch == 1


@pytest.mark.ranks(1, 2)
def test_the_loss_is_assignable_and_unscaled_before_backward(world_size):
    trainer = line_trainer(accumulate=4 // world_size, loss=lambda m, b: line_loss(m, b) + 8)
    seen = record(trainer, "pre_backward", lambda event: event.loss.item())

    @trainer.on("pre_backward")
    def triple(event):
        event.loss = 3 * event.loss

    trainer.replace("backward", lambda event: event.loss.backward())
    trainer.fit(split([rows(1), rows(2), rows(3), rows(6)]))
    assert set(seen) == {8}
    assert trainer.model.w.item() == -9


@pytest.mark.filterwarnings("ignore:Using backward")
def test_options_set_on_the_event_reach_backward():
    trainer = line_trainer(loss=lambda model, batch: ((model.w - batch) ** 2).sum())
    trainer.on("pre_backward", lambda event: setattr(event, "create_graph", True))
    graphs = record(trainer, "post_backward", lambda event: event.model.w.grad.requires_grad)
    trainer.train_step([rows(1)])
    assert graphs == [True]
    assert trainer.model.w.item() == 2


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("way", ["set_grad", "p.grad", "p.grad.data", "around clip"])
def test_guards_and_clipping_see_an_edited_gradient(way):
    trainer, norms = line_trainer(2, packs=[ClipNorm(1.0)]), []

    def edit(event, proceed=lambda: None):
        norms.append(event.grad_norm)
        if way == "set_grad":
            event.set_grad("w", event.grad("w") + torch.tensor([3.0, 3.5]).to(trainer.device))
        else:
            gradient = event.model.w.grad.data if way == "p.grad.data" else event.model.w.grad
            gradient.copy_(torch.tensor([3.0, 4.0]))
        norms.append(event.grad_norm)
        proceed()

    if way == "around clip":
        trainer.wrap("clip", edit)
    else:
        trainer.on("pre_optimizer_step", edit)
    trainer.veto("pre_optimizer_step", lambda event: norms.append(event.grad_norm))
    trainer.on("post_optimizer_step", lambda event: norms.append(event.grad_norm))
    trainer.train_step([rows([0, 0.5])])
    assert norms == ([0.5, 0.5, 5, 5] if way == "around clip" else [0.5, 5, 5, 5])
    assert trainer.model.w.tolist() == pytest.approx([-0.6, -0.8], abs=1e-6)


def test_the_norm_is_measured_once_for_guard_clip_and_log():
    trainer, measured = line_trainer(packs=[ClipNorm(1.0)]), []
    trainer.wrap("grad_norm", lambda event, proceed: measured.append(proceed()))
    trainer.veto("pre_optimizer_step", lambda event: event.grad_norm > 100)
    assert trainer.train_step([rows(3)])["grad_norm"] == 3
    assert len(measured) == 1


def test_wrong_gradient_edits_are_refused():
    trainer = line_trainer(2)
    for edit, message in [
        (lambda event: event.grad("ww"), "Did you mean 'w'"),
        (lambda event: event.set_grad("w", torch.zeros(1)), r"tensor of shape \[2\]"),
    ]:
        with trainer.on("pre_optimizer_step", edit), pytest.raises(ConfigError, match=message):
            trainer.train_step([rows([1, 1])])


def test_gradients_made_outside_a_window_do_not_leak_into_it():
    trainer = line_trainer()
    for _ in range(2):
        (100 * trainer.model.w.sum()).backward()
        trainer.train_step([rows(1)])
    assert trainer.model.w.item() == -2


@pytest.mark.ranks(1, 2)
def test_a_list_of_optimizers_steps_together(world_size):
    def both(model):
        matrices, others = groups = [[p for p in model.parameters() if p.ndim == n] for n in (2, 1)]
        assert all(groups)
        return [torch.optim.RMSprop(matrices, 0.01, eps=0.1), torch.optim.SGD(others, 0.1)]

    model = Net()
    trainer = quiet(model, mse, both(model))
    trainer.fit(loader(6, 6 // world_size))
    expected = Net().to(trainer.device)
    mse(expected, [part.to(trainer.device) for part in next(iter(loader(6, 6)))]).backward()
    for optimizer in both(expected):
        optimizer.step()
    assert_same(trainer, expected)


@pytest.mark.ranks(1, 2)
def test_lbfgs_gives_the_hand_written_loops_weights_and_counts(world_size):
    def build():
        model = Net().double().to(evtrain.world().device)
        return model, torch.optim.LBFGS(
            model.parameters(), max_iter=4, line_search_fn="strong_wolfe"
        )

    def loss(model, batch):
        calls.append(1)
        return mse(model, [part.double().to(trainer.device) for part in batch])

    def closure():
        optimizer.zero_grad()
        value = loss(expected, batch)
        value.backward()
        return value

    calls = []
    model, optimizer = build()
    trainer = quiet(model, loss, optimizer)
    trainer.fit(loader(24, 12 // world_size))
    trainer_calls, calls = len(calls), []
    expected, optimizer = build()
    for batch in loader(24, 12):  # noqa: B007
        optimizer.step(closure)
    assert_same(trainer, expected, tolerance=1e-9)
    assert (trainer_calls, trainer.state.updates) == (len(calls), 2)


def test_sparse_gradients_are_guarded_and_clipped():
    model = nn.Embedding(4, 1, sparse=True)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = quiet(model, lambda m, b: m(b).sum(), optimizer, packs=[ClipNorm(1.0)])
    trainer.train_step([torch.tensor([0] * 3 + [2] * 4)])
    assert model.weight.flatten().tolist() == pytest.approx([-0.6, 0, -0.8, 0], abs=1e-6)


@pytest.mark.ranks(2)
def test_listeners_may_differ_by_rank_but_replacements_may_not():
    trainer = line_trainer()
    if trainer.world.rank == 0:
        trainer.on("pre_optimizer_step", lambda event: event.grad_norm)
        trainer.wrap("forward", lambda event, proceed: proceed())
    trainer.fit(per_rank([rows(1)]))
    if trainer.world.rank == 1:
        trainer.replace("backward", lambda event: None, name="lazy")
    with pytest.raises(ConfigError, match=r"only rank 1 has \['replace backward by lazy'\]"):
        trainer.fit(per_rank([rows(1)]))
    assert trainer.model.w.item() == -1


@pytest.mark.ranks(2)
def test_ranks_with_different_settings_are_refused():
    rank = evtrain.world().rank
    with pytest.raises(ConfigError, match=r"differ in their settings.*max=2"):
        line_trainer(packs=[ClipNorm(1 + rank)]).train_step([rows(1)])
    with pytest.raises(ConfigError, match=r"differ in their arguments to fit.*steps=2"):
        line_trainer().fit(per_rank([rows(1)]), steps=1 + rank)


def test_a_dropped_first_window_leaves_no_trace_in_lazy_buffers():
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(5, 3))
    trainer = quiet(model, mse, torch.optim.SGD(model.parameters()))
    trainer.train_step([(torch.full((3, 5), torch.nan), torch.zeros(3, 3))])
    assert (model[0].running_mean.tolist(), model[0].num_batches_tracked) == ([0] * 5, 0)


def test_a_retried_step_counts_once():
    trainer = quiet(with_batch_norm(), accumulate=2)
    trainer.on("post_backward", lambda event: 1 / 0, once=True)

    @trainer.wrap("step")
    def retry(event, proceed):
        with pytest.raises(ZeroDivisionError):
            proceed()
        proceed()

    clean = quiet(with_batch_norm(), accumulate=2)
    assert trainer.train_step(list(loader(6))) == clean.train_step(list(loader(6)))
    assert_same(trainer, clean, tolerance=0)


def test_a_compiled_model_keeps_its_own_names():
    trainer = quiet(torch.compile(Net(), backend="eager"))
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader()))
