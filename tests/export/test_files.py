"""Which weights an export holds, and what becomes of the folder that it goes to."""

import gc
import json
import os
import weakref
from pathlib import Path

import peft
import pytest
import pytorch_optimizer
import schedulefree
import torch
import transformers as tf
from fsspec.implementations.local import LocalFileSystem
from safetensors import safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from torch import nn
from torch.overrides import TorchFunctionMode

from evtrain import CheckpointError, ConfigError
from evtrain.checkpoint.storage import Folder
from evtrain.cli import main
from evtrain.export import target
from evtrain_plugins import EMA, ActivationCheckpointing
from tests.export.families import FAMILIES, export_both_ways, lora, on_disk, reloaded, trained
from tests.helpers import Net, assert_same, loader, quiet, with_batch_norm
from tests.s3 import serve
from tests.sharding.backends import BACKENDS, each_on_ranks, under

pytestmark = pytest.mark.cpu

HERE = Path(__file__).parent


def exported(folder):
    return load_file(folder / "model.safetensors")


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def llama(tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    return trained("ddp", kind.from_pretrained(tmp_path / "base"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", BACKENDS)
def test_any_other_model_gives_its_state_dict_and_an_average_comes_first(backend, tmp_path):
    trainer = under(backend, with_batch_norm(), packs=[ema := EMA(0.5)])
    trainer.fit(loader(12))
    folder = export_both_ways(trainer, tmp_path)
    assert os.listdir(folder) == ["model.safetensors"]  # noqa: PTH208
    assert_same(exported(folder), ema.full_state_dict(), tolerance=0)
    trainer.export(tmp_path / "model.safetensors", trained=True)
    assert_same(exported(tmp_path), trainer, tolerance=0)


OPTIMIZERS = {
    "adamw": lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 0.05),
    "sgd": lambda model: schedulefree.SGDScheduleFree(model.parameters(), 0.05),
    "reference": lambda model: schedulefree.AdamWScheduleFreeReference(model.parameters(), 0.05),
    "radam": lambda model: schedulefree.RAdamScheduleFree(
        model.parameters(), 0.05, silent_sgd_phase=False
    ),
    "theirs": lambda model: pytorch_optimizer.ScheduleFreeAdamW(model.parameters(), 0.05),
    "their wrapper": lambda model: pytorch_optimizer.ScheduleFreeWrapper(
        torch.optim.SGD(model.parameters(), 0.05), momentum=0.7
    ),
    "wrapper": lambda model: schedulefree.ScheduleFreeWrapper(
        torch.optim.SGD(model.parameters(), 0.05), momentum=0.7
    ),
}


@pytest.mark.parametrize(
    ("world_size", "backend", "name"),
    [*((1, "ddp", name) for name in OPTIMIZERS), (2, "fsdp", "adamw"), (2, "zero3", "adamw")],
)
def test_a_schedule_free_optimizer_exports_its_evaluation_weights(backend, name, tmp_path):
    trainer, seen = under(backend, optimizer=OPTIMIZERS[name]), {}

    @trainer.on("between_steps", once=3)
    def export(event):
        seen["training"] = trainer.full_state_dict()
        trainer.save(tmp_path / "saved")
        trainer.export(tmp_path / "trainer")
        assert_same(trainer, seen["training"])

    trainer.fit(loader(), steps=4)
    trainer.load(tmp_path / "saved")
    with trainer.layout.changing_shards():
        trainer.optimizers[0].eval()
    expected = trainer.full_state_dict()
    assert (expected["head.weight"] - seen["training"]["head.weight"]).abs().max() > 1e-4
    assert_same(exported(tmp_path / "trainer"), expected)
    if trainer.world.rank == 0:
        status = main(["checkpoint", "export", str(tmp_path / "saved"), str(tmp_path / "cli")])
        if name == "their wrapper":  # its state has a form of its own
            assert (status, (tmp_path / "cli").exists()) == (2, False)
        else:
            assert_same(exported(tmp_path / "cli"), expected)


@each_on_ranks(["zero2"])
def test_weights_have_the_models_dtype_and_not_their_master_copies(backend, tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    packs = ["bf16-true", ActivationCheckpointing(), EMA(0.5)]
    trainer = trained(backend, kind.from_pretrained(tmp_path / "base"), packs=packs)
    folder = export_both_ways(trainer, tmp_path)
    assert {tensor.dtype for tensor in exported(folder).values()} == {torch.bfloat16}
    assert reloaded(kind, folder).dtype == torch.bfloat16


def test_a_compiled_model_and_the_users_key_mapping(tmp_path):
    kind = on_disk("llama", tmp_path / "base")
    state = {k.replace("mlp", "ffn"): v for k, v in exported(tmp_path / "base").items()}
    config = tf.AutoConfig.from_pretrained(tmp_path / "base")
    model = kind.from_pretrained(None, config=config, state_dict=state, key_mapping={"ffn": "mlp"})
    folder = export_both_ways(quiet(torch.compile(model)), tmp_path)
    assert_same(exported(folder), state, tolerance=0)


def test_a_merge_holds_one_layers_weights_at_a_time(tmp_path, monkeypatch):
    config = tf.MixtralConfig(**FAMILIES["mixtral"][1] | {"num_hidden_layers": 6})
    model = peft.get_peft_model(tf.MixtralForCausalLM(config), lora("mixtral"))
    trainer, made, peaks = quiet(model), weakref.WeakSet(), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                made.add(result.untyped_storage())
                peaks.append(sum(storage.nbytes() for storage in made if storage not in own))
            return result

    own = {tensor.untyped_storage() for tensor in model.state_dict().values()}
    gather = trainer.layout.whole_weight
    monkeypatch.setattr(trainer.layout, "whole_weight", lambda name: gather(name).clone())
    gc.disable()  # what only a collection frees is held too
    try:
        with Watching():
            trainer.export(tmp_path / "out", merge=True)
    finally:
        gc.enable()
    block = sum(p.nbytes for p in model.get_base_model().model.layers[0].parameters())
    assert block / 4 < max(peaks) < 1.5 * block


def test_every_dtype_of_safetensors_is_written_as_such(tmp_path):
    names = ["uint16", "uint32", "uint64", "float8_e8m0fnu"]
    names += [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
    model = Net()
    for name in names:
        model.register_buffer(name, torch.tensor([[1.0, 2.0, 4.0]]).to(getattr(torch, name)))
    with safe_open(export_both_ways(quiet(model), tmp_path) / "model.safetensors", "pt") as file:
        for name in names:
            tensor = file.get_tensor(name)
            assert (tensor.dtype, tensor.float().tolist()) == (getattr(torch, name), [[1, 2, 4]])


def test_a_large_model_is_in_shards_and_none_outlives_its_export(llama, tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    for name in ("README.md", "notes.txt", "model-best.safetensors"):
        (folder / name).write_text("mine")
    mine = everything_in(folder)
    for limit, count in ((10**6, 1), (4000, 7), (12000, 2), (10**6, 1)):
        monkeypatch.setattr(target, "SHARD_BYTES", limit)
        llama.export(folder)
        files = {path.name for path in folder.glob("model*") if path not in mine}
        if count > 1:
            index = json.loads((folder / target.INDEX).read_text())
            assert files - {target.INDEX} == set(index["weight_map"].values())
        assert len(files) == count + (count > 1)
        assert_same(reloaded(tf.LlamaForCausalLM, folder), llama, tolerance=0)
        assert everything_in(folder).items() >= mine.items()
        with torch.no_grad():
            llama.model.model.norm.weight += 1


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [(target, "write_tensors", 1), (LocalFileSystem, "mv", 2), (LocalFileSystem, "mv", 7)],
)
def test_a_failed_export_leaves_the_good_one(llama, tmp_path, monkeypatch, owner, name, calls):
    monkeypatch.setattr(target, "SHARD_BYTES", 12000)
    llama.export(folder := tmp_path / "out")
    before, works, left = everything_in(folder), getattr(owner, name), iter(range(calls, -99, -1))

    def fails_once(*arguments):
        if next(left) == 0:
            raise OSError("No space left on device")
        return works(*arguments)

    monkeypatch.setattr(owner, name, fails_once)
    with torch.no_grad():
        llama.model.model.norm.weight += 1
    with pytest.raises(CheckpointError, match="No space left"):
        llama.export(folder)
    assert everything_in(folder) == before


@pytest.mark.ranks(2)
def test_a_failure_is_raised_on_every_rank_and_training_goes_on(tmp_path):
    trainer = under("fsdp")
    (tmp_path / "taken").touch()
    with pytest.raises(CheckpointError, match="Cannot export"):
        trainer.export(tmp_path / "taken")
    with pytest.raises(ConfigError, match="different paths"):
        trainer.export(tmp_path / str(trainer.world.rank))
    trainer.fit(loader(6))
    trainer.export(tmp_path / "good")
    assert_same(exported(tmp_path / "good"), trainer, tolerance=0)


def test_a_bucket_takes_an_export_and_keeps_it_through_a_failed_one(llama, tmp_path, monkeypatch):
    def download(name):
        (tmp_path / name).mkdir()
        for file in folder.listing():
            (tmp_path / name / file).write_bytes(folder.read(file))
        return reloaded(tf.LlamaForCausalLM, tmp_path / name)

    with serve() as server:
        folder = Folder(url := "s3://bucket/lr[0.1]")
        llama.export(url)
        monkeypatch.setattr(target, "SHARD_BYTES", 12000)
        llama.export(url)
        assert_same(download("first"), llama, tolerance=0)
        listing = folder.listing()
        assert len(listing) == 5
        monkeypatch.setattr(llama.layout, "whole_weight", lambda name: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            llama.export(url)
        monkeypatch.delattr(llama.layout, "whole_weight")
        assert folder.listing() == listing
        trained = llama.full_state_dict()
        with torch.no_grad():
            llama.model.model.norm.weight += 1
        rule = server.fail("DELETE", "export-new/model-00002", fault=403)
        with pytest.raises(CheckpointError, match="Cannot export"):
            llama.export(url)
        assert (rule.hits, folder.listing()) == (1, listing)
        assert_same(download("second"), trained, tolerance=0)


def test_a_tokenizer_goes_with_it(llama, tmp_path, capsys):
    words = Tokenizer(models.WordLevel({"?": 0, "yes": 1}, unk_token="?"))
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}")
    llama.export(tmp_path / "a", tokenizer)
    llama.save(tmp_path / "saved")
    command = ["checkpoint", "export", str(tmp_path / "saved"), str(tmp_path / "b"), "--tokenizer"]
    assert main([*command, str(tmp_path / "saved")]) == 2
    assert "Cannot load a tokenizer" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "a")]) == 0
    for name in "ab":
        loaded = tf.AutoTokenizer.from_pretrained(tmp_path / name)
        assert (loaded.encode("yes"), loaded.chat_template) == ([1], "{{ messages }}")


def test_bad_requests_are_refused_before_anything_is_written(llama, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    before = everything_in(tmp_path)
    with pytest.raises(ConfigError, match="bool, which has no save_pretrained"):
        llama.export(tmp_path / "out", True)
    for trainer in (llama, quiet(nn.Linear(2, 2))):
        with pytest.raises(CheckpointError, match="nothing to merge"):
            trainer.export(tmp_path / "out", merge=True)
    with pytest.raises(CheckpointError, match="export to a folder"):
        llama.export(tmp_path / "out.safetensors", llama.model.config)
    with pytest.raises(CheckpointError, match="holds an adapter"):
        llama.export(tmp_path / "adapter")
    assert everything_in(tmp_path) == before


def test_a_config_that_cannot_be_stored_does_not_stop_a_checkpoint(llama, tmp_path, capsys):
    llama.model.generation_config.streamer = object()
    llama.save(tmp_path / "saved")
    command = ["checkpoint", "export", str(tmp_path / "saved")]
    assert main([*command, str(tmp_path / "out")]) == 2
    assert "configs could not be stored" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "model.safetensors")]) == 0
    assert_same(exported(tmp_path), llama, tolerance=0)


def test_version_1_exports_as_it_did_but_gives_no_random_model(tmp_path, capsys):
    """The checkpoints and the export in version-1/ were written by that release."""

    def export(source, out):
        return main(["checkpoint", "export", str(HERE / "version-1" / source), str(tmp_path / out)])

    assert export("whole", "whole") == 0
    for path in (HERE / "version-1/exported").iterdir():
        assert (tmp_path / "whole" / path.name).read_bytes() == path.read_bytes()
    assert export("lora", "lora") == 2
    assert "trainer.load(checkpoint)" in capsys.readouterr().err
    assert not (tmp_path / "lora").exists()
    assert export("lora", "lora.safetensors") == 0

    model = tf.GPT2LMHeadModel(tf.AutoConfig.from_pretrained(tmp_path / "whole"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, fan_in_fan_out=True))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    (trainer := quiet(model, optimizer=optimizer)).load(HERE / "version-1/lora")
    trainer.export(tmp_path / "lora")
    adapter = load_file(tmp_path / "lora/adapter_model.safetensors")
    key = "base_model.model.transformer.h.0.attn.c_attn.lora_A"
    bare = load_file(tmp_path / "lora.safetensors")
    assert torch.equal(adapter[f"{key}.weight"], bare[f"{key}.default.weight"])
