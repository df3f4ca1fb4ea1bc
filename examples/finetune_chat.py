"""Fine-tune a small instruction model on conversations, with LoRA, and export the adapter.

    torchrun --nproc-per-node 2 examples/finetune_chat.py train.jsonl held-out.jsonl --backend zero3

Each line of a file is {"messages": [{"role": "user", "content": "..."}, ...]}, and the model learns
the last message. If the job is killed, the same command goes on from its last checkpoint.
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    get_cosine_schedule_with_warmup,
)

import evtrain
from evtrain_plugins import FSDP, Checkpoint, ClipNorm, CSVLogger, DeepSpeed, Pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations(path, tokenizer):
    """A stream of token ids, with labels that leave the prompt out."""

    def encode(row):
        chat = row["messages"]
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}

    rows = load_dataset("json", data_files=path, split="train", streaming=True)
    return rows.select_columns("messages").map(encode, remove_columns="messages")


def main(options):
    evtrain.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    train = conversations(options.train, tokenizer).shuffle(seed=0)
    held_out = conversations(options.held_out, tokenizer)
    train, held_out = (
        evtrain.split(DataLoader(rows, 2, collate_fn=DataCollatorForSeq2Seq(tokenizer)))
        for rows in (train, held_out)
    )

    backend = FSDP() if options.backend == "fsdp" else DeepSpeed(3)
    with backend.init_context():  # the model takes no memory until it is loaded, block by block
        config = AutoConfig.from_pretrained(options.model)
        base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05))

    run = options.out
    trainer = evtrain.Trainer(
        model,
        lambda model, batch: model(**batch),
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3),
        scheduler=lambda opt, steps: get_cosine_schedule_with_warmup(opt, steps // 10, steps),
        packs=[
            backend,
            Pretrained(options.model),
            ClipNorm(1.0),
            Checkpoint(run, options.save_every),
            CSVLogger(run),
        ],
    )
    history = trainer.fit(train, held_out, steps=options.steps, val_every=options.steps)
    trainer.export(f"{run}/adapter", tokenizer)
    if trainer.world.rank == 0:
        print(f"held-out loss: {history['val/loss'][-1]:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("held_out")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--backend", choices=["fsdp", "zero3"], default="fsdp")
    parser.add_argument(
        "--out", default="runs/chat", help="for checkpoints, the log and the adapter"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    main(parser.parse_args())
