"""Each backend's bytes on a rank, and its step time beside the same backend driven by others.

Run it with `torchrun --nproc-per-node 2 -m benchmarks.sharding`, and name backends after it
to run only those.
"""

import argparse
import statistics
from functools import partial
from operator import truediv

import torch
from torch import nn

import evtrain
from benchmarks.timing import interleaved
from evtrain.cli.demo import GPT, next_byte_loss
from evtrain.torch_internals import local
from evtrain_plugins import ClipNorm, DeepSpeed
from evtrain_plugins.deepspeed import library

STEPS = 4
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


def zero_config(backend):
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": int(backend[-1]), **ZERO},
    }


def deepspeed_by_hand(backend):
    with library.loaded(evtrain.world().device) as deepspeed:
        model = build()
        engine = deepspeed.initialize(
            model=model, optimizer=adamw(model.parameters()), config=zero_config(backend)
        )[0]
        linear = torch.nn.functional.linear

    def step(batch):
        with library.linear_as(linear):
            engine.backward(next_byte_loss(engine, batch))
            engine.step()

    return step


def through_accelerate(backend):
    """DeepSpeed only: on CPUs, Accelerate ignores its FSDP plugin and replicates the model."""
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # or it keeps the last stage's plugin
    with library.loaded(evtrain.world().device):
        plugin = DeepSpeedPlugin(zero_config(backend), zero3_init_flag=False)
        accelerator, model = Accelerator(deepspeed_plugin=plugin), build()
        engine, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        linear = torch.nn.functional.linear
    assert engine.zero_optimization_stage() == int(backend[-1])

    def step(batch):
        with library.linear_as(linear):
            accelerator.backward(next_byte_loss(engine, batch))
            optimizer.step()
            optimizer.zero_grad()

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


def measure(backend, rivals, rounds):
    model, device = build(), evtrain.world().device
    pack = (
        DeepSpeed(int(backend[-1]), {"zero_optimization": ZERO}) if "zero" in backend else backend
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    trainer = evtrain.Trainer(
        model, next_byte_loss, optimizer, packs=[pack, ClipNorm(1.0)], without=["progress"]
    )
    batches = [[torch.randint(256, (8, 65), device=device)] for _ in range(STEPS)]
    sizes, data = measure_memory(trainer, batches), evtrain.per_rank(batches)
    contenders = {"evtrain": lambda: trainer.fit(data)}
    for rival in rivals:
        contenders[rival.__name__] = partial(lambda step: [*map(step, batches)], rival(backend))
    ours, *theirs = interleaved(contenders, rounds).values()
    row = f"{backend:<8}" + "".join(f"{size:>12.1f}" for size in sizes)
    row += f"{statistics.median(ours) / STEPS * 1e3:>10.1f}"
    for times in theirs:
        low, middle, high = statistics.quantiles(map(truediv, ours, times), n=4)
        row += f"{middle:>9.3f} ({low:.3f}-{high:.3f})"
    return row


if __name__ == "__main__":
    zero = [deepspeed_by_hand, through_accelerate]
    backends = {
        **dict.fromkeys(["ddp", "fsdp"], (torch_by_hand,)),
        **dict.fromkeys(["zero0", "zero1", "zero2", "zero3"], zero),
        **dict.fromkeys(["oss", "sddp"], (fairscale_by_hand,)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", help=f"any of {', '.join(backends)}")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if not set(arguments.backends) <= backends.keys() or arguments.rounds < 2:
        parser.error(f"choose backends from {', '.join(backends)}, and at least 2 rounds")
    say = print if evtrain.world().rank == 0 else lambda *_: None
    sizes = "MB:       parameters   gradients   optimizer"
    say(f"{sizes}   ms/step    over by hand           over Accelerate")
    for backend in arguments.backends or backends:
        say(measure(backend, backends[backend], arguments.rounds))
