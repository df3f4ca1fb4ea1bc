"""Fine-tune DistilBERT to tell which standard-library package a docstring comes from.

    python examples/classify_text.py [STEPS]

The docstrings are read from this Python's own sources. Guessing gets one in four.
"""

import ast
import random
import sys
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import evtrain
from evtrain_plugins import ClipNorm

MODEL = "distilbert/distilbert-base-uncased"
PACKAGES = ["asyncio", "email", "logging", "importlib"]
HELD_OUT, MAX_TOKENS = 30, 32


def docstrings(package):
    """The package's distinct docstrings, in a fixed random order."""
    found = set()
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                found.add(" ".join((ast.get_docstring(node) or "").split()))
    texts = sorted(found - {""})
    random.Random(0).shuffle(texts)
    return texts


def loaders():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def collate(pairs):
        texts, labels = map(list, zip(*pairs, strict=True))
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        return {**batch, "labels": torch.tensor(labels)}

    train, val = [], []
    for label, package in enumerate(PACKAGES):
        pairs = [(text, label) for text in docstrings(package)]
        val += pairs[:HELD_OUT]
        train += pairs[HELD_OUT:]
    return (
        DataLoader(train, 16, shuffle=True, collate_fn=collate),
        DataLoader(val, 40, collate_fn=collate),
    )


def loss(model, batch):
    output = model(**batch)
    accuracy = (output.logits.argmax(1) == batch["labels"]).float().mean()
    return {"loss": output.loss, "accuracy": accuracy}


def main(steps=60):
    torch.manual_seed(0)
    train, val = loaders()
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(PACKAGES))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    trainer = evtrain.Trainer(model, loss, optimizer, scheduler=decay, packs=[ClipNorm(1.0)])
    accuracies = []

    @trainer.on("on_eval_end")
    def report(event):
        accuracies.append(event.metrics["accuracy"])
        if trainer.world.rank == 0:
            print(f"step {event.step}: held-out accuracy {accuracies[-1]:.3f}")

    trainer.evaluate(val)
    trainer.fit(train, val, steps=steps, val_every=20)
    return accuracies


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
