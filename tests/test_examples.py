import re
from pydoc_data.topics import topics

import pytest
import torch

from tests.conftest import on_ranks
from tests.helpers import assert_same, quiet, run_python, weights
from tests.sharding.backends import BACKENDS

pytestmark = pytest.mark.cpu

hub = pytest.mark.hub


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(topics["types"][:3000], encoding="utf-8")
    return path


def held_out_losses(text_file, *options, ranks=1):
    script = "examples/finetune_gpt2.py"
    output = run_python(script, text_file, "--steps=2", "--dropout=0", *options, ranks=ranks).stdout
    return [float(loss) for loss in re.findall(r"\d+\.\d+", output)]


@hub
@pytest.mark.soak
def test_fine_tuning_lowers_the_held_out_loss(text_file):
    before, after = held_out_losses(text_file)
    assert after < before


@hub
@pytest.mark.soak
def test_fine_tuning_gives_the_same_losses_under_torchrun_with_each_backend(text_file):
    expected = held_out_losses(text_file)
    for backend in BACKENDS[:-1]:
        losses = held_out_losses(text_file, "--pack", backend, ranks=2)
        assert losses == pytest.approx(expected, abs=2e-5), backend  # printed to five places


def compare_lora(text_file):
    from examples.finetune_gpt2 import main

    options = [str(text_file), "--steps=2", "--dropout=0", "--lora", "--pack"]
    (before, after), *others = (
        main([*options, name]) for name in ("ddp", "fsdp", "zero2", "zero3")
    )
    assert after < before
    assert others == [pytest.approx((before, after), abs=1e-5)] * 3


@hub
@pytest.mark.soak
def test_lora_is_the_same_under_fsdp_and_zero(text_file):
    on_ranks(2, compare_lora, text_file=text_file)


def test_digits_pass_97_percent(tmp_path, capsys):
    from examples import digits

    digits.main(tmp_path)
    assert float(capsys.readouterr().out.split()[-1]) > 0.97
    assert list(tmp_path.rglob("events.out.tfevents*"))


def test_the_gan_finds_the_ring(capsys):
    from examples import gan

    gan.main(steps=1500)
    mean, spread, _ = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert abs(mean - 2) < 0.3
    assert spread < 0.4


@hub
def test_the_gpt2_examples_accumulated_update_is_one_large_batchs():
    from transformers import GPT2Config, GPT2LMHeadModel

    from examples import finetune_gpt2 as example

    texts = [
        "Yes.",
        "A somewhat longer line of text, with many more tokens in it.",
        "A",
        "So it is",
    ]
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, **no_dropout)
    collate, model = example.load_collate(), GPT2LMHeadModel(config)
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
