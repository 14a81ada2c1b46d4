"""Random attention problems for property tests."""

import random
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from hypothesis import strategies as st

from tests.reference import dense_attention, leaves, random_qkv


@dataclass
class Problem:
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    length: int = 11
    size: int = 8
    value_size: int | None = None
    kv_length: int | None = None
    dtype: torch.dtype = torch.float64
    doc_lens: list | None = None
    kv_doc_lens: list | None = None
    padding: list | None = None
    options: dict = field(default_factory=dict)
    alibi: bool = False
    sinks: bool = False
    mask: tuple | None = None  # "bool" or "float", and which dims of [B, N, Sq, Sk] it has
    learned: bool = True  # whether slopes and a float mask want gradients

    @property
    def padding_mask(self):
        return None if self.padding is None else torch.tensor(self.padding).bool()

    def tensors(self):
        """q, k, v, the upstream gradient, and the options that are tensors."""
        torch.manual_seed(self.length)
        qkv = random_qkv(
            self.batch, self.heads, self.kv_heads, self.length, self.size, self.value_size, self.kv_length, self.dtype
        )
        extra = {
            name: torch.rand(self.heads).double()
            for name, on in (("alibi_slopes", self.alibi), ("sinks", self.sinks))
            if on
        }
        if self.mask:
            whole = self.batch, self.heads, self.length, self.kv_length or self.length
            values = torch.randn([size if has else 1 for size, has in zip(whole, self.mask[1], strict=True)]).double()
            extra["attn_mask"] = values > -0.5 if self.mask[0] == "bool" else values
        return *qkv, extra

    def parameters(self, extra, device="cpu"):
        """Fresh copies of the tensor options, and those of them that want gradients."""
        copies = {name: x.clone().to(device) for name, x in extra.items()}
        if self.dtype != torch.float64:
            copies = {name: x.float() if x.is_floating_point() else x for name, x in copies.items()}
        wanted = [x for name, x in copies.items() if x.is_floating_point() and (self.learned or name == "sinks")]
        return copies, [x.requires_grad_() for x in wanted]

    def expected(self, q, k, v, upstream, extra):
        """The output, and the gradients of q, k, v and the parameters."""
        (extra, parameters), qkv = self.parameters(extra), leaves(q, k, v)
        masks = {"doc_lens": self.doc_lens, "kv_doc_lens": self.kv_doc_lens, "padding": self.padding_mask}
        out = dense_attention(*qkv, **masks, **self.options, **extra)
        return out.detach(), torch.autograd.grad(out, [*qkv, *parameters], upstream)


def pieces(total, count):
    cuts = st.lists(st.integers(0, total), min_size=count - 1, max_size=count - 1)
    return cuts.map(lambda cuts: [b - a for a, b in pairwise([0, *sorted(cuts), total])])


def log_normal(length, median, sigma, seed):
    """Documents that fill `length`."""
    draw, docs = random.Random(seed), []
    while length:
        docs.append(min(max(round(median * draw.lognormvariate(0, sigma)), 1), length))
        length -= docs[-1]
    return docs


@st.composite
def shapes(draw, dtypes=tuple([torch.float64] * 3 + [torch.float32, torch.bfloat16, torch.float16])):
    kv_heads = draw(st.integers(1, 4))
    return Problem(
        batch=draw(st.integers(1, 3)),
        heads=kv_heads * draw(st.integers(1, 4)),
        kv_heads=kv_heads,
        length=draw(st.integers(1, 23)),
        value_size=draw(st.sampled_from([8, 8, 8, 3, 12])),
        dtype=draw(st.sampled_from(dtypes)),
        options={"causal": draw(st.booleans())},
    )


@st.composite
def masked(draw, cross=True):
    def sometimes():
        return draw(st.integers(0, 2)) == 0

    problem = draw(shapes())
    if cross and sometimes():
        problem.kv_length = draw(st.integers(1, 23))
    keys = problem.kv_length or problem.length
    if sometimes():
        counts = [draw(st.integers(1, 4)) for _ in range(problem.batch)]
        problem.doc_lens = [draw(pieces(problem.length, count)) for count in counts]
        problem.kv_doc_lens = problem.kv_length and [draw(pieces(keys, count)) for count in counts]
    if sometimes():
        row = st.lists(st.sampled_from([1, 1, 0]), min_size=keys, max_size=keys)
        problem.padding = [draw(row) for _ in range(problem.batch)]
    for name, values in (("window", st.integers(1, 9)), ("softcap", st.just(1.5)), ("scale", st.just(0.7))):
        if sometimes():
            problem.options[name] = draw(values)
    problem.alibi, problem.sinks, problem.learned = sometimes(), sometimes(), sometimes()
    if sometimes():
        problem.mask = draw(st.sampled_from(["bool", "float"])), draw(st.tuples(*[st.booleans()] * 4))
    return problem
