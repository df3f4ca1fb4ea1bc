"""Real ranks on loopback, started once and shared by all tests."""

import contextlib
import importlib
import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import pytest

WATCHDOG_SECONDS = int(os.environ.get("WATCHDOG_SECONDS", 180))
SKIPPED = "Skipped: "
# Contexts that last until the end of the test that runs on this rank.
cleanups = contextlib.ExitStack()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def process_context():
    """Processes that start with the slow imports done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])
    return context


def _serve(connection, environment):
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as a user's would
    import torch

    import evtrain

    torch.set_num_threads(1)
    # The tests' models are tiny, and must still meet the overlapping buckets that GPUs get.
    importlib.import_module("evtrain_plugins.ddp.buckets").ONE_HOP_BYTES = 0
    evtrain.world()
    while job := connection.recv():
        module, name, arguments = job
        try:
            with cleanups:
                getattr(importlib.import_module(module), name)(**arguments)
            connection.send(None)
        except pytest.skip.Exception as skip:
            connection.send(f"{SKIPPED}{skip}")
        except BaseException:
            connection.send(traceback.format_exc())


def place_of(rank, size, gpus):
    """The environment that gives a rank its device."""
    own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    if not gpus:
        return own | {"CUDA_VISIBLE_DEVICES": ""}
    if gpus >= size:
        return own
    # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
    machine = {"LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{rank}"}
    return own | machine | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Pool:
    def __init__(self, size, gpus):
        context = process_context()
        shared = {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            environment = {**os.environ, **shared, **place_of(rank, size, gpus)}
            self.processes.append(context.Process(target=_serve, args=(theirs, environment)))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def run(self, function, arguments):
        """Run a test on every rank. Returns a skip, or a failure, after which the pool is spent."""
        for connection in self.connections:
            connection.send((function.__module__, function.__name__, arguments))
        waiting, skips = list(self.connections), []
        while waiting:
            ready = wait(waiting, WATCHDOG_SECONDS)
            if not ready:
                return f"Ranks {[self.connections.index(c) for c in waiting]} hang."
            for connection in ready:
                waiting.remove(connection)
                rank = self.connections.index(connection)
                try:
                    answer = connection.recv()
                except EOFError:
                    return f"Rank {rank} died."
                if answer and not answer.startswith(SKIPPED):
                    return f"On rank {rank}:\n{answer}"
                skips += [answer] if answer else []
        if 0 < len(skips) < len(self.connections):
            return f"Only some ranks skip it. {skips[0]}"
        return skips[0] if skips else None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
