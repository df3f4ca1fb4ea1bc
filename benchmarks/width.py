"""Every interface, on a small model and on one with ten times the tensors and bytes."""

import compileall
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import count, repeat

import psutil
import torch

import evtrain
import evtrain_plugins as packs
from benchmarks.timing import interleaved
from benchmarks.workloads import classify, mlp, ready
from evtrain.cli import main

STEPS = 40


def build(layers, chosen=(), width=96, **options):
    model = mlp(*[width] * (layers + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-4)
    return evtrain.Trainer(
        model, classify, optimizer, packs=["clip", *chosen], device="cpu", **options
    )


def interfaces(layers, folder):
    """Each does its work `STEPS` times."""
    data, paths = ready(16, [96], 96)(STEPS), (f"{folder}/{layers}-{n}" for n in count())
    trainer = build(layers)
    trainer.fit(data)
    trainer.save(saved := next(paths))

    def fit(*chosen, **options):
        return partial(build(layers, chosen, **options).fit, data)

    def often(work):
        return lambda: [work() for _ in range(STEPS)]

    return {
        "fit": fit(),
        "train_step": lambda: [trainer.train_step([batch]) for batch in data],
        "accumulate=4, a batch": fit(accumulate=4),
        "evaluate": partial(trainer.evaluate, data),
        "predict": partial(trainer.predict, data),
        **{
            mode: fit(mode)
            for mode in ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true")
        },
        "EMA": fit("ema"),
        "CSVLogger": fit(packs.CSVLogger(next(paths))),
        "JSONLogger": fit(packs.JSONLogger(next(paths))),
        "TensorBoard": fit(packs.TensorBoard(next(paths))),
        "MLflow": fit(packs.MLflow(tracking_uri=f"sqlite:///{next(paths)}.db")),
        "WandB": fit(packs.WandB(mode="offline", dir=folder)),
        "Trace": fit(evtrain.Trace(next(paths))),
        "save": often(partial(trainer.save, saved)),
        "load": often(partial(build(layers).load, saved)),
        "export": often(partial(main, ["checkpoint", "export", saved, next(paths), "--force"])),
    }


def widths():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        small, large = (interleaved(interfaces(layers, folder), rounds=3) for layers in (3, 30))
    print(f"\n{'µs each':<24}{'3 layers':>10}{'30 layers':>11}{'ratio':>7}")
    for name in small:
        first, second = (statistics.median(times[name]) / STEPS * 1e6 for times in (small, large))
        print(f"{name:<24}{first:>10.0f}{second:>11.0f}{second / first:>7.1f}")


def listeners(added=100):
    data = ready(4, [8], 8)(500)
    plain, listened = build(1, width=8), build(1, width=8)
    for _ in range(added):
        listened.on("post_step", lambda event: None)
    times = interleaved(
        {"a": partial(plain.fit, data), "b": partial(listened.fit, data)}, rounds=15
    )
    extra = statistics.median(b - a for a, b in zip(*times.values(), strict=True))
    print(f"\nan added listener: {extra / len(data) / added * 1e6:.2f} µs")


def a_million_steps():
    trainer, marks = build(1, width=8), []
    trainer.set_lr(1e-12)  # or the arithmetic itself changes, as gradients vanish
    memory = psutil.Process().memory_info
    trainer.on(
        "post_step", lambda _: marks.append((time.perf_counter(), memory().rss)), every=100_000
    )
    trainer.fit(repeat(next(iter(ready(4, [8], 8)(1)))), steps=1_000_000)
    (a, early), (b, _), *_, (y, _), (z, late) = marks
    print(f"the last 100,000 steps take {(z - y) / (b - a):.2f} times the second 100,000")
    print(f"memory grew by {(late - early) / 1e6:.1f} MB in between")


def imports():
    # As an installed package has it, and as torch has.
    for package in (evtrain, packs):
        compileall.compile_dir(package.__path__[0], quiet=1)
    script = (
        "from time import perf_counter as t; a = t(); import torch; b = t(); "
        "import evtrain, evtrain_plugins; print((t() - b) / (b - a))"
    )
    shares = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    print(f"importing adds {statistics.median(shares):.1%} to torch's")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ.update(
        WANDB_SILENT="true", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
    )
    with contextlib.redirect_stderr(io.StringIO()):
        for part in (widths, listeners, imports, a_million_steps):
            part()
