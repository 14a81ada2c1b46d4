"""Dense float64 attention that is short enough to check by eye, and shares no code with the package."""

import torch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def places(length, doc_lens):
    """Each token's document and its place in it, [rows, length] each."""
    rows = doc_lens or [[length]]
    document = [[number for number, size in enumerate(row) for _ in range(size)] for row in rows]
    return torch.tensor(document), torch.tensor([[i for size in row for i in range(size)] for row in rows])


def dense_attention(
    q, k, v, *, doc_lens=None, kv_doc_lens=None, padding=None, causal=False, window=None, scale=None, softcap=None,
    alibi_slopes=None, sinks=None, attn_mask=None,
):  # fmt: skip
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    (q_doc, i), (k_doc, j) = places(q.shape[2], doc_lens), places(k.shape[2], kv_doc_lens or doc_lens)
    distance = i[:, None, :, None] - j[:, None, None, :]
    visible = q_doc[:, None, :, None] == k_doc[:, None, None, :]
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (distance.abs() < window)
    if padding is not None:
        visible = visible & padding[:, None, None, :]
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance.abs()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    # A sink of -1000 weighs nothing beside any real score, and gives zeros where no key is visible.
    sink = torch.full([q.shape[1]], -1000.0) if sinks is None else sinks
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink[:, None, None].expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


def random_qkv(batch, heads, kv_heads, length, size=8, value_size=None, kv_length=None, dtype=torch.float64):
    """q, k, v and an upstream gradient, in float64 but with values that `dtype` holds exactly."""
    kv_length, value_size = kv_length or length, value_size or size
    shapes = (
        (heads, length, size),
        (kv_heads, kv_length, size),
        (kv_heads, kv_length, value_size),
        (heads, length, value_size),
    )
    return [torch.randn(batch, *shape).to(dtype).double() for shape in shapes]


def leaves(*tensors, dtype=None):
    return [x.detach().to(dtype or x.dtype).clone().requires_grad_() for x in tensors]


def assert_near(got, expected, dtype=torch.float64, what=""):
    assert got.shape == expected.shape, what
    bound = TOLERANCE[dtype] * max(expected.abs().max().item() if expected.numel() else 0, 1)
    torch.testing.assert_close(
        got.double().cpu(), expected.double(), rtol=0, atol=bound, msg=lambda text: f"{what}: {text}"
    )
