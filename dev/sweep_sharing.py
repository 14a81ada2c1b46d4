"""Try shared prefixes and `seqpar.generate` on every causal language model of transformers, tiny.

torchrun --standalone --nproc-per-node 2 dev/sweep_sharing.py [MODEL_TYPE ...]

It prints a line for each model, and exits with 1 if one is wrong or fails.
"""

import copy
import sys
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
import transformers
from sweep_models import brief, build
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import seqpar
from seqpar.models.transformers.samples import ordinary_tokens


def rows_of(config):
    """Three rows with one start. Two have as much padding before it, and one has more."""
    ids = ordinary_tokens(config, (3, 24))
    ids[1, :14], ids[2, 3:17] = ids[0, :14], ids[0, :14].clone()
    return ids, torch.arange(24) >= torch.tensor([[0], [0], [3]])


def trained(model, stock):
    ids, real = rows_of(stock.config)
    real[1, -2:] = False
    batch = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "labels": ids.masked_fill(~F.pad(real, (1, -1)) | ~real, -100),
    }
    if hasattr(stock.config.get_text_config(), "use_cache"):
        batch["use_cache"] = False
    losses = [each(**batch).loss for each in (model, stock)]
    sum(losses).backward()
    got, wanted = (
        torch.cat([(p * 0 if p.grad is None else p.grad).flatten() for p in x.parameters()]) for x in (model, stock)
    )
    got = seqpar.collectives.reduce(got.detach()) / seqpar.get_mesh().sp_size
    if not torch.allclose(*losses, rtol=1e-4) or (got - wanted).norm() > 1e-3 * wanted.norm():
        return (
            "WRONG",
            f"loss {losses[0]:.6f} and {losses[1]:.6f}, gradients off by {(got - wanted).norm() / wanted.norm():.1e}",
        )
    said = seqpar.explain(model, quiet=True).prefixes or ""
    return "shared" if said.startswith("shared") else "apart", said


def generated(model, stock):
    ids, real = rows_of(stock.config)
    options = {"input_ids": ids, "attention_mask": real.long(), "max_new_tokens": 4, "min_new_tokens": 4}
    options |= {"do_sample": False, "use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    try:
        expected = stock.generate(**options)
    except Exception:
        return "stock fails", ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = seqpar.generate(model, **options)
    error = max((a - b).abs().max() / b.abs().max() for a, b in zip(got.logits, expected.logits, strict=True))
    if not error < 1e-3:
        return "WRONG", f"logits off by {error:.1e}"
    is_split = any(type(x).__name__ == "SplitCache" for x in got.values())
    return "split" if is_split else "whole", "".join(str(x.message).partition("memory: ")[2] for x in caught)


def outcome(trial, *models):
    try:
        return trial(*models)
    except seqpar.SeqparError as error:
        return "refused", brief(error)
    except Exception as error:
        return "FAILS", brief(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    mesh, counts = seqpar.init(), Counter()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            stock = build(name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name], causal=True)
            model = seqpar.parallelize(copy.deepcopy(stock))
        except Exception:  # architectures.md says why
            continue
        results = outcome(trained, model, stock), outcome(generated, model, stock)
        counts.update(f"{what} {found}" for what, (found, _) in zip(("prefixes", "generate"), results, strict=True))
        if mesh.sp_rank == 0:
            print(name, *(f"| {found}: {note}" for found, note in results), flush=True)
    if mesh.sp_rank == 0:
        print(dict(counts))
    sys.exit(any(key.endswith(("WRONG", "FAILS")) for key in counts))
