import pytest
import torch
from safetensors.torch import load_file

from evtrain.cli import main
from evtrain_plugins import Checkpoint
from tests.helpers import Net, assert_same, loader, quiet, with_batch_norm

pytestmark = pytest.mark.cpu


def test_inspect_describes_a_runs_newest_checkpoint(tmp_path, capsys):
    saving = Checkpoint(tmp_path, best="val/loss")
    quiet(Net(), packs=[saving]).fit(loader(), loader(), epochs=2)
    assert main(["checkpoint", "inspect", str(tmp_path), "--tensors"]) == 0
    shown = capsys.readouterr().out
    for text in (
        "0002-step-16",
        "16 updates, 2 epochs",
        "227 in 9 tensors",
        "AdamW",
        "val/loss",
        "head.bias [3]",
    ):
        assert text in shown


@pytest.mark.parametrize("build", [Net, with_batch_norm])
def test_an_export_loads_into_plain_torch_and_replaces_nothing(build, tmp_path, capsys):
    (trainer := quiet(build())).fit(loader())
    trainer.save(tmp_path / "saved")
    export = [
        "checkpoint",
        "export",
        str(tmp_path / "saved"),
        str(out := tmp_path / "w.safetensors"),
    ]
    assert main(export) == 0
    (model := build()).load_state_dict(load_file(out))
    assert_same(model, trainer, tolerance=0)
    assert (main(export), main([*export, "--force"])) == (2, 0)
    assert main([*export[:-1], str(tmp_path / "model.pt")]) == 2
    assert "pass --force" in capsys.readouterr().err


def test_an_export_loads_with_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    trainer = quiet(transformers.GPT2LMHeadModel(config), lambda m, b: m(b, labels=b))
    trainer.fit([torch.randint(11, (2, 8))])
    trainer.save(tmp_path / "saved")
    assert main(["checkpoint", "export", str(tmp_path / "saved"), str(tmp_path / "model")]) == 0
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), trainer, 0)
