"""A rank's memory under bf16-mixed, beside `fully_shard` by hand with a mixed-precision policy.

Run it with `torchrun --nproc-per-node 2 -m benchmarks.mixed_memory`. It counts the bytes of live
tensors after each operation, on whichever device the ranks have.
"""

import argparse
import gc
import weakref

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evtrain
from evtrain.cli.demo import GPT, next_byte_loss
from evtrain.torch_internals import local
from evtrain_plugins import FSDP

STEPS = 2  # the second has the optimizer's state


class LiveTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.device = weakref.WeakSet(), 0, evtrain.world().device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in (local(t) for t in tree_leaves(result) if isinstance(t, torch.Tensor)):
            if tensor.device == self.device:
                self.storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, self.now())
        return result

    def now(self):
        return sum(storage.nbytes() for storage in self.storages)


def by_hand(build, batch, memory):
    world = evtrain.world()
    world.ensure_process_group()
    mesh = init_device_mesh(world.device.type, (world.size,))
    with torch.device("meta"):
        model = build()
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device=world.device)
    for parameter in model.parameters():
        local(parameter).detach().normal_(std=0.02)
    optimizer, built = torch.optim.AdamW(model.parameters(), fused=True), memory.peak
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(world.device.type, torch.bfloat16):
            loss = next_byte_loss(model, batch)
        forward = memory.now()
        loss.backward()
        optimizer.step()
    return built, forward, memory.peak


def with_evtrain(sharding, build, batch, memory):
    with FSDP().init_context():
        model = build()
    optimizer, forward = torch.optim.AdamW(model.parameters(), fused=True), []
    trainer = evtrain.Trainer(
        model, next_byte_loss, optimizer, packs=[sharding, "bf16-mixed"], without=["progress"]
    )
    trainer.layout.shards()
    built = memory.peak
    trainer.on("pre_backward", lambda event: forward.append(memory.now()))
    trainer.fit(evtrain.per_rank([batch] * STEPS))
    return built, forward[-1], memory.peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["fsdp", "fsdp-float32", "zero3"])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=16)
    arguments, world = parser.parse_args(), evtrain.world()
    say = print if world.rank == 0 else lambda *_: None
    batch = [torch.randint(256, (1, arguments.tokens + 1), device=world.device)]

    def build():
        return GPT(width=arguments.width, layers=arguments.layers)

    def measure(run, *sharding):
        gc.collect()
        with LiveTensors() as memory:
            sizes = run(*sharding, build, batch, memory)
        return [world.reduce(size / 1e6, "max") for size in sizes]

    say(f"{'MB, and over by hand':<22}{'building':>16}{'after forward':>16}{'peak':>16}")
    theirs = measure(by_hand)
    say(f"{'by hand':<22}" + "".join(f"{size:>9.1f}{'':>7}" for size in theirs))
    for backend in arguments.backends:
        sharding = FSDP(gather_float32=True) if backend == "fsdp-float32" else backend
        pairs = zip(measure(with_evtrain, sharding), theirs, strict=True)
        say(f"{backend:<22}" + "".join(f"{a:>9.1f}{a / b:>7.3f}" for a, b in pairs))


if __name__ == "__main__":
    main()
