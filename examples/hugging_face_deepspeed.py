"""Your own loop with DeepSpeed ZeRO-3. DeepSpeed is not told about the split: its plain average is the right one.

deepspeed --num_gpus 2 --no_local_rank examples/hugging_face_deepspeed.py [MODEL]
"""

import inspect
import os
import sys
import textwrap

import deepspeed
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import seqpar


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed needs it even with no launcher
    mesh = seqpar.init(sp=min(2, int(os.environ.get("WORLD_SIZE", 1))))
    model = seqpar.parallelize(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train())
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        config={"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}},
    )

    tokens = AutoTokenizer.from_pretrained(name)(inspect.getsource(textwrap), return_tensors="pt").input_ids[0]
    rows = tokens[: 3 * mesh.dp_size * 255].view(-1, 255)
    # Not DeepSpeed's own loader, which would give every rank other rows.
    for step, ids in enumerate(DataLoader(rows, sampler=seqpar.GroupSampler(rows))):
        ids = ids.to(mesh.device)
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        if engine.global_rank == 0:
            print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
