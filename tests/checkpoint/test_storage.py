"""Storage that fails for a while, and the run's folder over a long life."""

import contextlib
import errno
import itertools
import os
import threading
from datetime import timedelta
from unittest import mock

import pytest

import evtrain
from evtrain import CheckpointError
from evtrain.checkpoint import manifest, reader, stalls, storage
from evtrain.checkpoint.storage import Folder
from evtrain_plugins import Checkpoint
from tests.checkpoint.test_faults import flip, tensor_file
from tests.helpers import Net, assert_same, loader, plain_loop, quiet, record

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(storage, "WAITS", (0.001,) * 7)


@pytest.fixture
def s3(server):
    yield server
    server.reset()


@pytest.fixture
def url(tmp_path):
    return f"s3://bucket/{tmp_path.name}"


def job(run, steps, **options):
    """Returns the trainer, and the steps that it ran."""
    trainer = quiet(Net(), packs=[Checkpoint(run, **{"every": 2, "keep": 2} | options)])
    steps_run = record(trainer, "pre_step")
    trainer.fit(loader(), steps=steps)
    return trainer, steps_run


def names(run):
    return sorted(Folder(run).listing())


def test_a_passing_error_in_a_read_is_never_taken_for_damage(s3, url, caplog):
    job(url, 4)
    places = ["prefix=.*0002", r"0002.*checkpoint\.json", r"0002.*rank.*json", "0002.*safetensors"]
    for fault in (503, "flip", "cut"):
        rules = [s3.fail("GET", place, fault, times=2) for place in places[fault != 503 :]]
        assert job(url, 4)[1] == []
        assert all(rule.hits == 2 for rule in rules)
    assert "damaged" not in caplog.text


@pytest.mark.parametrize(("place", "fault"), [("safetensors", 503), (r"point\.json", 403)])
def test_a_lasting_error_stops_the_run_and_does_not_send_it_back(s3, url, place, fault):
    job(url, 4)
    s3.fail("GET", f"0002.*{place}", fault, times=10**6)
    with pytest.raises(CheckpointError, match=r"Cannot read .*0002-step-4"):
        job(url, 6)
    s3.reset()
    assert names(url) == ["0001-step-2", "0002-step-4"]
    assert job(url, 6)[1] == [4, 5]


def test_a_run_goes_through_errors_at_random_and_ends_the_same(s3, url):
    rules = [s3.fail(fault=fault, times=10**6, chance=0.08) for fault in (503, 500, "lost")]
    assert job(url, 4)[1] == [0, 1, 2, 3]
    trainer, steps_run = job(url, 8)
    assert steps_run == [4, 5, 6, 7]
    assert all(rule.hits > 3 for rule in rules)
    s3.reset()
    assert_same(trainer, plain_loop(Net(), loader()))
    assert names(url) == ["0003-step-6", "0004-step-8"]
    (loaded := quiet(Net(seed=1))).load(url)
    assert_same(loaded, trainer, tolerance=0)


@pytest.mark.parametrize("place", ["safetensors", r"point\.json"])
def test_a_save_that_fails_leaves_the_checkpoint_that_it_would_replace(s3, url, place):
    (trainer := quiet(Net())).save(url)
    trainer.fit(loader(), steps=1)
    s3.fail("PUT", place, times=10**6)
    with pytest.raises(CheckpointError, match="could not write"):
        trainer.save(url)
    s3.reset()
    (loaded := quiet(Net(seed=1))).load(url)
    assert_same(loaded, Net(), tolerance=0)
    trainer.save(url)
    assert len(names(url)) == 3


def test_failed_pruning_costs_no_step_and_is_made_up_for(s3, url, caplog):
    s3.fail("DELETE", "0001.*safetensors", times=8)
    assert len(job(url, 6, keep=1)[1]) == 6
    assert "pruning failed" in caplog.text
    assert names(url) == ["0003-step-6"]


def test_a_disk_that_fails_for_a_moment_is_tried_again(tmp_path):
    def failing(function, code):
        errors = [OSError(code, os.strerror(code))] * 2

        def call(*arguments):
            if errors:
                raise errors.pop()
            return function(*arguments)

        return call

    with mock.patch.object(os, "fsync", failing(os.fsync, errno.EIO)):
        job(tmp_path, 4)
    with mock.patch.object(reader, "read_tensor", failing(reader.read_tensor, errno.ESTALE)):
        assert job(tmp_path, 5)[1] == [4]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("owner", "call"),
    [("os", "fsync"), ("fsspec.implementations.local.LocalFileSystem", "cat_file")],
)
def test_storage_that_stalls_ends_in_an_error_on_all_ranks(owner, call, world_size, tmp_path):
    world, answer, run = evtrain.world(), threading.Event(), tmp_path / "run"
    job(run, 2)
    trainer = quiet(Net(), packs=[Checkpoint(run, every=2)])
    stall = mock.patch(f"{owner}.{call}", side_effect=lambda *_, **__: answer.wait())
    with (
        mock.patch.object(world, "timeout", timedelta(seconds=1)),
        stall if world.rank == world_size - 1 else contextlib.nullcontext(),
        pytest.raises(CheckpointError, match="not answered"),
    ):
        trainer.fit(loader(), steps=4)
    trainer.save(tmp_path / "rescued")
    answer.set()
    for done in list(stalls._stalled):
        done.wait()
    world.barrier()
    assert job(run, 4)[1] == [2, 3]


def test_one_process_may_set_its_timeout_late(monkeypatch):
    quiet(Net())
    monkeypatch.setattr(evtrain.world(), "timeout", evtrain.world().timeout)
    evtrain.world(timeout=100)
    assert stalls.limit_seconds() == 90


def test_retries_end_within_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "WAITS", (0.001, 3600))
    with pytest.raises(OSError, match="at each of 2 tries"):
        Folder(tmp_path).write("file", mock.Mock(side_effect=OSError(errno.EIO, "Broken")))


@pytest.mark.ranks(2)
def test_ranks_that_meet_different_faults_act_alike(tmp_path):
    def fit():
        quiet(Net(), packs=["fsdp", Checkpoint(tmp_path, every=1)]).fit(loader(), steps=2)

    fit()
    tensor = reader.Reader.tensor

    def unreachable_on_rank_zero(self, rank, key):
        if evtrain.world().rank == 0 and key.startswith("optimizer/"):
            raise OSError(errno.EIO, "Input/output error")
        return tensor(self, rank, key)

    if evtrain.world().rank == 0:
        flip(tensor_file(tmp_path / "0002-step-2", rank=1), offset=20)
    with (
        mock.patch.object(reader.Reader, "tensor", unreachable_on_rank_zero),
        pytest.raises(CheckpointError, match="Input/output error"),
    ):
        fit()


def test_a_newer_format_does_not_send_a_run_back(tmp_path):
    job(tmp_path, 4)
    (tmp_path / "0002-step-4" / manifest.NAME).write_text('{"version": 3}')
    with pytest.raises(CheckpointError, match="Upgrade evtrain"):
        job(tmp_path, 6)


def test_a_relative_path_stays_where_it_was(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    trainer = quiet(Net(), packs=[Checkpoint("run", every=1, keep=1)])
    trainer.on("post_step", lambda event: os.chdir(tmp_path / "other"))
    trainer.fit(loader(), steps=3)
    assert (names(tmp_path / "run"), names(tmp_path / "other")) == (["0003-step-3"], [])


def test_keeping_all_does_not_make_saves_dearer(s3, url):
    trainer = quiet(Net(), packs=[Checkpoint(url, every=1, keep=None)])
    starts = record(trainer, "on_save", lambda event: len(s3.requests))
    with mock.patch("evtrain.checkpoint.lock.RENEW_SECONDS", 600):
        trainer.fit(loader(), steps=6)
    saves = [s3.requests[start:end] for start, end in itertools.pairwise(starts[1:])]
    assert len(set(map(len, saves))) == 1
    assert all("-step-" in path or "lock" in path for save in saves for _, path in save)


@pytest.mark.parametrize("span", [400, 2**24])
def test_neighbouring_tensors_are_fetched_together(s3, url, span, monkeypatch):
    monkeypatch.setattr(reader, "_SPAN_BYTES", span)
    (trainer := quiet(Net())).fit(loader(), steps=2)
    trainer.save(url)
    s3.reset()
    (other := quiet(Net())).load(url)
    reads = [path for method, path in s3.requests if method == "GET" and "safetensors" in path]
    assert len(reads) == 2 if span > 400 else len(reads) > 2  # the header, and then the tensors
    for each in (trainer, other):
        each.train_step([next(iter(loader()))])
    assert_same(other, trainer.model, tolerance=0)


@pytest.mark.ranks(1, 2)
def test_a_new_run_leaves_the_old_one_alone_for_good(world_size, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.glob("000[12]-*/*")}

    job(tmp_path, 4)
    old = files()
    trainer, steps_run = job(tmp_path, 3, every=1, keep=1, resume=False)
    assert steps_run == [0, 1, 2]
    assert job(tmp_path, 4, keep=1)[1] == [3]
    trainer.world.barrier()
    assert files() == old
    assert [name for name in names(tmp_path) if "lock" not in name] == [
        "0001-step-2",
        "0002-step-4",
        "0003-new-run",
        "0006-step-4",
    ]


def test_a_new_run_has_its_own_best_and_leaves_no_mark_before_it_saves(tmp_path):
    def fit(steps, **options):
        pack = Checkpoint(tmp_path, best="val/loss", **options)
        quiet(Net(), packs=[pack]).fit(loader(), loader(), steps=steps)
        return pack

    old = fit(8).best
    failing = quiet(Net(), lambda model, batch: 1 / 0, packs=[Checkpoint(tmp_path, resume=False)])
    with pytest.raises(ZeroDivisionError):
        failing.fit(loader())
    assert Checkpoint(tmp_path).latest == old
    assert fit(1, resume=False).best.endswith("0002-step-1")
