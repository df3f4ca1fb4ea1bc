import pytest
import torch

import evtrain
from evtrain_plugins import AutoMicrobatch, Checkpoint, SpikeGuard
from tests.helpers import Net, assert_same, loader, mse, plain_loop, quiet, with_batch_norm
from tests.sharding.backends import BACKENDS, each, under


def run_out(*_):
    torch.empty(2**58, dtype=torch.uint8, device=evtrain.world().device)


def fitting(items, where="forward"):
    def loss(model, batch):
        too_large = len(batch[0]) > items
        output = model(batch[0])
        if too_large and where == "forward":
            run_out()
        if too_large:
            # By then the later layers have their gradients.
            hook = next(model.parameters()).register_hook(lambda _: run_out(hook.remove()))
        return torch.nn.functional.mse_loss(output, batch[1])

    return loss


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_update_and_the_logged_loss_are_the_same(where, caplog):
    trainer = quiet(Net(), fitting(2, where), packs=[pack := AutoMicrobatch()], accumulate=2)
    metrics = trainer.train_step(list(loader(14, 7)))
    assert metrics["loss"] == pytest.approx(mse(Net(), next(iter(loader(14, 14)))).item())
    assert_same(trainer, plain_loop(Net(), loader(14, 14)))
    assert (pack.pieces, len(caplog.records)) == (4, 2)


@pytest.mark.ranks(1)
@pytest.mark.isolated
@each(BACKENDS, soak=["zero0", "zero1", "zero2", "oss", "sddp", "fairscale-fsdp"])
def test_one_process_retries_under_any_backend(backend):
    trainer = under(backend, loss=fitting(4), packs=[AutoMicrobatch()])
    trainer.fit(loader(23, 7))
    assert_same(trainer, plain_loop(Net(), loader(23, 7)))


@pytest.mark.ranks(2)
def test_under_ddp_one_rank_retries_alone():
    trainer = quiet(Net(), fitting([9, 2][evtrain.world().rank]), packs=[AutoMicrobatch()])
    trainer.fit(loader(19, 7))
    assert_same(trainer, plain_loop(Net(), loader(19, 7), window=2))


@pytest.mark.ranks(2)
@each(["fsdp", "zero2"])
def test_sharded_ranks_fail_at_once(backend):
    with pytest.raises(RuntimeError, match="AutoMicrobatch cannot retry: the backend is partway"):
        under(backend, loss=fitting(2), packs=[AutoMicrobatch()]).fit(loader(12))


def test_a_failed_pass_leaves_no_trace_and_one_item_is_the_limit():
    trainer = quiet(with_batch_norm(), fitting(4), packs=[AutoMicrobatch()], without=["nonfinite"])
    trainer.fit(loader(8, 8))
    assert trainer.model[1].num_batches_tracked == 2
    with pytest.raises(RuntimeError, match="a single item does not fit"):
        quiet(Net(), fitting(0), packs=[AutoMicrobatch()]).fit(loader())


def test_a_retry_and_a_resume_give_the_run_that_was_cut_from_the_start(tmp_path):
    def run(data, steps, items=99, *packs):
        model = torch.nn.Sequential(with_batch_norm(), torch.nn.Dropout())
        trainer = quiet(model, fitting(items), packs=packs, accumulate=8 // data.batch_size)
        trainer.fit(list(data), steps=steps)
        return trainer

    run(loader(32, 8), 2, 4, AutoMicrobatch(), Checkpoint(tmp_path))
    resumed = run(loader(32, 8), 4, 99, AutoMicrobatch(), Checkpoint(tmp_path))
    assert_same(resumed, run(loader(32, 4), 4).full_state_dict(), 0)


def test_the_spike_guard_forgets_a_failed_attempt():
    trainer = quiet(Net(), fitting(4), packs=[AutoMicrobatch(), guard := SpikeGuard()])
    metrics = trainer.train_step(list(loader(10, 8))[::-1])
    assert guard.state_dict()["recent"]["loss"] == [pytest.approx(metrics["loss"])]


def test_a_retry_gets_the_batch_as_it_came():
    def loss(model, batch):
        batch[0] = batch[0] * 2
        return fitting(4)(model, batch)

    (trainer := quiet(Net(), loss, packs=[AutoMicrobatch()])).fit(loader(8, 8))
    assert_same(trainer, plain_loop(Net(), [(2 * x, y) for x, y in loader(8, 8)]))
