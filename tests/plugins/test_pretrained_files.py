"""Pretrained reads the checkpoints that people already have, and runs none of their code."""

import argparse
import collections
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import evtrain
from evtrain import ConfigError
from evtrain_plugins import Pretrained
from evtrain_plugins.pretrained import files
from tests.helpers import Net, adam, assert_same, loader, mse, quiet
from tests.sharding.backends import each, pack

pytestmark = pytest.mark.cpu


def filled(path, build=Net, packs=(), **options):
    with torch.device("meta"):
        model = build()
    return quiet(model, packs=[*packs, Pretrained(path, **options)])


def prefixed(prefix, seed=5):
    return {prefix + key: value for key, value in Net(seed).state_dict().items()}


def make_folder(path):
    Path(path).mkdir()


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return make_folder, (str(self.path),)


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
@pytest.mark.parametrize("holder", [None, "model_state_dict"])
def test_a_state_dict_loads_whatever_holds_it(holder, prefix, tmp_path):
    state, optimizer = prefixed(prefix), adam(model := Net())
    mse(model, next(iter(loader()))).backward()
    optimizer.step()
    whole = {holder: state, "optimizer": optimizer.state_dict(), "epoch": 3} if holder else state
    torch.save(whole, tmp_path / "weights.pt")
    assert_same(filled(tmp_path / "weights.pt"), Net(5), tolerance=0)


def test_views_and_compressed_archives_are_read_right(tmp_path):
    base = torch.randn(6, 8).bfloat16()
    state = {"part": base[2:5, 1::2], "turned": base.T, "one": base[3, 3], "none": base[:0]}
    torch.save(state, tmp_path / "plain")
    with (
        zipfile.ZipFile(tmp_path / "plain") as plain,
        zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    for name in ("plain", "packed"):
        read = {key: found.read() for key, found in files.index([tmp_path / name]).items()}
        torch.testing.assert_close(read, state, atol=0, rtol=0)


def test_hyper_parameters_are_passed_over_and_their_code_is_not_run(tmp_path):
    settings = AttributeDict(
        options=argparse.Namespace(lr=0.1, folder=tmp_path),
        counts=collections.defaultdict(list, a=[1]),
        weights=np.arange(3.0),
        code=MakesFolder(tmp_path / "ran"),
    )
    checkpoint = {"pytorch-lightning_version": "2.6.6", "hyper_parameters": settings}
    checkpoint |= {"state_dict": prefixed("model."), "current_model_state": prefixed("model.", 6)}
    torch.save(checkpoint, tmp_path / "last.ckpt")
    assert_same(filled(tmp_path / "last.ckpt"), Net(5), tolerance=0)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_lightning_wrote_loads(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.model = Net(5)

        def training_step(self, batch):
            return mse(self.model, batch)

        def configure_optimizers(self):
            return adam(self)

    silent = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    theirs = lightning.Trainer(max_steps=2, accelerator="cpu", **silent)
    theirs.fit(task := Task(argparse.Namespace(folder=tmp_path)), loader())
    theirs.save_checkpoint(tmp_path / "last.ckpt")
    assert_same(filled(tmp_path / "last.ckpt"), task.model, tolerance=0)


@pytest.mark.parametrize("own", ["model.", ""])
def test_two_models_in_a_file_need_a_choice(own, tmp_path):
    torch.save(prefixed(own) | prefixed("ema.", 6), path := tmp_path / "both.pt")
    with pytest.raises(ConfigError, match=r"under both .*prefix="):
        filled(path)
    assert_same(filled(path, prefix="ema"), Net(6), tolerance=0)
    assert_same(filled(path, prefix=own), Net(5), tolerance=0)


def test_a_checkpoint_of_our_own_is_left_to_the_trainer(tmp_path):
    quiet(Net()).save(tmp_path / "run")
    with pytest.raises(ConfigError, match=r"trainer\.load"):
        filled(tmp_path / "run")


def test_a_pickled_model_is_refused(tmp_path):
    torch.save(Net(), tmp_path / "model.pt")
    with pytest.raises(ConfigError, match="no dictionary of tensors"):
        filled(tmp_path / "model.pt")


def test_a_mask_of_all_false_and_extra_state_load(tmp_path):
    class Masked(nn.Linear):
        def __init__(self, count=0):
            super().__init__(2, 2)
            self.register_buffer("mask", torch.zeros(2, dtype=torch.bool))
            self.count = count

        def get_extra_state(self):
            return torch.tensor(self.count, device="cpu")

        def set_extra_state(self, state):
            self.count = int(state)

    save_file((expected := Masked(7)).state_dict(), tmp_path / "model.safetensors")
    trainer = filled(tmp_path, Masked)
    assert_same(trainer, expected, tolerance=0)
    assert trainer.model.count == 7


def test_a_tensor_that_missed_the_meta_device_is_not_initialised_over(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.legacy = nn.Parameter(torch.Tensor(3))
            self.register_buffer("table", torch.empty(3), persistent=False)
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.legacy)
            nn.init.ones_(self.table)

    torch.save((expected := Mixed()).state_dict(), tmp_path / "weights.pt")
    assert_same(filled(tmp_path / "weights.pt", Mixed), expected, tolerance=0)


def test_a_recurrent_layer_loads_and_runs(tmp_path):
    torch.save((expected := nn.LSTM(3, 4, 2)).state_dict(), tmp_path / "lstm.pt")
    (trainer := filled(tmp_path / "lstm.pt", lambda: nn.LSTM(3, 4, 2))).full_state_dict()
    x = torch.randn(5, 3)
    torch.testing.assert_close(trainer.model(x.to(trainer.device))[0].cpu(), expected(x)[0])


@pytest.mark.ranks(2)
@each(["ddp", "zero3"])
def test_a_distributed_checkpoint_of_shards_loads(backend, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh(evtrain.world().device.type, (2,))
    state = {key: distribute_tensor(t, mesh, [Shard(0)]) for key, t in prefixed("").items()}
    extra = {"code": MakesFolder(tmp_path / "ran"), "step": torch.tensor(3)}
    dcp.save({"app": {"model": state, **extra}}, checkpoint_id=tmp_path / "saved")
    assert_same(filled(tmp_path / "saved", packs=[pack(backend)]), Net(5), tolerance=0)
    assert not (tmp_path / "ran").exists()


def test_a_distributed_checkpoints_metadata_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(ConfigError, match=r"asks for .*\.make_folder"):
        filled(tmp_path)
    assert not (tmp_path / "ran").exists()
