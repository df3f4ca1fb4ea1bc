"""Starting torch's process group from what the launcher has put in the environment."""

import atexit
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from evtrain.errors import ConfigError


def start_process_group(rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    """Start torch's default process group, with gloo for the CPU and NCCL for GPUs."""
    if size == 1:
        store: Any = dist.HashStore()  # type: ignore[attr-defined]
    elif missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
        raise ConfigError(
            f"WORLD_SIZE is {size}, but {', '.join(sorted(missing))} is not set. "
            "Start the job with torchrun, or unset WORLD_SIZE."
        )
    else:
        store = next(dist.rendezvous("env://", timeout=timeout))[0]  # type: ignore[attr-defined]
        store.set_timeout(timeout)
        store = dist.PrefixStore(_attempt_token(store, rank, size), store)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with _connecting_late():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


def new_cpu_group(timeout: timedelta) -> Any:
    """A process group of all ranks, on gloo."""
    with _connecting_late(), _as_batch_threads():
        return dist.new_group(backend="gloo", timeout=timeout)


def new_subgroup(ranges: list[range], device_type: str, timeout: timedelta) -> Any:
    """Divide the ranks into these process groups, and return this rank's."""
    groups = list(map(list, ranges))
    if device_type != "cpu":
        return dist.new_subgroups_by_enumeration(groups, timeout)[0]
    with _as_batch_threads():
        return dist.new_subgroups_by_enumeration(groups, timeout, "gloo")[0]


@contextmanager
def _as_batch_threads() -> Iterator[None]:
    """Threads that start inside get Linux's batch policy, and so preempt no other when they wake.

    gloo's socket thread would preempt the sender, and then spin on the lock that the sender holds.
    That doubles the time of a message when the cores are busy.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):  # not Linux, or a sandbox that has no policies
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _connecting_late() -> Iterator[None]:
    """A gloo group made inside opens a socket when it first needs it, not one for every rank."""
    name = "TORCH_GLOO_LAZY_INIT"
    is_ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


def _attempt_token(store: Any, rank: int, size: int) -> str:
    """A name that this start of the job shares, and no earlier one.

    torchrun keeps its store across restarts, where ranks would find dead ranks' addresses. Its
    restart count will not do, since that differs between machines.
    """
    fresh = secrets.token_hex(8)
    if rank:
        store.set(f"evtrain/hello/{rank}", fresh)
        token: str = store.get(f"evtrain/reply/{fresh}").decode()
        store.set(f"evtrain/{token}/{rank}", "")
        return token
    deadline = time.monotonic() + store.timeout.total_seconds()
    waiting = list(range(1, size))
    while waiting := [r for r in waiting if not store.check([f"evtrain/{fresh}/{r}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Ranks {waiting} never called evtrain.world() or built a Trainer.")
        for other in waiting:
            # A greeting may be a dead rank's, until the living one replaces it.
            store.set(f"evtrain/reply/{store.get(f'evtrain/hello/{other}').decode()}", fresh)
        time.sleep(0.01)
    return fresh


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # gloo's threads let go of a collective's tensors just after it ends, and need the interpreter
    # for that. One that finds it shutting down aborts the process.
    time.sleep(0.1)
