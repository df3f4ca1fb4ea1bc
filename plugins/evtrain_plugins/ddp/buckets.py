"""Averaging gradients in buckets, each as soon as the backward pass has filled it.

torch's DistributedDataParallel must search the graph on every step to allow for unused parameters.
Without that search it fails on the first one, and it orders its buckets anew after one step, so a
resumed run would round differently. These buckets never move, and an unused parameter is one whose
gradient has not come when the pass ends.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.torch_internals import foreach_copy_, local

# torch's default: large enough to fill the link, and small enough to start early.
BUCKET_BYTES = 25 * 2**20
# Between CPUs, up to this much is quicker to send to every rank than to pass round a ring.
ONE_HOP_BYTES = 4 * 2**20


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        parts = list(map(local, parameters))
        sizes = [part.numel() for part in parts]
        # The gradients, and then an entry for each that says whether there was one.
        self.flat = parts[0].new_zeros(sum(sizes) + len(sizes))
        *pieces, self.used = self.flat.split([*sizes, len(sizes)])
        self.views = [
            piece.as_strided(part.shape, torch.empty_like(part, device="meta").stride())
            for part, piece in zip(parts, pieces, strict=True)
        ]
        self.awaited: set[int] = set()

    def fill(self, ranks: int) -> list[Tensor]:
        """Move the gradients in. Returns the parameters that have none."""
        views, gradients, missing = [], [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if (gradient := parameter.grad) is None:
                missing.append(parameter)
                view.zero_()
            else:
                views.append(view)
                gradients.append(gradient.to_dense() if gradient.is_sparse else local(gradient))
                parameter.grad = None
        if views:
            foreach_copy_(views, gradients)
        self.flat.div_(ranks)
        return missing


class Buckets:
    """The ranks reduce the same buckets in the same order, whichever parameters each has used."""

    def __init__(
        self,
        parameters: list[Tensor],
        sparse: set[Tensor],
        group: Any,
        megabytes: float | None = None,
    ) -> None:
        self._sparse, self._group, self._ranks = sparse, group, dist.get_world_size(group)
        # Last layers first, which is how a backward pass usually meets them.
        limit = BUCKET_BYTES if megabytes is None else megabytes * 2**20
        self._buckets = list(map(_Bucket, _in_buckets(parameters[::-1], limit)))
        self._works: list[Any] = []
        self._reducing = False
        # The ids of the parameters that a pass has ever reached. Only those are waited for.
        self._reached: set[int] = set()
        self._missing: list[Tensor] = []
        self._nodes: list[Any] = []
        flat = self._buckets[0].flat if len(self._buckets) == 1 else None
        self.is_small = (
            flat is not None and flat.is_cpu and flat.nbytes * (self._ranks - 1) <= ONE_HOP_BYTES
        )

    def reduce(self, backward: Callable[[], Any] | None = None) -> tuple[list[Tensor], bool]:
        """Average all gradients, during `backward` if it is given.

        Returns the parameters that had none on this rank, and whether some came after their
        bucket had gone, as under reentrant checkpointing. Those are added, but not averaged.
        """
        self._wait()  # for what an error has left
        self._missing = []
        if backward is not None:
            self._nodes = self._nodes or list(self._watch())
            for bucket in self._buckets:
                members = set(map(id, bucket.parameters))
                bucket.awaited = members & self._reached if self._reached else members
            self._reducing = True
            try:
                backward()
            finally:
                self._reducing = False
        while len(self._works) < len(self._buckets):
            self._send()
        self._wait()
        late = self._hand_back()
        return [p for p in self._missing if id(p) not in late], bool(late)

    @torch.no_grad()
    def reduce_in_one_hop(self) -> None:
        """For a model that `is_small`: one message, which also tells what no rank has used."""
        (bucket,), rank, others = self._buckets, dist.get_rank(self._group), self._ranks - 1
        missing = set(map(id, bucket.fill(self._ranks)))
        flat, used = bucket.flat, bucket.used.fill_(1)
        for index, parameter in enumerate(bucket.parameters if missing else ()):
            used[index] = id(parameter) not in missing
        rows = [int(other != rank) for other in range(self._ranks)]
        received, sent = self._received, flat.expand(others, -1).contiguous()
        dist.all_to_all_single(received, sent, rows, rows, self._group)
        # In the ranks' order, so that all round alike.
        for index in range(1, rank):
            received[0].add_(received[index])
        for addend in (*received[: min(rank, 1)], *received[rank:]):
            flat.add_(addend)
        self._hand_back()
        for parameter, count in zip(bucket.parameters, used.tolist(), strict=True):
            if not count:
                parameter.grad = None

    def close(self) -> None:
        """The next buckets get the same nodes, whose hooks would keep these alive."""
        while self._nodes:
            self._nodes.pop()[1].remove()

    @cached_property
    def _received(self) -> Tensor:
        flat = self._buckets[0].flat
        return flat.new_empty(self._ranks - 1, len(flat))

    def _watch(self) -> Iterator[Any]:
        """Hooks on autograd's nodes, which live only while they are kept here."""
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                yield node, node.register_hook(partial(self._arrive, bucket, id(parameter)))

    def _arrive(self, bucket: _Bucket, parameter: int, *gradients: Any) -> None:
        if not self._reducing:
            return
        self._reached.add(parameter)
        bucket.awaited.discard(parameter)
        works, buckets = self._works, self._buckets
        while len(works) < len(buckets) and not buckets[len(works)].awaited:
            self._send()

    @torch.no_grad()
    def _send(self) -> None:
        bucket = self._buckets[len(self._works)]
        self._missing += bucket.fill(self._ranks)
        self._works.append(dist.all_reduce(bucket.flat, group=self._group, async_op=True))

    def _wait(self) -> None:
        works, self._works = self._works, []
        for work in works:
            work.wait()

    @torch.no_grad()
    def _hand_back(self) -> set[int]:
        late = set()
        for bucket in self._buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                if parameter.grad is not None:
                    late.add(id(parameter))
                    view.add_(local(parameter.grad))
                # Never the view itself, whose `data` a handler might assign.
                parameter.grad = (
                    view.to_sparse(1)
                    if parameter in self._sparse
                    else _like(parameter, view.detach())
                )
        return late


def _like(parameter: Any, part: Tensor) -> Tensor:
    """This rank's part of a gradient, as a DTensor if its parameter is one."""
    if local(parameter) is parameter:
        return part
    mesh, shape, stride = parameter.device_mesh, parameter.shape, parameter.stride()
    whole: Tensor = type(parameter).from_local(
        part, mesh, parameter.placements, shape=shape, stride=stride
    )
    return whole


def _in_buckets(parameters: list[Tensor], limit: float) -> Iterator[list[Tensor]]:
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        members, size = filling.pop(parameter.dtype, ([], 0))
        members.append(parameter)
        if size + local(parameter).nbytes >= limit:
            yield members
        else:
            filling[parameter.dtype] = members, size + local(parameter).nbytes
    yield from (members for members, _ in filling.values())
