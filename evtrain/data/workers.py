"""A loader's worker processes: their random state, and their reaction to SIGTERM."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from evtrain.distributed import randomness

_STATE_BYTES = 16384
_START_SECONDS = 60
_CAN_SHIELD = hasattr(signal, "sigwaitinfo")


class Journal:
    """Each worker's random state after each of its recent batches, in shared memory.

    Workers run ahead of training, so their state at a checkpoint is one that they have left.
    """

    def __init__(self, workers: int, depth: int) -> None:
        self._states = torch.zeros(
            workers, depth, _STATE_BYTES, dtype=torch.uint8, device="cpu"
        ).share_memory_()
        self._counts = torch.full((workers, depth), -1, device="cpu").share_memory_()
        self._written = 0  # each worker counts in its own copy of this object

    def write(self, worker: int) -> None:
        slot = self._written % self._counts.shape[1]
        state = pickle.dumps(randomness.capture())
        self._states.numpy()[worker, slot, : len(state)] = memoryview(state)
        self._counts.numpy()[worker, slot] = self._written
        self._written += 1

    def read(self, worker: int, batches: int) -> randomness.RandomState | None:
        """The state after that many batches, unless the worker has gone too far beyond it."""
        slot = batches % self._counts.shape[1]
        deadline = time.monotonic() + _START_SECONDS
        while self._counts[worker, slot] < batches and time.monotonic() < deadline:
            time.sleep(0.005)  # it has not finished starting
        data = self._states[worker, slot].numpy().tobytes()
        return pickle.loads(data) if self._counts[worker, slot] == batches else None


class JournalingCollate:
    """A collate function that writes to the journal after each batch."""

    def __init__(self, collate: Callable[[Any], Any], journal: Journal) -> None:
        self._collate, self._journal = collate, journal

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if worker := get_worker_info():
            self._journal.write(worker.id)
        return batch


class WorkerInit:
    """Runs first in each worker, around the user's own `worker_init_fn`."""

    def __init__(
        self, rank: int = 0, journal: Journal | None = None, states: list[Any] | None = None
    ) -> None:
        self.own: Callable[[int], None] | None = None
        self._rank, self._journal, self._states = rank, journal, states
        self._parent = os.getpid()

    def __call__(self, worker: int) -> None:
        if _CAN_SHIELD:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=self._outlive_sigterm, daemon=True).start()
        if self._rank:
            # Ranks that were seeded alike would otherwise augment alike.
            seed = (torch.initial_seed() + 1_000_003 * self._rank) % 2**63
            randomness.seed_all(seed)
        if self.own is not None:
            self.own(worker)
        if self._states and self._states[worker] is not None:
            randomness.restore(self._states[worker])
        if self._journal is not None:
            self._journal.write(worker)

    def _outlive_sigterm(self) -> None:
        """A scheduler signals the whole job, and the trainer still has a window to finish."""
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != self._parent:
            pass
        os._exit(0)


@contextmanager
def starting_with(loader: Any, start: WorkerInit) -> Iterator[None]:
    """Workers that the loader starts inside run `start`."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        yield
        return
    start.own, loader.worker_init_fn = loader.worker_init_fn, start
    # Workers inherit the mask, which shields them until `start` has run.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _CAN_SHIELD else [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = start.own
