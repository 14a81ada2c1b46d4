"""The public calls, apart from their workings so that importing them does not import torch's compiler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from seqpar.errors import SeqparError
from seqpar.mesh import MeshLike, resolve
from seqpar.models.parallelize import parallel_model_in
from seqpar.models.plan import Entry, checked_overrides

if TYPE_CHECKING:
    from seqpar.models.graph.model import GraphModel
    from seqpar.models.graph.report import Rewrite

M = TypeVar("M", bound=nn.Module)


def auto_parallelize(
    model: M,
    seq_dims: Mapping[str, int | Sequence[int]],
    *,
    gather_outputs: bool | None = None,
    backend: str | Callable[..., Any] | None = "inductor",
    plan: Mapping[str, str | Entry] | None = None,
    mesh: MeshLike | None = None,
) -> M:
    """Make any traceable model split its sequence over the SP group. Returns the same model, changed in place.

    Every rank of a group passes the same whole inputs, and gets the model's own results. The first call captures the
    forward as a graph, rewrites it and compiles it, or refuses; `explain_rewrite` then tells what was done.

    Args:
        seq_dims: The dim that holds the tokens, for each argument of forward that has one; two dims for a square mask.
        gather_outputs: False returns None for outputs that have a value per token, such as logits beside a loss. By
            default they are gathered, except from a transformers model that is given labels.
        backend: As torch.compile's. None runs the rewritten graph uncompiled.
        plan: The modules to "gather". A graph takes nothing on trust, so "shard" changes nothing here.
        mesh: By default, the one from `init`.

    Example:
        >>> layer = torch.nn.TransformerEncoderLayer(32, 4, dropout=0.0, batch_first=True)
        >>> layer = seqpar.auto_parallelize(layer, {"src": 1}, backend=None)
        >>> layer(torch.ones(2, 50, 32)).shape
        torch.Size([2, 50, 32])
    """
    from seqpar.models.graph.model import GraphModel, GraphSettings

    if not isinstance(model, nn.Module):
        raise SeqparError(f"auto_parallelize got a {type(model).__name__}. Pass an nn.Module.")
    for module in model.modules():
        if {"_seqpar", "_seqpar_wrap"} & vars(module).keys() or (module is not model and graph_model_of(module)):
            raise SeqparError(f"{type(module).__name__} is sequence-parallel already. Pass the unmodified model.")
    overrides = checked_overrides(plan, [name for name, _ in model.named_modules()])
    settings = GraphSettings(_checked(seq_dims, model), gather_outputs, backend, resolve(mesh), overrides)
    if (graph_model := graph_model_of(model)) is not None:
        graph_model.changes.undo()
    GraphModel(model, settings)
    return model


def explain_rewrite(model: nn.Module) -> Rewrite:
    """What `auto_parallelize` did for the model's latest call. Print it, or read `.gathers`. One rank may ask alone.

    Example:
        >>> model = seqpar.auto_parallelize(torch.nn.Linear(8, 8), {"input": 1}, backend=None)
        >>> y = model(torch.ones(1, 50, 8))
        >>> seqpar.explain_rewrite(model).gathers
        ()
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    graph_model = next(filter(None, map(graph_model_of, modules)), None)
    if graph_model is None or graph_model.latest is None:
        raise SeqparError(
            f"This {type(model).__name__} has no rewritten graph. Pass it to seqpar.auto_parallelize, and call it once "
            "with a few tokens for each rank."
        )
    return graph_model.latest.report()


def compile_blocks(model: M, **options: Any) -> M:
    """Compile each layer of a model that `parallelize` returned. Returns the same model, changed in place.

    `options` are torch.compile's. Layers of one class share their graphs, for all lengths, packings and paddings.
    Gradient checkpointing and FSDP2 may be applied before or after.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=64, num_attention_heads=4)
        >>> model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
        >>> model = seqpar.compile_blocks(seqpar.parallelize(model), fullgraph=True)
    """
    if (parallel := parallel_model_in(model)) is None:
        raise SeqparError(
            f"compile_blocks got a {type(model).__name__} that seqpar.parallelize has not seen. Call that first; for "
            "any other module, use torch.compile."
        )
    parallel.compile_layers(options)
    return model


def graph_model_of(model: nn.Module) -> GraphModel | None:
    return vars(model).get("_seqpar_auto")


def _checked(seq_dims: Any, model: nn.Module) -> dict[str, tuple[int, ...]]:
    parameters = inspect.signature(model.forward).parameters
    if not isinstance(seq_dims, Mapping) or not seq_dims:
        raise SeqparError(f"seq_dims={seq_dims!r} names no input. Give the token dim of each, such as {{'ids': 1}}.")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    checked = {}
    for name, dims in seq_dims.items():
        if name not in parameters and not (takes_any and isinstance(name, str)):
            raise SeqparError(
                f"seq_dims names {name!r}, which {type(model).__name__}.forward does not take. Use "
                f"{', '.join(parameters)}."
            )
        checked[name] = tuple(dims) if isinstance(dims, list | tuple) else (dims,)
        if not checked[name] or not all(type(dim) is int for dim in checked[name]):
            raise SeqparError(f"seq_dims gives {name} the dim {dims!r}. Use a whole number, or several for a mask.")
    return checked
