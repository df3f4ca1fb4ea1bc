"""The processes of a job, and the ways in which they talk."""

import os
import pickle
import socket
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.distributed.rendezvous import start_process_group
from evtrain.errors import ConfigError, unknown

T = TypeVar("T")
_LENGTH_BYTES = 8
# Most messages fit in this, and so cost one collective.
_SLOT_BYTES = 512


class World:
    """This process among the job's. With one process, every collective is local.

    All ranks must make the same calls in the same order. Where they do not, each gets a
    `ConfigError` that says what the others were doing.
    """

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else int(os.environ.get("RANK", 0))
        self.size = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
        self.device = self._own_device()
        # How many exchanges this rank has entered. One that is behind is one that is waited for.
        self.exchanges = 0
        # If set, `observer(purpose, exchange)` makes each exchange, so that a trace can time it.
        self.observer: Callable[[str, Callable[[], Any]], Any] | None = None
        # True while this rank runs a filler batch, which the others must not see.
        self.filling = False
        self._control: Any = None
        # Ranks that NCCL would find on one GPU.
        self._sharing: list[int] = []
        if self.size > 1:
            self.ensure_process_group()
            # Control messages have a CPU group of their own, so they never wait for a device.
            self._control = dist.new_group(backend="gloo")
            self._sharing = self._ranks_on_one_gpu()

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={self.device})"

    def ensure_process_group(self) -> None:
        """Start torch's default process group. Backends need one even on a single process."""
        if not dist.is_initialized():
            start_process_group(self.rank, self.size, self.device)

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
        if self.size == 1:
            return [value]
        self.exchanges += 1
        message = pickle.dumps((purpose, value))
        try:
            if self.observer is None:
                return self._exchange(message)
            return cast(list[T], self.observer(purpose, lambda: self._exchange(message)))
        except RuntimeError as error:  # a timeout, or a rank that is gone
            error.add_note(f"evtrain: rank {self.rank} was waiting for the others in {purpose}")
            raise

    def require_equal(self, subject: str, lines: list[str]) -> None:
        """Raise on every rank unless all have the same `lines`."""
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
        return self._control.get_group_store().clone()

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.exchange("barrier()", None)

    def any(self, flag: object) -> bool:
        """Whether `flag` is true on at least one rank."""
        return any(self.exchange("any()", bool(flag)))

    def broadcast(self, value: T, source: int = 0) -> T:
        """The `source` rank's value: a tensor, or anything picklable."""
        if self.size == 1:
            return value
        self.exchange("broadcast()", None)
        box: list[Any] = [value]
        if self.rank == source and isinstance(value, Tensor):
            box = [_Blank(value)]
        dist.broadcast_object_list(box, source, self._control)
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
        if isinstance(value, Tensor):
            self.exchange(f"reduce() of {value.dtype} {list(value.shape)}", None)
            result = value.detach().clone(memory_format=torch.contiguous_format)
            if self.size > 1:
                reduction = getattr(dist.ReduceOp, combine[op].__name__.upper())
                dist.all_reduce(result, reduction, self.group_for(result))
        else:
            result = combine[op](self.exchange("reduce()", value))
        return cast(T, result / self.size if op == "mean" else result)

    def group_for(self, tensor: Tensor) -> Any:
        """The process group that can carry this tensor, for calls to `torch.distributed`."""
        if self._sharing:
            self.require_own(tensor.device)
        return self._control if tensor.is_cpu else None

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

    def _exchange(self, message: bytes) -> list[Any]:
        slots = self._gather_bytes(len(message).to_bytes(_LENGTH_BYTES) + message, _SLOT_BYTES)
        longest = max(int.from_bytes(slot[:_LENGTH_BYTES]) for slot in slots)
        messages = [slot[_LENGTH_BYTES:] for slot in slots]
        if longest > _SLOT_BYTES - _LENGTH_BYTES:
            messages = self._gather_bytes(message, longest)
        purposes, values = zip(*map(pickle.loads, messages), strict=True)
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise ConfigError(
                    f"The ranks are out of step: rank 0 is in {purposes[0]}, and rank {rank} is in "
                    f"{other}. Make that call on every rank, not under `if rank == 0`."
                )
        return list(values)

    def _gather_bytes(self, data: bytes, width: int) -> list[bytes]:
        mine = bytearray(data[:width].ljust(width))
        rows = torch.empty(self.size, width, dtype=torch.uint8, device="cpu")
        if width == _SLOT_BYTES:
            # One hop, where gloo's all-gather goes round a ring of all the ranks.
            copies = torch.frombuffer(mine * self.size, dtype=torch.uint8).view_as(rows)
            dist.all_to_all_single(rows, copies, group=self._control)
        else:
            dist.all_gather(list(rows), torch.frombuffer(mine, dtype=torch.uint8), self._control)
        return [row.tobytes() for row in rows.numpy()]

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


def world() -> World:
    """This process's place in the job. The first call joins the other ranks, if there are any."""
    if dist.is_available() and dist.is_initialized() and _world().size != dist.get_world_size():
        # The user started a process group of their own after the first call.
        _world.cache_clear()
    return _world()


_world = cache(World)
