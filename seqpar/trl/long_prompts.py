"""Generating from long prompts. The ranks of a group put their rows together, and split the prompts instead."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from seqpar._runtime.agreement import Summary, agree, share
from seqpar.mesh import resolve
from seqpar.models.arguments import tensors_in

# From so many tokens on, prefilling each prompt once outweighs an exchange for each layer and new token.
LONG_PROMPT = 2048
_ROWS = "input_ids", "attention_mask"


def generate_together(
    parallel: Any, counts: list[int], generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Stand in for the model's `generate`. Each rank calls it for its own rows: `counts` of them, or one filler."""
    mesh, is_text = resolve(parallel.mesh.value), {name for name, x in kwargs.items() if tensors_in(x)} == set(_ROWS)
    own = kwargs["input_ids"].shape[1] if is_text and not args and hasattr(parallel, "generating_split") else 0
    lengths = [length for (length,) in agree(mesh.sp_group, "the prompts' lengths", lambda: Summary({}, [own]))]
    if not all(lengths) or max(lengths) < LONG_PROMPT:
        return generate(*args, **kwargs)
    more, pad = max(lengths) - own, getattr(kwargs.get("generation_config"), "pad_token_id", None) or 0
    mine = [F.pad(kwargs[name], (more, 0), value=fill).cpu() for name, fill in zip(_ROWS, (pad, 0), strict=True)]
    everyones = [rows for rows, count in zip(share(mesh.sp_group, mine), counts, strict=True) if count]
    joined = {name: torch.cat(x).to(mesh.device) for name, x in zip(_ROWS, zip(*everyones, strict=True), strict=True)}
    with parallel.generating_split():
        tokens = generate(**kwargs | joined)
    first = sum(counts[: mesh.sp_rank]) if counts[mesh.sp_rank] else 0
    return tokens[first : first + len(mine[0]), more:]
