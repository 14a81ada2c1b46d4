"""Sampling a video with a pipeline of diffusers, whose transformer is split. All ranks get the same frames.

torchrun --nproc-per-node 2 examples/video_sampling.py

The parts are tiny and random. For a real model, use `WanPipeline.from_pretrained`, and pass a prompt as text.
"""

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

import seqpar


def main() -> None:
    mesh = seqpar.init()
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "attention_head_dim": 12, "ffn_dim": 64, "text_dim": 16, "freq_dim": 16}
    pipe = WanPipeline(
        tokenizer=None,
        text_encoder=None,
        transformer=WanTransformer3DModel(num_layers=2, **sizes),
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=FlowMatchEulerDiscreteScheduler(),
    ).to(mesh.device)
    pipe.transformer = seqpar.parallelize(pipe.transformer)
    pipe.set_progress_bar_config(disable=True)

    video = pipe(
        prompt_embeds=torch.randn(1, 7, 16).to(mesh.device),
        negative_prompt_embeds=torch.zeros(1, 7, 16, device=mesh.device),
        height=48,
        width=80,
        num_frames=9,
        num_inference_steps=4,
        generator=torch.Generator().manual_seed(0),  # one seed on all ranks
        output_type="pt",
    ).frames[0]
    if dist.get_rank() == 0:
        for number, frame in enumerate(video):
            print(f"frame {number}: contrast {frame.std():.5f}")


if __name__ == "__main__":
    main()
