"""The public calls, apart from their workings so that importing them does not import torch's compiler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from seqpar.errors import SeqparError
from seqpar.mesh import MeshLike, resolve

if TYPE_CHECKING:
    from seqpar.models.graph.driver import Driver
    from seqpar.models.graph.report import Rewrite

M = TypeVar("M", bound=nn.Module)


def auto_parallelize(
    model: M,
    seq_dims: Mapping[str, int | Sequence[int]],
    *,
    gather_outputs: bool | None = None,
    backend: str | Callable[..., Any] | None = "inductor",
    mesh: MeshLike | None = None,
) -> M:
    """Make any traceable model split its sequence over the SP group. Returns the same model, changed in place.

    Every rank of a group passes the same whole inputs, and gets the model's own results. The first call captures the
    forward as a graph, rewrites it and compiles it, or refuses; `explain_rewrite` then tells what was done.

    seq_dims: the dim that holds the tokens, for each argument of forward that has one; two dims for a square mask.
    gather_outputs: False returns None for outputs that have a value per token, such as logits beside a loss. By
        default they are gathered, except from a transformers model that is given labels.
    backend: as torch.compile's. None runs the rewritten graph uncompiled.
    """
    from seqpar.models.graph.driver import Driver, Settings

    if not isinstance(model, nn.Module):
        raise SeqparError(f"auto_parallelize got a {type(model).__name__}. Pass an nn.Module.")
    for module in model.modules():
        if {"_seqpar", "_seqpar_wrap"} & vars(module).keys() or (module is not model and driver_of(module)):
            raise SeqparError(f"{type(module).__name__} is sequence-parallel already. Pass the unmodified model.")
    settings = Settings(_checked(seq_dims, model), gather_outputs, backend, resolve(mesh))
    if (driver := driver_of(model)) is not None:
        driver.remove()
    Driver(model, settings)
    return model


def explain_rewrite(model: nn.Module) -> Rewrite:
    """What `auto_parallelize` did for the model's latest call. Print it, or read `.gathers`. One rank may ask alone."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    driver = next(filter(None, map(driver_of, modules)), None)
    if driver is None or driver.latest is None:
        raise SeqparError(
            f"This {type(model).__name__} has no rewritten graph. Pass it to seqpar.auto_parallelize, and call it once "
            "with a few tokens for each rank."
        )
    return driver.latest.report()


def compile_blocks(model: M, **options: Any) -> M:
    """Compile each layer of a model that `parallelize` returned. Returns the same model, changed in place.

    `options` are torch.compile's. Layers of one class share their graphs, for all lengths, packings and paddings.
    Gradient checkpointing and FSDP2 may be applied before or after.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    driver = next((vars(module)["_seqpar"] for module in modules if "_seqpar" in vars(module)), None)
    if driver is None:
        raise SeqparError(
            f"compile_blocks got a {type(model).__name__} that seqpar.parallelize has not seen. Call that first; for "
            "any other module, use torch.compile."
        )
    from seqpar.models.transformers.compiled import CompiledLayer

    for layer in driver.anatomy.stack:
        if "_seqpar_compiled" not in vars(layer):
            CompiledLayer(layer, options)
    return model


def driver_of(model: nn.Module) -> Driver | None:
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
