"""Fine-tune distilgpt2 on a text file, one paragraph an example.

    python examples/finetune_gpt2.py book.txt
    torchrun --nproc-per-node 2 examples/finetune_gpt2.py book.txt --lora --pack zero3

Batches are padded, and hold unequal numbers of tokens. The trainer weighs each by its tokens, so
a window gives the update of one large batch.
"""

import argparse
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import evtrain
from evtrain_plugins import ClipNorm

MODEL = "distilbert/distilgpt2"
MICRO_BATCH, WINDOW, MAX_TOKENS = 2, 4, 96


def loss(model, batch):
    return model(**batch, use_cache=False)


def load_model(dropout):
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    return AutoModelForCausalLM.from_pretrained(MODEL, **rates)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def load_collate():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts):
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return collate


def read_paragraphs(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
    if len(paragraphs) < 10:
        raise SystemExit(f"{path} needs at least 10 paragraphs, with blank lines between them.")
    return paragraphs


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--lora", action="store_true", help="train adapters alone, with peft")
    parser.add_argument("--pack", action="append", default=[], help="a pack's name; repeatable")
    options = parser.parse_args(arguments)

    paragraphs = read_paragraphs(options.text)
    held_out = min(len(paragraphs) // 10, 32)
    collate, order = load_collate(), torch.Generator().manual_seed(0)
    train = DataLoader(
        paragraphs[:-held_out], MICRO_BATCH, shuffle=True, generator=order, collate_fn=collate
    )
    val = DataLoader(paragraphs[-held_out:], MICRO_BATCH, collate_fn=collate)

    torch.manual_seed(0)
    model = load_model(options.dropout)
    if options.lora:
        model = with_lora(model)
    trainer = evtrain.Trainer(
        model,
        loss,
        torch.optim.AdamW(model.parameters(), lr=1e-3 if options.lora else 5e-5),
        packs=[ClipNorm(1.0), *options.pack],
        accumulate=max(1, WINDOW // evtrain.world().size),
    )
    before = trainer.evaluate(val)["loss"]
    trainer.fit(train, steps=options.steps)
    after = trainer.evaluate(val)["loss"]
    if trainer.world.rank == 0:
        print(f"held-out loss: {before:.5f} before, {after:.5f} after")
    return before, after


if __name__ == "__main__":
    main()
