"""Small language models for tensor parallelism, and the meshes that they are tried on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evtrain_plugins import FSDP, TensorParallel
from tests.helpers import adam, quiet

# Odd, so that neither the tensor group nor the shards divide it evenly.
VOCABULARY = 37
PLAN = {
    "tokens": "embedding_rowwise",
    "blocks.*.[qkv]": "colwise",
    "blocks.*.merge": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
    "head": "colwise_gather_output",
}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.head_dim = 4
        self.norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 22), nn.Linear(22, width)
        self.dropout = nn.Dropout(dropout)

    def heads_of(self, x):
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def forward(self, x):
        q, k, v = (self.heads_of(layer(self.norm(x))) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.merge(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.second_norm(x)))))


class GPT(nn.Module):
    """It has biases, a tied head, and a bare parameter."""

    def __init__(self, seed=0, width=16, dropout=0.0, block=Block):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(8, width) / 10)
        self.blocks = nn.ModuleList(block(width, dropout) for _ in range(2))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def from_transformers(kind, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def build(kind):
    if kind == "gpt":
        return GPT()
    return from_transformers(kind, tie_word_embeddings=kind == "qwen3")


def next_token(model, batch):
    output = model(batch[0][:, :-1])
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[0][:, 1:].flatten())


def texts(size=13, batch_size=2):
    tokens = torch.randint(VOCABULARY, (size, 7), generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(tokens), batch_size)


BACKENDS = {
    "ddp": lambda: [],
    "fsdp": lambda: [FSDP()],
    "hybrid": lambda: [FSDP(shard_size=1)],
    "offload": lambda: [FSDP(offload=True)],
}


def divided(model, backend="ddp", optimizer=adam, packs=(), loss=next_token, plan=None, **options):
    plan = plan or (PLAN if isinstance(model, GPT) else None)
    packs = [TensorParallel(2, plan), *BACKENDS[backend](), *packs]
    return quiet(model, loss, optimizer(model), packs=packs, **options)


def meshes(*quick):
    """Alone on two ranks, and beside each backend on four. All but the `quick` ones are soak."""
    cases = [(2, "ddp"), (4, "ddp"), (4, "fsdp")]
    return pytest.mark.parametrize(
        ("world_size", "backend"),
        [
            pytest.param(n, b, marks=[] if n == 2 or b in quick else [pytest.mark.soak])
            for n, b in cases
        ],
    )
