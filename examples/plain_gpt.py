"""A plain GPT, made sequence-parallel by one line.

torchrun --standalone --nproc-per-node 2 examples/plain_gpt.py [--compile]
seqpar check examples/plain_gpt.py:build --auto ids=1
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import seqpar

VOCAB, WIDTH, HEADS, LONGEST = 256, 48, 3, 512


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        logits = self.head(self.blocks(x))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def build() -> tuple[Gpt, Tensor]:
    torch.manual_seed(0)
    return Gpt(), torch.randint(VOCAB, (2, 301))


def main() -> None:
    mesh = seqpar.init()
    model, ids = (x.to(mesh.device) for x in build())
    # A model this small would spend all its time compiling, so that is left to a flag.
    backend = "inductor" if "--compile" in sys.argv else None

    seqpar.auto_parallelize(model, seq_dims={"ids": 1}, backend=backend)

    run = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(run.parameters(), lr=1e-2)
    for step in range(5):
        loss = run(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.sp_rank == 0:
            print(f"step {step}: loss {loss.item():.5f}")
    if mesh.sp_rank == 0:
        print(seqpar.explain_rewrite(model))


if __name__ == "__main__":
    main()
