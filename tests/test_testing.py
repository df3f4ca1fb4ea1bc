import os
from unittest import mock

import pytest
import torch

from evtrain import ConfigError, Pack, on, world
from evtrain.testing import PackCheckError, check_pack
from evtrain_plugins import (
    ClipNorm,
    Compile,
    NonFinite,
    Precision,
    Teacher,
    TorchMetrics,
)
from evtrain_plugins.loggers import CSVLogger, JSONLogger
from evtrain_plugins.own_losses import SetAttribute
from evtrain_plugins.spikes import SpikeGuard
from evtrain_plugins.stopping import EarlyStop, TimeLimit
from evtrain_plugins.summary import Summary
from examples.third_party_pack.evtrain_shrink import Shrink

pytestmark = pytest.mark.cpu


def ours(folder):
    return [
        SpikeGuard(0.5, warmup=2),
        EarlyStop(patience=2, min_delta=1),
        TimeLimit(3600),
        Summary(),
        Shrink(),
        NonFinite(),
        SetAttribute("in_features", 5),
        CSVLogger(folder, every=2),
        JSONLogger(folder),
    ]


def test_our_packs_pass():
    check_pack(ours, ignore=["elapsed", "began"])


@pytest.mark.parametrize(("gpus", "devices"), [(1, "000"), (2, "010"), (3, "012")])
def test_ranks_share_the_gpus_if_there_are_too_few(gpus, devices):
    def launch(work, processes):
        for rank in map(str, range(processes)):
            with (
                mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, NCCL_HOSTID=""),
                mock.patch("torch.cuda.device_count", return_value=gpus),
                mock.patch("evtrain.testing.faulthandler"),
                mock.patch("evtrain.testing._Check._train"),
            ):
                work()
                seen.append((os.environ["NCCL_HOSTID"], os.environ["LOCAL_RANK"]))
        raise InterruptedError

    seen = []
    with mock.patch("evtrain.testing.launch", launch), pytest.raises(InterruptedError):
        check_pack(NonFinite, ranks=3, steps=3, beside=list)
    assert "".join(device for _, device in seen) == devices
    assert len({host for host, _ in seen}) == (1 if gpus == 3 else 3)


def scores():
    import torchmetrics

    error = {"error": torchmetrics.MeanMetric()}
    return TorchMetrics(error, lambda output, batch: (batch[0].mean(1),))


@pytest.mark.parametrize(
    "factory",
    [
        lambda: Compile(backend="eager"),
        lambda: Teacher(torch.nn.Linear(2, 2)),
        scores,
    ],
    ids=["compile", "teacher", "torchmetrics"],
)
def test_our_packs_with_models_or_libraries_pass(factory):
    check_pack(factory, ranks=1, steps=6)


@pytest.mark.ranks(2)
def test_it_runs_on_the_ranks_that_are_there_beside_a_backend():
    check_pack(SpikeGuard, beside=lambda: ["fsdp"], steps=3)
    check_pack(lambda: Precision("bf16-mixed"), beside=lambda: [ClipNorm(0.1)], steps=3)


class Doubles(Pack):
    @on("pre_backward")
    def double(self, event):
        event.loss = 2 * event.loss


class Forgets(Pack):
    steps = 0

    @on("post_step")
    def count(self, event):
        self.steps += 1
        event.trainer.log("steps", self.steps)


class Remembers(Forgets):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Leaks(Pack):
    @on("post_step")
    def count(self, event):
        Leaks.steps = getattr(Leaks, "steps", 0) + 1
        event.trainer.log("steps", Leaks.steps)


class Drifts(Pack):
    @on("post_step")
    def nudge(self, event):
        with torch.no_grad():
            event.model[0].bias += event.trainer.world.rank


class CountsOwnBatches(Remembers):
    @on("post_step")
    def count(self, event):
        self.steps += len(event.batches)


class LogsOwnBatches(Pack):
    @on("post_step")
    def count(self, event):
        event.trainer.log("batches", len(event.batches))


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (Doubles, r"depends on the order of packs(.|\n)*\['loss'\] is .*before= or after="),
        (Forgets, r"resume from step 4:\n.*\[5\]\['steps'\] is 1.0, not 5.0"),
        (Leaks, "when the same run is repeated"),
    ],
)
def test_a_planted_fault_is_named(pack, message):
    with pytest.raises(PackCheckError, match=f"(?s){message}"):
        check_pack(pack, ranks=1)


def test_the_mended_pack_passes_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    check_pack(Remembers, ranks=1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("pack", "where"), [(Drifts, "weights"), (CountsOwnBatches, "state")])
def test_ranks_that_disagree_fail_on_all(pack, where):
    with pytest.raises(PackCheckError, match=f"ranks disagree. On rank 1.*\n  {where}"):
        check_pack(pack, steps=4)
    assert world().all_gather(world().rank) == [0, 1]


def test_a_result_that_depends_on_the_number_of_ranks_fails():
    with pytest.raises(PackCheckError, match="on 2 ranks than on one"):
        check_pack(LogsOwnBatches, steps=3)


def test_an_instance_is_refused():
    with pytest.raises(ConfigError, match="new pack for each run"):
        check_pack(Doubles())
