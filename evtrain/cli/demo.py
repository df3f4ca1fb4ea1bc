"""`evtrain demo`: a small byte-level GPT, trained on text."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from evtrain.distributed.world import world
from evtrain.errors import ConfigError, printable, require_count
from evtrain.trainer.trainer import Trainer

CONTEXT = 64
# The window is two micro-batches, so one process and two give the same curve.
MICRO_BATCH, WINDOW = 12, 2
LEAST_BYTES = 20 * (CONTEXT + 1)
MOST_BYTES = 256 * 2**20


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class GPT(nn.Module):
    """Predicts each next byte."""

    # For the pack "tensor-parallel". The fused qkv is gathered, since a rank's rows of it are not
    # the queries, keys and values of its own heads.
    tp_plan: ClassVar = {
        "blocks.*.qkv": "colwise_gather_output",
        "blocks.*.merge": "rowwise_split_input",
        "blocks.*.mlp.1": "colwise",
        "blocks.*.mlp.3": "rowwise",
    }
    # For the pack "float8", which would find these too small to gain.
    float8_layers = ("blocks",)

    def __init__(self, width: int = 128, layers: int = 3, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        embedded = self.tokens(tokens) + self.positions(positions)
        logits: Tensor = self.head(self.norm(self.blocks(embedded)))
        return logits


def next_byte_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    tokens = batch[0].long()
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def read_text(path: Path | None) -> bytes:
    """The file's bytes, or Python's own reference manual."""
    if path is None:
        return "\n".join(dict.fromkeys(topics.values())).encode()
    with path.open("rb") as file:
        text = file.read(MOST_BYTES + 1)
    if not LEAST_BYTES <= len(text) <= MOST_BYTES:
        size = "too short" if len(text) < LEAST_BYTES else "too long"
        raise ConfigError(f"{path} is {size}. Give {LEAST_BYTES} bytes to {MOST_BYTES >> 20} MiB.")
    try:
        return text.decode("utf-8-sig").replace("\r\n", "\n").encode()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None


def loaders(text: bytes) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """Overlapping passages to train on, and the text's last tenth, or 32 KiB, to validate on."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    held_out = min(max(len(data) // 10, CONTEXT + 1), 2**15)
    train = data[:-held_out].unfold(0, CONTEXT + 1, max(1, len(data) // 2**17))
    val = data[-held_out:].unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.Generator().manual_seed(0)
    return (
        DataLoader(TensorDataset(train), MICRO_BATCH, shuffle=True, generator=order),
        DataLoader(TensorDataset(val), 64),
    )


@torch.no_grad()
def sample(weights: dict[str, Tensor], prompt: bytes, length: int = 300) -> str:
    model = GPT()
    model.load_state_dict(weights)
    generator = torch.Generator().manual_seed(0)
    tokens = list(prompt)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.7).softmax(-1), 1, generator=generator)))
    return "\n".join(map(printable, bytes(tokens).decode(errors="replace").split("\n")))


def run(options: argparse.Namespace) -> None:
    steps = options.steps
    require_count("--steps", steps)
    text = read_text(options.text)
    train, val = loaders(text)
    torch.manual_seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    trainer = Trainer(
        model,
        next_byte_loss,
        optimizer,
        scheduler=scheduler,
        packs=list(dict.fromkeys(["clip", *options.pack])),
    )
    trainer.accumulate = max(1, WINDOW // trainer.mesh.data_size)
    if world().rank == 0:
        print(trainer.explain(), end="\n\n", flush=True)
    trainer.fit(train, val, steps=steps, val_every=max(1, steps // 5))
    weights = trainer.full_state_dict()
    if world().rank == 0:
        print(f"\nSample:\n{sample(weights, text[:16])}")


def add_command(commands: Any) -> None:
    summary = "Train a small byte-level GPT, and print a sample. It also runs under torchrun."
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--steps", type=int, default=1000, help="steps to train (default: 1000)")
    parser.add_argument(
        "--pack",
        action="append",
        default=[],
        metavar="NAME",
        help="add a pack by name, such as bf16-mixed, ema or compile; may be repeated",
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's reference manual)"
    )
    parser.set_defaults(run=run)
