"""Each rank's bytes under tensor parallelism, and the step beside the same mesh built by hand.

Run it with `torchrun --nproc-per-node 2 -m benchmarks.tensor_parallel`. With four ranks it
compares 2 x 2 beside DDP and beside FSDP.
"""

import argparse
import statistics
from functools import partial
from operator import truediv

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import evtrain
from benchmarks.sharding import measure_memory
from benchmarks.timing import interleaved
from evtrain.torch_internals import local
from evtrain_plugins import ClipNorm, TensorParallel

SIZE, STEPS, VOCABULARY = 2, 2, 2048
STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "embedding_rowwise": partial(RowwiseParallel, input_layouts=Replicate()),
}


def build(width):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=8,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(evtrain.world().device)


def loss(model, batch):
    return model(batch[0], labels=batch[0]).loss


def by_hand(backend, width):
    """torch's clipping and fused AdamW take one mesh at a time, so there are two groups."""
    model, world = build(width), evtrain.world()
    shape = (world.size // SIZE, SIZE)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("data", "tensor"))
    plan = {pattern: STYLES[name]() for pattern, name in model.tp_plan.items()}
    parallelize_module(model, mesh["tensor"], plan)
    for unit in [*model.model.layers, model] if backend == "fsdp" else ():
        fully_shard(unit, mesh=mesh["data"])
    groups = [[p for p in model.parameters() if p.ndim == rank] for rank in (1, 2)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], 1e-3, fused=True)

    def step(batch):
        optimizer.zero_grad()
        loss(model, batch).backward()
        for parameter in groups[1]:  # the embedding's comes whole
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        if backend == "ddp" and shape[0] > 1:  # torch's DDP takes no DTensors
            pieces = [local(parameter.grad).div_(shape[0]) for parameter in model.parameters()]
            group = mesh.get_group("data")
            for work in [dist.all_reduce(each, group=group, async_op=True) for each in pieces]:
                work.wait()
        norms = [torch.nn.utils.get_total_norm([p.grad for p in group]) for group in groups]
        total = torch.stack([n if local(n) is n else n.full_tensor() for n in norms]).norm()
        for group in groups:
            torch.nn.utils.clip_grads_with_norm_(group, 1.0, total)
        optimizer.step()

    return step


def measure(backend, width, rounds):
    model = build(width)
    whole = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    packs = [TensorParallel(SIZE), backend, ClipNorm(1.0)]
    trainer = evtrain.Trainer(model, loss, optimizer, packs=packs, without=["progress"])
    torch.manual_seed(trainer.mesh.data_rank)
    batches = [[torch.randint(VOCABULARY, (4, 128)).to(trainer.device)] for _ in range(STEPS)]
    sizes, data = measure_memory(trainer, batches), evtrain.per_rank(batches)
    step, device = by_hand(backend, width), torch.get_device_module(trainer.device)
    contenders = {
        "evtrain": lambda: (trainer.fit(data), device.synchronize()),
        "by hand": lambda: ([*map(step, batches)], device.synchronize()),
    }
    ours, theirs = interleaved(contenders, rounds).values()
    low, middle, high = statistics.quantiles(map(truediv, ours, theirs), n=4)
    # AdamW has two moments for each weight.
    shares = [size / (whole * copies) for size, copies in zip(sizes, (1, 1, 2), strict=True)]
    row = f"{trainer.mesh.data_size} x {SIZE} {backend:<12}" + "".join(
        f"{s:>12.3f}" for s in shares
    )
    row += f"{statistics.median(ours) / STEPS * 1e3:>10.1f}"
    return row + f"{middle:>9.3f} ({low:.3f}-{high:.3f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--width", type=int, default=384, help="the model's hidden size")
    arguments = parser.parse_args()
    say = print if evtrain.world().rank == 0 else lambda *_: None
    say("Of one process's:   parameters   gradients   optimizer   ms/step    over by hand")
    for backend in ["ddp", "fsdp"] if evtrain.world().size > SIZE else ["ddp"]:
        say(measure(backend, arguments.width, max(arguments.rounds, 2)))
