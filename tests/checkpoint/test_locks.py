"""A lock keeps a second job out on any storage, and never outlives its own."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from evtrain import CheckpointError
from evtrain.checkpoint import lock, sharing
from evtrain.checkpoint.lock import LOCK, Lock
from evtrain.checkpoint.storage import Folder
from evtrain_plugins import Checkpoint
from tests.checkpoint.test_storage import names
from tests.helpers import Net, loader, quiet
from tests.s3 import serve

pytestmark = pytest.mark.cpu

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)


@contextmanager
def on_another_machine():
    with (
        mock.patch.object(lock, "_held_here", set()),
        mock.patch("socket.gethostname", return_value="another"),
    ):
        yield


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    if request.param == "disk":
        yield Folder(tmp_path)
    else:
        with serve():
            yield Folder("s3://bucket/locked")


def test_a_lease_keeps_a_second_job_out_and_lapses_with_a_dead_one(folder):
    first = Lock(folder)
    with pytest.raises(CheckpointError, match="Another job"):
        Lock(folder)
    with on_another_machine():
        with pytest.raises(CheckpointError, match="Another job"):
            Lock(folder)
        first.abandon()  # it dies, and its lease stays behind
        second = Lock(folder)
    with pytest.raises(CheckpointError, match="Another job"):
        first.check()
    first.release()
    assert second.check()
    second.release()
    assert folder.listing() == {}


@on_linux
def test_a_holder_on_this_machine_is_asked_and_not_waited_for(tmp_path, monkeypatch):
    holder = subprocess.Popen(["sleep", "60"])
    try:
        (tmp_path / LOCK).write_text(f"token {lock._process(str(holder.pid))[0]} 0")
        holder.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
        with pytest.raises(CheckpointError, match="Another job"):
            Lock(Folder(tmp_path))
        holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("It waited."))
        Lock(Folder(tmp_path)).release()
    finally:
        holder.kill()
        holder.wait()


def test_a_file_system_without_locks_will_do(tmp_path):
    refuse = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with mock.patch.multiple(fcntl, lockf=refuse, flock=refuse):
        quiet(Net(), packs=[Checkpoint(tmp_path, every=1, keep=1)]).fit(loader(), steps=2)
    assert names(tmp_path) == ["0002-step-2"]


def test_copying_a_running_jobs_folder_keeps_its_lock_and_gives_a_free_copy(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    trainer = quiet(Net(), packs=[Checkpoint(run, every=1)])

    @trainer.on("post_step", once=3)
    def back_up(event):
        trainer.wait_for_save()
        shutil.copytree(run, copy)
        with on_another_machine(), pytest.raises(CheckpointError, match="Another job"):
            Lock(Folder(run))
        Lock(Folder(copy)).release()

    trainer.fit(loader(), steps=4)
    assert names(copy) == ["0001-step-1", "0002-step-2"]


def test_a_job_that_has_lost_its_lease_neither_saves_nor_prunes(tmp_path):
    trainer = quiet(Net(), packs=[Checkpoint(tmp_path, every=2, keep=1)])

    @trainer.on("post_step", once=3)
    def lose_it(event):
        trainer.wait_for_save()
        (tmp_path / "theirs").write_text("another job's")
        (tmp_path / "theirs").replace(tmp_path / LOCK)

    with (
        mock.patch.object(lock, "RENEW_SECONDS", 60),
        pytest.raises(CheckpointError, match="Another"),
    ):
        trainer.fit(loader())
    assert names(tmp_path) == [LOCK, "0001-step-2"]


def test_a_job_whose_folder_is_deleted_goes_on_saving(tmp_path):
    trainer = quiet(Net(), packs=[Checkpoint(run := tmp_path / "run", every=2)])
    trainer.on("post_step", lambda event: (trainer.wait_for_save(), shutil.rmtree(run)), once=3)
    trainer.fit(loader(), steps=4)
    assert names(run) == ["0001-step-4"]


def test_ctrl_c_twice_in_a_background_save_frees_the_folder(tmp_path):
    go_on, write = threading.Event(), sharing.write_tensors
    trainer = quiet(Net(), packs=[Checkpoint(tmp_path, every=2)])
    main = threading.get_ident()

    def slow(*arguments):
        assert go_on.wait(60)
        return write(*arguments)

    def press_again():
        def is_waiting():
            frame = sys._current_frames()[main]
            return frame.f_code.co_name == "wait" and "threading" in frame.f_code.co_filename

        while not is_waiting():
            time.sleep(0.01)
        signal.pthread_kill(main, signal.SIGINT)

    @trainer.on("post_step", once=3)
    def press(event):
        threading.Timer(0.05, press_again).start()
        raise KeyboardInterrupt

    with mock.patch.object(sharing, "write_tensors", slow):
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(loader())
        go_on.set()
        assert not (tmp_path / LOCK).exists()
        trainer.wait_for_save()
    (again := quiet(Net(), packs=[Checkpoint(tmp_path)])).fit(loader(), steps=2)
    assert again.state.step == 2
    assert names(tmp_path) == ["0001-step-2"]
