"""A short cut between ranks that share a machine: Unix sockets, and shared memory.

A gloo collective passes through several threads, and costs from 0.3 ms however small it is.
"""

import contextlib
import mmap
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Each rank talks to every other, which stops paying with many.
MOST_RANKS = 16
_WINDOW_BYTES = 8 * 2**20


class Neighbours:
    """A connection to each other rank. Make it with `connect`."""

    def __init__(self, rank: int, peers: list[socket.socket]) -> None:
        self._rank, self._peers = rank, peers
        own = os.memfd_create("evtrain")
        os.ftruncate(own, _WINDOW_BYTES)
        for peer in peers:
            peer.settimeout(dist.constants.default_pg_timeout.total_seconds())
            socket.send_fds(peer, [b"."], [own])
        descriptors = [socket.recv_fds(peer, 1, 1)[1][0] for peer in peers]
        descriptors.insert(rank, own)
        self._windows = [
            torch.frombuffer(mmap.mmap(fd, _WINDOW_BYTES), dtype=torch.uint8) for fd in descriptors
        ]
        for descriptor in descriptors:
            os.close(descriptor)

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message. They must be equally long, and short enough never to block."""
        try:
            for peer in self._peers:
                peer.sendall(message)
            messages = [_receive(peer, len(message)) for peer in self._peers]
        except OSError as error:
            raise RuntimeError(f"Another rank is gone, or timed out: {error}") from error
        messages.insert(self._rank, message)
        return messages

    def sum_(self, flat: Tensor, meet: Callable[[], object]) -> None:
        """Sum a flat CPU tensor over the ranks, in place and in the same order on each."""
        for chunk in flat.split(_WINDOW_BYTES // flat.element_size()):
            first, second, *rest = views = [w.view(flat.dtype)[: len(chunk)] for w in self._windows]
            views[self._rank].copy_(chunk)
            meet()
            torch.add(first, second, out=chunk)
            for view in rest:
                chunk += view
            meet()


def connect(rank: int, size: int, exchange: Callable[[Any], list[Any]]) -> Neighbours | None:
    """None on all ranks, unless each can reach every other."""
    if size > MOST_RANKS:
        return None
    peers: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as stack:
        path = None
        with contextlib.suppress(OSError, AttributeError):
            os.close(os.memfd_create("evtrain"))  # only Linux has it
            # The folder is this user's alone.
            address = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rank")
            listener = stack.enter_context(
                socket.create_server(address, family=socket.AF_UNIX, backlog=size)
            )
            path = address
        paths = exchange(path)
        with contextlib.suppress(OSError):
            for lower in range(rank if all(paths) else 0):
                (peer := socket.socket(socket.AF_UNIX)).connect(paths[lower])
                peer.sendall(bytes([rank]))
                peers[lower] = peer
        if not all(exchange(all(paths) and len(peers) == rank)):
            return None
        for _ in range(rank + 1, size):
            peer, _ = listener.accept()
            peers[peer.recv(1)[0]] = peer
    return Neighbours(rank, [peers[other] for other in sorted(peers)])


def _receive(peer: socket.socket, length: int) -> bytes:
    message = b""
    while len(message) < length:
        if not (part := peer.recv(length - len(message))):
            raise ConnectionError("connection closed by peer")
        message += part
    return message
