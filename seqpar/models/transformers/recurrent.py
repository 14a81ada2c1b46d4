"""transformers' convolutions and recurrences, as calls of `halo` and `scan` around the same kernels.

Each function stands in for the one of that name in a model's file, and gets it as `stock`. So fla, mamba-ssm and
causal-conv1d are still reached where they are installed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar.models.transformers import fla_calls, mamba_calls

_BLOCK = 64


class Site(Protocol):
    tracer: Any

    def halo(self, x: Tensor, dim: int, before: int, apply: Callable[[Tensor], Tensor]) -> Tensor: ...
    def scan(self, fn: Callable[..., Any], *tensors: Tensor, **options: Any) -> Tensor: ...


def convolution(
    place: Site,
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **named: Any,
) -> Tensor:
    before = (weight.shape[-1] - 1) * named.get("dilation", 1)

    def apply(wide: Tensor) -> Tensor:
        return stock(wide, weight, bias, activation=activation, **named)[..., before:]

    return place.halo(hidden_states, 2, before, apply)


def dynamic_convolution(
    place: Site,
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    static_weight: Tensor,
    dynamic_weights: Tensor,
    **named: Any,
) -> Tensor:
    """Each token has weights of its own, [B, S, heads, width], which travel with it as more channels."""
    channels, shape = hidden_states.shape[1], dynamic_weights.shape[2:]

    def apply(wide: Tensor) -> Tensor:
        x, weights = wide[..., :channels].mT.to(hidden_states.dtype), wide[:, shape[1] - 1 :, channels:]
        y = stock(x, static_weight, weights.unflatten(2, shape).to(dynamic_weights.dtype), **named)
        return F.pad(y, (0, shape.numel()))  # a trace takes the result to be as wide as the input

    both = torch.cat([hidden_states.mT, dynamic_weights.flatten(2)], 2)
    return place.halo(both, 1, shape[1] - 1, apply)[..., :channels]


def delta_rule(
    place: Site,
    stock: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **named: Any,
) -> tuple[Tensor, None]:
    """With a gate for each head, or for each of its keys (KDA)."""
    packed = place.tracer is None and fla_calls.takes_edges(stock, value, g)

    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, **edges: Tensor) -> Any:
        def run(v: Tensor, state: Tensor | None) -> Any:
            options = named | edges | {"initial_state": state, "output_final_state": True}
            return stock(q, k, v, g=g, beta=beta, **options)

        is_sliced = packed and fla_calls.suits_flash_qla(q, value, g)
        return fla_calls.by_columns(run, v, state) if is_sliced else run(v, state)

    return place.scan(kernel, query, key, value, g, beta, values=2, packed=packed), None


def mamba2(
    place: Site,
    stock: Callable[..., Any],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **named: Any,
) -> Tensor:
    def kernel(C: Tensor, B: Tensor, x: Tensor, dt: Tensor, A: Tensor, D: Any, bias: Any, state: Tensor | None) -> Any:
        def run(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, first: Tensor | None) -> Any:
            states = {"initial_states": first, "return_final_states": True}
            return stock(x, dt, A, B, C, chunk_size=chunk_size, D=D, dt_bias=bias, **named | states)

        y, last = mamba_calls.by_tokens(run, x, dt, B, C, state if state is None else state.mT.contiguous(), chunk_size)
        return y, last.mT

    return place.scan(kernel, C, B, hidden_states, dt, weights=(A, D, dt_bias), values=2)


def mamba(
    place: Site,
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    **named: Any,
) -> Tensor:
    """Its channels are its heads. Its kernel takes no first state, so no state can be passed."""

    def kernel(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, *rest: Any) -> Tensor:
        *gate, A, D, bias = rest
        z = gate[0].mT if gate else None
        return stock(x.mT, dt.mT, A, B[:, :, 0].mT, C[:, :, 0].mT, D=D, z=z, delta_bias=bias, **named).mT

    tensors = hidden_states.mT, dt.mT, B.mT[:, :, None], C.mT[:, :, None], *([] if z is None else [z.mT])
    return place.scan(partial(mamba_calls.by_channels, kernel), *tensors, weights=(A, D, delta_bias)).mT


def unfused(place: Site, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """A kernel for a whole mixer would do its convolution and scan on the shard. None sends the model the other way."""


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolution,
    "dynamic_causal_conv1d_fn": dynamic_convolution,
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": mamba2,
    "mamba_selective_scan": mamba,
    "mamba2_split_conv1d_scan_combined": unfused,
    "mamba_inner_fn": unfused,
}


GATED = "_rnn_scan"  # the method of a gated linear recurrence, in which each channel has one number as its state


def gated(
    place: Site, stock: Callable[..., Any], hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, **named: Any
) -> tuple[Tensor, Any]:
    if named.get("recurrent_states") is not None:
        return stock(hidden_states, recurrent_gate, reset, **named)

    def kernel(x: Tensor, gate: Tensor) -> Tensor:
        return stock(x, gate, x.new_zeros((), dtype=torch.bool), **named)[0]

    return place.scan(kernel, hidden_states, recurrent_gate * ~reset), None


def padded_convolutions(module: nn.Module) -> list[nn.Conv1d]:
    """Those before a gated recurrence. They pad both ends, and `module` drops what comes after its last token."""
    is_block = any(hasattr(each, GATED) for each in module.children())
    found = [each for each in module.children() if is_block and type(each) is nn.Conv1d]
    return [x for x in found if (x.padding, x.dilation, x.stride) == ((x.kernel_size[0] - 1,), (1,), (1,))]


def padded_convolution(place: Site, stock: Callable[..., Tensor], x: Tensor, *, before: int) -> Tensor:
    return place.halo(x, 2, before, lambda x: stock(x)[..., before : x.shape[2]])


def reach_of(module: nn.Module) -> int:
    """For a module that pads its own input for a chain of convolutions, how many earlier tokens it reads; else 0."""
    reach = vars(module).get("conv_kernel_size")
    if not reach or not type(module).__module__.startswith("transformers.models."):
        return 0
    chain = [each for each in module.children() if isinstance(each, nn.Conv1d) and each.padding == (0,)]
    # Zeros before a document must still be zeros where they reach the first convolution.
    has_bias = any(isinstance(each, nn.Linear) and each.bias is not None for each in module.modules())
    return reach if not has_bias and reach == sum((x.kernel_size[0] - 1) * x.dilation[0] for x in chain) else 0


class Window:
    """Such a module as a sliding window for `halo`, with its results side by side in one tensor."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.reach, self._forward, self._kwargs = reach_of(module), forward, kwargs
        self._shapes: list[torch.Size] = []
        x, mask = kwargs["hidden_states"], kwargs.get("conv_mask")
        self.input = x if mask is None else x * mask[..., None].to(x.dtype)

    def __call__(self, wide: Tensor) -> Tensor:
        made = self._forward(**self._kwargs | {"hidden_states": wide, "conv_mask": None})
        self._shapes = [x.shape[2:] for x in made]
        return torch.cat([x[:, self.reach :].flatten(2) for x in made], 2)

    def results(self, y: Tensor) -> tuple[Tensor, ...]:
        parts = y.split([shape.numel() for shape in self._shapes], 2)
        return tuple(x.unflatten(2, shape) for x, shape in zip(parts, self._shapes, strict=True))


def is_lightning(module: nn.Module) -> bool:
    return type(module).__name__.endswith("LightningAttention") and hasattr(module, "slope_rate")


def lightning(
    place: Site,
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, None]:
    """It has no function to stand in for, so this takes the place of its forward."""
    mixed = module.act_fn(module.qkv_proj(hidden_states))
    mixed = mixed if attention_mask is None else mixed * attention_mask[..., None].to(mixed.dtype)
    q, k, v = mixed.unflatten(-1, (-1, 3, module.head_dim)).unbind(3)
    out = place.scan(decayed_attention, q, k, v, weights=[module.slope_rate.flatten()], values=2)
    return module.out_proj(module.output_gate(hidden_states).sigmoid() * module.norm(out.flatten(2))), None


def decayed_attention(q: Tensor, k: Tensor, v: Tensor, rates: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Linear attention whose state shrinks by exp(-rate) at each token. Blocks of tokens are worked on together."""
    tokens, block, dtype = q.shape[1], min(q.shape[1], _BLOCK), torch.promote_types(q.dtype, torch.float32)
    lead = -tokens % block  # zeros in front, so that the last block ends at the last token
    q, k, v = (F.pad(x, (0, 0, 0, 0, lead, 0)).unflatten(1, (-1, block)).permute(0, 1, 3, 2, 4) for x in (q, k, v))
    steps, rates = torch.arange(block, device=q.device)[:, None], rates.to(dtype)[:, None, None]

    def kept(count: Tensor | int) -> Tensor:
        return torch.exp(-rates * count)

    within = (q @ k.mT * kept((steps - steps.T).abs()).tril().to(q.dtype)) @ v
    added = (k * kept(block - 1 - steps).to(k.dtype)).mT @ v
    state = added.new_zeros(added[:, 0].shape, dtype=dtype) if state is None else state
    carried = []
    for number, (queries, new) in enumerate(zip(q.unbind(1), added.unbind(1), strict=True)):
        skipped = 0 if number else lead
        carried.append(queries @ state.to(q.dtype) * kept((steps + 1 - skipped).clamp(min=0)).to(q.dtype))
        state = state * kept(block - skipped) + new
    return (within + torch.stack(carried, 1)).transpose(2, 3).flatten(1, 2)[:, lead:], state
