"""What one rank does for a step, a save and a load, on 2, 4 and 8 ranks, and simulated on 1,024.

Messages and bytes are the trainer's own, and leave out the backend's traffic in weights and
gradients. Requests are those to an S3 on loopback. Each figure is that of the busiest rank.
"""

import argparse
import os
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import s3fs
import torch
from torch import nn

import evtrain
from evtrain.distributed.channel import Channel
from tests import s3
from tests.distributed.simulated import on_simulated_ranks

COLUMNS = ("messages", "bytes", "open files", "requests")


@contextmanager
def counting(counts, folds):
    fold, request = Channel.fold, s3fs.S3FileSystem._call_s3

    def counted_fold(channel, value, merge, **options):
        folds.append((value, merge, options))
        messages, size = channel.messages, channel.bytes
        result = fold(channel, value, merge, **options)
        counts.update({"messages": channel.messages - messages, "bytes": channel.bytes - size})
        return result

    def counted_request(*arguments, **options):
        counts["requests"] += 1
        return request(*arguments, **options)

    with (
        mock.patch.object(Channel, "fold", counted_fold),
        mock.patch.object(s3fs.S3FileSystem, "_call_s3", counted_request),
    ):
        yield
    counts["open files"] = len(os.listdir("/proc/self/fd"))  # noqa: PTH208


def simulate(ranks, folds, values):
    """The same messages through the same code, with rank 0's values and 1,023 times rank 1's."""

    def work(channel, rank):
        for (_, merge, options), value in zip(folds, values[min(rank, 1)], strict=True):
            channel.fold(value, merge, **options)
        return channel.messages, channel.bytes, len(channel.group.peers)

    return list(map(max, zip(*on_simulated_ranks(ranks, work), strict=True)))


def job(backend, simulated):
    world = evtrain.world()
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = evtrain.Trainer(
        model, lambda m, x: m(x).square().mean(), optimizer, packs=[backend], without=["progress"]
    )
    data, path = evtrain.per_rank([torch.randn(4, 64)] * 20), f"s3://bucket/{backend}-{world.size}"
    trainer.fit(data, steps=8)
    measured = {name: (Counter(), []) for name in ("step", "save", "load")}
    step = counting(*measured["step"])
    trainer.on("between_steps", lambda event: step.__enter__(), once=10)
    trainer.on("between_steps", lambda event: step.__exit__(None, None, None), once=11)
    trainer.fit(data, steps=12)
    for name, call in (("save", trainer.save), ("load", trainer.load)):
        with counting(*measured[name]):
            call(path)
    rows = {}
    for name, (counts, folds) in measured.items():
        rows[world.size, name] = [world.reduce(counts[column], "max") for column in COLUMNS]
        values = world.all_gather([value for value, _, _ in folds])
        if simulated and world.rank == 0:
            messages, size, peers = simulate(simulated, folds, values)
            # Sockets of the trainer's two channels. The backend's are NCCL's on a GPU.
            files = rows[world.size, name][2] + (peers - 1) * (1 if name == "step" else 2)
            rows[simulated, name] = [messages, size, files, "-"]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[2, 4, 8])
    parser.add_argument("--backend", default="fsdp")
    parser.add_argument("--simulated", type=int, default=1024)
    options, table = parser.parse_args(), {}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with s3.serve():
        for size in options.ranks:
            work = partial(job, options.backend, options.simulated * (size == 2))
            table |= evtrain.launch(work, size)[0]
    print(f"{options.backend:<22}" + "".join(f"{column:>12}" for column in COLUMNS))
    for size, name in sorted(
        table, key=lambda key: (["step", "save", "load"].index(key[1]), key[0])
    ):
        label = f"{name}, {size}{' simulated' if size == options.simulated else ''}"
        print(f"{label:<22}" + "".join(f"{value:>12}" for value in table[size, name]))
