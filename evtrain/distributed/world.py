"""The processes of a job, and the ways in which they talk."""

import logging
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from operator import itemgetter
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.distributed.channel import Channel
from evtrain.distributed.launchers import adopt_launcher
from evtrain.distributed.rendezvous import start_process_group
from evtrain.distributed.watchdog import Watchdog
from evtrain.errors import ConfigError, OutOfStep, positive, printable, unknown
from evtrain.torch_internals import default_timeout, process_groups

T = TypeVar("T")
logger = logging.getLogger("evtrain")
DEFAULT_TIMEOUT = timedelta(minutes=30)
# A rank that has waited this long says for whom.
_LONG_WAIT_SECONDS = 60
# How long a rank that has failed gives the others to fail too, and then to join its next call.
_FAILING_SECONDS, _JOINING_SECONDS = 2, 10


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
        self.device = self._own_device()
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
        # An error that this rank may have had alone, and the store's key that counts such ranks.
        self._failure: tuple[str, str] | None = None
        # Ranks that NCCL would find on one GPU.
        self._sharing: list[int] = []
        if self.size > 1:
            self.ensure_process_group()
            # Control messages have a CPU group of their own, so they never wait for a device.
            self.channel = self.new_channel()
            # For calls that never block. Opened now, since connecting to a dead rank takes long.
            self.store = self.open_store()
            seconds = min(_LONG_WAIT_SECONDS, self.timeout.total_seconds() / 3)
            self.watchdog = Watchdog(self.rank, self.size, self.store, self._progress, seconds)
            self._sharing = self._ranks_on_one_gpu()

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={self.device})"

    def ensure_process_group(self) -> None:
        """Start torch's default process group. Backends need one even on a single process."""
        if not dist.is_initialized():
            start_process_group(self.rank, self.size, self.device, self.timeout)

    def new_channel(self) -> Channel:
        """A way for all ranks to talk that no other traffic uses, as another thread needs."""
        return Channel(self.rank, self.size, self.timeout)

    @contextmanager
    def timing_new_groups(self) -> Iterator[None]:
        """Process groups that libraries make inside get the job's timeout, not their own."""
        before = process_groups()
        yield
        for group in process_groups() - before:
            group.set_timeout(self.timeout)

    def resolve_device(self, device: torch.device | str | None) -> torch.device:
        """The device asked for. A bare "cuda" means this rank's own."""
        try:
            wanted = self.device if device is None else torch.device(device)
        except (RuntimeError, TypeError):
            raise ConfigError(
                f'{device!r} is no device. Give one such as "cpu" or "cuda".'
            ) from None
        if wanted.type not in ("cpu", self.device.type):
            raise ConfigError(f"The device {wanted} is not available. Use {self.device}.")
        return self.device if wanted.type == self.device.type and wanted.index is None else wanted

    def require_own(self, device: torch.device) -> None:
        """Backends and collectives work on the rank's own accelerator, whatever the trainer's."""
        if device.type != "cpu" and device != self.device:
            raise ConfigError(
                f"A sharding pack runs on this rank's own device, {self.device}, not on {device}. "
                "Leave device= out, and choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        if device.type != "cpu" and self._sharing:
            raise ConfigError(
                f"Ranks {self._sharing} are on the same GPU, which NCCL does not allow. Start one "
                'process for each GPU, or set CUDA_VISIBLE_DEVICES="" to train on the CPU. To '
                "share a GPU in a test, give each process its own NCCL_HOSTID."
            )

    def exchange(self, purpose: str, value: T) -> list[T]:
        """Every rank's picklable `value`, by rank. `purpose` names the call if ranks differ."""
        return self.fold(purpose, [value], list.__add__)

    def distinct(self, purpose: str, value: T) -> list[T]:
        """Like `exchange`, but equal values come once, and so the messages stay small."""
        return self.fold(purpose, [value], _without_repeats)

    def fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T:
        """The ranks' values, merged in pairs and in their order. All get the very same result."""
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
        """Show an error now, since a `finally` of the user's may yet wait for the other ranks."""
        if self.size == 1:
            return
        summary = traceback.format_exception_only(error)[0].strip()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        logger.error(
            "%s",
            printable(f"Rank {self.rank} has failed at {frame.filename}:{frame.lineno}: {summary}"),
        )
        with suppress(RuntimeError):  # the store may have gone with another rank
            self.store.add(key := f"evtrain/failed/{self.exchanges}", 1)
            self._failure = summary, key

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
        """A new connection to the job's key-value store, which takes no other rank to use."""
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
        if not isinstance(value, Tensor):
            return self.exchange("all_gather()", value)
        tensor = value if differentiable else value.detach()
        if self.size == 1:
            return [cast(T, tensor)]
        ranks = self.exchange(f"all_gather() of {tensor.dtype}", (tensor.shape, self.filling))
        shapes, fillers = zip(*ranks, strict=True)
        padding = max(shape.numel() for shape in shapes) - tensor.numel()
        padded = torch.nn.functional.pad(tensor.reshape(-1), (0, padding))
        rows = _Gather.apply(padded, self.group_for(tensor))  # type: ignore[no-untyped-call]
        parts = [row[: shape.numel()].view(shape) for row, shape in zip(rows, shapes, strict=True)]
        return [
            part[:0] if is_filler and part.ndim and not self.filling else part
            for part, is_filler in zip(parts, fillers, strict=True)
        ]

    def reduce(self, value: T, op: Literal["sum", "mean", "max", "min"] = "sum") -> T:
        """A number, or a tensor element by element, combined over the ranks."""
        combine: dict[str, Any] = {"sum": sum, "mean": sum, "max": max, "min": min}
        if op not in combine:
            raise unknown("reduction", op, combine)
        result: Any
        if isinstance(value, Tensor):
            self.distinct(f"reduce() of {value.dtype} {list(value.shape)}", None)
            result = value.detach().clone(memory_format=torch.contiguous_format)
            if self.size > 1:
                reduction = getattr(dist.ReduceOp, combine[op].__name__.upper())
                dist.all_reduce(result, reduction, self.group_for(result))
        else:
            result = self.fold("reduce()", value, lambda *pair: combine[op](pair))
        return cast(T, result / self.size if op == "mean" else result)

    def group_for(self, tensor: Tensor) -> Any:
        """The process group that can carry this tensor, for calls to `torch.distributed`."""
        if self._sharing:
            self.require_own(tensor.device)
        return self.channel.group if tensor.is_cpu and self.size > 1 else None

    def _ranks_on_one_gpu(self) -> list[int]:
        """By UUID, since under a scheduler each task may see its own GPU as number 0."""
        if self.device.type != "cuda" or "nccl" not in dist.get_backend_config():
            return []
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
        own = host, str(torch.cuda.get_device_properties(self.device).uuid)
        ranks: dict[object, list[int]] = {}
        for rank, gpu in enumerate(self.exchange("finding the GPUs", own)):
            ranks.setdefault(gpu, []).append(rank)
        return next((same for same in ranks.values() if len(same) > 1), [])

    def _fold(self, purpose: str, value: T, merge: Callable[[T, T], T]) -> T:
        # With the value goes the first rank that is in each of the first two different calls.
        def checked(lower: Any, higher: Any) -> Any:
            purposes = higher[0] | lower[0]
            if len(purposes) == 1:
                return lower[0], merge(lower[1], higher[1])
            return dict(sorted(purposes.items(), key=itemgetter(1))[:2]), None

        with self._after_failure(purpose) if self._failure else nullcontext():
            purposes, result = self.channel.fold(({purpose: self.rank}, value), checked)
        if len(purposes) > 1:
            (first, _), (other, rank) = purposes.items()
            raise OutOfStep(
                f"The ranks are out of step: rank 0 is in {first}, and rank {rank} is in "
                f"{other}. Make that call on every rank, not under `if rank == 0`."
            )
        return result

    @contextmanager
    def _after_failure(self, purpose: str) -> Iterator[None]:
        """If this rank alone has failed, the others may wait for it in a backend for ever."""
        assert self._failure is not None
        (summary, key), self._failure = self._failure, None
        deadline = time.monotonic() + _FAILING_SECONDS
        while (is_alone := self.store.add(key, 0) % self.size) and time.monotonic() < deadline:
            time.sleep(0.02)
        if is_alone:
            self.channel.patience = min(timedelta(seconds=_JOINING_SECONDS), self.timeout)
        try:
            yield
        except RuntimeError as error:
            if not is_alone:
                raise
            raise RuntimeError(
                f"{purpose} needs all ranks, and the others are still at the work in which rank "
                f"{self.rank} failed with {summary}. Go on from the last checkpoint."
            ) from error
        finally:
            self.channel.patience = None

    def _progress(self) -> int:
        return self.exchanges

    def _own_device(self) -> torch.device:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or (accelerator.type == "mps" and self.size > 1):
            return torch.device("cpu")
        count = torch.accelerator.device_count()
        if self.size == 1 or count == 1:
            # One visible device is also what a scheduler gives when it binds one to each task.
            return torch.device(accelerator.type, torch.accelerator.current_device_index())
        if self.local_rank >= count:
            raise ConfigError(
                f"Local rank {self.local_rank} has no device: this machine has {count}. Start "
                'fewer processes, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
            )
        torch.accelerator.set_device_index(self.local_rank)
        return torch.device(accelerator.type, self.local_rank)


def _without_repeats(lower: list[T], higher: list[T]) -> list[T]:
    return lower + [value for value in higher if value not in lower]


class _Blank:
    """A tensor's description, from which the other ranks make room for it."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.on_cpu = tensor.shape, tensor.dtype, tensor.is_cpu

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.on_cpu else device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, row: Tensor, group: Any) -> Tensor:
        context.group = group
        rows = row.new_empty(dist.get_world_size(group), row.numel())
        dist.all_gather(list(rows), row, group)
        return rows

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total[dist.get_rank(context.group)], None


def world(timeout: timedelta | float | None = None) -> World:
    """This process's place in the job. The first call joins the other ranks, if there are any.

    That call may give a `timeout`, or seconds, for every wait on other ranks. By default it is 30
    minutes, or that of a process group which you have started yourself.
    """
    if timeout is not None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        timeout = timedelta(seconds=min(positive("The timeout, in seconds,", seconds), 10**8))
    is_joined = dist.is_available() and dist.is_initialized()
    # The user may have started a process group of their own after the first call.
    if not _current or (is_joined and _current[0].size != dist.get_world_size()):
        _current[:] = [World(timeout)]
    if timeout not in (None, _current[0].timeout) and _current[0].size > 1:
        raise ConfigError(
            f"The ranks have joined already, with a timeout of {_current[0].timeout}. Call "
            "evtrain.world(timeout=...) before anything else of evtrain's."
        )
    return _current[0]


_current: list[World] = []
