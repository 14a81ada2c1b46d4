"""A hand-written transformer block on packed documents.

torchrun --standalone --nproc-per-node 2 examples/transformer_block.py
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import seqpar

WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 48, 3, 1, 16


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None] * 10_000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device=x.device)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], dim=-1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        self.out = nn.Linear(HEADS * HEAD_SIZE, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, layout: seqpar.Layout) -> Tensor:
        """x: [B, S_local, WIDTH]. Only the positions and the attention call know that there are other ranks."""
        qkv = rearrange(self.qkv(self.norm(x)), "b s (n h) -> b n s h", h=HEAD_SIZE)
        q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        out = seqpar.attention(
            rotate(q, layout.positions), rotate(k, layout.positions), v, layout, causal=True, window=64
        )
        x = x + self.out(rearrange(out, "b n s h -> b s (n h)"))
        return x + self.mlp(x)


def main() -> None:
    mesh = seqpar.init()
    torch.manual_seed(0)
    block = DistributedDataParallel(Block().to(mesh.device))
    optimizer = torch.optim.AdamW(block.parameters(), lr=1e-2)
    x = torch.randn(2, 301, WIDTH).to(mesh.device)
    layout = seqpar.Layout(301, doc_lens=[[100, 201], [301]])
    for step in range(5):
        y = block(layout.shard(x, 1), layout)
        # With the same loss on all ranks, DDP's average is the one-device gradient.
        loss = seqpar.collectives.all_reduce(y.square().sum()) / x.numel()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.sp_rank == 0:
            print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
