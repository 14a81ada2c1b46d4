"""Your own loop with FSDP2: weights sharded over all ranks, and each sequence split over two of them.

torchrun --standalone --nproc-per-node 2 examples/hugging_face_fsdp.py [MODEL]
"""

import inspect
import os
import sys
import textwrap

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import seqpar


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    mesh = seqpar.init(sp=min(2, int(os.environ.get("WORLD_SIZE", 1))))
    model = seqpar.parallelize(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train())
    everyone = init_device_mesh(mesh.device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=everyone)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    tokens = AutoTokenizer.from_pretrained(name)(inspect.getsource(textwrap), return_tensors="pt").input_ids[0]
    rows = tokens[: 3 * mesh.dp_size * 255].view(-1, 255)
    for step, ids in enumerate(DataLoader(rows, sampler=seqpar.GroupSampler(rows))):
        ids = ids.to(mesh.device)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
