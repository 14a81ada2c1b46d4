"""Per-token work a tile of tokens at a time, recomputed tile by tile in backward.

Parameters are inputs of one autograd node, so DDP, FSDP2 and ZeRO see each gradient once, whatever the number of tiles.
The loop over tiles stays out of a caller's compiled graph, which would unroll it anew for each length.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.deepspeed import is_partitioned, mark_as_leaf
from seqpar._compat.torch import hook_tables, is_fake, uncompiled, without_gradient_hooks
from seqpar._runtime.autograd_walk import nodes_behind
from seqpar._runtime.changes import Changes
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar._runtime.stand_in import traced_as
from seqpar.errors import SeqparError
from seqpar.kernels.partial import wide
from seqpar.partition.spans import blocks

M = TypeVar("M", bound=nn.Module)
# From a tile's place among the tokens and its part of each input, to its part of each output.
PerTile = Callable[..., Sequence[Tensor]]

# A tile should be enough work to pay for adding up the weights' gradients, and for a GPU's launches.
CPU_TILE, DEVICE_TILE = 512, 4096


def tile_length(wanted: bool | int | None, x: Tensor, dim: int = 1) -> int:
    """Tokens along `dim` in a tile, so that all rows of `x` [..., D] together have about `wanted`."""
    rows = x.shape[:-1].numel() // max(x.shape[dim], 1)
    return max(tile_tokens(wanted, x.device.type) // max(rows, 1), 1)


def tile_tokens(wanted: bool | int | None, device_type: str) -> int:
    """Return the tokens of a tile, in all rows together."""
    if wanted is True or wanted is None:
        return CPU_TILE if device_type == "cpu" else DEVICE_TILE
    return wanted


def hooks_inside(module: nn.Module) -> list[Callable[..., Any]]:
    """They would run once for each tile, which hangs those that gather weights, and without gradients."""
    tables = (hook_tables(inner) for inner in module.modules() if inner is not module)
    return [hook for table in tables for hook in (*table.before_forward.values(), *table.after_forward.values())]


def gather_as_one(module: nn.Module) -> None:
    """Ask a ZeRO-3 engine that starts later to gather all the module's weights at once, and hook nothing inside it."""
    if next(module.children(), None) is not None and not is_partitioned(module):
        mark_as_leaf(module)


@uncompiled
def in_tiles(
    fn: PerTile,
    xs: Sequence[Tensor],
    dims: Sequence[int],
    length: int | list[range],
    parameters: Iterable[Tensor],
    seed: int | None = None,
) -> tuple[Tensor, ...]:
    """`fn` over tiles along `dims`: those given, or of `length` tokens. Its outputs have their tokens in `dims[0]`."""
    learned = [p for p in parameters if p.requires_grad]
    tiles = length if isinstance(length, list) else blocks(range(xs[0].shape[dims[0]]), length) or [range(0)]
    # A plan has seen the peak by the second tile.
    work = _Work(
        fn,
        dims,
        tiles[:2] if is_fake(xs[0]) else tiles,
        draw_seed() if seed is None else seed,
        autocast_as_now(xs[0].device),
    )
    # The inputs are saved by a node of their own, before the work: a checkpoint's recomputation then stops short of it.
    kept = _Keep.apply(
        torch.empty(0, requires_grad=any(x.requires_grad for x in (*xs, *learned))), *map(Tensor.detach, xs)
    )
    return _InTiles.apply(work, kept, *xs, *learned)


@uncompiled
def sum_in_tiles(fn: PerTile, xs: Sequence[Tensor], tiles: list[range], parameters: Iterable[Tensor]) -> Tensor:
    """Return the sum of `fn`'s one output over these `tiles` of dim 1. Backward does not run `fn` again."""
    tiles, learned = tiles[:2] if is_fake(xs[0]) else tiles, [p for p in parameters if p.requires_grad]
    work = _Work(fn, [1] * len(xs), tiles, draw_seed(), autocast_as_now(xs[0].device))
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*xs, *learned)):
        return _SumInTiles.apply(work, *xs, *learned)
    ys = (work.run([part.clone() for part in work.cut(xs, place)], place)[0] for place in tiles)
    return torch.stack([y.sum(dtype=wide(y.dtype)) for y in ys]).sum()


def autocast_as_now(device: torch.device) -> Callable[[], AbstractContextManager]:
    # A cast that is cached without gradients would cut its weight out of a later graph.
    kind = device.type
    return partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)


def tile(module: M, tokens: int | None = None, *, dim: int = -2) -> M:
    """Make a per-token module, such as an MLP or a norm, run `tokens` tokens at a time. Returns it, changed in place.

    Its first argument and its result have their tokens along `dim`. It keeps only that argument for backward.

    Example:
        >>> mlp = seqpar.memory.tile(torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU()), tokens=16)
        >>> mlp(torch.ones(2, 100, 8)).shape
        torch.Size([2, 100, 64])
    """
    if not isinstance(module, nn.Module) or not (tokens is None or (isinstance(tokens, int) and tokens >= 1)):
        raise SeqparError(f"tile got a {type(module).__name__} and tokens={tokens!r}. Pass a module and 1 or more.")
    gather_as_one(module)
    Changes().around(module, "forward", _tiled_forward, module, tokens, dim)
    return module


def refuse_hooks(module: nn.Module) -> None:
    if hooks_inside(module):
        raise SeqparError(
            f"Modules inside this {type(module).__name__} have forward hooks, which would run once for each tile. "
            "Shard it as one unit (with ZeRO-3, call tile before deepspeed.initialize), and remove other hooks."
        )


@uncompiled
@traced_as("seqpar_tiled")
def _tiled_forward(
    module: nn.Module,
    tokens: int | None,
    dim: int,
    forward: Callable[..., Any],
    x: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def part(place: range, x: Tensor) -> list[Tensor]:
        y = forward(x, *args, **kwargs)
        if not isinstance(y, Tensor) or y.ndim <= at or y.shape[at] != len(place):
            raise SeqparError(f"A tiled {type(module).__name__} must return one tensor with its tokens in dim {at}.")
        return [y]

    refuse_hooks(module)
    if any(isinstance(other, Tensor) for other in (*args, *kwargs.values())):
        raise SeqparError(f"A tiled {type(module).__name__} takes one tensor: the tokens of a second cannot be told.")
    if module.training and any(getattr(inner, "track_running_stats", None) is not None for inner in module.modules()):
        raise SeqparError(f"{type(module).__name__} has a norm whose statistics span tokens, so it cannot be tiled.")
    at = dim % x.ndim
    return in_tiles(part, [x], [at], tile_length(tokens, x, at), module.parameters())[0]


@dataclass(frozen=True)
class _Work:
    fn: PerTile
    dims: Sequence[int]
    tiles: list[range]
    seed: int
    autocast: Callable[[], AbstractContextManager]

    def cut(self, xs: Sequence[Tensor], place: range) -> list[Tensor]:
        return [x.narrow(dim, place.start, len(place)) for x, dim in zip(xs, self.dims, strict=True)]

    def run(self, parts: Sequence[Tensor], place: range) -> Sequence[Tensor]:
        with seeded(parts[0].device, self.seed, place.start), self.autocast():
            return self.fn(place, *parts)

    def gradients(
        self,
        xs: Sequence[Tensor],
        wanted: Sequence[bool],
        parameters: Sequence[Tensor],
        d_outputs: Callable[[range, Sequence[Tensor]], Sequence[Tensor]],
    ) -> list[Tensor | None]:
        """Return the gradients of `xs` and `parameters`. `d_outputs` gives those of a tile's outputs."""
        d_xs = [torch.zeros_like(x) if wants else None for x, wants in zip(xs, wanted, strict=True)]
        d_parameters: list[Tensor | None] = [None] * len(parameters)
        for place in self.tiles:
            parts = [x.detach().requires_grad_(wants) for x, wants in zip(self.cut(xs, place), wanted, strict=True)]
            with torch.enable_grad():
                ys = self.run([part.clone() for part in parts], place)
            inputs = [*(part for part in parts if part.requires_grad), *parameters]
            grads = iter(_gradients(ys, d_outputs(place, ys), inputs))
            for d_x, dim in zip(d_xs, self.dims, strict=True):
                if d_x is not None and (grad := next(grads)) is not None:
                    d_x.narrow(dim, place.start, len(place)).copy_(grad)
            for i, (total, grad) in enumerate(zip(d_parameters, grads, strict=True)):
                if grad is not None:
                    d_parameters[i] = grad.to(wide(grad.dtype), copy=True) if total is None else total.add_(grad)
        return [*d_xs, *d_parameters]


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *xs: Tensor) -> Tensor:
        ctx.save_for_backward(*xs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        return (None,) * len(ctx.needs_input_grad)


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, kept: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        xs, dim = tensors[: len(work.dims)], work.dims[0]
        ctx.work, ctx.keeper, ctx.parameters = work, kept.grad_fn, tensors[len(xs) :]
        ys: list[Tensor] = []
        for place in work.tiles:
            # Copies, because the work may be in place and the inputs are read again.
            parts = work.run([part.clone() for part in work.cut(xs, place)], place)
            ys = ys or [y.new_empty(*y.shape[:dim], xs[0].shape[dim], *y.shape[dim + 1 :]) for y in parts]
            for y, part in zip(ys, parts, strict=True):
                y.narrow(dim, place.start, len(place)).copy_(part)
        return tuple(ys)

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, *d_ys: Tensor) -> tuple[Tensor | None, ...]:
        work, xs = ctx.work, ctx.keeper.saved_tensors
        wanted = ctx.needs_input_grad[2 : 2 + len(xs)]

        def d_parts(place: range, _: Sequence[Tensor]) -> list[Tensor]:
            return [d_y.narrow(work.dims[0], place.start, len(place)) for d_y in d_ys]

        return None, None, *work.gradients(xs, wanted, ctx.parameters, d_parts)


class _SumInTiles(torch.autograd.Function):
    """The gradients of a sum are known but for one factor, so the forward pass takes them while it has each tile."""

    @staticmethod
    def forward(ctx: Any, work: _Work, *tensors: Tensor) -> Tensor:
        xs, ctx.work, ctx.parameters = tensors[: len(work.dims)], work, tensors[len(work.dims) :]
        ctx.save_for_backward(*xs)
        total, ctx.grads = _SumInTiles.visit(ctx, xs)
        return total

    @staticmethod
    def visit(ctx: Any, xs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
        terms: list[Tensor] = []

        def ones(_: range, ys: Sequence[Tensor]) -> list[Tensor]:
            terms.append(ys[0].detach().sum(dtype=wide(ys[0].dtype)))
            return [torch.ones_like(ys[0])]

        # The tiles' graphs are gone at once, so a checkpoint or an offload around the call must not see them.
        with saved_tensors_hooks(Tensor.detach, lambda x: x):
            grads = ctx.work.gradients(xs, ctx.needs_input_grad[1 : 1 + len(xs)], ctx.parameters, ones)
        return torch.stack(terms).sum(), grads

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        # They are scaled in place, so a second backward pass takes them again.
        grads, ctx.grads = ctx.grads or _SumInTiles.visit(ctx, ctx.saved_tensors)[1], None
        return None, *(grad if grad is None else grad.mul_(d_total) for grad in grads)


def _gradients(ys: Sequence[Tensor], d_ys: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    pairs = [(y, d_y) for y, d_y in zip(ys, d_ys, strict=True) if y.requires_grad]
    known = set(map(id, inputs))
    for node in nodes_behind(ys):
        if hasattr(node, "variable") and id(node.variable) not in known:
            raise SeqparError(
                f"Work in tiles reads a learned tensor {list(node.variable.shape)} that is no parameter of its "
                "module, and would give it no gradient. Register it in the module, or leave the module untiled."
            )
    if not pairs:
        return [None] * len(inputs)
    with without_gradient_hooks(inputs):  # a weight's hook runs once, on the sum over the tiles
        return torch.autograd.grad([y for y, _ in pairs], inputs, [d_y for _, d_y in pairs], allow_unused=True)
