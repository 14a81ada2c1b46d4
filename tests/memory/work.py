"""Counting the work and the memory of a training pass, on a Llama with the proportions of Llama 3's 8B."""

import gc
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import seqpar
from seqpar.collectives.traffic import counted
from seqpar.models.shapes import ShapeOnly
from tests.compiler.helpers import RealLedger
from tests.integrations.families import build

aten = torch.ops.aten


def llama(layers=4, width=64, **settings):
    """The head is as large, beside the layers, as the 8B's is beside its 32."""
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": width * layers}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": width // 8}
    settings = sizes | heads | {"max_position_embeddings": 1 << 16, "initializer_range": 0.02} | settings
    return build("llama", num_hidden_layers=layers, **settings).float()


class Work(NamedTuple):
    products: int  # multiplications in matrix products
    pairs: int  # of a query and a key, in the forward passes of attention's kernel
    sent: int


class Counter(TorchDispatchMode):
    products = pairs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not any(type(x) is ShapeOnly for x in args):
            if op in (aten.mm.default, aten.addmm.default):
                self.products += args[-2].numel() * args[-1].shape[-1]
            if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
                self.pairs += args[0].shape[:3].numel() * args[1].shape[2]
        return op(*args, **kwargs or {})


def work_of(step, mesh):
    """Summed over the ranks. A first call is left out, since it plans the model and tries the kernels."""
    step()
    with Counter() as counter, counted() as traffic:
        step()
    counts = torch.tensor([counter.products, counter.pairs, traffic.sent])
    return Work(*seqpar.collectives.reduce(counts, mesh=mesh).tolist())


def least_products(model, tokens):
    """One for the forward pass and two for backward, with each weight of a linear layer."""
    return 3 * tokens * sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))


def peak_of(step, aside=()):
    """The most bytes of the tensors that `step` writes, the weights' gradients among them, with the collector off."""
    step()
    gc.collect()
    gc.disable()
    try:
        with RealLedger() as ledger:
            before = ledger.held() if [x.detach() for x in aside] else 0
            step()
    finally:
        gc.enable()
    return ledger.peak - before


def batch_of(length, rows=1, documents=None):
    ids = torch.randint(3, 60, (rows, length), generator=torch.Generator().manual_seed(0))
    positions = documents and {"position_ids": torch.cat([torch.arange(n) for n in documents]).expand(rows, -1)}
    return {"input_ids": ids, "labels": ids.clone(), **(positions or {})}
