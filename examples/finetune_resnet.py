"""Fine-tune ResNet-50 on scikit-learn's digits: first the new head alone, then all of it.

    python examples/finetune_resnet.py [STEPS]

The backbone thaws halfway. It stays in eval mode throughout: freezing stops only gradients, and
BatchNorm's statistics would otherwise drift under the head as it learns.
"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split
from transformers import AutoModelForImageClassification

import evtrain

MODEL = "microsoft/resnet-50"
SIDE = 32


def loaders():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    images = F.interpolate(images, SIDE, mode="bilinear").expand(-1, 3, -1, -1)
    train, val = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.85, 0.15])
    return DataLoader(train, 32, shuffle=True, drop_last=True), DataLoader(val, 128)


def loss(model, batch):
    images, labels = batch
    logits = model(images).logits
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}


def main(steps=80):
    torch.manual_seed(0)
    train, val = loaders()
    model = AutoModelForImageClassification.from_pretrained(
        MODEL, num_labels=10, ignore_mismatched_sizes=True
    )
    model.train()  # or the trainer, finding it wholly in eval mode, would switch the backbone too
    model.resnet.eval()
    trainer = evtrain.Trainer(model, loss, torch.optim.AdamW(model.parameters(), 3e-3))
    trainer.freeze("resnet")
    halfway, accuracies = max(1, steps // 2), []

    @trainer.on("post_step", once=halfway)
    def thaw(event):
        trainer.unfreeze()
        trainer.set_lr(1e-4)

    @trainer.on("on_eval_end")
    def report(event):
        accuracies.append(event.metrics["accuracy"])
        if trainer.world.rank == 0:
            backbone = "frozen" if event.step <= halfway else "thawed"
            print(f"step {event.step}, backbone {backbone}: held-out accuracy {accuracies[-1]:.3f}")

    trainer.fit(train, val, steps=steps, val_every=halfway)
    return accuracies


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
