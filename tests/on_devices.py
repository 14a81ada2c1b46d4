"""The parts of scripts/gpu_check.sh that need ranks. They take the launcher's devices, so they also run on CPUs."""

import copy
import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import seqpar
from seqpar.collectives import exchange
from seqpar.memory import Settings
from seqpar.partition.routes import ROUTES
from seqpar.tools.check.shrink import shrink
from tests.models.towers import build
from tests.reference import assert_near, dense_attention, leaves, random_qkv


def attention(mesh, length, dtype, route, **options):
    torch.manual_seed(0)
    q, k, v, upstream = random_qkv(2, 6 * mesh.sp_size + 3, 3, length, size=64, dtype=dtype)
    documents = [[1, length // 8, length - 1 - length // 8], [length]]
    layout, whole = seqpar.Layout(length, documents, mesh=mesh), leaves(*(x.to(mesh.device) for x in (q, k, v)))
    with mesh.device:
        expected = dense_attention(*whole, doc_lens=documents, **options)
    expected.backward(upstream.to(expected))
    local = leaves(*(layout.shard(x, 2) for x in whole), dtype=dtype)
    out = seqpar.attention(*local, layout, route=route, **options)
    out.backward(layout.shard(upstream, 2).to(out))
    for got, wanted in zip([out, *(x.grad for x in local)], [expected, *(x.grad for x in whole)], strict=True):
        assert_near(layout.gather(got.detach(), 2), wanted.cpu(), dtype)


def model_step(mesh, save_memory):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = shrink(LlamaConfig(num_key_value_heads=8))
    config.num_hidden_layers = 4
    stock, ids = LlamaForCausalLM(config).to(mesh.device), torch.randint(200, (8, 129 * mesh.sp_size)).to(mesh.device)
    model = seqpar.parallelize(copy.deepcopy(stock), save_memory, mesh=mesh)
    for each in (model, stock):
        each(ids, labels=ids).loss.backward()
    for p, q in zip(model.parameters(), stock.parameters(), strict=True):
        got = seqpar.collectives.reduce(p.grad, mesh=mesh) / mesh.sp_size
        torch.testing.assert_close(got, q.grad, rtol=0, atol=1e-3 * q.grad.abs().max().item())


def tower_step(mesh, family):
    model = build(family).to(mesh.device)
    report = seqpar.check(model, mesh=mesh)
    assert report, str(report)


def on_ranks():
    size = seqpar.init().sp_size
    assert size > 1, "Start this with a launcher."
    assert dist.get_backend() == ("nccl" if torch.cuda.is_available() else "gloo")
    rings = sorted({1, size, 2 if size % 2 == 0 else 1})
    for ring, overlap in [(1, 3), *((ring, 1) for ring in rings)]:
        mesh = seqpar.init(ring=ring, overlap=overlap)
        for route, length in product(("auto", *ROUTES), (3, 701)):
            attention(mesh, length, torch.bfloat16, route, causal=True)
            attention(mesh, length, torch.bfloat16, route, window=100)
        attention(mesh, 701, torch.float32, "auto", window=100)
        with mock.patch.object(exchange, "AS_ONE_BELOW_BYTES", 0):  # as long sequences travel
            attention(mesh, 701, torch.bfloat16, "ulysses", causal=True)
        model_step(mesh, Settings(tile_loss=256, tile_layers=256, checkpoint="halves"))
        model_step(mesh, "auto")
        for family in ("qwen2_5_vl", "gemma3") if overlap > 1 else ():
            tower_step(mesh, family)
        model_step(mesh, Settings(checkpoint="keep_attention", offload="host"))
        model_step(mesh, Settings(tile_layers=256, checkpoint="keep_output", offload="host"))
        if mesh.sp_rank == 0:
            print(
                f"{size} ranks on {mesh.device.type} over {dist.get_backend()}, ring {ring}, {overlap} chunk(s): exact"
            )


def train(folder, launcher):
    """A few steps in bfloat16 with FSDP2 on the launcher's ranks, against float32 on one CPU."""
    from tests.integrations.families import write_tiny_model

    write_tiny_model(folder / "model")
    data = {"files": "stdlib:json/*.py", "seq_len": 255}
    (folder / "run.yaml").write_text(json.dumps({"model": {"name": str(folder / "model")}, "data": data}))
    curves = []
    for name, start, options, environment in [
        ("devices", launcher, ["parallel.engine=fsdp", "train.dtype=bfloat16", "memory.save=true"], {}),
        ("cpu", [], [], {"CUDA_VISIBLE_DEVICES": ""}),
    ]:
        command = [
            *start,
            sys.executable,
            "-m",
            "seqpar",
            "train",
            folder / "run.yaml",
            "train.steps=4",
            "train.lr=3e-3",
        ]
        subprocess.run([*command, f"output={folder / name}", *options], env=os.environ | environment, check=True)
        lines = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        curves.append([line[key] for line in lines for key in ("loss", "grad_norm")])
    torch.testing.assert_close(*curves, rtol=5e-2, atol=0)


def targets(files):
    """Print the figures of `seqpar bench --rank-of` beside what is expected of an H100. A miss is no failure."""
    least = {"causal": 0.95, "ring": 0.85, "packed": 0.85, "step": 1.2}
    for case in (case for file in files for case in json.loads(Path(file).read_text())["cases"]):
        print(case["title"])
        results, goal = case["results"], least[case["name"]]
        if case["name"] == "step" and "transformers + Liger" not in results:
            print(f"  speed not judged, as Liger did not run: {case['skipped'].get('transformers + Liger')}")
        elif case["rival"]:
            name, ratio = case["rival"]
            print(f"  {ratio:.2f} times {name}, for a target of {goal}: {'met' if ratio >= goal else 'missed'}")
        if case["planned_bytes"] and (real := results.get("seqpar", {}).get("peak_bytes")):
            error = case["planned_bytes"] / real - 1
            verdict = "met" if abs(error) <= 0.05 else "missed"
            print(
                f"  the plan is {error:+.1%} from the real peak of {real / 1e9:.2f} GB, for a target of 5%: {verdict}"
            )


def versions():
    print(sys.version, f"seqpar {seqpar.__version__}, CUDA {torch.version.cuda}", sep="\n")
    wanted = "torch", "transformers", "deepspeed", "flash", "triton", "nvidia-nccl", "nvidia-cudnn", "liger"
    print(*sorted(f"{each.name} {each.version}" for each in distributions() if each.name.startswith(wanted)), sep="\n")
    for index in range(torch.cuda.device_count()):
        print(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["versions"]:
            versions()
        case ["train", folder, *launcher]:
            train(Path(folder), launcher)
        case ["targets", *files]:
            targets(files)
        case _:
            on_ranks()
