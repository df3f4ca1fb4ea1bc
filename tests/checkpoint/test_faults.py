import errno
import json
import random
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import evtrain
from evtrain import CheckpointError, ConfigError
from evtrain.checkpoint import manifest
from evtrain.checkpoint.storage import Folder
from evtrain.cli import main
from evtrain_plugins import Checkpoint
from tests.helpers import Net, assert_same, loader, plain_loop, quiet, record


@pytest.fixture
def saved(tmp_path):
    trainer = quiet(Net())
    trainer.fit(loader(), steps=2)
    trainer.save(tmp_path / "saved")
    return tmp_path / "saved"


def flip(path, offset=-1, bit=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    path.write_bytes(data)


def tensor_file(folder, rank=0):
    return next(folder.glob(f"rank-{rank}.*.safetensors"))


def edit_manifest(folder, change):
    contents = manifest.read(Folder(folder))
    change(contents)
    manifest.write(Folder(folder), contents)


def assert_refused(folder, message, model=None):
    trainer = quiet(Net(seed=1) if model is None else model)
    before = trainer.full_state_dict()
    with pytest.raises(CheckpointError, match=message):
        trainer.load(folder)
    assert_same(trainer, before, tolerance=0)
    assert (trainer.state.step, len(trainer.optimizers[0].state)) == (0, 0)


def test_a_flipped_bit_anywhere_is_named(saved):
    draw = random.Random(0)
    for path in sorted(saved.iterdir()):
        for offset in [0, -1, *draw.sample(range(path.stat().st_size), 15)]:
            flip(path, offset)
            assert_refused(saved, str(saved))
            assert main(["checkpoint", "verify", str(saved)]) == 2
            flip(path, offset)
    assert main(["checkpoint", "verify", str(saved)]) == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: flip(tensor_file(f)), r"in rank-0\.\w+\.safetensors fails its checksum"),
        (lambda f: tensor_file(f).unlink(), r"rank-0\.\w+\.safetensors is missing"),
        (lambda f: tensor_file(f).write_bytes(b"cut"), "has 3 bytes"),
        (lambda f: (f / manifest.NAME).unlink(), "has no evtrain-checkpoint.json"),
        (
            lambda f: (f / manifest.NAME).write_text(json.dumps({"version": 3})),
            "version 3.*Upgrade",
        ),
        (lambda f: (f / manifest.NAME).write_text(" " * 2**23), "over 4 MiB"),
        (lambda f: (f / manifest.NAME).write_text("[" * 10**5), "damaged"),
        (
            lambda f: edit_manifest(
                f, lambda c: c["ranks"][0]["state"].update(name="../rank-0.json")
            ),
            "not a file of its own",
        ),
        (lambda f: edit_manifest(f, lambda c: c.update(ranks=[])), "damaged"),
    ],
)
def test_damage_is_named_and_the_live_model_is_untouched(saved, damage, message):
    damage(saved)
    assert_refused(saved, message)


def test_another_model_is_named(saved):
    model = Net()
    model.head = nn.Linear(7, 4)
    assert_refused(saved, r"head.bias is \[3\] there, and \[4\] in the model", model)
    model = Net()
    model.register_buffer("extra", torch.zeros(2))
    assert_refused(saved, "the buffer extra is absent there", model)
    assert_refused(saved / "nowhere", "no whole checkpoint")


@pytest.mark.ranks(2)
def test_a_fault_that_one_rank_finds_is_raised_on_all(tmp_path):
    quiet(Net(), packs=["fsdp"]).save(tmp_path)
    if evtrain.world().rank == 0:
        flip(tensor_file(tmp_path, rank=1))
    trainer = quiet(Net(seed=1), packs=["fsdp"])
    with pytest.raises(CheckpointError, match="fails its checksum"):
        trainer.load(tmp_path)
    assert_same(trainer, Net(seed=1), tolerance=0)


def test_resuming_falls_back_saying_so_and_never_starts_from_nothing(tmp_path, caplog):
    def job(steps):
        trainer = quiet(Net(), packs=[Checkpoint(tmp_path, every=2, keep=2)])
        steps_run = record(trainer, "pre_step")
        trainer.fit(loader(), steps=steps)
        return trainer, steps_run

    job(4)
    flip(tensor_file(tmp_path / "0002-step-4"))
    trainer, steps_run = job(8)
    assert steps_run == [2, 3, 4, 5, 6, 7]
    assert "0002-step-4 is damaged" in caplog.text
    assert "0001-step-2, at step 2" in caplog.text
    assert_same(trainer, plain_loop(Net(), loader()))
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "0002-step-4",
        "0004-step-6",
        "0005-step-8",
    ]
    for path in tmp_path.glob(f"000[45]*/{manifest.NAME}"):
        path.unlink()
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* can be loaded"):
        job(9)


@contextmanager
def disk_full_on(rank):
    """The real file is made, and writing to it fails."""

    def write(file, *_):
        file.write(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    if evtrain.world().rank != rank:
        yield
        return
    with mock.patch("evtrain.checkpoint.sharing.write_tensors", write):
        yield


@pytest.mark.ranks(1, 2)
def test_a_full_disk_is_raised_on_every_rank_and_costs_no_checkpoint(world_size, tmp_path):
    trainer, data = quiet(Net(), packs=[Checkpoint(tmp_path / "run", every=1, keep=1)]), loader()
    trainer.fit(data, steps=1)
    trainer.save(tmp_path / "last")
    for save in (lambda: trainer.fit(data, steps=4), lambda: trainer.save(tmp_path / "last")):
        with disk_full_on(world_size - 1), pytest.raises(CheckpointError, match="No space left"):
            save()
        trainer.world.barrier()
    for name in ("run", "last"):
        (fresh := quiet(Net())).load(tmp_path / name)
        assert fresh.state.step == 1
    assert len(list((tmp_path / "last").iterdir())) == 3 * world_size


def test_a_slow_writer_saves_every_tensor_from_one_step(tmp_path):
    from evtrain.checkpoint.tensors import write_tensors

    go_on = threading.Event()

    def slow(*arguments):
        assert go_on.wait(60)
        return write_tensors(*arguments)

    trainer = quiet(Net(), packs=[Checkpoint(tmp_path, every=4)])
    trainer.on("post_step", lambda event: go_on.set(), once=7)
    with mock.patch("evtrain.checkpoint.sharing.write_tensors", slow):
        trainer.fit(loader())
    (resumed := quiet(Net())).load(tmp_path / "0001-step-4")
    resumed.fit(loader())
    assert_same(resumed, trainer, tolerance=0)


@pytest.mark.ranks(2)
def test_saving_on_one_rank_alone_is_an_error_and_not_a_hang(tmp_path):
    trainer = quiet(Net(), packs=["fsdp"])
    if trainer.world.rank == 0:
        trainer.on("post_step", lambda event: trainer.save(tmp_path))
    with pytest.raises(ConfigError, match=r"rank 0 is in save\(\).*Make that call on every rank"):
        trainer.fit(loader())


def test_saving_in_the_middle_of_a_window_is_refused(tmp_path):
    trainer = quiet(Net())
    trainer.on("post_optimizer_step", lambda event: trainer.save(tmp_path))
    with pytest.raises(ConfigError, match="Call it from post_step"):
        trainer.fit(loader())


def test_a_path_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(CheckpointError, match="could not write"):
        quiet(Net()).save(tmp_path / "file")
    with pytest.raises(CheckpointError, match="Cannot use"):
        quiet(Net(), packs=[Checkpoint(tmp_path / "file")]).fit(loader())
    assert (tmp_path / "file").read_text() == "mine"
