"""Classify scikit-learn's handwritten digits, with EMA, early stopping and TensorBoard.

python examples/digits.py runs/digits && tensorboard --logdir runs/digits
"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import evtrain
from evtrain_plugins import EMA, EarlyStop, TensorBoard


def loss(model, batch):
    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": F.cross_entropy(logits, labels, label_smoothing=0.1), "accuracy": accuracy}


def main(folder="runs/digits"):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, val, test = random_split(
        TensorDataset(images, torch.tensor(digits.target)), [0.6, 0.15, 0.25]
    )
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 6 * 6, 10)),
    )
    packs = [EMA(0.95), EarlyStop("val/loss", patience=3), TensorBoard(folder, every=10)]
    trainer = evtrain.Trainer(model, loss, torch.optim.AdamW(model.parameters(), 5e-3), packs=packs)
    trainer.fit(DataLoader(train, 32, shuffle=True), DataLoader(val, 256), epochs=20)
    accuracy = trainer.evaluate(DataLoader(test, 256))["accuracy"]
    if trainer.world.rank == 0:
        print(f"held-out accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
