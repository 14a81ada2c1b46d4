"""Two trial runs that catch a module which is wrong on a shard: it mixes tokens, or numbers them from 0."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar._runtime.agreement import share
from seqpar._runtime.randomness import seeded
from seqpar.errors import SeqparError
from seqpar.models.modules.intercept import Intercept
from seqpar.models.state import untouched
from seqpar.parallel.ulysses import ulysses

_FIX = "If the module is right as it is, pass verify=False to seqpar.wrap."


class _Stubbed(Intercept):
    """Attention that notes its queries and keys and looks at no other token. `spoil` puts NaN in the end tokens."""

    def __init__(self, real: Intercept, spoil: bool) -> None:
        super().__init__(real.layout, real.kv_layout, real.mesh)
        self.spoil = spoil
        self.seen: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is ulysses:  # the module calls seqpar itself
            streams = [[x.transpose(1, 2) for x in stream[:3]] for stream in args[1]]
            return [self.attend(q, k, v, None, None).transpose(1, 2) for q, k, v in streams]
        result = super().__torch_function__(func, types, args, kwargs)
        return (
            _spoiled(result)
            if self.spoil and func is F.embedding and result.ndim == 3 and 1 not in result.shape[1:]
            else result
        )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, same_tokens: bool | None, **options: Any
    ) -> Tensor:
        self.seen += [q, k, v] if k.shape[2] == q.shape[2] else [q]
        out = q.new_ones(*q.shape[:3], v.shape[3])
        return _spoiled(out) if self.spoil else out


def verify(module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict, real: Intercept) -> bool:
    """Raise on all ranks if the module fails. False if the shards were too short to tell."""
    with untouched(module), torch.no_grad(), seeded(real.mesh.device, 0):
        first = next((x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)), None)
        stub, output = _run(forward, args, kwargs, real, True, lambda x: _spoiled(x) if x is first else x.clone())
        tokens = real.layout.local_len if real.layout else stub.seen[0].shape[2] if stub.seen else None
        judged = tokens is not None and tokens > 2
        mixes = judged and not (
            all(x[:, :, 1:-1].isfinite().all() for x in stub.seen if x.shape[2] == tokens)
            and _per_token(output, tokens)
        )
        module.eval()
        stub, _ = _run(forward, args, kwargs, real, False, lambda x: _alike(x, tokens))
    sample = [x[0, 0, :2].double().cpu() for x in stub.seen if x.shape[2] > 1] if judged else []
    reports = share(real.mesh.sp_group, (judged, bool(mixes), [x.tolist() for x in sample]))

    name = type(module).__name__
    if any(mixes for _, mixes, _ in reports):
        raise SeqparError(
            f"{name} mixes or pools tokens outside SDPA and nn.MultiheadAttention (a convolution, a recurrence, a "
            "mean or a hand-written softmax), which is wrong on a shard. Run that part on layout.gather(x, dim), "
            f"outside the wrapped module. {_FIX}"
        )
    samples = [list(map(torch.tensor, sample)) for judged, _, sample in reports if judged]
    for a, b in zip(*samples[:2], strict=False) if len(samples) > 1 else ():
        by_position = (a[0] - a[1]).norm()
        if by_position > 0.02 * a[0].norm() and a.shape == b.shape and (a - b).norm() < 0.1 * by_position:
            raise SeqparError(
                f"{name} numbers its tokens from 0 on every rank. Take positions from layout.positions. {_FIX}"
            )
    return bool(samples)


def _run(
    forward: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    real: Intercept,
    spoil: bool,
    change: Callable[[Tensor], Tensor],
) -> tuple[_Stubbed, Any]:
    args, kwargs = pytree.tree_map_only(Tensor, change, (args, kwargs))
    with _Stubbed(real, spoil) as stub:
        return stub, forward(*args, **kwargs)


def _spoiled(x: Tensor) -> Tensor:
    """NaN in the first and last element, which belong to the first and last token whatever the order of dims."""
    x = x.clone()
    if x.is_floating_point() and x.numel():
        x[(0,) * x.ndim] = x[(-1,) * x.ndim] = torch.nan
    return x


def _alike(x: Tensor, tokens: int | None) -> Tensor:
    """The same values for every token and on every rank, so that only positions can tell two tokens apart."""
    if tokens not in x.shape or x.dtype == torch.bool:
        return x.clone()
    if not x.is_floating_point():
        return torch.zeros_like(x)
    shape = [1 if size == tokens else size for size in x.shape]
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x).expand_as(x).clone()


def _per_token(output: Any, tokens: int | None) -> bool:
    """Whether the first output has a token dim, along which the NaN stayed at the two ends."""
    x = next((x for x in pytree.tree_leaves(output) if isinstance(x, Tensor)), None)
    return x is None or any(
        size == tokens and x.movedim(dim, 0)[1:-1].isfinite().all() for dim, size in enumerate(x.shape)
    )
