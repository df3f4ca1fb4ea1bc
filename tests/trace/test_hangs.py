import datetime

import pytest
import torch
import torch.distributed as dist

import evtrain
from evtrain import Trace
from evtrain.distributed.watchdog import Report, find_missing
from tests.helpers import Net, loader, quiet
from tests.sharding.backends import pack
from tests.trace.helpers import all_ranks_wrote, cli, wait_until

pytestmark = pytest.mark.cpu


def test_a_stuck_loader_is_reported_outside_the_chosen_steps_too(tmp_path, caplog):
    def stuck():
        yield from loader(6)
        wait_until(lambda: "in stuck" in caplog.text)

    trace = Trace(tmp_path, timeout=0.05, steps=range(1))
    quiet(Net(), packs=[trace]).fit(stuck())
    trace.close()
    assert "s, at step 3, in [fetch]:" in caplog.text
    assert "in stuck: wait_until(" in cli("show", tmp_path, "--step", 3).out
    assert "evtrain/trace/" not in caplog.text


@pytest.mark.ranks(2)
def test_a_rank_that_keeps_the_others_in_the_backward_pass_is_named(tmp_path):
    trace = Trace(tmp_path, timeout=0.5)
    trainer = quiet(Net(), packs=[trace, pack("ddp-torch")])

    @trainer.on("pre_backward", once=2)
    def dawdle(event):
        if trainer.world.rank == 1:
            wait_until(lambda: all_ranks_wrote(tmp_path, '"missing":[1]', 2))
            wait_until(lambda: all_ranks_wrote(tmp_path, '"hang"', 2))

    trainer.fit(loader(), steps=2)
    trace.close()
    assert [each["missing"] for each in trace.records() if "missing" in each][-1] == [1]
    assert "Rank 1 is missing: it is at step 2, in [step]" in cli("summary", tmp_path).out
    where = [each["hang"] for each in trace.records() if "hang" in each][-1]
    assert ("dawdle" if trainer.world.rank else "[backward]") in where
    assert f"Rank {trainer.world.rank} moved on" in cli("summary", tmp_path).out


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("tracers", "verdict"),
    [(2, "Rank 1 is missing: it is at /"), (1, "Rank 1 gives no sign")],
)
def test_a_rank_that_is_outside_the_trainer_or_untraced_is_named(tmp_path, tracers, verdict):
    world, trace = evtrain.world(), Trace(tmp_path, timeout=0.5)
    trainer = quiet(Net(), packs=[trace] * (world.rank < tracers))
    if world.rank == 1:
        wait_until(lambda: all_ranks_wrote(tmp_path, verdict, tracers))
    trainer.world.barrier()
    trace.close()
    assert verdict in cli("summary", tmp_path).out


def test_those_behind_are_missing_and_equals_are_not():
    def at(exchanges, stages, is_waiting=True):
        return Report(exchanges, stages, is_waiting, "there")

    assert find_missing({0: at(5, 0), 1: at(4, 9), 2: at(4, 2)})[0] == [2]
    assert find_missing({0: at(5, 1), 1: at(5, None)})[0] == []
    assert find_missing({0: at(5, 1), 1: at(5, 1, is_waiting=False)})[0] == [1]
    missing, verdict = find_missing({0: at(5, 0), **dict.fromkeys(range(1, 1000))})
    assert missing == list(range(1, 1000))
    assert verdict.endswith("The same goes for 991 more.")


@pytest.mark.ranks(2)
def test_an_untraced_timeout_names_its_signal_and_handler_or_its_wait():
    world, soon = evtrain.world(), datetime.timedelta(seconds=0.2)
    groups = [dist.new_group(backend="gloo") for _ in range(2)]
    groups[0].set_timeout(soon)
    trainer = quiet(Net())

    @trainer.on("on_epoch_end")
    def lonely(event):
        dist.all_reduce(torch.ones(1), group=groups[0])

    if world.rank == 0:
        with pytest.raises(RuntimeError, match=r"(?s)Timed out.*on_epoch_end, handler lonely"):
            trainer.emit("on_epoch_end")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(world.channel, "group", groups[1])
            patch.setattr(world.channel, "patience", soon)
            with pytest.raises(RuntimeError, match=r"0 was waiting for the others in barrier\(\)"):
                world.barrier()
        world.exchanges -= 1
    world.barrier()
