"""A diffusion transformer's joint attention: image tokens are split over the ranks, and the prompt is whole on each.

torchrun --standalone --nproc-per-node 2 examples/joint_attention.py
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import seqpar

WIDTH, HEADS = 48, 3


class JointBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image_qkv, self.text_qkv = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.image_out, self.text_out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(
        self, image: Tensor, text: Tensor, layout: seqpar.Layout, prompt: seqpar.Layout
    ) -> tuple[Tensor, Tensor]:
        """image: [B, S_local, WIDTH], text: [B, T, WIDTH]."""
        split, merge = "b s (three n h) -> three b n s h", "b n s h -> b s (n h)"
        joint = seqpar.Joint(*rearrange(self.text_qkv(text), split, three=3, n=HEADS), prompt)
        q, k, v = rearrange(self.image_qkv(image), split, three=3, n=HEADS)
        from_image, from_text = seqpar.attention(q, k, v, layout, joint=joint)
        return image + self.image_out(rearrange(from_image, merge)), text + self.text_out(rearrange(from_text, merge))


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([JointBlock(), JointBlock()])
        self.blocks[-1].text_out.requires_grad_(False)  # nothing reads the last block's text

    def forward(self, image: Tensor, text: Tensor, layout: seqpar.Layout, prompt: seqpar.Layout) -> Tensor:
        for block in self.blocks:
            image, text = block(image, text, layout, prompt)
        return image


def main() -> None:
    mesh = seqpar.init()
    torch.manual_seed(0)
    model = DistributedDataParallel(Denoiser().to(mesh.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    image, noise = torch.randn(2, 2, 15 * 15, WIDTH).to(mesh.device)
    text = torch.randn(2, 8, WIDTH).to(mesh.device)
    layout = seqpar.Layout(15 * 15)
    prompt = seqpar.Layout(8, padding_mask=torch.arange(8) < torch.tensor([[2], [8]]))
    for step in range(5):
        error = model(layout.shard(image + noise, 1), text, layout, prompt) - layout.shard(noise, 1)
        loss = seqpar.collectives.all_reduce(error.square().sum()) / noise.numel()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.sp_rank == 0:
            print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
