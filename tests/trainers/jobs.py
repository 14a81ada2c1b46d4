"""What the trainers' tests share: tiny models, a launcher's environment, and the comparison of two runs."""

import os
from contextlib import contextmanager
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

LETTERS = "abcdefghijklmnopqrstuvwxyz .:"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
    "{% endgeneration %}{% else %}{{ m.content }}.{% endif %}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 6}
SIZES |= {"vocab_size": len(LETTERS) + 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
# Adam and clipping would hide a gradient of the wrong scale.
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 1e9, "use_cpu": True, "bf16": False, "logging_steps": 1}
SGD |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
# Ranks and sp.
SHAPES = [(2, 2), (3, 3), (4, 2)]
on_every_shape = pytest.mark.parametrize(("ranks", "sp"), SHAPES)
_TIMES = "runtime", "per_second", "_time", "total_flos", "mfu"


def write_models(folder):
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<end>", *LETTERS])}
    letters = Tokenizer(models.BPE(vocabulary, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", pad_token="<pad>")
    tokenizer.chat_template = TEMPLATE
    sizes = SIZES | {"num_key_value_heads": 2, "initializer_range": 0.1}
    causal, llama = transformers.AutoModelForCausalLM, transformers.LlamaConfig
    kinds = {
        "policy": (causal, llama(**sizes)),
        "teacher": (causal, transformers.Qwen3Config(**sizes | {"hidden_size": 36, "head_dim": 6})),
        "experts": (causal, transformers.MixtralConfig(**sizes, num_local_experts=4, router_aux_loss_coef=0.1)),
        "judge": (transformers.AutoModelForSequenceClassification, llama(**sizes, num_labels=1)),
    }
    for seed, (name, (kind, config)) in enumerate(kinds.items()):
        torch.manual_seed(seed)
        kind.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@contextmanager
def fresh_state(**environment):
    """accelerate keeps its state in its classes and in the environment."""
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    try:
        with mock.patch.dict(os.environ, environment):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def launched(_, fn, /, *args, **kwargs):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with fresh_state(**names, OMP_NUM_THREADS="1", MASTER_ADDR="localhost"):
        return fn(*args, **kwargs)


def alone(fn, /, *args, **kwargs):
    with fresh_state():
        return fn(*args, **kwargs)


def outcome(trainer):
    """Every logged number that is no time, and the weights."""
    logs = {
        f"{place} {name}": value
        for place, line in enumerate(trainer.state.log_history)
        for name, value in line.items()
        if not any(word in name for word in _TIMES)
    }
    return {"logs": logs, "weights": {name: _whole(p) for name, p in trainer.model.named_parameters()}}


def _whole(p):
    if hasattr(p, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([p]):
            return p.detach().numpy().copy()
    return (p.full_tensor() if isinstance(p, DTensor) else p).detach().numpy().copy()


def assert_same(results, expected, but=()):
    """To 1e-5, on every rank. `but` has parts of the names of logs that are left out."""

    def logs(result):
        return {name: x for name, x in result["logs"].items() if not any(word in name for word in but)}

    assert any(value > 1e-3 for name, value in expected["logs"].items() if "grad_norm" in name or "eval_loss" in name)
    for got in results:
        assert logs(got) == pytest.approx(logs(expected), rel=1e-5, abs=1e-5, nan_ok=True)
        torch.testing.assert_close(got["weights"], expected["weights"], rtol=0, atol=1e-5)


class widest_output(TorchDispatchMode):
    """`rows` is the most tokens for which a matrix product has made `width` numbers each."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_product = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and type(result) is torch.Tensor
        # Backward multiplies the other way round, for the weight's gradient.
        if is_product and not result.is_meta and result.shape[1] == self.width and args[-2].stride(1) == 1:
            self.rows = max(self.rows, len(result))
        return result
