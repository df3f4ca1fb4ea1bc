"""A loader's worker processes: their random state, and their reaction to SIGTERM."""

import multiprocessing.util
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

from evtrain.data.contents import OwnGenerators, contents, create_lazy_generators
from evtrain.distributed import randomness

# The largest state is torch's, of 5,056 bytes.
_GENERATOR_BYTES = 5632
# The global ones, and a few that `worker_init_fn` may make.
_OTHER_GENERATORS = 8
_START_SECONDS = 60
_RANDOM = "evtrain.random"


class Journal:
    """Each worker's random state after each of its recent batches, in shared memory.

    Workers run ahead of training, so their state at a checkpoint is one that they have left.
    """

    def __init__(self, workers: int, depth: int, generators: int) -> None:
        size = _GENERATOR_BYTES * (generators + _OTHER_GENERATORS)
        self._states = torch.zeros(
            workers, depth, size, dtype=torch.uint8, device="cpu"
        ).share_memory_()
        self._counts = torch.full((workers, depth), -1, device="cpu").share_memory_()
        self._written = 0  # each worker counts in its own copy of this object

    def write(self, worker: int, state: randomness.RandomState) -> None:
        slot = self._written % self._counts.shape[1]
        while len(data := pickle.dumps(state)) > self._states.shape[2]:
            state["own"].popitem()
        self._states.numpy()[worker, slot, : len(data)] = memoryview(data)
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


class WorkerInit:
    """Runs first in each worker, around the loader's own `worker_init_fn`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._own, self._collate = loader.worker_init_fn, loader.collate_fn
        # The loader's iterator keeps this object for as long as it needs its workers.
        self._needed = torch.ones((), device="cpu").share_memory_()
        multiprocessing.util.Finalize(self, self._needed.zero_, exitpriority=0)

    def __call__(self, worker: int) -> None:
        self._put_off_sigterm()
        if self._own is not None:
            self._own(worker)
        self._dataset: Any = getattr(get_worker_info(), "dataset", None)
        self._generators = OwnGenerators(contents([self._dataset, self._collate]))

    def _capture(self) -> randomness.RandomState:
        return {**randomness.capture(), "own": self._generators.capture()}

    def _restore(self, state: randomness.RandomState) -> None:
        randomness.restore(state)
        self._generators.restore(state.get("own", {}))

    def _put_off_sigterm(self) -> None:
        """A scheduler signals the whole job, and the trainer still has a window to finish.

        It takes a handler: the worker's own children would inherit a mask, or SIG_IGN.
        """
        heard, written = os.pipe()
        os.set_blocking(written, False)
        signal.set_wakeup_fd(written, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        signal.siginterrupt(signal.SIGTERM, False)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        # A thread, since the worker may be stuck where Python runs no handler.
        threading.Thread(target=self._end_later, args=(heard, os.getppid()), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _end_later(self, heard: int, parent: int) -> None:
        while signal.SIGTERM not in os.read(heard, 64):
            pass
        while self._needed and os.getppid() == parent:
            time.sleep(0.05)
        os._exit(0)


class JournalingInit(WorkerInit):
    """For an indexable dataset: workers start from `states`, and `collate` keeps the journal."""

    def __init__(
        self, loader: DataLoader[Any], rank: int, journal: Journal, states: list[Any] | None
    ) -> None:
        super().__init__(loader)
        self._rank, self._journal, self._states = rank, journal, states
        self._batched = loader.batch_sampler is not None

    def __call__(self, worker: int) -> None:
        if self._rank:
            # Ranks that were seeded alike would otherwise augment alike.
            randomness.seed_all((torch.initial_seed() + 1_000_003 * self._rank) % 2**63)
        super().__call__(worker)
        if self._states and (state := self._states[worker]) is not None:
            if self._generators.lacks(state.get("own", {})):
                create_lazy_generators(self._dataset, self._collate, self._batched)
            self._restore(state)
        self._journal.write(worker, self._capture())

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if worker := get_worker_info():
            self._journal.write(worker.id, self._capture())
        return batch


class SnapshottingInit(WorkerInit):
    """For torchdata's loader, which asks each worker's dataset for its state after each batch.

    The worker's random state rides along. Unless `restoring`, a loaded one is left unused.
    """

    def __init__(self, loader: DataLoader[Any], restoring: bool) -> None:
        super().__init__(loader)
        self._restoring = restoring

    def __call__(self, worker: int) -> None:
        super().__call__(worker)
        dataset = self._dataset
        save: Callable[[], Any] = dataset.state_dict
        load: Callable[[Any], None] = dataset.load_state_dict

        def load_both(state: Any) -> None:
            has_both = isinstance(state, dict) and _RANDOM in state
            load(state["dataset"] if has_both else state)
            if has_both and self._restoring:
                self._restore(state[_RANDOM])

        dataset.state_dict = lambda: {"dataset": save(), _RANDOM: self._capture()}
        dataset.load_state_dict = load_both


def started(loader: DataLoader[Any]) -> Iterator[Any]:
    """Its iterator. Workers inherit the mask, which shields them until `WorkerInit` has run."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def starting_with(loader: DataLoader[Any], start: WorkerInit) -> Iterator[None]:
    """Workers that the user's own loader starts inside run `start`, and take turns."""
    before = loader.worker_init_fn, loader.in_order
    loader.worker_init_fn, loader.in_order = start, True
    try:
        yield
    finally:
        loader.worker_init_fn, loader.in_order = before
