"""Time a training step under auto_parallelize against the same model split by hand, both compiled by Inductor.

torchrun --standalone --nproc-per-node 2 dev/compare_auto.py [--models learned rope llama] [--seq-len 1024]

The two take turns, so that a change in the machine's speed meets both. It fails if a ratio is above --limit.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import seqpar

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.compiler.models import SEQ_DIMS, Gpt, batch_of, llama, loss_of, rotate


class ByHand(nn.Module):
    """What a user of seqpar.attention would write for `Gpt`."""

    def __init__(self, gpt: Gpt) -> None:
        super().__init__()
        self.gpt = gpt

    def forward(self, input_ids: Tensor, labels: Tensor, layout: seqpar.Layout) -> Tensor:
        gpt, positions = self.gpt, layout.positions
        x = gpt.tokens(layout.shard(input_ids, 1))
        if gpt.positions is not None:
            x = x + gpt.positions[positions]
        for block in gpt.layers:
            q, k, v = block.qkv(block.norm(x)).unflatten(-1, (-1, block.size)).transpose(1, 2).split(block.heads, 1)
            if block.rotary:
                q, k = rotate(q, positions), rotate(k, positions)
            x = x + block.out(seqpar.attention(q, k, v, layout, causal=True).transpose(1, 2).flatten(2))
            x = x + block.mlp(x)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        mine = F.cross_entropy(gpt.head(x).flatten(0, 1), layout.shard(targets, 1).flatten(), reduction="sum")
        return seqpar.collectives.all_reduce(mine) / (targets != -100).sum()


def contenders(name: str, args: argparse.Namespace, mesh: seqpar.Mesh) -> list[tuple[nn.Module, Callable[[], Tensor]]]:
    torch.manual_seed(0)
    batch = {key: x.to(mesh.device) for key, x in batch_of(args.seq_len).items()}
    if name == "llama":
        sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "head_dim": args.width // 4}
        model = llama(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.02, **sizes)
        model = model.float().train().to(mesh.device)
        by_hand = seqpar.compile_blocks(seqpar.parallelize(copy.deepcopy(model)), fullgraph=True)
        more = {}
    else:
        model = Gpt(name == "rope", args.width, heads=4, longest=args.seq_len).to(mesh.device)
        by_hand = torch.compile(ByHand(copy.deepcopy(model)), fullgraph=True)
        more = {"layout": seqpar.Layout(args.seq_len)}
    auto = seqpar.auto_parallelize(model, SEQ_DIMS)
    return [(auto, lambda: loss_of(auto, batch)), (by_hand, lambda: loss_of(by_hand, batch | more))]


def timed(model: nn.Module, loss: Callable[[], Tensor], mesh: seqpar.Mesh) -> tuple[float, float]:
    """Seconds until the slowest rank has finished forward and backward, and the loss."""
    model.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    value = loss()
    value.backward()
    dist.all_reduce(done := torch.zeros(1, device=mesh.device))
    done.item()
    return time.perf_counter() - start, value.item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=["learned", "rope", "llama"], default=["learned", "rope", "llama"]
    )
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--limit", type=float, default=1.05)
    args, mesh, worst = parser.parse_args(), seqpar.init(), 0.0
    for name in args.models:
        pair = contenders(name, args, mesh)
        for _ in range(3):
            torch.testing.assert_close(*(timed(*each, mesh)[1] for each in pair), rtol=1e-4, atol=0)
        seconds: list[list[float]] = [[], []]
        for turn in range(args.rounds):
            for index in (turn % 2, 1 - turn % 2):
                seconds[index].append(timed(*pair[index], mesh)[0])
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(*seconds, strict=True)], n=4)
        auto, by_hand = (1000 * statistics.median(each) for each in seconds)
        worst = max(worst, ratio)
        if mesh.sp_rank == 0:
            print(
                f"{name}: auto {auto:.1f} ms, by hand {by_hand:.1f} ms, ratio {ratio:.3f} (quartiles {low:.3f} to "
                f"{high:.3f}), {len(seqpar.explain_rewrite(pair[0][0]).gathers)} gathers",
                flush=True,
            )
    dist.barrier()
    return int(mesh.sp_rank == 0 and worst > args.limit)


if __name__ == "__main__":
    sys.exit(main())
