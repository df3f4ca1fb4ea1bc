"""Each backend's bytes on a rank, and its step time beside the same backend driven by hand.

Run it with `torchrun --nproc-per-node 2 -m benchmarks.sharding`.
"""

import statistics
from functools import partial

import torch
from torch import nn

import evtrain
from benchmarks.timing import interleaved
from evtrain.demo import GPT, next_byte_loss
from evtrain.layout import local
from evtrain_plugins import ClipNorm, DeepSpeed

STEPS, ROUNDS = 4, 15
# Or ZeRO-3 keeps parameters of this model's size gathered.
ZERO = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5_000_000}
adamw = partial(torch.optim.AdamW, lr=1e-3, fused=True)


def build():
    torch.manual_seed(0)
    return GPT(width=256, layers=4).to(evtrain.world().device)


def torch_by_hand(backend):
    from torch.distributed.fsdp import fully_shard

    model = build()
    if backend == "fsdp":
        for unit in [*model.blocks, model]:
            fully_shard(unit)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    return stepper(
        model,
        adamw(model.parameters()),
        partial(nn.utils.clip_grad_norm_, list(model.parameters())),
    )


def fairscale_by_hand(backend):
    from fairscale.nn import ShardedDataParallel
    from fairscale.optim import OSS

    model = build()
    optimizer = OSS(model.parameters(), torch.optim.AdamW, lr=1e-3, fused=True)
    if backend == "oss":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        model = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)
    return stepper(model, optimizer, optimizer.clip_grad_norm)


def stepper(model, optimizer, clip):
    def step(batch):
        optimizer.zero_grad()
        next_byte_loss(model, batch).backward()
        clip(1.0)
        optimizer.step()

    return step


def deepspeed_by_hand(backend):
    from evtrain_plugins.deepspeed import library

    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": int(backend[-1]), **ZERO},
    }
    with library.loaded(evtrain.world().device) as deepspeed:
        model = build()
        engine = deepspeed.initialize(
            model=model, optimizer=adamw(model.parameters()), config=config
        )[0]
        linear = torch.nn.functional.linear

    def step(batch):
        with library.linear_as(linear):
            engine.backward(next_byte_loss(engine, batch))
            engine.step()

    return step


def megabytes(tensors):
    """Of the memory behind them, which views share."""
    storages = {s.data_ptr(): s.nbytes() for s in (local(t).untyped_storage() for t in tensors)}
    return sum(storages.values()) / 1e6


def measure_memory(trainer, batches):
    sizes = {}

    def note(event):
        parameters = [getattr(p, "ds_tensor", p) for p in trainer.model.parameters()]
        states = [v for state in event.optimizer.state.values() for v in state.values()]
        sizes.update(
            parameters=megabytes(parameters),
            gradients=megabytes(trainer.layout.gradients()),
            # With DeepSpeed's master copy of the weights.
            optimizer=megabytes([*states, *trainer.layout.weights(), *parameters])
            - megabytes(parameters),
        )

    trainer.fit(evtrain.per_rank(batches))
    with trainer.on("pre_optimizer_step", note):
        trainer.fit(evtrain.per_rank(batches))
    return [trainer.world.reduce(size, "max") for size in sizes.values()]


def measure(backend, by_hand):
    model, device = build(), evtrain.world().device
    pack = (
        DeepSpeed(int(backend[-1]), {"zero_optimization": ZERO}) if "zero" in backend else backend
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    trainer = evtrain.Trainer(
        model, next_byte_loss, optimizer, packs=[pack, ClipNorm(1.0)], without=["progress"]
    )
    batches = [[torch.randint(256, (8, 65), device=device)] for _ in range(STEPS)]
    sizes, step = measure_memory(trainer, batches), by_hand(backend)
    data = evtrain.per_rank(batches)
    times = interleaved(
        {"hand": lambda: [*map(step, batches)], "evtrain": lambda: trainer.fit(data)}, ROUNDS
    )
    low, middle, high = statistics.quantiles(
        [b / a for a, b in zip(*times.values(), strict=True)], n=4
    )
    each = statistics.median(times["evtrain"]) / STEPS * 1e3
    memory = "".join(f"{size:>12.1f}" for size in sizes)
    return f"{backend:<8}{memory}{each:>10.1f}{middle:>9.3f}  {low:.3f}-{high:.3f}"


if __name__ == "__main__":
    backends = {
        **dict.fromkeys(["ddp", "fsdp"], torch_by_hand),
        **dict.fromkeys(["zero0", "zero1", "zero2", "zero3"], deepspeed_by_hand),
        **dict.fromkeys(["oss", "sddp"], fairscale_by_hand),
    }
    say = print if evtrain.world().rank == 0 else lambda *_: None
    say("MB:       parameters   gradients   optimizer   ms/step  vs hand  quartiles")
    for backend, by_hand in backends.items():
        say(measure(backend, by_hand))
