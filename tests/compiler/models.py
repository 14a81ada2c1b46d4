"""Models that know nothing of seqpar."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB = 50


def rotate(x, positions=None):
    half = x.shape[-1] // 2
    positions = torch.arange(x.shape[2], device=x.device) if positions is None else positions
    angles = torch.outer(positions.to(x), 100 ** -(torch.arange(half).to(x) / half))
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, width, heads, kv_heads, rotary):
        super().__init__()
        self.heads, self.size, self.rotary = [heads, kv_heads, kv_heads], width // heads, rotary
        self.norm = nn.RMSNorm(width) if rotary else nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, sum(self.heads) * self.size), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, -1, self.size).transpose(1, 2).split(self.heads, 1)
        if self.rotary:
            q, k = rotate(q), rotate(k)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.rotary)
        x = x + self.out(y.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """With learned positions, or with RoPE and one key/value head."""

    def __init__(self, rotary=False, width=12, heads=3, layers=2, longest=64):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, width)
        self.positions = None if rotary else nn.Parameter(torch.randn(longest, width))
        self.layers = nn.ModuleList(Block(width, heads, 1 if rotary else heads, rotary) for _ in range(layers))
        self.head = nn.Linear(width, VOCAB, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, input_ids, labels):
        x = self.tokens(input_ids)
        if self.positions is not None:
            x = x + self.positions[: input_ids.shape[1]]
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x)[:, :-1]
        return F.cross_entropy(logits.reshape(-1, VOCAB), labels[:, 1:].reshape(-1))


class Encoder(nn.Module):
    """torch's own layers, with padding, pooled by a mean."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(VOCAB, 12), nn.Embedding(64, 12), nn.Linear(12, 2)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(12, 3, 16, 0.0, batch_first=True) for _ in range(2))

    def forward(self, input_ids, labels):
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=labels < 0)
        return F.cross_entropy(self.head(x.mean(1)), input_ids[:, 0] % 2)


def llama(**settings):
    from tests.integrations.families import build

    return build("llama", **{"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 8} | settings)


MODELS = {
    "learned positions": lambda: Gpt().double(),
    "rope": lambda: Gpt(rotary=True).double(),
    "encoder": lambda: Encoder().double(),
    "llama": llama,
}
SEQ_DIMS = {"input_ids": 1, "labels": 1}


def batch_of(length, seed=0):
    ids = torch.randint(3, VOCAB, (2, length), generator=torch.Generator().manual_seed(seed))
    labels = ids.clone()
    labels[0, -length // 3 :] = -100
    return {"input_ids": ids, "labels": labels}


def loss_of(model, batch):
    output = model(**batch)
    return getattr(output, "loss", output)
