"""Real processes, really killed."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

from evtrain import CheckpointError
from evtrain.checkpoint import stalls
from evtrain.cli import main
from evtrain_plugins import Checkpoint
from tests.checkpoint import job
from tests.conftest import on_ranks
from tests.helpers import ROOT, assert_same, command
from tests.pool import free_port, process_context

pytestmark = pytest.mark.cpu

CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
FILE_CALLS = {
    "open",
    "write",
    "flush",
    "fsync",
    "replace",
    "remove",
    "unlink",
    "rmdir",
    "mkdir",
    "close",
}


def profile_storage(function):
    """Only new threads get a profiler, so the storage must start new ones."""
    stalls._idle.clear()
    threading.setprofile(function)


def save_twice_and_die(folder, fatal_call):
    """kill -9 before that call to the file system, counted from the second save's start."""
    trainer, data = job.build([Checkpoint(folder, every=100, keep=1)])
    trainer.fit(data, steps=2)
    calls = 0

    def count(frame, kind, function):
        nonlocal calls
        if kind == "c_call" and function.__name__ in FILE_CALLS:
            calls += 1
            if calls == fatal_call.value:
                os.kill(os.getpid(), signal.SIGKILL)

    trainer.on("on_save", lambda event: profile_storage(count))
    trainer.fit(data, steps=4)
    profile_storage(None)
    fatal_call.value = calls


def kill_at_many_points(tmp_path, count):
    def attempt(folder, call):
        fatal_call = context.Value("i", call)
        process = context.Process(target=save_twice_and_die, args=(folder, fatal_call))
        process.start()
        process.join(120)
        assert process.exitcode == (-signal.SIGKILL if call else 0)
        return fatal_call.value

    context, resumed_at = process_context(), set()
    calls = attempt(tmp_path / "whole", 0)
    whole, data = job.build()
    whole.fit(data, steps=6)
    # The commit and the pruning are the last twenty or so.
    late = range(calls, calls - 24, -max(1, 48 // count))
    early = range(1, calls - 24, (calls - 25) // (count - len(late)))
    for call in [*early, *late]:
        attempt(folder := tmp_path / str(call), call)
        trainer, data = job.build([Checkpoint(folder, every=100, keep=1)])
        trainer.on("on_fit_start", lambda event: resumed_at.add(event.step))
        trainer.fit(data, steps=6)
        assert_same(trainer, whole, tolerance=0)
        assert len(list(folder.iterdir())) == 1
    assert resumed_at == {2, 4}


def test_a_kill_during_a_save_never_loses_the_last_sound_checkpoint(tmp_path):
    kill_at_many_points(tmp_path, 8)


@pytest.mark.soak
def test_a_kill_at_fifty_points(tmp_path):
    kill_at_many_points(tmp_path, 50)


@contextlib.contextmanager
def started(*commands, environments=({},)):
    processes = [
        subprocess.Popen(
            each, cwd=ROOT, env={**os.environ, **CPU_ONLY, **own}, start_new_session=True
        )
        for each, own in zip(commands, environments, strict=True)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
            process.wait()


def pid_once_training(path):
    deadline = time.monotonic() + 120
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return int(path.read_text())


def check_against_an_uninterrupted_run(folder):
    resumed, _ = job.build()
    resumed.load(folder)
    whole, data = job.build()
    whole.fit(data, steps=resumed.state.step)
    assert_same(resumed, whole, tolerance=0)


def test_sigterm_to_one_rank_and_its_workers_gives_one_checkpoint_and_ends_all(tmp_path):
    folder = tmp_path / "run"
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [{**shared, "RANK": str(rank)} for rank in range(2)]
    endless = command("-m", "tests.checkpoint.job", folder, 10**6, 1, 10**6)
    with started(endless, endless, environments=ranks) as processes:
        pid = pid_once_training(Path(f"{folder}.pid1"))
        with pytest.raises(CheckpointError, match="Another job is writing"):
            job.main(folder, 1)
        os.killpg(pid, signal.SIGTERM)
        assert [process.wait(60) for process in processes] == [143, 143]
    (saved,) = folder.iterdir()
    assert main(["checkpoint", "verify", str(saved)]) == 0
    on_ranks(2, check_against_an_uninterrupted_run, folder=folder)


def test_two_agents_lose_a_worker_and_finish_with_the_uninterrupted_weights(tmp_path):
    folder = tmp_path / "run"
    agent = command(
        *("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"),
        *(
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{free_port()}",
            "--local-addr=127.0.0.1",
        ),
        *("-m", "tests.checkpoint.job", folder, 11, 0, 2, 6),
    )
    with started(agent, agent, environments=({}, {})) as agents:
        assert [each.wait(240) for each in agents] == [0, 0]
    assert Path(f"{folder}.died").exists()
    assert [path.name.partition("-")[2] for path in folder.iterdir()] == ["step-11"]
    on_ranks(2, check_against_an_uninterrupted_run, folder=folder)
