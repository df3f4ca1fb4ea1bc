import pytest
import torch
import torch.nn.functional as F
from torch import nn

from evtrain import ConfigError, Trainer, per_rank, world
from tests.helpers import Net, adam, assert_same, dataset, decay, loader, mse, quiet


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: Trainer(m, mse, adam(Net())), "not the model's. Build it on this model's"),
        (lambda m: Trainer(m, mse, [adam(m), adam(m)]), "first.weight would be stepped twice"),
        (lambda m: Trainer(m, mse, None), "no optimizer"),
        (lambda m: Trainer(m, mse, torch.optim.Adam), "Pass a torch optimizer"),
        (lambda m: Trainer(mse, m, adam(m)), "Pass an nn.Module"),
        (lambda m: Trainer(nn.DataParallel(m), mse, adam(m)), "Pass `model.module`"),
        (lambda m: Trainer(m, nn.MSELoss(), adam(m)), r"function of \(model, batch\).*For example"),
        (lambda m: Trainer(m, F.mse_loss, adam(m)), "For example"),
        (lambda m: Trainer(m, lambda batch: 0, adam(m)), r"but it takes \(batch\)"),
        (lambda m: quiet(m, accumulate=0), "accumulate is 0"),
        (lambda m: quiet(m, accumulate=2.5), "whole number"),
        (lambda m: quiet(m, weight=3), r"function of \(batch\)"),
        (lambda m: quiet(m, device="gpu"), "is no device"),
        (lambda m: quiet(m, device="xla"), "not available"),
        (lambda m: quiet(m, scheduler=decay(adam(m))), "optimizer that the trainer does not have"),
        (lambda m: quiet(m, scheduler=0.9), "is no scheduler"),
        (lambda m: quiet(m, scheduler=decay), r"function of \(optimizer, steps\)"),
        (lambda m: quiet(m).on("pre_backwards", print), "Did you mean 'pre_backward'"),
    ],
)
def test_a_wrong_trainer_is_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build(Net())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.fit([]), "training data is empty"),
        (lambda t: t.fit(iter([])), "training data is empty"),
        (lambda t: t.fit(loader(2, drop_last=True)), "drop_last"),
        (lambda t: t.fit(loader(), []), "validation data is empty"),
        (lambda t: t.evaluate([]), "is empty"),
        (lambda t: t.fit(iter(loader()), epochs=2), "training data is a one-shot iterator"),
        (lambda t: t.fit(loader(), iter(loader()), epochs=2), "validation data is a one-shot"),
        (lambda t: t.fit(dataset()), "Put a dataset in a DataLoader"),
        (lambda t: t.fit(torch.zeros(4, 5)), "not an iterable of batches"),
        (lambda t: t.fit(loader(), epochs=-1), "epochs is -1"),
        (lambda t: t.fit(loader(), steps=1.5), "steps is 1.5"),
        (lambda t: t.fit(loader(), val_every=2), "no validation data"),
        (lambda t: t.train_step([]), "no batch"),
        (lambda t: t.train_step(dataset()[:3]), r"pass \[batch\]"),
        (lambda t: t.log("x", torch.ones(2)), "Log one number"),
        (lambda t: t.train_step([torch.ones(2, 5), torch.ones(2)]), r"pass \[batch\]"),
        (lambda t: t.log("x", "high"), "Log one number"),
    ],
)
def test_a_wrong_call_is_refused_before_any_weight_changes(call, message):
    trainer = quiet(Net())
    with pytest.raises(ConfigError, match=message):
        call(trainer)
    assert_same(trainer, Net(), tolerance=0)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, b: m(b[0]), r"shape \[3, 3\], not a scalar"),
        (lambda m, b: mse(m, b).detach(), "no graph: it was detached"),
        (lambda m, b: mse(m, b).detach().item(), "is a float"),
        (lambda m, b: None, "is None"),
        (lambda m, b: {"error": mse(m, b)}, r"without \"loss\": it has \['error'\]"),
    ],
)
def test_a_wrong_loss_is_refused_before_any_weight_changes(loss, message):
    trainer = quiet(Net(), loss)
    with pytest.raises(ConfigError, match=message):
        trainer.fit(loader())
    assert_same(trainer, Net(), tolerance=0)


@pytest.mark.ranks(1, 2)
def test_a_spent_iterator_is_refused_when_the_second_epoch_is_reached():
    trainer, data = quiet(Net()), per_rank(iter(loader(6)))
    with pytest.raises(ConfigError, match="one-shot"):
        trainer.fit(data, steps=5)
    assert trainer.state.step == 2


@pytest.mark.ranks(2)
def test_data_that_is_empty_on_every_rank_is_refused_on_every_rank():
    with pytest.raises(ConfigError, match="empty"):
        quiet(Net()).fit(per_rank([]))


def test_sharding_on_another_gpu_than_the_ranks_own_is_refused(monkeypatch):
    monkeypatch.setattr(world(), "device", torch.device("meta:0"))
    with pytest.raises(ConfigError, match=r"not on meta:1.*CUDA_VISIBLE_DEVICES"):
        quiet(Net(), packs=["fsdp"], device="meta:1")
