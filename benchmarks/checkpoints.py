"""How long training waits for a save, and what saving and loading take, beside the peers.

Then the same for a frozen base, and the planning of a load in a simulated job of many ranks.
"""

import argparse
import json
import logging
import pickle
import shutil
import statistics
import tempfile
import threading
import time
import tracemalloc
import warnings
import zlib
from pathlib import Path

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import evtrain
from evtrain.checkpoint import index, manifest
from evtrain.checkpoint.reader import Reader
from evtrain.checkpoint.storage import Folder
from evtrain.distributed.regions import Region
from evtrain.toolkit import prepare_to_save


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
    trainer, prepared = (evtrain.Trainer(model, loss, optimizer, device="cpu") for _ in range(2))
    for each in (trainer, prepared):
        each.train_step([torch.randn(2, 1024)])
    prepare_to_save(prepared).wait()  # as Checkpoint does, while the first steps run

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def torch_load():
        stored = torch.load(folder / "torch")
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])

    contenders = {
        "evtrain, Checkpoint": lambda: (
            prepared.save(folder / "c", wait=False) and prepared.wait_for_save
        ),
        "evtrain, wait=False": lambda: (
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


def measure_frozen(megabytes, folder, saves=10):
    """A base of that size, under a head that trains."""
    base = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(round(megabytes / 4.2))))
    model = nn.Sequential(base.requires_grad_(False), head := nn.Linear(1024, 16))
    trainer = evtrain.Trainer(model, loss, torch.optim.AdamW(head.parameters()), device="cpu")
    runs = []
    for number in range(saves):
        trainer.train_step([torch.randn(2, 1024)])
        path = folder / str(number)
        runs.append(measured(lambda p=path: trainer.save(p, wait=False) and trainer.wait_for_save))
    stall, total, added = map(statistics.median, zip(*runs[1:], strict=True))
    sizes = {file.stat().st_ino: file.stat().st_size for file in folder.glob("*/*")}
    bases = sum(sizes.values()) / sum(parameter.nbytes for parameter in base.parameters())
    print(
        f"{'the same size, frozen':<24}{stall:>8.3f}{runs[0][0]:>9.3f}{total:>9.3f}{added:>10.0f}"
    )
    print(f"{saves} checkpoints of it take {bases:.3f} bases")


def simulate_plan(ranks, path, parameters=300):
    """Documents as FSDP with Adam writes them, with no tensors. One rank finds all its pieces."""
    folder, summaries, files = Folder(path), [], []
    sizes = {f"layers.{n}.weight": 4096 * 1024 * (1 + n % 7) for n in range(parameters)}
    prefixes = ["model/{}", "optimizer/0/{}/exp_avg", "optimizer/0/{}/exp_avg_sq"]

    def regions(rank, count):
        for name, size in sizes.items():
            region = Region.run(size, size // count * rank, size // count)
            yield from ((prefix.format(name), region) for prefix in prefixes)

    def write(name, value):
        (path / name).write_bytes(text := json.dumps(value).encode())
        return {
            "name": name,
            "bytes": len(text),
            "header_bytes": len(text),
            "crc32": zlib.crc32(text),
        }

    for rank in range(ranks):
        entry = {"dtype": "float32", "offset": 2**30, "crc32": 2**31}
        tensors = {
            key: entry | {"shape": [region.numel], "view": region.view, "boxes": region.boxes}
            for key, region in regions(rank, ranks)
        }
        document, stem = {"tensors": tensors, "optimizer": [{}]}, f"rank-{rank}.00000000"
        summaries.append(index.summarize(document))
        files.append({"state": write(f"{stem}.json", document)})
        files[-1]["tensors"] = write(f"{stem}.safetensors", {})
    began = time.process_time()
    files[0]["index"] = write("rank-0.00000000.index.json", index.combine(summaries))
    print(
        f"\n{ranks} ranks, simulated: rank 0 indexes a save in {time.process_time() - began:.2f} s"
    )
    manifest.write(folder, {"ranks": files})

    def plan(count):
        reader = pickle.loads(message := pickle.dumps(Reader(folder).index()))
        sources = {
            r for key, region in regions(count // 2, count) for r in reader.locate(key, region)
        }
        return len(message), len(sources)

    for count in (ranks, ranks // 4):
        began = time.process_time()
        sent, sources = plan(count)
        seconds = time.process_time() - began
        tracemalloc.start()
        plan(count)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"a load on {count} plans in {seconds:.2f} s and {peak / 1e6:.0f} MB, from a broadcast "
            f"of {sent / 1e6:.1f} MB and {sources} document(s)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--ranks", type=int, default=1024, help="how many to simulate")
    warnings.simplefilter("ignore")
    options = parser.parse_args()
    for size in options.megabytes:
        for part in (measure, measure_frozen):
            with tempfile.TemporaryDirectory() as name:
                part(size, Path(name))
    with tempfile.TemporaryDirectory() as name:
        simulate_plan(options.ranks, Path(name))
