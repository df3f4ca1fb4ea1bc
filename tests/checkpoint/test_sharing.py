"""Weights that have not changed are stored once, and every checkpoint stays whole."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import evtrain
from evtrain import CheckpointError
from evtrain.checkpoint import runs, sharing
from evtrain.checkpoint.digest import digest, fold
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.storage import Folder
from evtrain_plugins import EMA, Checkpoint
from tests.checkpoint.test_processes import FILE_CALLS, profile_storage
from tests.helpers import assert_same, plain_loop, quiet
from tests.pool import process_context
from tests.s3 import client
from tests.sharding.backends import BACKENDS, each, under

pytestmark = pytest.mark.cpu

BASE = 4 * 4 * 384 * 384


class Adapted(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Sequential(*(nn.Linear(384, 384) for _ in range(4))).requires_grad_(False)
        self.head = nn.Linear(384, 1)

    def forward(self, x):
        return self.head(self.base(x))


def loss(model, batch):
    return model(batch[0]).square().mean()


def adam(model):
    return torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)


def data():
    rows = torch.randn(48, 384, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(rows), 2)


def build(run=None, seed=0, keep=None, packs=()):
    packs = [*packs, *([Checkpoint(run, every=1, keep=keep)] if run else [])]
    return quiet(model := Adapted(seed), loss, adam(model), packs=packs)


def stored(run):
    """In bases. A file with several links counts once. The rest is about 0.02 a rank and save."""
    files = Folder(run).system.find(Folder(run).path(), detail=True)
    return (
        sum({file.get("ino", name): file["size"] for name, file in files.items()}.values()) / BASE
    )


def checkpoints(run):
    return [f"{run}/{name}" for name in sorted(Folder(run).listing()) if "step" in name]


def assert_whole(*paths):
    assert paths
    for path in paths:
        Reader(Folder(str(path))).index().verify()


def assert_holds(path, expected):
    (loaded := build(seed=1)).load(path, weights_only=True)
    assert_same(loaded, expected, tolerance=0)


def shared_file(run):
    system = Folder(run).system
    return max(name for name in system.find(Folder(run).path()) if ".shared." in name)


def flip_shared(run):
    system, path = Folder(run).system, shared_file(run)
    damaged = bytearray(system.cat_file(path))
    damaged[-5] ^= 1
    system.pipe_file(path, bytes(damaged))


@pytest.fixture
def endpoint(server):
    return server.endpoint


@pytest.fixture(params=["disk", "s3"])
def run(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "run")
    request.getfixturevalue("server")
    return f"s3://bucket/{tmp_path.name}/run"


def lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 4096}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return get_peft_model(LlamaForCausalLM(config), LoraConfig(r=1, target_modules=["q_proj"]))


@each(BACKENDS, soak=set(BACKENDS) - {"ddp", "fsdp", "zero2", "zero3"})
@pytest.mark.ranks(2)
@pytest.mark.device
def test_ten_checkpoints_of_a_lora_run_take_little_more_than_one_base(backend, tmp_path):
    pytest.importorskip("peft")
    tokens = list(torch.randint(4096, (20, 1, 4), generator=torch.Generator().manual_seed(0)))
    for steps in (6, 10):
        model = lora()
        base = sum(p.nbytes for p in model.parameters())
        packs = [Checkpoint(tmp_path, every=1, keep=None)]
        trainer = under(backend, model, lambda m, x: m(x, labels=x).loss, adam, packs)
        trainer.fit(evtrain.split(tokens), steps=steps)
    assert len(checkpoints(tmp_path)) == 10
    # Beside so small a base, the JSON would count for more than the adapters do.
    files = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("*/*.safetensors")}
    assert 1 < sum(files.values()) / base < 1.15
    (loaded := quiet(model := lora(), lambda m, x: 0, adam(model))).load(
        tmp_path, weights_only=True
    )
    assert_same(loaded, trainer, tolerance=0)


@pytest.mark.ranks(2)
def test_a_bucket_holds_one_base_and_another_layout_writes_one_more(endpoint):
    url = "s3://bucket/layouts"
    with client(endpoint):
        for steps, packs, bases in [(1, ["fsdp"], 1), (2, ["fsdp"], 1), (3, [], 2)]:
            (trainer := build(url, packs=packs)).fit(data(), steps=steps)
            assert round(stored(url)) == bases
        expected = plain_loop(Adapted(), list(data())[:6], loss=loss, optimizer=adam, window=2)
        assert_same(trainer, expected, tolerance=1e-5)
        assert_whole(*checkpoints(url)[evtrain.world().rank :: 3])
        build(url, keep=1).fit(data(), steps=4)
        assert 1 < stored(url) < 1.1


def test_pruning_and_a_copy_of_the_run_leave_each_checkpoint_whole(run):
    (trainer := build(run, keep=2, packs=[EMA(0.5)])).fit(data(), steps=4)
    assert stored(run) < 1.1
    system = Folder(run).system
    system.copy(f"{run}/", f"{run}-copy/", recursive=True)
    system.rm(run, recursive=True)
    assert_whole(*checkpoints(f"{run}-copy"))
    (resumed := build(f"{run}-copy", seed=1, keep=2)).fit(data(), steps=6)
    assert stored(f"{run}-copy") < 1.1
    assert_same(resumed.model.base, trainer.model.base, tolerance=0)
    assert_holds(f"{run}-copy", resumed)


@pytest.mark.parametrize("run", ["disk", pytest.param("s3", marks=pytest.mark.soak)], indirect=True)
def test_a_frozen_weight_that_is_edited_or_thawed_is_saved_as_it_is(run):
    trainer, states = build(run), {}
    base = trainer.model.base
    for step in range(1, 8):
        if step == 2:
            base[0].weight.data[5, 7] += 1e-6
        if step == 3:  # the same entries, in another order
            base[1].weight.data.copy_(base[1].weight.data.flip(0))
        if step == 6:
            trainer.optimizers[0].add_param_group({"params": base[3].bias.requires_grad_()})
        trainer.fit(data(), steps=step)
        states[step] = {key: value.clone() for key, value in trainer.full_state_dict().items()}
    for path, state in zip(checkpoints(run), states.values(), strict=True):
        assert_holds(path, state)
    assert stored(run) < 2.7


@pytest.mark.device
def test_weights_that_stand_still_unfrozen_are_shared_too(tmp_path):
    model = Adapted().requires_grad_()
    groups = [{"params": model.base.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    packs = [Checkpoint(tmp_path, every=1, keep=4)]
    quiet(model, loss, torch.optim.SGD(groups, lr=0.1), packs=packs).fit(data(), steps=6)
    assert stored(tmp_path) < 1.1
    assert_holds(tmp_path, model)


@pytest.mark.parametrize("fault", ["flipped", "removed"])
def test_damage_to_shared_data_is_found_and_not_built_on(run, fault, caplog):
    (trainer := build(run)).fit(data(), steps=2)
    flip_shared(run) if fault == "flipped" else Folder(run).system.rm(shared_file(run))
    with pytest.raises(CheckpointError, match=r"shared\.safetensors"):
        assert_whole(checkpoints(run)[-1])
    trainer.fit(data(), steps=4)
    assert fault == "removed" or "is damaged or gone" in caplog.text
    assert_whole(*checkpoints(run)[2:])
    assert_holds(run, trainer)
    assert round(stored(run)) <= 2


def test_a_damaged_weight_that_changes_during_the_save_is_not_mixed_in(tmp_path):
    trainer, edited, check = build(), threading.Event(), sharing.is_intact
    trainer.save(tmp_path / "a")
    flip_shared(tmp_path)
    with mock.patch.object(sharing, "is_intact", lambda *a: edited.wait(60) and check(*a)):
        trainer.save(tmp_path / "b", wait=False)
        trainer.model.base[0].weight.data += 1
        edited.set()
        with pytest.raises(CheckpointError, match="Save again"):
            trainer.wait_for_save()
    trainer.save(tmp_path / "b")
    assert_holds(tmp_path / "b", trainer)


def test_a_checkpoint_that_is_moved_alone_is_whole_or_says_what_it_lacks(run, tmp_path):
    (trainer := build(run)).fit(data(), steps=2)
    system, alone = Folder(run).system, tmp_path / "elsewhere" / "alone"
    system.get(f"{checkpoints(run)[-1]}/", f"{alone}/", recursive=True)
    if run.startswith("s3"):
        name = shared_file(run).rpartition("/")[2]
        with pytest.raises(CheckpointError, match=f"lacks {name}.*Copy that file into it"):
            build().load(alone)
        system.get_file(f"{run}/shared/{name}", alone / name)
    system.rm(run, recursive=True)
    assert_holds(alone, trainer)


def test_a_save_by_hand_is_whole_without_the_run(run):
    (trainer := build(run)).fit(data(), steps=1)
    for _ in range(2):
        trainer.save(f"{run}/final")
    system = Folder(run).system
    system.copy(f"{run}/final/", f"{run}-kept/final/", recursive=True)
    system.rm(run, recursive=True)
    assert_holds(f"{run}-kept/final", trainer)


def test_shared_data_goes_with_the_last_checkpoint_that_uses_it(run):
    (trainer := build(run, keep=1)).fit(data(), steps=1)
    first = {key: value.clone() for key, value in trainer.full_state_dict().items()}
    system = Folder(run).system
    system.copy(f"{checkpoints(run)[0]}/", f"{run}/renamed/", recursive=True)
    for parameter in trainer.model.base.parameters():
        parameter.data *= 0.5
    trainer.fit(data(), steps=4)
    assert_holds(f"{run}/renamed", first)
    system.rm(f"{run}/renamed", recursive=True)
    trainer.fit(data(), steps=5)
    assert stored(run) < 1.1


def save_and_die(run, fatal_call):
    """kill -9 before that call to the file system, in a save that links one file and adds one."""

    def count(frame, kind, function):
        if kind == "c_call" and function.__name__ in {*FILE_CALLS, "link"} - {"write"}:
            fatal_call.value -= 1
            if not fatal_call.value:
                os.kill(os.getpid(), signal.SIGKILL)

    trainer = after_an_edit(run)
    trainer.on("on_save", lambda event: profile_storage(count))
    trainer.fit(data(), steps=2)
    profile_storage(None)


def after_an_edit(run):
    trainer = quiet(model := Adapted(), loss, adam(model), packs=[Checkpoint(run, 100, keep=1)])
    trainer.on("post_step", lambda event: model.base[0].weight.data.mul_(2), once=2)
    return trainer


def assert_goes_on(run):
    (trainer := after_an_edit(run)).fit(data(), steps=3)
    assert len(checkpoints(run)) == 1
    assert stored(run) < 1.4
    assert torch.equal(trainer.model.base[0].weight, 2 * Adapted().base[0].weight)
    assert_holds(run, trainer)


@pytest.mark.parametrize("stride", [53, pytest.param(4, marks=pytest.mark.soak)])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_no_waste(stride, tmp_path):
    context = process_context()
    for call in itertools.count(stride, stride):
        after_an_edit(run := tmp_path / str(call)).fit(data(), steps=1)
        process = context.Process(target=save_and_die, args=(run, left := context.Value("i", call)))
        process.start()
        process.join(120)
        assert process.exitcode == (0 if left.value > 0 else -signal.SIGKILL)
        assert_whole(runs.find(Folder(run)))
        assert_goes_on(run)
        if not process.exitcode:
            break
    assert call > stride


@pytest.mark.parametrize(
    "allowed",
    [pytest.param(n, marks=[pytest.mark.soak] * (n not in (4, 10))) for n in range(1, 15)],
)
def test_a_job_that_is_cut_off_from_its_bucket_at_any_moment_does_too(allowed, server):
    after_an_edit(run := f"s3://bucket/cut-{allowed}").fit(data(), steps=1)
    rule = server.fail("PUT|POST|DELETE", fault=403, times=10**6, after=allowed)
    with contextlib.suppress(CheckpointError):
        after_an_edit(run).fit(data(), steps=2)
    server.reset()
    assert rule.hits
    assert_whole(runs.find(Folder(run)))
    assert_goes_on(run)


def test_a_bucket_is_not_asked_for_the_base_again(server):
    server.reset()
    build("s3://bucket/asked").fit(data(), steps=3)
    methods = [method for method, path in server.requests if ".shared." in path]
    assert [method for method in methods if method != "HEAD"] == ["PUT"]


def test_a_disk_without_hard_links_gets_copies(tmp_path):
    with mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "No links")):
        (trainer := build(tmp_path)).fit(data(), steps=2)
    shutil.rmtree(checkpoints(tmp_path)[0])
    assert_holds(tmp_path, trainer)


def test_a_later_save_copies_only_what_has_changed(tmp_path):
    (trainer := build()).save(tmp_path / "a")
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.save(tmp_path / "b", wait=False)
    trainer.wait_for_save()
    assert 0 < sum(max(0, e.self_cpu_memory_usage) for e in profile.events()) < BASE / 10


def test_an_accelerators_digest_sees_every_bit_and_its_place():
    values = torch.randn(3 * 4096 + 2, dtype=torch.bfloat16)[1:]
    data = values.view(torch.uint8)
    changed = [data, (-values).view(torch.uint8), values.roll(2).view(torch.uint8)]
    for index in (0, 3, 16383, 16384, -1):
        for bit in (1, 128):
            changed.append(each := data.clone())
            each[index] ^= bit
    assert len({digest(fold(each)) for each in changed}) == len(changed)
    assert torch.equal(fold(data), fold(data.clone()))
