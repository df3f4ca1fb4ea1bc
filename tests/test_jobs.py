import re

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.helpers import run_python

pytestmark = [pytest.mark.cpu, pytest.mark.soak]


@pytest.mark.hub
def test_distilbert_learns_where_a_docstring_comes_from():
    from examples import classify_text

    before, after = classify_text.main(steps=20)
    assert before < 0.4
    assert after > 0.55


@pytest.mark.hub
def test_resnets_backbone_moves_only_once_it_thaws():
    from examples import finetune_resnet

    stems = []

    def keep_the_stem(optimizer, *_):
        stems.append(optimizer.param_groups[0]["params"][0].detach().clone())

    with register_optimizer_step_post_hook(keep_the_stem):
        frozen, thawed = finetune_resnet.main(steps=30)
    moved = [not torch.equal(stem, stems[0]) for stem in stems]
    assert moved == [False] * 15 + [True] * 15
    assert 0.6 < frozen < thawed


def test_a_killed_run_that_changes_backends_ends_as_an_uninterrupted_one(tmp_path):
    from examples import change_backends

    on_cpu = {"CUDA_VISIBLE_DEVICES": ""}
    result = run_python("examples/change_backends.py", tmp_path, 30, env=on_cpu)
    assert "killed by SIGKILL" in result.stdout
    # The kill may land while step 8 is still being written.
    assert re.findall(r"Resumed .* at step (\d+)", result.stderr) in (["8", "20"], ["4", "20"])

    expected = change_backends.train(tmp_path / "uninterrupted", 30)
    exported = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)
