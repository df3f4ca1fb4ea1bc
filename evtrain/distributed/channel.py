"""Small messages among all ranks, each of which talks to about log2(N) others."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from evtrain.distributed.rendezvous import new_cpu_group

T = TypeVar("T")
_LENGTH_BYTES = 8
# Most messages fit in this, and so need no second part.
_SLOT_BYTES = 512


class Channel:
    """gloo's own collectives go round a ring of all the ranks, or connect each to all others."""

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size = rank, size
        self.group = new_cpu_group(timeout)
        # If set, waits end after this long, and not after the group's timeout.
        self.patience: timedelta | None = None
        self.messages = self.bytes = 0  # sent by this rank

    def fold(self, value: T, merge: Callable[[T, T], T], *, everywhere: bool = True) -> T:
        """All ranks' values, merged in the ranks' order. All get the very same result.

        Unless it is wanted `everywhere`, only rank 0 gets it.
        """
        rank, extra = self._rank, self._size - (width := 1 << self._size.bit_length() - 1)
        # The first ranks pair up, so that a power of two of them go on.
        if rank < 2 * extra and rank % 2:
            self._swap(rank - 1, value, receive=False)
            return self._swap(rank - 1, None, send=False) if everywhere else value
        if rank < 2 * extra:
            value = merge(value, self._swap(rank + 1, None, send=False))
        own, bit = rank // 2 if rank < 2 * extra else rank - extra, 1
        while bit < width:
            other, is_lower = own ^ bit, not own & bit
            partner = 2 * other if other < extra else other + extra
            theirs = self._swap(partner, value, everywhere or not is_lower, everywhere or is_lower)
            if not (everywhere or is_lower):
                return value
            value = merge(value, theirs) if is_lower else merge(theirs, value)
            bit *= 2
        if rank < 2 * extra and everywhere:
            self._swap(rank + 1, value, receive=False)
        return value

    def gather(self, value: T) -> list[T] | None:
        """On rank 0, every rank's value."""
        values = self.fold([value], list.__add__, everywhere=False)
        return None if self._rank else values

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.fold([value] if self._rank == source else [], list.__add__)[0]

    def _swap(self, partner: int, value: Any, send: bool = True, receive: bool = True) -> Any:
        message = pickle.dumps(value) if send else b""
        framed = len(message).to_bytes(_LENGTH_BYTES) + message if send else b""
        head = framed[:_SLOT_BYTES].ljust(_SLOT_BYTES * send)
        theirs = self._transfer(partner, head, _SLOT_BYTES * receive)
        left = max(_LENGTH_BYTES + int.from_bytes(theirs[:_LENGTH_BYTES]) - _SLOT_BYTES, 0)
        if left or len(framed) > _SLOT_BYTES:
            theirs = theirs + self._transfer(partner, framed[_SLOT_BYTES:], left)
        return pickle.loads(theirs[_LENGTH_BYTES:]) if receive else None

    def _transfer(self, partner: int, data: bytes, expected: int) -> bytearray:
        received, works = bytearray(expected), []
        if expected:
            works.append(
                self.group.recv([torch.frombuffer(received, dtype=torch.uint8)], partner, 0)
            )
        if data:
            sent = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            works.append(self.group.send([sent], partner, 0))
            self.messages, self.bytes = self.messages + 1, self.bytes + len(data)
        for work in works:
            work.wait() if self.patience is None else work.wait(self.patience)
        return received
