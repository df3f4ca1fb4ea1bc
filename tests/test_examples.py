import re
from pydoc_data.topics import topics

import pytest
import torch

from tests.helpers import assert_same, quiet, run_python, weights

pytestmark = pytest.mark.hub


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(topics["types"][:6000], encoding="utf-8")
    return path


def held_out_losses(text_file, *options, ranks=1):
    script = "examples/finetune_gpt2.py"
    output = run_python(script, text_file, "--steps=2", "--dropout=0", *options, ranks=ranks).stdout
    return [float(loss) for loss in re.findall(r"\d+\.\d+", output)]


def test_fine_tuning_lowers_the_held_out_loss(text_file):
    before, after = held_out_losses(text_file)
    assert after < before


def test_distilgpt2s_accumulated_update_is_one_large_batchs():
    from examples import finetune_gpt2 as example

    texts = [
        "Yes.",
        "A somewhat longer line of text, with many more tokens in it.",
        "A",
        "So it is",
    ]
    collate, model = example.load_collate(), example.load_model(dropout=0)
    start = weights(model)
    trainer = quiet(model, example.loss, torch.optim.SGD(model.parameters(), 0.01), accumulate=3)
    # "A" alone has nothing to predict, so its own mean is NaN.
    trainer.fit([collate(texts[:2]), collate(texts[2:3]), collate(texts[3:])])
    accumulated = weights(trainer)

    model.load_state_dict(start)
    example.loss(model, collate(texts)).loss.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_same(accumulated, model)
    assert max((accumulated[name] - start[name]).abs().max() for name in start) > 1e-3
