"""`wrap` on blocks with shared tokens, halos and flex_attention, against the block on one device."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import seqpar
from seqpar import Layout, SeqparError
from tests.integrations.families import assert_same_gradients
from tests.integrations.test_wrap import Block, D, assert_same
from tests.pool import Ranks

S = 23
meshes = pytest.mark.parametrize("ranks", [2, 3, Ranks(4, ring=2)], ids=str)


def assert_same_loss(mesh, wrapped, stock, got, expected):
    torch.testing.assert_close(got, expected)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    expected.backward(upstream)
    assert_same_gradients(wrapped, stock, mesh)


def around(x, margins, change):
    first, own, last = x.split([margins[0], x.shape[1] - sum(margins), margins[1]], 1)
    return torch.cat([first, change(own, 1), last], 1)


def _shared_in_the_input(mesh, margins, mask_kind, verify):
    stock, layout, length = Block().double(), Layout(S, mesh=mesh), S + sum(margins)
    x, wrapped = torch.randn(2, length, D).double(), seqpar.wrap(copy.deepcopy(stock), verify=verify)
    mask = {"causal": None, "square": torch.randn(length, length).double()}.get(
        mask_kind, torch.rand(2, 1, 1, length) < 0.8
    )
    given = around(mask[:, 0, 0], margins, layout.shard)[:, None, None] if mask_kind == "own keys" else mask
    call = partial(wrapped, around(x, margins, layout.shard), given, layout=layout, shared_tokens=margins)
    if mask_kind == "causal" and all(margins):
        with pytest.raises(SeqparError, match="on one side"):
            call()
    else:
        assert_same_loss(mesh, wrapped, stock, around(call(), margins, layout.gather), stock(x, mask))


@meshes
@pytest.mark.parametrize("margins", [(5, 0), (0, 2), (1, 4)])
@pytest.mark.parametrize("mask_kind", ["causal", "square", "all keys", "own keys"])
@pytest.mark.sample(12)
def test_a_prompt_that_every_rank_holds_may_be_joined_to_the_input(pool, ranks, margins, mask_kind):
    pool.run(ranks, _shared_in_the_input, margins, mask_kind, ranks != 3)


class WithClassToken(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.token, self.registers = nn.Parameter(torch.randn(1, 1, D)), nn.Parameter(torch.randn(1, 3, D))
        self.layer = nn.TransformerEncoderLayer(D, 3, 16, dropout, batch_first=True)

    def forward(self, x):
        y = torch.cat([self.token.expand(len(x), -1, -1), x, self.registers.expand(len(x), -1, -1)], 1)
        y = self.layer(y)
        return y[:, 0], y[:, 1:-3] + y[:, -3:].mean(1, keepdim=True)


class WithPrompt(Block):
    def __init__(self):
        super().__init__()
        self.cross, self.prefix = (
            nn.MultiheadAttention(D, 2, batch_first=True),
            nn.MultiheadAttention(D, 2, batch_first=True),
        )

    def forward(self, x, prompt):
        x = x + self.cross(x, prompt, prompt, need_weights=False)[0]
        joined = torch.cat([prompt, x], 1)
        x = x + self.prefix(x, joined, joined, need_weights=False)[0]
        prompt, x = super().forward(torch.cat([prompt, x], 1)).split([prompt.shape[1], x.shape[1]], 1)
        return prompt.sum(1), x


def _joined_inside(mesh, kind):
    stock, layout, x = kind().double(), Layout(S, mesh=mesh), torch.randn(2, S, D).double()
    wrapped, rest = seqpar.wrap(copy.deepcopy(stock)), [torch.randn(2, 4, D).double()] * (kind is WithPrompt)
    (pooled, y), expected = wrapped(layout.shard(x, 1), *rest, layout=layout), stock(x, *rest)
    got = torch.cat([pooled[:, None], layout.gather(y, 1)], 1)
    assert_same_loss(mesh, wrapped, stock, got, torch.cat([expected[0][:, None], expected[1]], 1))


@meshes
@pytest.mark.parametrize("kind", [WithClassToken, WithPrompt])
def test_tokens_that_a_module_joins_itself_need_no_word(pool, ranks, kind):
    pool.run(ranks, _joined_inside, kind)


def _dropout(mesh):
    wrapped, layout = seqpar.wrap(WithClassToken(0.3)), Layout(24, mesh=mesh)
    torch.manual_seed(mesh.sp_rank)
    return [y.tolist() for y in wrapped(torch.ones(2, 12, D), layout=layout)]


def test_dropout_is_alike_on_shared_tokens_and_differs_on_the_others(pool):
    (token, own), (other_token, others) = ([torch.tensor(y) for y in each] for each in pool.run(2, _dropout))
    torch.testing.assert_close(token, other_token)
    assert (own - others).abs().mean() > 0.1


def _misused(mesh):
    layout, x = Layout(S, mesh=mesh), torch.randn(2, S, D)
    joined = torch.cat([x[:, :3], layout.shard(x, 1)], 1)
    with pytest.raises(SeqparError, match="shared_tokens="):
        seqpar.wrap(Block())(joined, layout=layout)
    with pytest.raises(SeqparError, match="shared tokens differ"):
        seqpar.wrap(Block())(joined + mesh.sp_rank, layout=layout, shared_tokens=3)
    with pytest.raises(SeqparError, match="pass its layout as kv_layout"):
        seqpar.wrap(WithPrompt())(joined[:, 3:], x[:, :4] + mesh.sp_rank, layout=layout)
    for wrong in (lambda y: y[:, 3], lambda y: y[:, :4].sum(1), lambda y: y[:, -1], lambda y: y.mean(1)):
        block = Block()
        block.out.register_forward_hook(lambda module, args, y, wrong=wrong: y + wrong(y)[:, None])
        with pytest.raises(SeqparError, match="mixes or pools"):
            seqpar.wrap(block)(joined, layout=layout, shared_tokens=3)


def test_shared_tokens_that_are_not_declared_alike_or_left_apart_are_refused(pool):
    pool.run(2, _misused)


def _compiled(mesh):
    stock, layout, x = Block().double(), Layout(S, mesh=mesh), torch.randn(2, S + 3, D).double()
    wrapped = seqpar.wrap(copy.deepcopy(stock))
    compiled = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    got = compiled(around(x, (3, 0), layout.shard), layout=layout, shared_tokens=3)
    assert_same_loss(mesh, wrapped, stock, around(got, (3, 0), layout.gather), stock(x))


def test_shared_tokens_pass_through_a_compiled_graph(pool):
    pool.run(2, _compiled)


class Mixing(Block):
    def __init__(self, mix):
        super().__init__()
        self.convolution, self.mix = nn.Conv1d(D, D, 4), mix

    def forward(self, x, layout=None):
        def wide(x, dim, before, after, apply=None):
            if layout is not None:
                return seqpar.halo(x, layout, dim, before=before, after=after, apply=apply)
            padded = F.pad(x.movedim(dim, -1), (before, after)).movedim(-1, dim)
            return apply(padded) if apply else padded

        return super().forward(x + MIXES[self.mix](self, x, wide))


MIXES = {
    "apply": lambda self, x, wide: wide(x.mT, 2, 2, 1, self.convolution).mT,
    "convolution": lambda self, x, wide: self.convolution(wide(x.mT, 2, 3, 0).tanh()).mT,
    "shift": lambda self, x, wide: wide(x, 1, 1, 0)[:, :-1] * wide(x, 1, 0, 2)[:, 2 : 2 + x.shape[1]],
    "window": lambda self, x, wide: wide(x, 1, 1, 1).unfold(1, 3, 1).amax(-1),
    "padded again": lambda self, x, wide: F.conv1d(wide(x.mT, 2, 1, 0), self.convolution.weight, padding=1).mT,
    "pooled": lambda self, x, wide: wide(x, 1, 1, 0)[:, :1],
}


def _halo(mesh, mix):
    stock, x, layout = Mixing(mix).double(), torch.randn(2, S, D).double(), Layout(S, mesh=mesh)
    if mix in ("padded again", "pooled") or (mix != "apply" and mesh.ring_size > 1):
        with pytest.raises(SeqparError, match=r"mixes or pools|with no apply="):
            assert_same(mesh, stock, x, layout)
    else:
        assert_same(mesh, stock, x, layout)


@meshes
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.sample(8)
def test_a_shift_or_convolution_through_a_halo_is_exact_or_refused(pool, ranks, mix):
    pool.run(ranks, _halo, mix)


def banded(b, h, i, j):
    return (j <= i) & (i - j < 7 + 2 * h + b)


class Flexible(Block):
    def __init__(self, form):
        super().__init__()
        self.slopes, self.form = nn.Parameter(torch.rand(3)), form

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        mask = mask or create_block_mask(banded, 2, 3, x.shape[1], x.shape[1], "cpu")
        attend = torch.compile(flex_attention, backend="eager") if self.form == "compiled" else flex_attention
        call = partial(attend, score_mod=lambda s, b, h, i, j: s.tanh() + self.slopes[h] * (j - i), block_mask=mask)
        if self.form == "lse":
            y, aux = call(q, k, v, return_aux=AuxRequest(lse=True))
            y = y * aux.lse[..., None]
        else:
            y = checkpoint(call, q, k, v, use_reentrant=False) if self.form == "checkpoint" else call(q, k, v)
        return x + self.out(y.transpose(1, 2).flatten(2))

    def by_hand(self, x, documents):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        b, h, i, j = torch.meshgrid(*map(torch.arange, (2, 3, S, S)), indexing="ij")
        scores = (q @ k.mT / 2).tanh() + self.slopes[h] * (j - i)
        scores = scores.masked_fill(~banded(b, h, i, j) | (documents[i] != documents[j]), -torch.inf)
        y = scores.softmax(-1) @ v * (scores.logsumexp(-1, True) if self.form == "lse" else 1)
        return x + self.out(y.transpose(1, 2).flatten(2))


def _flex(mesh, form):
    stock, x, lengths = Flexible(form).double(), torch.randn(2, S, D).double(), [9, 14] if form == "documents" else [S]
    mask = create_block_mask(banded, 2, 3, S, S, "cpu") if form in ("given", "no gradients") else None
    layout, documents = Layout(S, lengths, mesh=mesh), torch.repeat_interleave(torch.tensor(lengths))
    whole = (lambda m, x: m(x, mask)) if form == "no gradients" else (lambda m, x: m.by_hand(x, documents))
    stock, x = (stock.float(), x.float()) if form == "no gradients" else (stock, x)
    with torch.set_grad_enabled(form != "no gradients"):
        assert_same(mesh, stock, x, layout, lambda m, x, **kw: m(x, mask, **kw), whole)


@pytest.mark.sample(3)
@meshes
@pytest.mark.parametrize(
    "form", ["built inside", "given", "compiled", "checkpoint", "lse", "documents", "no gradients"]
)
def test_flex_attention_sees_the_whole_sequence(pool, ranks, form):
    pool.run(ranks, _flex, form)


def _flex_on_a_shard(mesh):
    layout = Layout(24, mesh=mesh)
    x = layout.shard(torch.randn(2, 24, D), 1)
    with pytest.raises(SeqparError, match="Build it for the whole sequence"):
        seqpar.wrap(Flexible("given"))(x, create_block_mask(banded, 2, 3, 12, 12, "cpu"), layout=layout)
    for change, said in (
        (lambda q: lambda s, b, h, i, j: s + q[b, h, j, 0], "mixes or pools"),
        (lambda q: lambda s, b, h, i, j: s + j / q.shape[2], "depends on the length"),
    ):
        block = Block(attend=lambda q, k, v, *_, change=change, **__: flex_attention(q, k, v, change(q)))
        with pytest.raises(SeqparError, match=said):
            seqpar.wrap(block)(x, layout=layout)


def test_a_flex_function_or_mask_that_knows_only_a_shard_is_refused(pool):
    pool.run(2, _flex_on_a_shard)


def _lumina(mesh):
    from diffusers.models.transformers.transformer_lumina2 import Lumina2TransformerBlock

    stock, layout = Lumina2TransformerBlock(24, 3, 1, 2, None, 1e-5, False).double(), Layout(S, mesh=mesh)
    x, mask = torch.randn(2, S, 24).double(), torch.arange(S) < torch.tensor([[S], [15]])
    turns = torch.polar(torch.ones(2, S, 4), torch.randn(2, S, 4))
    wrapped = seqpar.wrap(copy.deepcopy(stock))
    got = wrapped(*(layout.shard(each, 1) for each in (x, mask, turns)), layout=layout)
    assert_same_loss(mesh, wrapped, stock, layout.gather(got, 1), stock(x, mask, turns))
    # With this argument, its attention scales by the logarithm of its own length.
    wrapped.attn.forward = partial(wrapped.attn.forward, base_sequence_length=8)
    with pytest.raises(SeqparError, match="depends on the length"):
        wrapped(*(layout.shard(each, 1) for each in (x, mask, turns)), layout=layout)


def test_a_lumina_block_is_exact_or_refused(pool):
    pytest.importorskip("diffusers")
    pool.run(2, _lumina)
