import pytest
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, update_bn

import evtrain
from evtrain import ConfigError
from evtrain.cli import main
from evtrain_plugins import EMA, SWA, Checkpoint
from tests.helpers import (
    Net,
    adam,
    assert_same,
    dataset,
    large_batches,
    line_trainer,
    loader,
    mse,
    quiet,
    rows,
    weights,
    with_batch_norm,
)
from tests.sharding.backends import each_on_ranks, everywhere, under


def steps_by_hand(model, skip=(), frozen_until=0):
    optimizer = adam(model)
    for step, batch in enumerate(large_batches(loader(36), evtrain.world().size)):
        next(model.children()).requires_grad_(step >= frozen_until)
        if step not in skip:
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
            yield step + 1


@everywhere
def test_ema_through_a_veto_a_thaw_validation_and_a_resume(backend, tmp_path):
    for limit in ({"steps": 3}, {"epochs": 1}):
        trainer = under(backend, packs=[ema := EMA(0.8), Checkpoint(tmp_path / "run")])
        trainer.freeze("first")
        trainer.veto("pre_optimizer_step", lambda event: True, once=2)
        trainer.on("post_step", lambda event: event.trainer.unfreeze(), once=4)
        trainer.fit(loader(36), loader(5), val_every=2, **limit)

    average = weights(expected := Net())
    for _ in steps_by_hand(expected, skip=[1], frozen_until=4):
        average = {k: 0.8 * average[k] + 0.2 * v for k, v in weights(expected).items()}
    assert_same(trainer, expected)
    assert_same(ema.full_state_dict(), average)
    expected.load_state_dict(average)
    assert trainer.evaluate(loader(5))["loss"] == pytest.approx(mse(expected, dataset(5)[:]).item())
    if trainer.world.rank == 0:
        assert main(["checkpoint", "export", str(tmp_path / "run"), str(tmp_path)]) == 0
        assert_same(load_file(tmp_path / "model.safetensors"), average)


@each_on_ranks(["ddp", "fsdp", "zero3"], plain=True)
def test_running_statistics_are_averaged_with_the_weights(backend, tmp_path):
    average = weights(with_batch_norm())

    def follow(event):
        for name, value in weights(event.trainer).items():
            average[name] = average[name].lerp(value, 0.2) if value.is_floating_point() else value

    for limit in ({"steps": 2}, {"epochs": 1}):
        packs = [ema := EMA(0.8), Checkpoint(tmp_path / "run")]
        trainer = under(backend, with_batch_norm(), packs=packs)
        trainer.on("post_step", follow)
        trainer.fit(loader(24), loader(5), val_every=1, **limit)
    assert_same(ema.full_state_dict(), average)
    (expected := with_batch_norm().eval()).load_state_dict(average)
    assert trainer.evaluate(loader(5))["loss"] == pytest.approx(mse(expected, dataset(5)[:]).item())
    if trainer.world.rank == 0:
        assert main(["checkpoint", "export", str(tmp_path / "run"), str(tmp_path)]) == 0
        assert_same(load_file(tmp_path / "model.safetensors"), average)


def test_swa_averages_running_statistics_as_torchs_can():
    trainer = quiet(with_batch_norm(), packs=[swa := SWA(start=1)])
    trainer.fit(loader(36))
    averaged = AveragedModel(expected := with_batch_norm(), use_buffers=True)
    for _ in steps_by_hand(expected):
        averaged.update_parameters(expected)
    averaged.module[1].num_batches_tracked.fill_(12)
    assert_same(swa.full_state_dict(), averaged.module)
    assert_same(trainer, expected)


def test_swa_counts_the_steps_in_which_a_weight_was_frozen():
    trainer, seen = quiet(Net(), packs=[swa := SWA(start=1)]), []
    trainer.freeze("head")
    trainer.on("post_step", lambda event: trainer.unfreeze(), once=2)
    trainer.on("post_step", lambda event: seen.append(trainer.model.head.bias.detach().clone()))
    trainer.fit(loader(12))
    torch.testing.assert_close(swa.full_state_dict()["head.bias"], torch.stack(seen).mean(0).cpu())


def test_a_slow_average_of_16_bit_weights_still_moves():
    trainer = line_trainer(packs=[EMA(0.999), "bf16-true"])
    trainer.model.w.data += 64
    trainer.fit([rows(1)] * 60)
    assert trainer.predict([rows(1)], lambda model, _: model.w.item()) == [62.25]


@each_on_ranks(["fsdp", "zero2"], plain=True)  # the EMA's test covers every backend
def test_swa_is_torchs(backend):
    trainer = under(backend, packs=[swa := SWA(start=2, every=2)])
    trainer.fit(loader(36))
    averaged = AveragedModel(expected := Net())
    for step in steps_by_hand(expected):
        if step % 2 == 0:
            averaged.update_parameters(expected)
    swa.finish()
    assert_same(trainer, averaged.module)


@pytest.mark.ranks(1, 2)
def test_swa_renews_batch_norm():
    trainer = quiet(with_batch_norm(), packs=[swa := SWA(start=1)])
    trainer.fit(loader(15))
    with pytest.raises(ConfigError, match="Pass data"):
        swa.finish()
    swa.finish(loader(15))
    (expected := with_batch_norm()).load_state_dict(trainer.full_state_dict())
    update_bn(loader(15), expected)
    assert_same(trainer, expected)
    assert_same(swa.full_state_dict(), expected)


def test_wrong_averages_are_refused():
    with pytest.raises(ConfigError, match="decay is 1"):
        EMA(1)
    with pytest.raises(ConfigError, match="both declare Averaging"):
        line_trainer(packs=[EMA(), SWA(1)])


def test_an_error_in_evaluation_leaves_the_trained_weights():
    trainer = line_trainer(packs=[EMA(0.5)])
    trainer.fit([rows(1)])
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate([rows(1)], lambda model, batch: 1 / 0)
    assert torch.equal(trainer.model.w.cpu(), -torch.ones(1))
