"""LoRA fine-tuning of a video transformer by flow matching. A tiny Wan learns clips of a moving stripe.

torchrun --nproc-per-node 2 examples/video_lora.py

Load a real model with `from_pretrained`, and take the latents from its VAE and the prompt from its text encoder.
"""

import torch
import torch.distributed as dist
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch.nn.parallel import DistributedDataParallel

import seqpar

STEPS, FRAMES, HEIGHT, WIDTH = 30, 5, 10, 14


def clips(count: int) -> torch.Tensor:
    """Latents [count, channels, frames, height, width]."""
    place = torch.arange(WIDTH) - torch.arange(FRAMES)[:, None, None] + torch.randint(WIDTH, (count, 1, 1, 1, 1))
    return 2 * (place % WIDTH < 4).float().expand(-1, 4, -1, HEIGHT, -1)


def main() -> None:
    mesh = seqpar.init()
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "ffn_dim": 64, "text_dim": 16, "freq_dim": 16}
    model = WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, **sizes).requires_grad_(False)
    model.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"]))
    model.enable_gradient_checkpointing()
    model = DistributedDataParallel(seqpar.parallelize(model.to(mesh.device)))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    prompt = torch.randn(2, 7, 16).to(mesh.device)

    # The ranks of a group draw the same clips, noise and times. Other groups draw others.
    torch.manual_seed(1 + mesh.dp_rank)
    for step in range(STEPS):
        clean = clips(2).to(mesh.device)
        noise, time = torch.randn_like(clean), torch.rand(2, device=mesh.device)
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1, 1))
        velocity = model(noisy, 1000 * time, prompt).sample
        loss = (velocity - (noise - clean)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 5 == 4:
            print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
