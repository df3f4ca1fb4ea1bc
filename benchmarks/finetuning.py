"""A step of examples/finetune_chat.py's job, under evtrain and under transformers' Trainer.

python -m benchmarks.finetuning
torchrun --nproc-per-node 2 -m benchmarks.finetuning ddp zero3
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import evtrain
from benchmarks.timing import interleaved, report
from evtrain_plugins import ClipNorm, CSVLogger
from examples.finetune_chat import MODEL, conversations

STEPS = 6


def lora_model(name, calls):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05))
    model.register_forward_pre_hook(lambda *_: calls.append(time.perf_counter()))
    return model


def with_evtrain(name, backend, rows, collate, folder):
    model = lora_model(name, calls := [])
    trainer = evtrain.Trainer(
        model,
        lambda model, batch: model(**batch),
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3),
        scheduler=lambda opt, steps: transformers.get_cosine_schedule_with_warmup(opt, 1, steps),
        packs=[backend, ClipNorm(1.0), CSVLogger(tempfile.mkdtemp(dir=folder))],
        without=["progress"],
    )
    trainer.fit(evtrain.split(DataLoader(rows, 2, collate_fn=collate)), steps=STEPS + 2)
    return calls[-1] - calls[1]


def with_transformers(name, backend, rows, collate, folder):
    zero = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}
    zero |= {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    model = lora_model(name, calls := [])
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=STEPS + 2,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=evtrain.world().device.type == "cpu",
        ddp_find_unused_parameters=False,
        accelerator_config={"dispatch_batches": False},  # it cannot join batches of two lengths
        deepspeed=zero if backend == "zero3" else None,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        transformers.Trainer(model, arguments, collate, rows).train()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return calls[-1] - calls[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", default=["ddp"], help="ddp or zero3")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    options, world = parser.parse_args(), evtrain.world()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder:
        turns = {"user": "What follows seven?", "assistant": "Eight follows seven, as always."}
        chat = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
        (path := Path(folder, "chats.jsonl")).write_text(f"{json.dumps(chat)}\n" * 64)
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        job = conversations(str(path), tokenizer), collate, folder
        for backend in options.backends:
            contenders = {
                "evtrain": partial(with_evtrain, options.model, backend, *job),
                "transformers' Trainer": partial(with_transformers, options.model, backend, *job),
            }
            times = interleaved(contenders, options.rounds, own_clock=True)
            if world.rank == 0:
                report(f"LoRA on {options.model}, {world.size} ranks, {backend}", times, STEPS)


if __name__ == "__main__":
    main()
