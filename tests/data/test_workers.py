"""A loader's workers outlive a SIGTERM to the whole job, and pass that on to nobody."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.helpers import line_trainer, record, run_python

pytestmark = pytest.mark.cpu


def terminate_a_child(_):
    child = subprocess.Popen(["sleep", "20"])
    child.terminate()
    return torch.tensor([[float(child.wait())]])


def terminate_a_fork(_):
    ready, written = os.pipe()
    if not (child := os.fork()):
        os.write(written, b".")
        time.sleep(20)
        os._exit(0)
    os.read(ready, 1)
    os.kill(child, signal.SIGTERM)
    return torch.tensor([[float(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))]])


class One(IterableDataset):
    def __iter__(self):
        yield 0


@pytest.mark.parametrize("dataset", [[0], One()], ids=["indexed", "stream"])
@pytest.mark.parametrize("collate", [terminate_a_child, terminate_a_fork])
def test_a_workers_own_child_can_be_terminated(dataset, collate):
    trainer = line_trainer()
    seen = record(trainer, "pre_backward", lambda event: event.batch.item())
    trainer.fit(DataLoader(dataset, collate_fn=collate, num_workers=1))
    assert seen == [-signal.SIGTERM]


def test_workers_that_get_sigterm_finish_the_pass():
    others, trainer = set(multiprocessing.active_children()), line_trainer()

    @trainer.on("post_step", once=1)
    def terminate(event):
        (worker,) = set(multiprocessing.active_children()) - others
        worker.terminate()

    trainer.fit(DataLoader(torch.ones(20, 1), num_workers=1))
    assert trainer.state.step == 20


def test_a_worker_that_is_stuck_does_not_keep_the_program_from_ending():
    script = """if True:
        import ctypes, torch
        from tests.helpers import *
        def collate(items):
            while items[0]:
                ctypes.CDLL(None).system(b"sleep 1")
            return rows(1)
        trainer = line_trainer()
        trainer.fit(DataLoader([0, 1], collate_fn=collate, num_workers=1), steps=1)
        print(trainer.state.step)
    """
    assert run_python("-c", script).stdout == "1\n"
