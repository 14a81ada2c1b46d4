"""What to tell someone whose run has run out of memory."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress

import torch
from filelock import FileLock

from seqpar._runtime.world import local_ranks
from seqpar.memory.room import capacity
from seqpar.train.config import Config

_LAUNCHERS = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT"
# The seconds to look for advice. A job's other ranks hold their devices meanwhile, and then get 10 s more to end.
_PATIENCE_ALONE, _PATIENCE_WITH_PEERS = 300, 15
_IN_GENERAL = "Try memory.save=auto or true, parallel.engine=fsdp, more ranks per sequence or a shorter data.seq_len."


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def advice(config: Config, device: torch.device, ranks: int, image_share: float = 0) -> str:
    """Plan this run in a process of its own. Of the ranks that ask, one works and the others read its answer."""
    deadline = time.monotonic() + (patience := _PATIENCE_ALONE if ranks == 1 else _PATIENCE_WITH_PEERS)
    answer, run = config.folder / "advice.txt", config.folder / "advice.yaml"
    local, settings = local_ranks(), f"# {ranks} ranks\n{config.model_dump_json()}"
    memory, host = capacity(device, local), capacity(torch.device("cpu"), local)
    command = ["plan", str(run), f"--devices={ranks}", f"--memory={memory}", f"--host-memory={host}"]
    command += [f"--per-node={local}", *["--cpu"] * (device.type == "cpu")]
    command += [f"--image-share={min(image_share, 0.99):.2f}"] * (image_share > 0)
    with suppress(OSError, subprocess.SubprocessError, ValueError), FileLock(config.folder / "advice.lock", patience):
        if not (run.exists() and answer.exists() and run.read_text(encoding="utf-8") == settings):
            answer.unlink(missing_ok=True)
            run.write_text(settings, encoding="utf-8")
            answer.write_text(_plan(config, command, memory, deadline), encoding="utf-8")
        return answer.read_text(encoding="utf-8")
    return f"{_IN_GENERAL} This compares them:\n  {shlex.join(['seqpar', *command])}" if run.exists() else _IN_GENERAL


def _plan(config: Config, arguments: list[str], memory: int, deadline: float) -> str:
    command = [sys.executable, "-m", "seqpar", *arguments, "--json", "--top=2"]
    alone = {name: value for name, value in os.environ.items() if name not in _LAUNCHERS} | {"CUDA_VISIBLE_DEVICES": ""}
    for extra in ([], ["--longest"]):
        left = max(deadline - time.monotonic(), 0)
        result = subprocess.run(command + extra, capture_output=True, text=True, env=alone, timeout=left)
        options = json.loads(result.stdout)["options"] if result.returncode == 0 else []
        if options:
            lines = [
                f"\n  {' '.join(o['overrides'])}  ({o['bytes']['total'] / 1e9:,.2f} GB)"
                for o in options
                if o["overrides"]
            ]
            lead = f"Nothing fits {config.data.seq_len:,} tokens. " * bool(extra)
            if len(lines) < len(options):
                lead = "These settings should fit, so look for other programs on the device. "
            others = f"With {memory / 1e9:,.2f} GB for each rank, these overrides are predicted to fit:"
            return lead + (others + "".join(lines) if lines else _IN_GENERAL)
    return _IN_GENERAL
