"""Plain attention with all its scores in memory, for small problems, and how far a kernel may be from it."""

from collections.abc import Mapping

import torch
from einops import rearrange
from torch import Tensor

from seqpar.kernels.protocol import Request, expand_heads

# A kernel's error may be this many times that of plain attention in its dtype. In bfloat16, that is about 1%.
RMS_FACTOR = 2.0
# The same for the worst element, and for a tensor with too few elements for its mean error to be steady.
NOISY_FACTOR, FEW = 6.0, 256


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, request: Request, dtype: torch.dtype, kept: Tensor | None = None
) -> Tensor:
    """Attention on the host, in which each step's result and gradient are rounded to `dtype`.

    The tensors are float64, and the mask has no excerpt. `kept` [B, N, Sq, Sk] is true where dropout spares a weight.
    """

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).double()

    mask, batch, heads = request.mask, len(q), q.shape[1]
    reach = mask.reach(batch)
    first, stop, place = (rearrange(x, "(b q) -> b 1 q 1", b=batch) for x in reach[:3])
    keys, real = (rearrange(x, "(b k) -> b 1 1 k", b=batch) for x in (reach.keys, reach.real))
    visible = (first <= keys) & (keys < stop) & real
    if mask.rule is not None:
        visible = visible & mask.rule(range(mask.q_len), range(mask.kv_len)).cpu()
    q, k, v = rounded(q), expand_heads(rounded(k), heads), expand_heads(rounded(v), heads)
    scores = rounded(rounded(q @ k.mT) * request.scale)
    if request.softcap is not None:
        scores = rounded(torch.tanh(scores / request.softcap) * request.softcap)
    if request.alibi_slopes is not None:
        scores = rounded(scores - request.alibi_slopes[:, None, None] * (place - keys).abs())
    if request.bias is not None and request.bias.dtype == torch.bool:
        visible = visible & request.bias
    elif request.bias is not None:
        scores = rounded(scores + rounded(request.bias))
    # A sink this low weighs nothing beside any real score, and gives zeros where no key is visible.
    sinks = torch.full((heads,), -1e4) if request.sinks is None else rounded(request.sinks)
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    weights = rounded(scores.softmax(-1))[..., :-1]
    if kept is not None:
        weights = rounded(weights * kept / (1 - request.dropout_p))
    return rounded(weights @ v)


def excess_error(got: Mapping[str, Tensor], plain: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> str | None:
    """Which result is further from `exact` than plain attention's rounding explains, if any."""
    for name, wanted in exact.items():
        if got[name].shape != wanted.shape:
            return f"its {name} has shape {list(got[name].shape)} and not {list(wanted.shape)}"
        errors = got[name].detach().cpu().double() - wanted, plain[name] - wanted
        for norm, factor in ((2, RMS_FACTOR if wanted.numel() > FEW else NOISY_FACTOR), (torch.inf, NOISY_FACTOR)):
            error, usual, size = (torch.linalg.vector_norm(x, norm) for x in (*errors, wanted))
            if not error <= factor * usual:  # NaN fails too
                return f"its {name} is off by {error / size:.2%}, where plain attention is off by {usual / size:.2%}"
    return None
