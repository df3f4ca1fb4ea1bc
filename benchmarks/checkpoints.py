"""How long training waits for a save, and what saving and loading take, beside the peers."""

import argparse
import logging
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import evtrain


def loss(model, batch):
    return model(batch).square().mean()


def measured(work):
    """Seconds until `work` returns, and until its result does too, and the MB that it added."""
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    began = time.perf_counter()
    finish = work()
    stall = time.perf_counter() - began
    if callable(finish):
        finish()
    total = time.perf_counter() - began
    done.set()
    watcher.join()
    return stall, total, (peak - before) / 1e6


def lightning_trainer(model, optimizer):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss(self.model, batch)

        def configure_optimizers(self):
            return optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    (module := Module()).model = model
    trainer = lightning.Trainer(max_steps=1, barebones=True, accelerator="cpu")
    trainer.fit(module, iter([torch.randn(2, 1024)]))
    return trainer


def measure(megabytes, folder, rounds=5):
    # Weights and Adam's two moments.
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(round(megabytes / 12.6))))
    optimizer = torch.optim.AdamW(model.parameters())
    theirs = lightning_trainer(model, optimizer)
    trainer = evtrain.Trainer(model, loss, optimizer, device="cpu")
    trainer.train_step([torch.randn(2, 1024)])

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def torch_load():
        stored = torch.load(folder / "torch")
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])

    contenders = {
        "evtrain, background": lambda: (
            trainer.save(folder / "a", wait=False) and trainer.wait_for_save
        ),
        "evtrain, trainer.save": lambda: trainer.save(folder / "b"),
        "torch async_save": lambda: dcp.async_save(state(), checkpoint_id=folder / "dcp").result,
        "torch.save, not synced": lambda: torch.save(state(), folder / "torch"),
        "Lightning, not synced": lambda: theirs.save_checkpoint(folder / "lightning"),
        "evtrain, trainer.load": lambda: trainer.load(folder / "b"),
        "torch.load, unchecked": torch_load,
    }
    runs = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            runs[name].append(measured(work))
        shutil.rmtree(folder)
        folder.mkdir()
    print(f"\n{megabytes} MB{'':<18}stall s  first s  total s  added MB")
    for name, (first, *later) in runs.items():
        stall, total, _ = map(statistics.median, zip(*later, strict=True))
        memory = max(added for *_, added in [first, *later])
        print(f"{name:<24}{stall:>8.3f}{first[0]:>9.3f}{total:>9.3f}{memory:>10.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    warnings.simplefilter("ignore")
    for size in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as name:
            measure(size, Path(name))
