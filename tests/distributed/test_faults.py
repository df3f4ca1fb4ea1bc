"""Whole jobs, in which one rank fails, stops or hangs."""

import textwrap

import pytest

from tests.distributed.forked import run_forked

pytestmark = pytest.mark.cpu

START = """
import datetime, os, signal, sys, threading, time
import torch.distributed as dist
import evtrain
from tests.helpers import *
"""


def job(tmp_path, script, ranks=2):
    return run_forked(tmp_path, START + textwrap.dedent(script), ranks)


def test_an_error_on_one_rank_is_shown_and_ends_the_job_despite_a_finally(tmp_path):
    script = """
        sys.modules["evtrain.distributed.failures"]._JOINING_SECONDS = 1
        trainer = quiet(Net(), packs=["fsdp"])
        trainer.on("pre_backward", lambda event: 1 / (1 - trainer.world.rank), once=2)
        try:
            trainer.fit(loader())
        finally:
            print("in finally", file=sys.stderr, flush=True)
            trainer.save(sys.argv[0] + ".checkpoint")
    """
    errors = job(tmp_path, script).output
    assert "Rank 1 has failed at" in errors.partition("in finally")[0]
    assert "job.py:9: ZeroDivisionError" in errors.partition("in finally")[0]
    assert "save() needs all ranks, and the others are still at the work" in errors


@pytest.mark.parametrize(
    ("start", "backend", "halt", "verdict"),
    [
        (
            "evtrain.world(timeout=TIME)",
            "fsdp",
            "time.sleep(3600)",
            "Rank 1 is missing: it is at {}:11.",
        ),
        pytest.param(
            "dist.init_process_group('gloo', timeout=TIME)",
            "ddp",
            "os.kill(os.getpid(), signal.SIGSTOP)",
            "Rank 1 gives no sign of life",
        ),
        pytest.param(
            "evtrain.world(timeout=TIME)",
            "zero3",
            "time.sleep(3600)",
            "Rank 1 is missing",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_the_users_timeout_ends_each_wait_and_the_missing_rank_is_named(
    start, backend, halt, verdict, tmp_path
):
    script = f"""
        TIME = datetime.timedelta(seconds=4)
        {start}
        trainer = quiet(Net(), packs=["{backend}"])
        pids = trainer.world.all_gather(os.getpid())
        trainer.on("pre_backward", lambda event: trainer.world.rank and {halt}, once=2)
        try:
            trainer.fit(loader())
        finally:
            os.kill(pids[1], signal.SIGKILL)
    """
    errors = job(tmp_path, script).output
    assert "Rank 0 has waited" in errors
    assert verdict.format(tmp_path / "job.py") in errors
    assert "4000ms" in errors


def test_a_second_sigterm_ends_a_process_that_python_cannot_interrupt(tmp_path):
    script = """
        import hashlib
        evtrain.loop.interrupts.REPEAT_SECONDS = 1
        def signals():
            for pause in (0.1, 0.1, 1.1):  # the second comes too soon to be a repeat
                time.sleep(pause)
                print("signal", flush=True)
                os.kill(os.getpid(), signal.SIGTERM)
        def hang(event):
            threading.Thread(target=signals).start()
            hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
        trainer = quiet(Net())
        trainer.on("pre_backward", hang)
        trainer.fit(loader())
    """
    result = job(tmp_path, script, ranks=1)
    assert (result.statuses, result.output.count("signal")) == ([143], 3)
    assert "a second SIGTERM" in result.output
