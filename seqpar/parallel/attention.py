"""`seqpar.attention`: every mask and option, on the fastest kernel that serves them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from seqpar._runtime.agreement import Summary, agree
from seqpar._runtime.keeping import kept_whole
from seqpar._runtime.stand_in import traced_as
from seqpar.collectives.exchange import transposed
from seqpar.collectives.traffic import note_kernel, note_route
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.kernels import Kernel, Request
from seqpar.kernels.excerpts import attend_to_tree
from seqpar.kernels.protocol import cut_heads
from seqpar.layout import (
    Layout,
    check_layout,
    is_first_of_its_kind,
    joins_in_order,
    must_compare,
    runs_by_rank,
    summary_of,
)
from seqpar.mesh import Mesh, MeshLike, for_heads
from seqpar.parallel.choice import choose_together, warn_if_slow
from seqpar.parallel.compiled import attention_body, cast_for_autocast, opaque_attention
from seqpar.parallel.inputs import Facts, check_orders, describe_qkv, mesh_for, settle
from seqpar.parallel.joint import Joining, Joint, check_joint_order, describe_joint
from seqpar.parallel.options import Options
from seqpar.parallel.recipes import Recipe, kind_of_call, recipes_of, remember
from seqpar.parallel.routing import Decision, Routes, decide, kind_of, path_for
from seqpar.parallel.ulysses import Stream, ulysses
from seqpar.partition.division import Holdings

_NO_LAYOUT = (
    "With no layout, ranks are taken to hold consecutive pieces, which leaves a ring's work uneven. Cut the tensors "
    "with Layout.shard, and pass that layout."
)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, *, joint: None = None, **options: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout | None = None, *, joint: Joint, **options: Any
) -> tuple[Tensor, Tensor]: ...
@traced_as("seqpar_attention")  # type: ignore[misc]
def attention(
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
    route: str = "auto",
    mesh: MeshLike | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's tokens of attention over the whole sequence.

    q: [B, N, S_local, H], k: [B, Nkv, S_local, H], v: [B, Nkv, S_local, Hv] -> [B, N, S_local, Hv].

    Args:
        layout: The batch's length, documents and padding. Without one, ranks hold consecutive pieces of any lengths and
            tell each other those on the host at every call.
        kv_layout: The same for k and v, in cross attention.
        window: Query i sees key j only if |i - j| < window.
        softcap: Scores become softcap * tanh(scores / softcap).
        alibi_slopes, sinks: [N], for all heads.
        attn_mask: As SDPA's, for the whole sequence; it broadcasts to [B, N, S, S].
        joint: A second stream in the same softmax. The result is then the pair (output, the joint stream's output).
        kernel: "auto", a built-in kernel's name, or a `seqpar.kernels.Kernel`.
        route: "auto", or one of "ulysses", "ring", "halo", "mixed" and "balanced". See `explain_route`.

    Example:
        >>> layout = seqpar.Layout(100)
        >>> q = torch.randn(1, 4, layout.local_len, 16)
        >>> seqpar.attention(q, q, q, layout, causal=True, window=32).shape == q.shape
        True
    """
    options = Options(causal, window, scale, dropout_p, softcap, alibi_slopes, sinks, attn_mask, kernel, route=route)
    if torch.compiler.is_compiling():
        outs = _attend_in_graph(q, k, v, layout, options, kv_layout, joint, mesh)
    else:
        outs = attend_split(q, k, v, layout, options, kv_layout, joint, mesh, again=must_compare())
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
    names = [field.name for field in fields(options) if field.name not in ("lean", "as_eager", "preferred")]
    arguments = {name: getattr(options, name) for name in names}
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
    *,
    again: bool = False,
) -> list[Tensor]:
    """Return the output of each stream. The ranks compare a kind of call once for each layout, or `again`."""
    given = mesh_for(mesh, layout, kv_layout)
    q, k, v = map(cast_for_autocast, (q, k, v))
    if isinstance(joint, Joint):
        joint = replace(joint, q=cast_for_autocast(joint.q), k=cast_for_autocast(joint.k), v=cast_for_autocast(joint.v))
    kind = kind_of_call((q, k, v), layout, options, kv_layout, joint, given)
    recipes = {} if layout is None or kind is None else recipes_of(layout)
    # A rank that has the recipe makes the same exchanges on the host as one that has to work it out.
    if layout is None or (recipe := recipes.get(kind)) is None:
        layout, kv_layout, recipe = _prepare((q, k, v), layout, options, kv_layout, joint, given, again)
        remember(recipes, kind, recipe)
    elif is_first_of_its_kind(layout, recipe.kind) or again:
        describe = partial(_describe_again, recipe, (q, k, v), layout, options, kv_layout, joint)
        agree(given.sp_group, "attention", describe)
    path, request = recipe.path, options.with_tensors(recipe.request, q.device)
    warn_if_slow(recipe.choice, q)
    note_route(recipe.mask_kind, recipe.route)
    note_kernel(recipe.mask_kind, recipe.choice.kernel.name)
    joining = None if joint is None else Joining(layout, joint)

    def local(xs: Sequence[Tensor], heads: range) -> Sequence[Tensor]:
        mine = cut_heads(request, heads)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return path.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mine).transpose(1, 2)

        return [attend(*xs)] if joining is None else joining.attend(attend, xs, path.mesh)

    streams = [Stream(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), layout, kv_layout or layout)]
    streams += [] if joining is None else [joining.stream(path.mesh)]
    outs = ulysses(local, streams, path.mesh, random=options.dropout_p > 0, chunks=path.chunks)
    return transposed(outs if joining is None else joining.finish(outs, path.mesh))


def _prepare(
    qkv: tuple[Tensor, Tensor, Tensor],
    layout: Layout | None,
    options: Options,
    kv_layout: Layout | None,
    joint: Joint | None,
    given: Mesh,
    again: bool,
) -> tuple[Layout, Layout, Recipe]:
    """Check a call, settle its layouts with the other ranks, and decide how it runs."""
    q, k, v = qkv

    def check() -> Facts:
        options.check(q, k, v)
        if joint is None:
            return {}
        if not isinstance(joint, Joint) or kv_layout is not None or k.shape[2] != q.shape[2]:
            raise SeqparError("joint must be a seqpar.Joint(q, k, v), beside self-attention with no kv_layout.")
        return describe_joint(joint, describe_qkv(q, k, v), given)

    def option_facts() -> Facts:
        check_joint_order(joint, options.by_place)
        return options.facts()

    queries, keys, facts = settle(
        "attention",
        given,
        qkv,
        layout,
        kv_layout,
        check=check,
        options=option_facts,
        by_place=options.by_place,
        again=again,
    )
    mesh = for_heads(given, q.shape[1])
    if layout is None and given.ring_size > 1 and options.by_place:
        warnings.warn(_NO_LAYOUT, SeqparWarning, stacklevel=4)
    request, held = _ask(q, (queries, keys), None if joint is None else Joining(queries, joint), options)
    decision = decide(qkv, request, options, held, mesh, mesh.sp_group)
    recipe = Recipe(
        ("attention", *facts.items()),
        summary_of(queries, {**facts, **options.facts()}),
        replace(decision.request, alibi_slopes=None, sinks=None, bias=None),
        decision.choice,
        path_for(decision, q, held, mesh, all(joins_in_order(each, mesh.ulysses_size) for each in (queries, keys))),
        decision.routes.chosen,
        kind_of(request.mask),
    )
    return queries, keys, recipe


def _describe_again(
    recipe: Recipe,
    qkv: Sequence[Tensor],
    layout: Layout,
    options: Options,
    kv_layout: Layout | None,
    joint: Joint | None,
) -> Summary:
    """Return what this rank says of a call of a known kind. Only the order of its tokens is left to check."""
    if layout.mesh.ring_size > 1:
        check_orders(qkv, layout, kv_layout, options.by_place)
        check_joint_order(joint, options.by_place)
    return recipe.summary


def _ask(
    q: Tensor, layouts: tuple[Layout, Layout], joining: Joining | None, options: Options
) -> tuple[Request, Callable[[], Holdings]]:
    """The request for the whole sequence, and a way to find who holds its tokens."""
    if joining is not None:
        return options.request(q, joining.layout, joining.layout), joining.holdings
    return options.request(q, *layouts), lambda: Holdings(*(runs_by_rank(each, len(q)) for each in layouts))


def attend_whole(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: Options, kv_layout: Layout | None = None
) -> Tensor:
    """The same attention on tensors that hold the whole sequence, with no communication."""
    q, k, v = map(cast_for_autocast, (q, k, v))
    describe_qkv(q, k, v)
    options.check(q, k, v)
    request = options.request(q, layout, kv_layout or layout)
    choice = choose_together(options.kernel, q, k, v, request, None, options.preferred)
    warn_if_slow(choice, q)
    note_kernel(kind_of(request.mask), choice.kernel.name)
    attend: Any = partial(attend_to_tree, choice.kernel) if request.mask.trees else choice.kernel.attend
    return kept_whole(attend, q, k, v, request)


def explain_kernel(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, *, kv_layout: Layout | None = None, **options: Any
) -> str:
    """Which kernel `attention` takes for these arguments, and why no faster one. One rank may ask alone.

    Args:
        q, k, v, layout, kv_layout, options: As for `attention`.

    Example:
        >>> layout = seqpar.Layout(100)
        >>> q = torch.randn(1, 4, layout.local_len, 16)
        >>> seqpar.explain_kernel(q, q, q, layout, causal=True).splitlines()[0]
        'sdpa'
    """
    chosen, passed_over, *_ = _decide_alone(q, k, v, layout, kv_layout, options).choice
    return "\n".join([chosen.name, *(f"  not {name}: {reason}" for name, reason in passed_over.items())])


def explain_route(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, *, kv_layout: Layout | None = None, **options: Any
) -> Routes:
    """Which route `attention` takes for these arguments, with each route's bytes and balance. One rank may ask alone.

    Args:
        q, k, v, layout, kv_layout, options: As for `attention`. Nothing is sent, and no tensor's values are read.

    Example:
        >>> layout = seqpar.Layout(4096)
        >>> q = torch.randn(1, 16, layout.local_len, 64)
        >>> found = seqpar.explain_route(q, q, q, layout, causal=True, window=128)
        >>> sum(found.routes["halo"].sent) <= sum(found.routes["ulysses"].sent) / 10
        True
    """
    return _decide_alone(q, k, v, layout, kv_layout, options).routes


def _decide_alone(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, kv_layout: Layout | None, arguments: dict[str, Any]
) -> Decision:
    q, k, v = map(cast_for_autocast, (q, k, v))
    facts, joint = describe_qkv(q, k, v), arguments.pop("joint", None)
    mesh = mesh_for(arguments.pop("mesh", None), layout)
    check_layout("layout", layout, mesh, len(q), None)
    options = Options(**arguments)
    options.check(q, k, v)
    if joint is not None:
        describe_joint(joint, facts, mesh)
    request, held = _ask(q, (layout, kv_layout or layout), joint and Joining(layout, joint), options)
    return decide((q, k, v), request, options, held, for_heads(mesh, q.shape[1]), None)
