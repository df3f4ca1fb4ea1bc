"""Many ranks as threads of one process, whose channels pass the real messages through queues."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from evtrain.distributed.channel import Channel


class Wires:
    """What a channel uses of a process group."""

    def __init__(self, rank, queues):
        self.rank, self.queues, self.peers = rank, queues, set()

    def send(self, tensors, partner, tag):
        self.peers.add(partner)
        self.queues[self.rank][partner].put(tensors[0].clone())
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensors, partner, tag):
        self.peers.add(partner)
        inbox = self.queues[partner][self.rank]
        return SimpleNamespace(wait=lambda: tensors[0].copy_(inbox.get(timeout=120)))


def on_simulated_ranks(size, work):
    """`work(channel, rank)` for each rank."""
    queues = [defaultdict(queue.SimpleQueue) for _ in range(size)]
    with mock.patch("evtrain.distributed.channel.new_cpu_group"):
        channels = [Channel(rank, size, None) for rank in range(size)]
    for rank, channel in enumerate(channels):
        channel.group = Wires(rank, queues)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, channels, range(size)))
