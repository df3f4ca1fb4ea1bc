import contextlib
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import evtrain
from evtrain import ConfigError
from evtrain.distributed.world import World
from tests.distributed.simulated import on_simulated_ranks
from tests.helpers import run_python
from tests.pool import cleanups


@pytest.mark.ranks(1, 2, 3, 4)
def test_collectives_on_objects(world_size):
    world = evtrain.world()
    last = world_size - 1
    assert world.size == world_size
    assert world.all_gather("x" * 500 * world.rank) == ["x" * 500 * r for r in range(world_size)]
    assert world.broadcast({"rank": world.rank}, source=last) == {"rank": last}
    assert (world.any(world.rank == last), world.any(False)) == (True, False)
    reduced = [world.reduce(world.rank, op) for op in ("sum", "mean", "max", "min")]
    assert reduced == [sum(range(world_size)), last / 2, last, 0]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 7, 8, 13, 64])
def test_a_channel_keeps_the_ranks_order_in_few_messages(size):
    def talk(channel, rank):
        long = "x" * 600 * (rank % 2)
        folded = channel.fold([(rank, long)], list.__add__)
        return folded, channel.messages, channel.gather(rank), channel.broadcast(rank, size // 2)

    for rank, (folded, messages, gathered, told) in enumerate(on_simulated_ranks(size, talk)):
        assert folded == [(each, "x" * 600 * (each % 2)) for each in range(size)]
        assert (gathered, told) == (None if rank else list(range(size)), size // 2)
        assert messages <= 2 * size.bit_length()


@pytest.mark.ranks(3)
def test_distinct_values_and_the_first_rank_that_is_elsewhere():
    world = evtrain.world()
    assert world.distinct("a test", {"odd": world.rank % 2}) == [{"odd": 0}, {"odd": 1}]
    with pytest.raises(ConfigError, match=r"rank 0 is in barrier\(\), and rank 2 is in any\(\)"):
        world.any(True) if world.rank == 2 else world.barrier()


@pytest.mark.ranks(1, 2)
def test_collectives_on_tensors_leave_their_input_alone(world_size):
    world = evtrain.world()
    own = torch.full((2,), world.rank + 1.0, device=world.device)
    assert world.reduce(own, "max").tolist() == [world_size] * 2
    assert world.reduce(own, "mean").tolist() == [(world_size + 1) / 2] * 2
    assert world.broadcast(own).tolist() == [1, 1]
    assert own.tolist() == [world.rank + 1] * 2


@pytest.mark.ranks(1, 2)
def test_a_differentiable_gather_of_uneven_tensors(world_size):
    world = evtrain.world()
    own = torch.ones(world.rank + 1, 2, device=world.device, requires_grad=True)
    assert not world.all_gather(own)[0].requires_grad
    gathered = world.all_gather(own, differentiable=True)
    assert [len(part) for part in gathered] == list(range(1, world_size + 1))
    (torch.cat(gathered).sum() * (world.rank + 1)).backward()
    assert own.grad.unique().tolist() == [sum(range(1, world_size + 1))]


@pytest.mark.ranks(2)
def test_ranks_in_different_calls_are_told_so():
    world = evtrain.world()
    with pytest.raises(ConfigError, match=r"rank 0 is in barrier\(\), and rank 1 is in any\(\)"):
        world.any(True) if world.rank else world.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["shared", "one each", "own host ids", "gloo"])
def test_two_ranks_on_one_gpu_are_refused_where_nccl_would_fail(case):
    rank, gpu = evtrain.world().rank, torch.device("cuda", 0)
    answers = {
        "torch.accelerator.current_accelerator": torch.device("cuda"),
        "torch.accelerator.device_count": 1,
        "torch.accelerator.current_device_index": 0,
        "torch.cuda.get_device_properties": SimpleNamespace(uuid=rank * (case == "one each")),
        "torch.distributed.get_backend_config": "cuda:gloo" if case == "gloo" else "cuda:nccl",
    }
    host = f"host-{rank}" if case == "own host ids" else ""
    with contextlib.ExitStack() as mocks:
        mocks.enter_context(mock.patch.dict(os.environ, NCCL_HOSTID=host))
        for name, answer in answers.items():
            mocks.enter_context(mock.patch(name, return_value=answer))
        mocks.enter_context(
            mock.patch("torch.distributed.new_group", return_value=evtrain.world().channel.group)
        )
        world = World()
    assert world.device == gpu
    world.require_own(torch.device("cpu"))
    assert world.reduce(torch.ones(1)).item() == 2
    if case == "shared":
        with pytest.raises(ConfigError, match=r"Ranks \[0, 1\] are on the same GPU"):
            world.require_own(gpu)
    else:
        world.require_own(gpu)


def test_half_a_launch_environment_is_explained():
    script = "import evtrain; evtrain.world()"
    result = run_python("-c", script, env={"WORLD_SIZE": "2", "RANK": "0"}, check=False)
    assert "MASTER_ADDR, MASTER_PORT is not set. Start the job with torchrun" in result.stderr


@pytest.mark.ranks(2)
@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
def test_a_channels_threads_run_as_batch_and_the_callers_stays_as_it_was():
    if os.sched_getscheduler(0) != os.SCHED_BATCH:
        pytest.skip("this system has no batch policy")
    threads = Path("/proc/self/task")
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    cleanups.callback(os.sched_setscheduler, 0, os.SCHED_BATCH, os.sched_param(0))
    before = set(threads.iterdir())
    evtrain.world().new_channel()
    started = set(threads.iterdir()) - before
    assert {os.sched_getscheduler(int(each.name)) for each in started} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
