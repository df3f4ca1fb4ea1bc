import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import evtrain
from evtrain import split
from evtrain_plugins import DDP
from tests.helpers import Net, adam, assert_ranks_agree, assert_same, loader, mse, plain_loop, quiet
from tests.sharding.backends import each, pack, under

pytestmark = [pytest.mark.ranks(2), each(["ddp", "ddp-torch", "ddp-one-hop"])]


def test_ranks_start_from_rank_zeros_weights(backend):
    trainer = under(backend, Net(seed=evtrain.world().rank))
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(seed=0), loader(), window=2))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameter_that_a_window_does_not_use_is_not_stepped(accumulate, backend):
    def build():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Linear(5, 3) for _ in range(4))

    def loss(experts, batch):
        return mse(experts[batch[2]], batch[:2])

    choices = [0, 1, 1, 1, 2, 2, 2, 2, 0, 2, 1]
    batches = [(*batch, choice) for batch, choice in zip(loader(33), choices, strict=True)]
    trainer = under(backend, build(), loss, accumulate=accumulate)
    trainer.fit(split(batches))

    expected = build()
    optimizer = adam(expected)
    for start in range(0, len(batches), 2 * accumulate):
        optimizer.zero_grad()
        window = batches[start : start + 2 * accumulate]
        torch.stack([loss(expected, batch) for batch in window]).mean().backward()
        optimizer.step()
    assert_same(trainer, expected)


def test_a_handler_may_add_a_term_on_a_parameter_that_forward_skips(backend):
    def build():
        model = Net()
        model.extra = nn.Parameter(torch.ones(3))
        return model

    trainer = under(backend, build())

    @trainer.on("pre_backward")
    def penalise(event):
        event.loss = event.loss + event.model.extra.square().sum()

    trainer.fit(loader(24))
    expected = plain_loop(
        build(), loader(24), window=2, loss=lambda m, b: mse(m, b) + m.extra.square().sum()
    )
    assert_same(trainer, expected)


def test_a_layer_thawed_by_hand_is_reduced(backend):
    def build():
        model = Net()
        model.first.requires_grad_(False)
        return model

    def flip(model):
        model.first.requires_grad_(True)
        model.head.requires_grad_(False)

    def loss_flipping_at_the_third_step(model, batch):
        calls.append(1)
        if len(calls) == 3:
            flip(model)
        return mse(model, batch)

    calls = []
    trainer = under(backend, build())
    trainer.on("pre_step", lambda event: flip(event.model), once=3)
    trainer.fit(loader())
    assert_same(
        trainer, plain_loop(build(), loader(), window=2, loss=loss_flipping_at_the_third_step)
    )
    assert_ranks_agree(trainer)


def test_reentrant_checkpointing(backend):
    chosen = DDP(find_unused_parameters=False) if backend == "ddp-torch" else pack(backend)

    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        return mse(lambda x: checkpoint(model, x, use_reentrant=True), (x, batch[1]))

    trainer = quiet(Net(), loss, accumulate=2, packs=[chosen])
    trainer.fit(loader())
    assert_same(trainer, plain_loop(Net(), loader(), window=4))


def test_a_second_trainer_takes_over_the_same_model(backend):
    model = Net()
    optimizer = adam(model)
    trainers = [quiet(model, mse, optimizer, packs=[pack(backend)]) for _ in range(2)]
    for trainer in [*trainers, trainers[0]]:
        trainer.fit(loader())
    assert_same(model, plain_loop(Net(), loader(), window=2, epochs=3))


def test_a_listeners_own_backward_pass_is_averaged_too(backend):
    trainer = under(backend, Net())
    trainer.on("post_backward", lambda event: mse(event.model, event.batch).backward())
    trainer.fit(loader(24))
    assert_same(trainer, plain_loop(Net(), loader(24), window=2, loss=lambda m, b: 2 * mse(m, b)))


def test_after_an_error_inside_backward_another_fit_goes_on(backend):
    def interrupt(gradient):
        hook.remove()
        raise KeyboardInterrupt

    trainer, data = under(backend), loader()
    trainer.fit(data, steps=1)
    hook = trainer.model.first.weight.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data)
    trainer.fit(data)
    assert_same(trainer, plain_loop(Net(), loader(), window=2))


def test_lazy_modules_are_refused(backend):
    with pytest.raises(evtrain.ConfigError, match="weight is lazy"):
        under(backend, nn.LazyLinear(3), optimizer=lambda m: torch.optim.SGD(m.parameters())).fit(
            loader()
        )


def test_sparse_and_channels_last_gradients(backend):
    def build():
        torch.manual_seed(0)
        convolution = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        return nn.ModuleList([nn.Embedding(5, 3, sparse=True), convolution])

    def loss(model, batch):
        rows = model[0]((batch[0][:, :4] > 0).long())
        return model[1](rows.view(-1, 2, 2, 3).permute(0, 3, 1, 2)).square().mean()

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    trainer = under(backend, build(), loss, optimizer)
    trainer.fit(loader())
    assert_same(trainer, plain_loop(build(), loader(), window=2, loss=loss, optimizer=optimizer))
    assert not trainer.model[1].weight.is_contiguous()
