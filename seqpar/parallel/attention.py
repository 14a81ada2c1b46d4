"""`seqpar.attention`: every mask and option, on the fastest kernel that serves them."""

import warnings
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast, overload

import torch
from torch import Tensor

from seqpar.errors import SeqparError, SeqparWarning
from seqpar.kernels import Kernel, RingKernel
from seqpar.kernels.choice import choose
from seqpar.kernels.protocol import cut_heads
from seqpar.layout import Layout, member_runs
from seqpar.mesh import MeshLike, for_heads
from seqpar.parallel.compiled import attention_body, cast_for_autocast, opaque_attention
from seqpar.parallel.inputs import Facts, describe_qkv, mesh_for, settle
from seqpar.parallel.joint import Joining, Joint, describe_joint
from seqpar.parallel.options import Options
from seqpar.parallel.overlap import head_chunks
from seqpar.parallel.ring import Ring
from seqpar.parallel.ulysses import Stream, ulysses

_NO_LAYOUT = (
    "With no layout, ranks are taken to hold consecutive pieces, which leaves a ring's work uneven. Under a ring, "
    "Layout.shard does not cut such pieces: if it cut these tensors, pass that layout."
)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, *, joint: None = None, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, *, joint: Joint, **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None = None,
    *,
    kv_layout: Layout | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    attn_mask: Tensor | None = None,
    joint: Joint | None = None,
    kernel: str | Kernel = "auto",
    mesh: MeshLike | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's tokens of attention over the whole sequence.

    q: [B, N, S_local, H], k: [B, Nkv, S_local, H], v: [B, Nkv, S_local, Hv] -> [B, N, S_local, Hv].

    layout: the batch's length, documents and padding. Without one, ranks hold consecutive pieces of any lengths and
        tell each other those on the host at every call.
    kv_layout: the same for k and v, in cross attention.
    window: query i sees key j only if |i - j| < window.
    softcap: scores become softcap * tanh(scores / softcap).
    alibi_slopes, sinks: [N], for all heads.
    attn_mask: as SDPA's, for the whole sequence; it broadcasts to [B, N, S, S].
    joint: a second stream in the same softmax. The result is then the pair (output, the joint stream's output).
    kernel: "auto", a built-in kernel's name, or a `seqpar.kernels.Kernel`.
    """
    options = Options(causal, window, scale, dropout_p, softcap, alibi_slopes, sinks, attn_mask, kernel)
    run = _attend_in_graph if torch.compiler.is_compiling() else attend_split
    outs = run(q, k, v, layout, options, kv_layout, joint, mesh)
    return outs[0] if joint is None else (outs[0], outs[1])


def _attend_in_graph(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None,
    options: Options,
    kv_layout: Layout | None,
    joint: Joint | None,
    mesh: MeshLike | None,
) -> list[Tensor]:
    if not isinstance(options.kernel, str):
        raise SeqparError("Compiled code takes a kernel by its name. Pass kernel='auto' or a built-in kernel's.")
    arguments = {field.name: getattr(options, field.name) for field in fields(options)}
    if joint is not None:
        arguments.update({"joint_" + field.name: getattr(joint, field.name) for field in fields(joint)})
    mesh = mesh_for(mesh, layout, kv_layout)
    return opaque_attention("attention", q, k, v, layout=layout, kv_layout=kv_layout, mesh=mesh, **arguments)


@attention_body("attention")
def _attend_from_graph(**arguments: Any) -> Any:
    joint = {key.removeprefix("joint_"): arguments.pop(key) for key in list(arguments) if key.startswith("joint_")}
    return attention(joint=Joint(**joint) if joint else None, **arguments)  # type: ignore[arg-type]


def attend_split(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None,
    options: Options,
    kv_layout: Layout | None = None,
    joint: Joint | None = None,
    mesh: MeshLike | None = None,
) -> list[Tensor]:
    """The output of each stream."""
    given = mesh_for(mesh, layout, kv_layout)
    q, k, v = map(cast_for_autocast, (q, k, v))
    if isinstance(joint, Joint):
        joint = replace(joint, q=cast_for_autocast(joint.q), k=cast_for_autocast(joint.k), v=cast_for_autocast(joint.v))

    def check() -> Facts:
        options.check(q, k, v)
        if joint is None:
            return {}
        if not isinstance(joint, Joint) or kv_layout is not None or k.shape[2] != q.shape[2]:
            raise SeqparError("joint must be a seqpar.Joint(q, k, v), beside self-attention with no kv_layout.")
        return describe_joint(joint, describe_qkv(q, k, v), given)

    layouts = settle("attention", given, (q, k, v), layout, kv_layout, check=check, options=options.facts)
    mesh = for_heads(given, q.shape[1])
    by_order = options.causal or any(x is not None for x in (options.window, options.alibi_slopes, options.attn_mask))
    if layout is None and given.ring_size > 1 and by_order:
        warnings.warn(_NO_LAYOUT, SeqparWarning, stacklevel=3)
    streams, joining = [Stream(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *layouts)], None
    if joint is not None:
        joining = Joining(layouts[0], joint, mesh)
        streams.append(joining.stream)
        layouts = joining.layout, joining.layout
    request = options.request(q, *layouts, ring=mesh.ring_size > 1)
    run = (chosen := choose(options.kernel, q, k, v, request)[0]).attend
    if request.ring:

        def schedule() -> Ring:
            held = [joining.holdings] * 2 if joining else [[member_runs(each, mesh)] for each in layouts]
            return Ring(request, held[0], held[1], mesh)

        ring = request.mask.memo(("ring", mesh.ring_size, request.by_place), schedule)
        run = partial(ring.attend, cast(RingKernel, chosen))

    def local(xs: Sequence[Tensor], heads: range) -> Sequence[Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return run(q, k, v, cut_heads(request, heads)).transpose(1, 2)

        return [attend(*xs)] if joining is None else joining.attend(attend, xs)

    outs = ulysses(local, streams, mesh, random=options.dropout_p > 0, chunks=head_chunks(mesh, q, request.mask))
    return [out.transpose(1, 2) for out in (outs if joining is None else joining.finish(outs))]


def attend_whole(q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options) -> Tensor:
    """The same attention on tensors that hold the whole sequence, with no communication."""
    q, k, v = map(cast_for_autocast, (q, k, v))
    describe_qkv(q, k, v)
    options.check(q, k, v)
    request = options.request(q, layout, layout)
    return choose(options.kernel, q, k, v, request)[0].attend(q, k, v, request)


def explain_kernel(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, *, kv_layout: Layout | None = None, **options: Any
) -> str:
    """Which kernel `attention` takes for these arguments, and why no faster one. One rank may ask alone."""
    q, k, v = map(cast_for_autocast, (q, k, v))
    describe_qkv(q, k, v)
    asked = Options(**options)
    asked.check(q, k, v)
    ring = for_heads(layout.mesh, q.shape[1]).ring_size > 1
    chosen, passed_over = choose(asked.kernel, q, k, v, asked.request(q, layout, kv_layout or layout, ring=ring))
    return "\n".join([chosen.name, *(f"  not {name}: {reason}" for name, reason in passed_over.items())])
