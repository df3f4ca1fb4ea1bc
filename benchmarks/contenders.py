"""Each contender takes a model, a loss and data, and gives a function that trains one epoch.

All use AdamW and clip the norm at 1. `fused` and `compiled` are what a user could turn on.
"""

import logging
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader

import evtrain
from evtrain.torch_internals import clear_cublas_workspaces
from evtrain_plugins import Capture, ClipNorm, Compile

RATE = 1e-4


def adamw(model, fused=False):
    return torch.optim.AdamW(model.parameters(), RATE, fused=fused or None)


def on(device, batch):
    return batch if device.type == "cpu" else [part.to(device, non_blocking=True) for part in batch]


def plain(model, loss, data, device, fused=False):
    optimizer = adamw(model, fused)

    def epoch():
        for batch in data:
            optimizer.zero_grad()
            loss(model, on(device, batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return epoch


def hand_tuned(model, loss, data, device):
    """The kernel on cached lists, the clip as its gradient scale, and no guard of any kind."""
    parameters = list(model.parameters())
    means, squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
    steps = [torch.zeros((), device=device) for _ in parameters]
    options = {"lr": RATE, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}

    def batches():
        if not isinstance(data, DataLoader):
            return data
        # With the loader's other draws, so that the order is the same.
        torch.empty((), dtype=torch.int64).random_(generator=data.generator)
        order = torch.tensor(list(data.sampler)).split(data.batch_size)
        return ([tensor.index_select(0, rows) for tensor in data.dataset.tensors] for rows in order)

    def epoch():
        for batch in batches():
            loss(model, on(device, batch)).backward()
            gradients = [parameter.grad for parameter in parameters]
            scale = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))).clamp_(
                min=1
            )
            torch._foreach_add_(steps, 1)
            torch._fused_adamw_(
                parameters,
                gradients,
                means,
                squares,
                [],
                steps,
                **options,
                amsgrad=False,
                maximize=False,
                grad_scale=scale,
            )
            for parameter in parameters:
                parameter.grad = None

    return epoch


def one_graph(model, loss, data, device):
    """The whole step as one CUDA graph, made as torch's manual shows. It has no guard either."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True, capturable=True)
    inputs, graph = on(device, next(iter(data))), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad()
        loss(model, inputs).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    clear_cublas_workspaces()  # one from outside the graph's pool may be freed by a peer
    with torch.cuda.graph(graph, stream=stream):
        step()
    clear_cublas_workspaces()

    def epoch(kept=optimizer):  # the graph works on the memory of its state
        for batch in data:
            for fixed, part in zip(inputs, batch, strict=True):
                fixed.copy_(part, non_blocking=True)
            graph.replay()

    return epoch


def ours(
    model, loss, data, device, compiled=False, without=(), packs=(), stream=False, captured=False
):
    if not stream:  # ready batches are wrapped only for Lightning's sake
        data = getattr(data, "batches", data)
    packs = [ClipNorm(1.0), *packs, *[Compile()][:compiled], *[Capture()][:captured]]
    trainer = evtrain.Trainer(
        model,
        loss.bare if captured else loss,
        adamw(model),
        packs=packs,
        without=without,
        device=device,
    )
    if captured:
        trainer.on("pre_step", lambda event: loss.tick())
    marked = data if trainer.world.size == 1 else evtrain.per_rank(data)
    return lambda: trainer.fit(marked)


def lightning(model, loss, data, device, fused=False, barebones=False):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    optimizer, folder = adamw(model, fused), tempfile.TemporaryDirectory()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss(self.model, batch)

        def configure_optimizers(self):
            return optimizer

        def on_before_optimizer_step(self, optimizer):
            if fused:  # it refuses its own clipping with a fused optimizer
                nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def epoch():
        size = evtrain.world().size
        lightning.Trainer(
            max_epochs=1,
            accelerator=device.type,
            devices=size,
            strategy="ddp" if size > 1 else "auto",
            gradient_clip_val=None if fused else 1.0,
            barebones=barebones,
            # Its checkpoint would be written after the last timed step anyway.
            enable_checkpointing=False,
            default_root_dir=folder.name,
        ).fit(Module(), data)

    return epoch


def accelerate(model, loss, data, device, fused=False):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu")
    model, optimizer, data = accelerator.prepare(model, adamw(model, fused), data)

    def epoch():
        for batch in data:
            optimizer.zero_grad()
            accelerator.backward(loss(model, on(device, batch)))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return epoch


def ignite(model, loss, data, device, fused=False):
    from ignite.engine import Engine

    optimizer = adamw(model, fused)

    def step(engine, batch):
        optimizer.zero_grad()
        (value := loss(model, on(device, batch))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return value.detach()

    engine = Engine(step)
    return lambda: engine.run(data)
