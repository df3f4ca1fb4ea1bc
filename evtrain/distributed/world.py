"""The processes of a job, and the ways in which they talk."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.distributed import collectives, devices
from evtrain.distributed.channel import Channel
from evtrain.distributed.collectives import Reduction
from evtrain.distributed.failures import Failure, log_failure
from evtrain.distributed.launchers import adopt_launcher
from evtrain.distributed.rendezvous import start_process_group
from evtrain.distributed.watchdog import Watchdog
from evtrain.errors import ConfigError, OutOfStep, positive, printable
from evtrain.torch_internals import default_timeout, process_groups

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)
# A rank that has waited this long says for whom.
_LONG_WAIT_SECONDS = 60


class World:
    """This process's rank, and ways to talk to the other ranks. It works on one process too.

    All ranks must make the same calls in the same order. Where they do not, each gets a
    `ConfigError` that says what the others were doing.
    """

    def __init__(self, timeout: timedelta | None = None) -> None:
        adopt_launcher()
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else int(os.environ.get("RANK", 0))
        self.size = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.device = devices.own_device(self.local_rank, self.size)
        # The longest that any wait for other ranks may take.
        self.timeout = timeout or (default_timeout() if joined else DEFAULT_TIMEOUT)
        # How many exchanges this rank has entered. One that is behind is one that is waited for.
        self.exchanges = 0
        # If set, `observer(purpose, exchange)` makes each exchange, so that a trace can time it.
        self.observer: Callable[[str, Callable[[], Any]], Any] | None = None
        # If set, it is called with each exchange's purpose first, for work that must come before.
        self.before_exchange: Callable[[str], None] | None = None
        # True while this rank runs a filler batch, which the others must not see.
        self.filling = False
        # While a trainer is at work: how many ranks get the same batches.
        self.model_size = 1
        self._failure: Failure | None = None  # since this rank's last exchange
        self._on_one_gpu: list[int] = []  # ranks that NCCL would refuse
        if self.size > 1:
            self.ensure_process_group()
            # Control messages have a CPU group of their own, so they never wait for a device.
            self.channel = self.new_channel()
            # For calls that never block. Opened now, since connecting to a dead rank takes long.
            self.store = self.open_store()
            seconds = min(_LONG_WAIT_SECONDS, self.timeout.total_seconds() / 3)
            self.watchdog = Watchdog(
                self.rank, self.size, self.store, lambda: self.exchanges, seconds
            )
            if gpu := devices.gpu_identity(self.device):
                self._on_one_gpu = devices.ranks_on_one_gpu(self.exchange("finding the GPUs", gpu))

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={self.device})"

    def ensure_process_group(self) -> None:
        """Start torch's default process group. Backends need one even on a single process."""
        if not dist.is_initialized():
            start_process_group(self.rank, self.size, self.device, self.timeout)

    def new_channel(self) -> Channel:
        """A new channel among all ranks, for a thread whose messages must not mix with ours."""
        return Channel(self.rank, self.size, self.timeout)

    @contextmanager
    def timing_new_groups(self) -> Iterator[None]:
        """Give the job's timeout to process groups that libraries make inside this block."""
        before = process_groups()
        yield
        for group in process_groups() - before:
            group.set_timeout(self.timeout)

    def resolve_device(self, device: torch.device | str | None) -> torch.device:
        """The device asked for. A bare "cuda" means this rank's own."""
        return devices.resolve_device(device, self.device)

    def require_own(self, device: torch.device) -> None:
        """Refuse an accelerator that is not this rank's own, or that another rank uses."""
        if device.type != "cpu" and device != self.device:
            raise ConfigError(
                f"A sharding pack runs on this rank's own device, {self.device}, not on {device}. "
                "Leave device= out, and choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        if device.type != "cpu" and self._on_one_gpu:
            raise ConfigError(
                f"Ranks {self._on_one_gpu} are on the same GPU, which NCCL does not allow. "
                'Start one process for each GPU, or set CUDA_VISIBLE_DEVICES="" to train on the '
                "CPU. To share a GPU in a test, give each process its own NCCL_HOSTID."
            )

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Return every rank's picklable `value`, in the order of the ranks.

        `purpose` names the call, for the error that ranks get if they are in different calls.
        """
        return self.fold(purpose, [value], list.__add__)

    def distinct(self, purpose: str, value: T) -> list[T]:
        """Like `exchange`, but without repeated values, which keeps the messages small."""
        return self.fold(purpose, [value], _without_repeats)

    def fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T:
        """Combine the ranks' values with `merge(lower, higher)`, two at a time.

        Every rank gets exactly the same result, even if `merge` rounds.
        """
        if self.size == 1:
            return value
        if self.before_exchange is not None:
            self.before_exchange(purpose)
        self.exchanges += 1
        work = partial(self._fold, purpose, value, merge)
        try:
            return cast(T, work() if self.observer is None else self.observer(purpose, work))
        except RuntimeError as error:  # a timeout, or a rank that is gone
            waiting = f"evtrain: rank {self.rank} was waiting for the others in {purpose}"
            error.add_note(printable(f"{waiting}. {self.watchdog.verdict}").rstrip(". "))
            raise

    def report_failure(self, error: Exception) -> None:
        """Log an error, and keep this rank's next call from waiting long for the others."""
        if self.size > 1:
            summary = log_failure(self.rank, error)
            with suppress(RuntimeError):  # the store may have gone with another rank
                self._failure = Failure(summary, self.rank, self.size, self.store, self.exchanges)

    def require_equal(self, subject: str, lines: list[str]) -> None:
        """Raise on every rank unless all have the same `lines`."""
        if len(self.distinct(f"comparing {subject}", lines)) == 1:
            return
        ranks = self.exchange(f"comparing {subject}", lines)
        for rank, theirs in enumerate(ranks):
            if theirs != ranks[0]:
                first = [line for line in ranks[0] if line not in theirs][:3]
                second = [line for line in theirs if line not in ranks[0]][:3]
                detail = f"Only rank 0 has {first}; only rank {rank} has {second}."
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in their {subject}, so they would wait for each "
                    f"other or drift apart. {detail if first or second else 'The order differs.'} "
                    "Make them the same on every rank."
                )

    def open_store(self) -> Any:
        """A new connection to the job's key-value store, which one rank can use alone."""
        return self.channel.group.get_group_store().clone()

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.distinct("barrier()", None)

    def any(self, flag: object) -> bool:
        """Whether `flag` is true on at least one rank."""
        return any(self.distinct("any()", bool(flag)))

    def broadcast(self, value: T, source: int = 0) -> T:
        """The `source` rank's value: a tensor, or anything picklable."""
        if self.size == 1:
            return value
        own: list[Any] = [_Blank(value) if isinstance(value, Tensor) else value]
        box = self.fold("broadcast()", own if self.rank == source else [], list.__add__)
        if not isinstance(box[0], _Blank):
            return value if self.rank == source else cast(T, box[0])
        if self.rank == source:
            tensor = cast(Tensor, value).detach().contiguous()
        else:
            tensor = box[0].allocate(self.device)
        dist.broadcast(tensor, source, self.group_for(tensor))
        return value if self.rank == source else cast(T, tensor)

    def all_gather(self, value: T, *, differentiable: bool = False) -> list[T]:
        """Every rank's value, by rank. Tensors may differ in shape.

        With `differentiable`, each rank's tensor gets the sum of all ranks' gradients for it.
        In a loss function, a rank that has run out of data gives a tensor with no rows.
        """
        self._require_own_batches("all_gather")
        return collectives.all_gather(self, value, differentiable, self.filling)

    def reduce(self, value: T, op: Reduction = "sum") -> T:
        """Combine a number, or a tensor element by element, over the ranks."""
        if op == "sum":  # the others come out the same with or without repeats
            self._require_own_batches("reduce")
        return collectives.reduce(self, self.size, value, op)

    def group_for(self, tensor: Tensor) -> Any:
        """The process group that can carry this tensor, for calls to `torch.distributed`."""
        if self._on_one_gpu:
            self.require_own(tensor.device)
        return self.channel.group if tensor.is_cpu and self.size > 1 else None

    def _require_own_batches(self, method: str) -> None:
        if self.model_size > 1:
            raise ConfigError(
                f"world.{method}() would count each batch {self.model_size} times, since that many "
                f"ranks share it. Call trainer.mesh.{method}(), which counts each once. For a "
                "value from every process, call world.exchange()."
            )

    def _fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T:
        # Each value travels with its purpose and rank. If purposes differ, two of them are kept.
        def checked(lower: Any, higher: Any) -> Any:
            purposes = higher[0] | lower[0]
            if len(purposes) == 1:
                return lower[0], merge(lower[1], higher[1])
            return dict(sorted(purposes.items(), key=itemgetter(1))[:2]), None

        failure, self._failure = self._failure, None
        with failure.next_call(purpose, self.channel, self.timeout) if failure else nullcontext():
            purposes, result = self.channel.fold(({purpose: self.rank}, value), checked)
        if len(purposes) > 1:
            (first, _), (other, rank) = purposes.items()
            raise OutOfStep(
                f"The ranks are out of step: rank 0 is in {first}, and rank {rank} is in "
                f"{other}. Make that call on every rank, not under `if rank == 0`."
            )
        return result


def _without_repeats(lower: list[T], higher: list[T]) -> list[T]:
    return lower + [value for value in higher if value not in lower]


class _Blank:
    """A tensor's description, from which the other ranks make room for it."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.on_cpu = tensor.shape, tensor.dtype, tensor.is_cpu

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.on_cpu else device)


def world(timeout: timedelta | float | None = None) -> World:
    """Return this process's `World`. The first call joins the other ranks, if there are any.

    That call may give a `timeout`, or seconds, for every wait on other ranks or on storage. By
    default it is 30 minutes, or that of a process group which you have started yourself. On one
    process, a later call may change it.
    """
    if timeout is not None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        timeout = timedelta(seconds=min(positive("The timeout, in seconds,", seconds), 10**8))
    is_joined = dist.is_available() and dist.is_initialized()
    # The user may have started a process group of their own after the first call.
    if not _current or (is_joined and _current[0].size != dist.get_world_size()):
        _current[:] = [World(timeout)]
    if timeout is not None and _current[0].size == 1:
        _current[0].timeout = timeout
    if timeout not in (None, _current[0].timeout):
        raise ConfigError(
            f"The ranks have joined already, with a timeout of {_current[0].timeout}. Call "
            "evtrain.world(timeout=...) before anything else of evtrain's."
        )
    return _current[0]


_current: list[World] = []
