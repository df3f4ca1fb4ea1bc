"""The whole job on two ranks: killed, resumed and exported, then opened without evtrain."""

import json
import subprocess
import time

import psutil
import pytest
import torch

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


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        ("fsdp", "small"),
        *(
            pytest.param(*c, marks=pytest.mark.soak)
            for c in [("zero3", "small"), ("fsdp", "real"), ("zero3", "real")]
        ),
    ],
)
def test_plain_transformers_and_peft_give_the_same_held_out_loss(backend, size, tmp_path):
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

    adapter = tmp_path / "run" / "adapter"
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    loss = held_out_loss(model, tokenizer, held_out)
    assert loss == pytest.approx(float(result.stdout.split()[-1]), abs=1e-5)
    with model.disable_adapter():
        assert held_out_loss(model, tokenizer, held_out) > loss + 1e-3
    if size == "real":
        run_python(*job, f"--out={tmp_path / 'whole'}", ranks=2)
        name = "adapter_model.safetensors"
        assert (tmp_path / "whole" / "adapter" / name).read_bytes() == (adapter / name).read_bytes()
