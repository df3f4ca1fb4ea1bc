"""Logs that fail or stall. Training must not notice, and the log must end up whole."""

import errno
import itertools
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

from evtrain import ConfigError, per_rank, world
from evtrain.errors import Terminated
from evtrain_plugins import Checkpoint, CSVLogger, JSONLogger, Logger, MLflow
from evtrain_plugins.loggers import delivery
from evtrain_plugins.loggers.tasks import Packed
from tests.helpers import (
    Net,
    assert_same,
    line_trainer,
    loader,
    plain_loop,
    quiet,
    rows,
    run_python,
)
from tests.plugins.test_loggers import DATA, LOSSES, curve, make, offline  # noqa: F401

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(delivery, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(delivery, "LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(delivery, "MOMENT_SECONDS", 0.2)


@pytest.fixture
def impatient(monkeypatch):
    return lambda: monkeypatch.setattr(delivery, "PATIENCE_SECONDS", 0.2)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def at(trainer, step, action):
    trainer.on("between_steps", lambda event: action(), once=step)


def said(caplog, text):
    return sum(text in record.getMessage() for record in caplog.records if record.name == "evtrain")


class Own(Logger):
    """A user's logger, whose `where` fails or stalls while `working` is not set."""

    background = True

    def __init__(self, rows=None, where="write", stalls=False):
        super().__init__(every=1)
        self.rows, self.where, self.stalls = [] if rows is None else rows, where, stalls
        self.working, self.refused, self.threads = threading.Event(), 0, set()
        self.working.set()

    def reach(self, where):
        self.threads.add(threading.current_thread())
        if where == self.where and not self.working.is_set():
            self.refused += 1
            if not self.stalls:
                raise ConnectionError("down")
            self.working.wait()

    def open(self, step, rewind):
        self.reach("open")
        if rewind:
            self.rows[:] = [row for row in self.rows if row.step <= step]
        return [row for row in self.rows if step is not None and row.step >= step]

    def write(self, row):
        self.reach("write")
        self.rows.append(row)
        self.reach("reply")

    def sync(self):
        self.reach("sync")

    def release(self, failed):
        self.reach("release")

    def losses(self):
        return [(row.step, row.values["loss"]) for row in self.rows]


@pytest.mark.parametrize("where", ["open", "write", "reply", "sync", "release"])
def test_a_failure_is_said_once_and_made_up_for(where, tmp_path, caplog):
    logger = Own(where=where)
    logger.working.clear()
    trainer = line_trainer(packs=[logger, Checkpoint(tmp_path, every=2, keep=None)])
    mender = threading.Thread(
        target=lambda: (
            until(lambda: logger.refused > 3 and trainer.state.step == 8),
            logger.working.set(),
        )
    )
    mender.start()
    trainer.fit(DATA)
    mender.join()
    assert logger.losses() == LOSSES
    assert len(list(tmp_path.glob("*step*"))) >= 4
    assert (said(caplog, "failed with ConnectionError"), said(caplog, "caught up")) == (1, 1)
    assert len(logger.threads) == 1


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.parametrize("where", ["open", "write", "reply", "sync"])
def test_rows_wait_in_the_checkpoint(where, stalls, tmp_path, impatient, caplog):
    impatient()
    first = Own(where=where, stalls=stalls)
    first.working.clear()
    line_trainer(packs=[first, Checkpoint(tmp_path)]).fit(DATA, steps=5)
    # A log that only fails to reply does get its rows.
    assert said(caplog, "has not finished") == 1 or (where, stalls) == ("reply", False)
    second = Own(list(first.rows))
    line_trainer(packs=[second, Checkpoint(tmp_path)]).fit(DATA, steps=8)
    first.working.set()
    assert second.losses() == LOSSES


def test_rows_that_arrived_after_the_checkpoint_are_not_sent_again(tmp_path):
    trainer = line_trainer(packs=[first := Own()])
    at(trainer, 1, first.working.clear)
    at(trainer, 4, lambda: (trainer.save(tmp_path / "4"), first.working.set()))
    trainer.fit(DATA, steps=6)
    trainer = line_trainer(packs=[second := Own(first.rows)])
    trainer.load(tmp_path / "4")
    trainer.fit(DATA, steps=8)
    assert second.losses() == LOSSES


def test_a_rewind_that_could_not_be_made_waits_in_the_checkpoint_too(tmp_path, impatient):
    trainer = line_trainer(packs=[first := Own()])
    at(trainer, 2, lambda: trainer.save(tmp_path / "2"))
    trainer.fit([rows(1)] * 2 + [rows(5)] * 6, steps=4)
    impatient()
    trainer = line_trainer(packs=[second := Own(list(first.rows), "open")])
    second.working.clear()
    trainer.load(tmp_path / "2")
    trainer.fit(DATA, steps=5)
    trainer.save(tmp_path / "5")
    trainer = line_trainer(packs=[third := Own(first.rows)])
    trainer.load(tmp_path / "5")
    trainer.fit(DATA, steps=8)
    second.working.set()
    assert third.losses() == LOSSES


def test_a_rollback_while_the_log_is_down(tmp_path):
    trainer = line_trainer(packs=[logger := Own()])
    logger.working.clear()
    for step in range(10):
        trainer.train_step([rows(1)])
        if step in (2, 4):
            (trainer.save if step == 2 else trainer.load)(tmp_path / "saved")
    logger.working.set()
    logger.close()
    assert logger.losses() == LOSSES


def test_the_save_after_sigterm_comes_before_the_wait_for_the_log(tmp_path, caplog):
    logger = Own(stalls=True)
    logger.working.clear()
    trainer = line_trainer(packs=[logger, checkpoint := Checkpoint(tmp_path)])
    at(trainer, 3, lambda: signal.raise_signal(signal.SIGTERM))
    trainer.on("on_fit_end", lambda event: checkpoint.latest and logger.working.set())
    with pytest.raises(Terminated):
        trainer.fit(DATA)
    assert (logger.losses(), said(caplog, "has not finished")) == (LOSSES[:3], 0)


@pytest.mark.ranks(2)
def test_a_stalled_log_does_not_outlast_the_other_ranks_timeout():
    with mock.patch.object(world(), "timeout", timedelta(seconds=0.4)):
        trainer = line_trainer(packs=[logger := Own(stalls=True)])
    logger.working.clear()
    trainer.fit(per_rank(DATA))
    logger.working.set()
    logger.close()
    assert world().rank or logger._delivery.patience == 0.1


class InTurns(Own):
    """The same, without the promise to leave the global generators alone."""


@pytest.mark.parametrize("kind", [Own, InTurns])
@pytest.mark.parametrize("disk", ["works", "is full"])
def test_a_long_queue_waits_on_disk_and_in_checkpoints(kind, disk, monkeypatch, tmp_path):
    monkeypatch.setattr(delivery, "MOST_IN_MEMORY", 2)
    monkeypatch.setattr(delivery, "ROWS_PER_PACK", 10)
    if disk == "is full":
        monkeypatch.setattr(os, "pwrite", mock.Mock(side_effect=OSError(errno.ENOSPC, "Full")))
    losses = [(step, 1.0 - step) for step in range(1, 61)]
    trainer = line_trainer(packs=[first := kind()])
    first.working.clear()
    at(trainer, 25, lambda: trainer.save(tmp_path / "25"))
    rollback = trainer.on("between_steps", lambda event: event.step == 40 and roll_back())
    roll_back = lambda: (rollback.remove(), trainer.load(tmp_path / "25"))  # noqa: E731

    def mend():
        waiting = first._delivery.waiting()
        assert len(waiting) < 30
        assert any(isinstance(task, Packed) for task in waiting)
        trainer.save(tmp_path / "55")
        first.working.set()

    at(trainer, 55, mend)
    trainer.fit(DATA, steps=60)
    trainer = line_trainer(packs=[second := kind()])
    trainer.load(tmp_path / "55")
    trainer.fit(DATA, steps=60)
    assert first.losses() == second.losses() == losses


def test_a_slow_log_gets_all_its_rows_before_the_process_ends(monkeypatch, impatient):
    impatient()
    monkeypatch.setattr(Own, "reach", lambda self, where: time.sleep(0.04))
    line_trainer(packs=[logger := Own()]).fit(DATA)
    logger._close_at_exit()
    assert logger.losses() == LOSSES


@pytest.mark.parametrize("trouble", [None, "fails", "stalls"])
def test_a_logger_that_draws_random_numbers_leaves_training_alone(trouble, impatient, tmp_path):
    calls = itertools.count()

    class Drawing(JSONLogger):
        def write(self, row):
            call = next(calls)
            time.sleep(0.4 if (trouble, call) == ("stalls", 2) else 0.002)
            random.random(), numpy.random.rand(), torch.rand(3)
            if trouble == "fails" and call in (2, 3):
                raise ConnectionError
            super().write(row)

    def noisy(batches):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        for x, y in batches:
            time.sleep(0.004)
            yield x + random.random() + numpy.random.rand() + torch.rand(5), y

    impatient()
    batches = list(loader())
    (trainer := quiet(Net(), packs=[logger := Drawing(tmp_path, 1)])).fit(noisy(batches))
    assert_same(trainer, plain_loop(Net(), list(noisy(batches))))
    assert [row.step for row in logger.rows()] == list(range(1, 9))


def test_a_stalled_logger_that_has_drawn_nothing_is_left_behind(impatient, caplog):
    impatient()
    trainer = line_trainer(packs=[logger := InTurns(stalls=True)])
    at(trainer, 2, logger.working.clear)
    trainer.on("on_fit_end", lambda event: logger.working.set())
    trainer.fit(DATA)
    assert (logger.losses(), said(caplog, "has not answered")) == (LOSSES, 1)


def test_a_slow_logger_that_cannot_read_its_log_gets_no_row_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "MOMENT_SECONDS", 0.005)
    steps = []

    class Printer(Logger):
        def open(self, step, rewind):
            return []

        def write(self, row):
            time.sleep(0.03)
            steps.append(row.step)

    for limit in (3, 5):
        line_trainer(packs=[Printer(every=1), Checkpoint(tmp_path)]).fit(DATA, steps=limit)
    assert steps == [1, 2, 3, 4, 5]


def test_nor_does_one_that_caught_up_after_the_last_checkpoint(tmp_path):
    class Blind(Own):
        def open(self, step, rewind):
            return []

    trainer = line_trainer(packs=[first := Blind(), Checkpoint(tmp_path)])
    at(trainer, 1, first.working.clear)
    trainer.on("on_fit_end", lambda event: first.working.set())
    trainer.fit(DATA, steps=3)
    line_trainer(packs=[second := Blind(first.rows), Checkpoint(tmp_path)]).fit(DATA, steps=8)
    assert second.losses() == LOSSES


@contextmanager
def files_no_larger_than(size):
    """As on a full disk, a write stops in the middle."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kind", ["csv", "json", "tensorboard", "wandb"])
def test_a_full_disk(kind, tmp_path, caplog):
    if kind in ("tensorboard", "wandb"):
        pytest.importorskip(kind)
    trainer = line_trainer(packs=[logger := make(kind, tmp_path, None)])
    for _ in range(3):
        trainer.train_step([rows(1)])
    until(lambda: not logger._delivery.waiting())
    file = next(tmp_path.glob("*tfevents*")) if kind == "tensorboard" else logger.path
    with files_no_larger_than(file.stat().st_size + 20):
        for _ in range(3):
            trainer.train_step([rows(1)])
        until(lambda: said(caplog, "File too large"))
    trainer.fit(DATA, steps=8)
    assert curve(logger) == LOSSES
    assert len(list(tmp_path.glob("wandb/offline-run*"))) == (kind == "wandb")


def test_a_wandb_run_that_breaks_is_followed_by_a_whole_one(tmp_path):
    pytest.importorskip("wandb")
    trainer = line_trainer(packs=[logger := make("wandb", tmp_path, None)])
    at(trainer, 3, lambda: (until(lambda: not logger._delivery.waiting()), logger.run.finish()))
    trainer.fit(DATA)
    assert curve(logger) == LOSSES


def test_a_disk_that_is_full_at_the_start_is_no_mistake(tmp_path, monkeypatch):
    trainer = line_trainer(packs=[logger := JSONLogger(tmp_path, every=1)])
    monkeypatch.setattr(Path, "touch", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    at(trainer, 5, monkeypatch.undo)
    trainer.fit(DATA)
    assert curve(logger) == LOSSES


@pytest.mark.parametrize("name", ["lr0.001", "run.final"])
def test_a_folder_with_a_dot_beside_a_checkpoint(name, tmp_path):
    for steps in (4, 8):
        logger = CSVLogger(tmp_path / name, every=1)
        line_trainer(packs=[logger, Checkpoint(tmp_path / name)]).fit(DATA, steps=steps)
    assert (logger.path, curve(logger)) == (tmp_path / name / "metrics.csv", LOSSES)


SERVER = """if True:
    import pathlib, sys, time
    from flask import request
    from mlflow.server import app
    from werkzeug.serving import make_server

    folder = pathlib.Path(sys.argv[1])

    def refuse(fault):
        if (folder / fault).exists():
            with (folder / "refused").open("a") as file:
                file.write(".")
            return app.response_class("down", 503)

    @app.before_request
    def before():
        while (folder / "stall").exists():
            time.sleep(0.02)
        return refuse("fail")

    app.after_request(lambda reply: "log-batch" in request.path and refuse("reply") or reply)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """MLflow's own server, in a process of its own. A file in its folder makes it misbehave."""
    pytest.importorskip("mlflow")
    pytest.importorskip("flask")
    folder = tmp_path_factory.mktemp("server")
    env = os.environ | {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/runs.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder / "artifacts"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    command = [sys.executable, "-c", SERVER, folder]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, cwd=folder) as process:
        try:
            yield folder, f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.mark.parametrize("fault", ["fail", "reply", "stall"])
def test_an_mlflow_server_that_goes_and_comes_back(fault, server, tmp_path, monkeypatch):
    folder, uri = server
    # The client's second retry is the first for which it draws a random pause.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.01")
    (refused := folder / "refused").write_text("")
    logger, checkpoint = make("mlflow", None, uri), Checkpoint(tmp_path, every=4)
    trainer = line_trainer(packs=[logger, checkpoint])
    at(trainer, 2, (folder / fault).touch)

    @trainer.on("on_fit_end")
    def mend(event):
        until(lambda: fault == "stall" or len(refused.read_text()) >= 3)
        assert logger._delivery.waiting()
        (folder / fault).unlink()

    before = random.getstate()
    trainer.fit(DATA)
    assert random.getstate() == before
    assert curve(logger) == LOSSES


@pytest.mark.soak
def test_mlflow_is_down_across_a_kill_and_the_restart(server, tmp_path, monkeypatch):
    folder, uri = server
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    script = f"""if True:
        from tests.plugins.test_logger_faults import *
        logger = make("mlflow", None, {uri!r})
        trainer = line_trainer(packs=[logger, Checkpoint({str(tmp_path)!r}, every=4)])
        at(trainer, 2, Path({str(folder / "fail")!r}).touch)
        at(trainer, 5, lambda: (trainer.wait_for_save(), os.kill(os.getpid(), 9)))
        trainer.fit(DATA)
    """
    assert run_python("-c", script, check=False).returncode == -9
    trainer = line_trainer(packs=[logger := make("mlflow", None, uri), Checkpoint(tmp_path)])
    at(trainer, 7, (folder / "fail").unlink)
    trainer.fit(DATA, steps=8)
    assert curve(logger) == LOSSES


def test_a_bad_uri_is_refused_before_the_first_step():
    pytest.importorskip("mlflow")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for uri in ("htp://127.0.0.1", f"http://127.0.0.1:{deaf.getsockname()[1]}"):
            trainer = line_trainer(packs=[MLflow(tracking_uri=uri)])
            with pytest.raises(ConfigError, match="Check tracking_uri"):
                trainer.fit(DATA)
            assert trainer.state.step == 0
