"""The five planted faults of docs/debugging.md. One command finds each."""

import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import evtrain
from evtrain import Trace, on
from evtrain_plugins import ClipNorm
from tests.helpers import Net, loader, quiet
from tests.trace.helpers import all_ranks_wrote, cli, traced, wait_until

pytestmark = pytest.mark.cpu


@pytest.mark.ranks(1, 2)
def test_a_handler_that_zeroes_a_gradient(tmp_path):
    @on("pre_optimizer_step", when=lambda event: event.step >= 2)
    def tidy_up(event):
        event.model.head.weight.grad.data.zero_()

    traced(tmp_path, tidy_up, watch=True)
    row = r"3 +0 +2 +tidy_up \(trace/test_faults.py:\d+\) on pre_optimizer_step +"
    assert re.search(row + "gradients of head.weight, now zero", cli("summary", tmp_path).out)


class Root(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return (x.abs() + 1 if self.calls < 3 else x - 100).sqrt()


def test_a_nan_from_one_layer(tmp_path):
    model = nn.Sequential(nn.Linear(5, 7), nn.Sequential(Root(), nn.Tanh()), nn.Linear(7, 3))
    traced(tmp_path, model=model, watch=True)
    found = "First NaN: at step 3 on rank 0, it comes from module 1.0 (Root)."
    assert found in cli("summary", tmp_path).out


def test_a_slow_loader(tmp_path, monkeypatch):
    # The loader turns the trace's clock on, so the test does not depend on the machine's speed.
    hours = []
    clock = lambda: time.perf_counter_ns() + len(hours) * 3600 * 10**9  # noqa: E731
    monkeypatch.setattr("evtrain.trace.recorder.perf_counter_ns", clock)

    def slowly():
        for batch in loader():
            hours.append(1)
            yield batch

    quiet(Net(), packs=[Trace(tmp_path, timeout=10**9)]).fit(slowly(), steps=4)
    assert "The data is slow: rank 0 waits for it 100% of the time." in cli("summary", tmp_path).out


@pytest.mark.ranks(2)
def test_a_collective_called_on_one_rank_only(tmp_path):
    world, group, seen = evtrain.world(), dist.new_group(backend="gloo"), []
    trace = Trace(tmp_path, timeout=0.5)
    trainer = quiet(Net(), packs=[trace])
    world.barrier()

    @trainer.on("post_step", once=3)
    def log_total(event):
        if world.rank == 0:
            dist.all_reduce(torch.ones(1), group=group)

    def look_then_release():
        wait_until(lambda: all_ranks_wrote(tmp_path, "missing: it is at step 3", ranks=2))
        wait_until(lambda: all_ranks_wrote(tmp_path, '"hang"', ranks=2))
        seen.extend(cli(command, tmp_path).out for command in ("summary", "diff"))
        dist.all_reduce(torch.ones(1), group=group)

    rescuer = threading.Thread(target=look_then_release)
    if world.rank == 1:
        rescuer.start()
    trainer.fit(loader(24), steps=4)
    trace.close()
    if world.rank == 1:
        rescuer.join()
        assert "Rank 0 is missing: it is at step 3, in post_step > log_total (trace/" in seen[0]
        assert "in log_total: dist.all_reduce(torch.ones(1), group=group)" in seen[0]
        assert re.search(r"Rank 1 has stood still for .* at step 4, in wait in ", seen[0])
        assert "part at step 3.\n  rank 0: ends inside post_step > log_total" in seen[1]


def test_two_runs_that_differ_by_one_pack(tmp_path):
    reference = traced(tmp_path / "a", watch=True, steps=8)
    norms = [
        record["metrics"]["grad_norm"] for record in reference.records() if "metrics" in record
    ]
    limit = norms[0] + 1e-3
    first_clipped = next(step for step, norm in enumerate(norms, 1) if norm > limit)
    traced(tmp_path / "b", ClipNorm(limit), watch=True, steps=8)
    status, out, _ = cli("diff", tmp_path / "a", tmp_path / "b")
    assert status == 1
    assert "Only B has the packs: ClipNorm(" in out
    assert (
        "Control flow: they part at step 1.\n  only B: runs [step] > [clip] > ClipNorm.clip" in out
    )
    assert f"Values: they part at step {first_clipped}.\n  only B: ClipNorm.clip (" in out
