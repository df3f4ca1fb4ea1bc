import math
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from evtrain import per_rank, split
from evtrain_plugins import ClipNorm, Fused
from tests.helpers import Net, line_loss, line_trainer, loader, quiet, record, rows


def with_value(model, batch):
    return {"loss": line_loss(model, batch), "value": batch.mean(), "logits": batch}


def logs(trainer, **options):
    return record(trainer, "on_metrics", lambda event: (event.step, event.metrics), **options)


@pytest.mark.ranks(1, 2)
def test_metrics_are_weighted_over_the_window_and_validation_has_a_prefix(world_size):
    trainer = line_trainer(loss=with_value, accumulate=2 // world_size)
    seen = logs(trainer)
    trainer.fit(split([rows(5), rows(1, 1, 1)]), split([rows(3)]))
    assert seen == [
        (1, {"loss": 0, "value": 2, "grad_norm": 2}),
        (1, {"val/loss": -6, "val/value": 3}),
    ]


@pytest.mark.ranks(2)
def test_ranks_may_log_different_names_and_listen_alone():
    trainer = line_trainer(without=["nonfinite"])
    rank = trainer.world.rank
    for name in (["a", "both"], ["both", "b"])[rank]:
        trainer.on("post_step", lambda event, name=name: trainer.log(name, 2 + 2 * rank))
    seen = logs(trainer, every=2) if rank == 1 else None
    trainer.fit(per_rank([rows(0)] * 3))
    assert rank == 0 or seen == [(2, {"loss": 0, "a": 2, "both": 3, "b": 4})]


@pytest.mark.ranks(1, 2)
def test_values_of_batches_are_averaged_since_the_last_row_and_others_are_the_latest(world_size):
    def loss(model, batch):
        trainer.log("inside", batch.mean())
        return with_value(model, batch)

    trainer = line_trainer(loss=loss, accumulate=2 // world_size, lr=0)
    trainer.on("post_step", lambda event: trainer.log("outside", event.step))
    short, long = logs(trainer, every=2), logs(trainer, every=4)
    # The second step has three times the rows of the others.
    sizes = [1, 1, 3, 3, 1, 1, 1, 1]
    trainer.fit(split([rows(*[value] * size) for value, size in enumerate(sizes)]))
    assert [(m["value"], m["inside"], m["outside"]) for _, m in short] == [(2, 2, 1), (5.5, 5.5, 3)]
    assert [(m["value"], m["grad_norm"]) for _, m in long] == [(38 / 12, 6.5)]


def test_a_dropped_window_is_in_no_mean_unless_all_were_dropped():
    trainer = line_trainer(loss=with_value)
    seen = logs(trainer, every=2)
    history = trainer.fit([rows(value) for value in (math.nan, 1, 2, math.nan, math.inf, math.inf)])
    assert [metrics["value"] for _, metrics in seen] == [1, 2, math.inf]
    assert (history["value"], history.steps["value"]) == ([1, 2], [2, 3])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("signal", ["post_step", "between_steps"])
def test_a_resume_between_two_rows_gives_the_same_rows_and_history(signal, tmp_path):
    whole, resumed = quiet(Net()), quiet(Net())
    whole.on(signal, lambda event: whole.save(tmp_path), once=3)
    expected, seen = logs(whole, every=4), logs(resumed, every=4)
    history = whole.fit(loader(), loader(6), steps=8, val_every=2)
    resumed.load(tmp_path)
    again = resumed.fit(loader(), loader(6), steps=8, val_every=2)
    assert (again, again.steps, seen) == (history, history.steps, expected[1:])


def test_each_listener_gets_a_rare_value_once():
    trainer = line_trainer()
    trainer.on("post_step", lambda event: trainer.log("rare", 7), once=3)
    listeners = [logs(trainer), logs(trainer, every=2), logs(trainer, every=6)]
    trainer.fit([rows(1)] * 12)
    assert [[step for step, m in seen if "rare" in m] for seen in listeners] == [[3], [4], [6]]


@pytest.mark.parametrize("signal", ["on_eval_end", "on_epoch_end", "on_fit_end"])
def test_values_logged_outside_a_window_reach_every_listener(signal):
    trainer = line_trainer()
    trainer.on(signal, lambda event: trainer.log("late", 7))
    seen = logs(trainer, every=50)
    trainer.fit([rows(1)], [rows(1)])
    assert [metrics["late"] for _, metrics in seen if "late" in metrics] == [7]


def test_a_logged_tensor_keeps_the_value_it_had():
    trainer = line_trainer()
    trainer.on("pre_step", lambda event: trainer.log("w", event.model.w))
    assert [trainer.train_step([rows(1)])["w"] for _ in range(2)] == [0, -1]


@contextmanager
def host_reads():
    class Counter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__float__", "__int__", "__bool__", "cpu"):
                reads.append(function.__name__)
            return function(*args, **(kwargs or {}))

    reads = []
    with Counter():
        yield reads


def test_nothing_is_read_between_logs_when_nothing_can_veto():
    trainer = line_trainer(
        loss=with_value, packs=[ClipNorm(0.5), Fused(queue_on_cpu=True)], without=["nonfinite"]
    )
    seen, data = logs(trainer, every=50), [rows(1)] * 100
    with host_reads() as reads:
        counts = record(trainer, "between_steps", lambda event: len(reads))
        trainer.fit(data, steps=99)
    assert counts == [0] * 49 + [1] * 50
    # The second is for the history.
    assert (reads, [step for step, _ in seen]) == (["tolist"] * 2, [50])


@pytest.mark.parametrize("queue_on_cpu", [False, True])
def test_all_guards_share_one_read_a_step(queue_on_cpu):
    trainer = line_trainer(packs=[ClipNorm(0.5), "16-mixed", Fused(queue_on_cpu)], accumulate=2)
    trainer.veto("pre_optimizer_step", lambda event: event.grad_norm > 100)
    with host_reads() as reads:
        for _ in range(3):
            trainer.train_step([rows(1), rows(1)])
    assert reads == ["item"] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_step_without_guards_never_waits_for_the_gpu():
    trainer = line_trainer(packs=[ClipNorm(0.5)], without=["nonfinite"], accumulate=2)
    trainer.fit([rows(1)] * 2)
    trainer.on("on_fit_end", lambda event: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.fit([rows(1)] * 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.model.w.item() == pytest.approx(-2.5, abs=1e-4)
