"""Check every causal, masked and sequence-to-sequence language model of transformers, tiny, and write the table.

torchrun --standalone --nproc-per-node 2 dev/sweep_models.py [--output docs/architectures.md] [MODEL_TYPE ...]

With model types, only their rows of the table are written again.
"""

import argparse
import copy
import re
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

import seqpar
from seqpar.memory.settings import LEAN, Settings
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.model import ParallelModel
from seqpar.models.transformers.samples import ordinary_tokens
from seqpar.tools.check.shrink import shrink

MAX_PARAMETERS = 60_000_000
LENGTH, LONG = 24, 258
# Each has its save_memory and its ring, and runs in training mode.
MODES = {"training": (False, 1), "save_memory": (replace(LEAN, tile_loss=8, tile_layers=8), 1), "ring": (False, 2)}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
# Where a default config lacks a part of the released models, or its sizes depend on each other. These apply once it is
# shrunk.
SETTINGS = {
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen4_exp": _INDEXER | {"indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}


def with_random_weights(model_class: type, config: transformers.PreTrainedConfig) -> torch.nn.Module:
    with torch.device("meta"):
        if model_class(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it stays large when its config is shrunk")
    torch.manual_seed(0)
    model = model_class(config).eval()
    # Fresh weights are so small, and some gates so exactly zero, that a wrong mask or position would hardly show.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def build(model_type: str, class_name: str, causal: bool) -> torch.nn.Module:
    model_class = getattr(transformers, class_name)
    config = transformers.AutoConfig.for_model(model_type)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()
    config = shrink(config)
    config.update(SETTINGS.get(model_type.removesuffix("_text"), {}))
    if hasattr(config.get_text_config(), "num_kv_shared_layers") and not config.get_text_config().num_kv_shared_layers:
        config = transformers.AutoConfig.for_model(model_type)
        config = config if isinstance(config, model_class.config_class) else config.get_text_config()
        config.get_text_config().num_kv_shared_layers = 10  # as in the released models
        config = shrink(config)
    if causal and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0
    model = with_random_weights(model_class, config)
    ids = torch.randint(5, 25, (2, LENGTH))
    no_cache = {"use_cache": False} if hasattr(config.get_text_config(), "use_cache") else {}
    copy.deepcopy(model)(input_ids=ids, labels=ids, **no_cache).loss.backward()
    return model


def brief(text: object) -> str:
    line = (str(text).strip().splitlines() or [""])[0]
    line = re.sub(
        r"^[A-Z]\w+ (cannot be split exactly: )?|\. (Train it|Build its|Use seqpar).*",
        lambda m: "" if m[1] or m[2] else "it ",
        line,
    )
    return re.sub(r"([|<>*_`\[\]])", r"\\\1", line[:150])


def judge(model_type: str, class_name: str, causal: bool) -> tuple[str, ...]:
    """The result, those of MODES, and a note."""
    try:
        model = build(model_type, class_name, causal)
    except Exception as error:
        return "could not be built", *[""] * len(MODES), f"{type(error).__name__} with no seqpar involved"
    result, note = checked(model, False, 1, None)
    if result == "WRONG":  # rounding may put a number on the other side of a kink, or of a top-k
        again, said = checked(model.double(), False, 1, None)
        result, note = (again, f"{said}; in float64") if again == "exact" else (result, note)
    if result != "exact":
        return result, *[""] * len(MODES), note
    ids, mask = ordinary_tokens(model.config, (2, LENGTH)), torch.arange(LENGTH) < torch.tensor([[LENGTH], [15]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    others = {name: checked(model.train(), *settings, batch) for name, settings in MODES.items()}
    notes = [note, *(f"{name}: {said}" for name, (found, said) in others.items() if found != "exact")]
    return result, *(found for found, _ in others.values()), "; ".join(filter(None, notes))


def checked(stock: torch.nn.Module, memory: bool | Settings, ring: int, batch: dict | None) -> tuple[str, str]:
    mesh = seqpar.get_mesh().arranged(ring)
    try:
        with mock.patch.object(ParallelModel, "_plan_without_values"):  # the first pass plans anyway
            model = seqpar.parallelize(copy.deepcopy(stock), memory, mesh=mesh)
        report = seqpar.check(model, batch, seq_len=LENGTH, mesh=mesh)
    except seqpar.SeqparError as error:
        return "refused", brief(error)
    except Exception as error:
        return "fails", brief(f"{type(error).__name__}: {error}")
    for verdict, result in (("differs", "WRONG"), ("refused", "refused")):
        for row in report.rows:
            if row.verdict == verdict:
                return result, f"{row.batch} batch: {brief(row.detail)}"
    if batch is not None:
        return "exact", ""
    ids = ordinary_tokens(model.config, (1, min(LONG, Anatomy(model).position_limit or LONG) - 2))
    inputs = {"input_ids": ids, "labels": ids}
    inputs |= {"use_cache": False} if hasattr(model.config.get_text_config(), "use_cache") else {}
    share = saved_bytes(model, inputs) / saved_bytes(copy.deepcopy(stock), inputs)
    gathered = [name for name, entry in seqpar.explain(model, quiet=True).items() if entry.style == "gather"]
    parts = sorted(
        {re.sub(r".*\.\d+(\.|$)", "", name) or "whole layers" for name in gathered if re.search(r"\.\d+(\.|$)", name)}
    )
    return "exact", f"keeps {share:.0%}" + f"; gathered: {brief(', '.join(parts))}" * bool(parts)


def saved_bytes(model: torch.nn.Module, inputs: dict) -> int:
    weights, saved = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}, {}

    def note(x: torch.Tensor) -> torch.Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(**inputs)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    mesh, rows = seqpar.init(device="cpu", timeout=120), []
    others = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_MASKED_LM_MAPPING_NAMES
    for causal, names in ((True, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), (False, others)):
        for model_type, class_name in names.items():
            if not args.model_types or model_type in args.model_types:
                rows.append((model_type, class_name, *judge(model_type, class_name, causal)))
                if mesh.sp_rank == 0:
                    print(*rows[-1], sep=" | ", flush=True)
    if args.model_types and args.output and args.output.exists():
        rows += [row for row in rows_of(args.output.read_text()) if row[0] not in args.model_types]
    counts = Counter(row[2] for row in rows)
    summary = ", ".join(f"{count} {result}" for result, count in counts.most_common())
    if mesh.sp_rank == 0:
        print(summary)
        if args.output:
            args.output.write_text(page(rows, summary, mesh.sp_size))
    return int(any(result in ("WRONG", "fails") for row in rows for result in row[2:-1]))


def rows_of(text: str) -> list[tuple[str, ...]]:
    lines = [line[2:-2].split(" | ", 3 + len(MODES)) for line in text.splitlines() if line.startswith("| `")]
    return [(kind.strip("`"), name.strip("`"), *rest) for kind, name, *rest in lines]


def page(rows: list[tuple[str, ...]], summary: str, ranks: int) -> str:
    head = f"""# Architectures

Every causal, masked and sequence-to-sequence language model in transformers {transformers.__version__}: {summary}.

Each is built from its default config, shrunk, with random weights, and put through `seqpar.check` on {ranks} CPU ranks
in float32 with {LENGTH} tokens. "Exact" means that the loss and every gradient are within 1e-3 relative on plain,
odd-length, padded and (where the model takes `position_ids`) packed batches, in evaluation mode. The next three
columns are a padded batch in training mode: as it is, with `save_memory` in tiles of 8 tokens, and on a ring of 2.
"Keeps" is what the first rank saves for backward at {LONG - 2} tokens, as a share of what one device saves. For a model
with convolutions or recurrences, a packed batch is compared with each document run alone.
"Could not be built" means that the shrunken model does not train on one process either; it says nothing about the real
one. The command below writes this page again. With model types added, it writes only their rows.

```sh
torchrun --standalone --nproc-per-node {ranks} dev/sweep_models.py --output docs/architectures.md
```

| Model type | Class | Result | Training | `save_memory` | Ring | Note |
|---|---|---|---|---|---|---|
"""
    return head + "".join(f"| `{kind}` | `{name}` | {' | '.join(rest)} |\n" for kind, name, *rest in sorted(rows))


if __name__ == "__main__":
    sys.exit(main())
