"""What tracing costs: `record` for a job that is traced, `read` for the commands."""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import evtrain
from benchmarks.timing import interleaved, report
from benchmarks.workloads import classify, mlp
from evtrain import Trace
from evtrain.cli import main
from evtrain_plugins import ClipNorm

LISTENERS, EMITS = 10, 2000
# The layers' widths, the batch size, and the steps in a round.
WORKLOADS = {
    "Linear(8, 2), batch 4": ([8, 2], 4, 500),
    "MLP 784-256-256-10, batch 64": ([784, 256, 256, 10], 64, 100),
    "MLP of 40 layers of width 32, batch 16": ([32] * 41, 16, 40),
}


def trainer(widths, *packs):
    model = mlp(*widths)
    optimizer = torch.optim.AdamW(model.parameters())
    packs = [ClipNorm(1.0), *packs]
    return evtrain.Trainer(
        model, classify, optimizer, packs=packs, without="progress", device="cpu"
    )


def batches_for(widths, batch_size, steps):
    return [
        (torch.randn(batch_size, widths[0]), torch.randint(widths[-1], (batch_size,)))
        for _ in range(steps)
    ]


def count_lines(path):
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(2**20), b""))


def added_per_record(times, records):
    pairs = zip(times["traced"], times["untraced"], strict=True)
    added = statistics.median(traced - plain for traced, plain in pairs)
    print(f"{added / records * 1e6:.2f} µs added a record")


def empty_handlers(folder):
    """Nothing but records: the stand-ins, the formatting and the writes."""

    def emitting(*packs):
        owner = trainer([8, 2], *packs)
        for index in range(LISTENERS):
            owner.on("on_epoch_end", lambda event: None, name=f"listener {index}")
        return lambda: [owner.emit("on_epoch_end") for _ in range(EMITS)]

    times = interleaved({"untraced": emitting(), "traced": emitting(Trace(folder))}, rounds=21)
    report(f"A signal with {LISTENERS} empty listeners", times, EMITS)
    added_per_record(times, EMITS * 2 * (LISTENERS + 1))


def training(folder, title, widths, batch_size, steps):
    batches, trace, rounds = batches_for(widths, batch_size, steps // 2), Trace(folder), 21
    trainers = {
        "untraced": trainer(widths),
        "traced": trainer(widths, trace),
        "traced, other steps": trainer(widths, Trace(folder, steps=range(10**9, 10**9 + 1))),
    }
    fits = {name: lambda each=each: each.fit(batches) for name, each in trainers.items()}
    times = interleaved(fits, rounds)
    report(title, times, len(batches))
    trace.close()
    records, done = count_lines(trace.path), trainers["traced"].state.step
    added_per_record(times, records / (rounds + 1))
    print(f"{records / done:.0f} records and {trace.path.stat().st_size / done:.0f} bytes a step")

    watched, few = trainer(widths, Trace(folder, watch=True)), batches[:10]
    fits = {"untraced": lambda: trainers["untraced"].fit(few), "watch": lambda: watched.fit(few)}
    report(f"{title}, with watch=True", interleaved(fits, rounds=5), len(few))


def record(folder, options):
    empty_handlers(folder)
    for title, workload in WORKLOADS.items():
        training(folder, title, *workload)


def long_trace(folder, records):
    """A real trace of the real loop. The forward and backward passes are left out, to be quick."""
    trace = Trace(folder, max_bytes=2**40)
    owner = trainer([8, 2], trace)
    value = torch.zeros((), requires_grad=True)
    owner.replace("forward", lambda event: value)
    owner.replace("backward", lambda event: None)
    batches = [0] * 1000
    owner.fit(batches)
    owner.fit(batches, steps=len(batches) * records // len(trace.records()))
    trace.close()
    return trace.path


def read(folder, options):
    path = long_trace(folder, options.records)
    print(f"{count_lines(path):,} records, {path.stat().st_size / 1e6:.0f} MB")
    commands = {
        "summary": ["summary", path],
        "show": ["show", path, "--step", "500"],
        "diff (two such files)": ["diff", path, path],
        "export .json": ["export", path, folder / "out.json"],
        "export .html": ["export", path, folder / "out.html"],
    }
    print(f"{'':<24}{'seconds':>8}{'MB added':>10}")
    for name, command in commands.items():
        # A process for each, so that each has a peak of its own.
        child = [sys.executable, "-m", "benchmarks.tracing", "one", *map(str, command)]
        print(f"{name:<24}{subprocess.check_output(child, text=True)}", end="", flush=True)


def peak_megabytes():
    status = Path(f"/proc/{os.getpid()}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def one(arguments):
    """One command's time and memory, beyond those of importing evtrain."""
    began, memory = time.perf_counter(), peak_megabytes()
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["trace", *arguments]) == 0
    print(f"{time.perf_counter() - began:>8.1f}{peak_megabytes() - memory:>10.0f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["one"]:
        sys.exit(one(sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["record", "read"])
    parser.add_argument("--records", type=int, default=10**6, help="the length of trace to read")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        {"record": record, "read": read}[options.what](Path(folder), options)
