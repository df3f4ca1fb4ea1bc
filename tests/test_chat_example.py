"""The whole job on two ranks: killed, resumed and exported, then opened without evtrain."""

import io
import json
import subprocess
import time
from argparse import Namespace
from contextlib import redirect_stdout

import psutil
import pytest
import torch

import evtrain
from tests.conftest import on_ranks
from tests.helpers import ROOT, command, run_python

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.cpu, pytest.mark.hub]


def write_chats(path, numbers):
    def chat(n):
        turns = {"user": f"What follows {n}?", "assistant": f"Arr, {n + 1}{', matey' * (n % 3)}!"}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}

    path.write_text("".join(json.dumps(chat(n)) + "\n" for n in numbers))
    return path


def small_copy(folder):
    """The real tokenizer and architecture, at a size that takes seconds."""
    from examples.finetune_chat import MODEL

    sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.AutoConfig.from_pretrained(MODEL, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def kill_after_a_checkpoint(arguments, run):
    with subprocess.Popen(command(*arguments, ranks=2), cwd=ROOT) as job:
        while not list(run.glob("*-step-*/evtrain-checkpoint.json")):
            assert job.poll() is None
            time.sleep(0.01)
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.kill()
    assert not (run / "adapter").exists()


@torch.no_grad()
def held_out_loss(model, tokenizer, path):
    from examples.finetune_chat import conversations

    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(
        list(conversations(str(path), tokenizer))
    )
    assert tokenizer.decode(batch["labels"][0][batch["labels"][0] >= 0]).startswith("Arr, 101")
    return model(**batch).loss.item()


def check_adapter(run, held_out, printed):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "adapter")
    loss = held_out_loss(model, tokenizer, held_out)
    assert loss == pytest.approx(float(printed.split()[-1]), abs=1e-5)
    with model.disable_adapter():
        assert held_out_loss(model, tokenizer, held_out) > loss + 1e-3


def train_and_check(run, held_out, **options):
    from examples.finetune_chat import main

    with redirect_stdout(io.StringIO()) as output:
        main(Namespace(out=str(run), held_out=str(held_out), backend="fsdp", **options))
    if evtrain.world().rank == 0:
        check_adapter(run, held_out, output.getvalue())


def test_plain_transformers_and_peft_give_the_same_held_out_loss(tmp_path):
    train = write_chats(tmp_path / "train.jsonl", range(22))
    held_out = write_chats(tmp_path / "held-out.jsonl", range(100, 105))
    options = {"train": str(train), "model": str(small_copy(tmp_path / "base")), "steps": 8}
    on_ranks(2, train_and_check, run=tmp_path / "run", held_out=held_out, save_every=4, **options)


@pytest.mark.soak
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
@pytest.mark.parametrize("size", ["small", "real"])
def test_the_same_after_a_kill_under_torchrun(backend, size, tmp_path):
    train = write_chats(tmp_path / "train.jsonl", range(22))
    held_out = write_chats(tmp_path / "held-out.jsonl", range(100, 105))
    job = ["examples/finetune_chat.py", train, held_out, f"--backend={backend}", "--save-every=2"]
    job += (
        ["--steps=12", f"--model={small_copy(tmp_path / 'base')}"]
        if size == "small"
        else ["--steps=8"]
    )
    resumed = [*job, f"--out={tmp_path / 'run'}"]
    kill_after_a_checkpoint(resumed, tmp_path / "run")
    result = run_python(*resumed, ranks=2)
    assert "Resumed from" in result.stderr
    check_adapter(tmp_path / "run", held_out, result.stdout)
    if size == "real":
        run_python(*job, f"--out={tmp_path / 'whole'}", ranks=2)
        whole, after_kill = (
            tmp_path / n / "adapter/adapter_model.safetensors" for n in ("whole", "run")
        )
        assert whole.read_bytes() == after_kill.read_bytes()
