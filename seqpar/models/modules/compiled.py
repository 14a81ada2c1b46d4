"""A wrapped module as a compiler sees it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqpar._runtime.opaque import body, opaque
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.mesh import Mesh
from seqpar.models.modules.intercept import Intercept
from seqpar.models.modules.shared import Margins
from seqpar.parallel.compiled import attention_body, dropout_by_rank, opaque_attention


class CompiledIntercept(Intercept):
    """A graph holds its own recomputation, so this one keeps no track of autograd."""

    def __init__(self, layout: Layout | None, kv_layout: Layout | None, mesh: Mesh, route: str, given: Margins) -> None:
        TorchFunctionMode.__init__(self)
        self.layout, self.kv_layout, self.mesh, self.route, self.given = layout, kv_layout, mesh, route, given

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is F.dropout:
            return self._dropout(*args, **(kwargs or {}))
        if func is Tensor.unflatten:  # Dynamo cannot trace this method's Python body
            func = torch.unflatten
        return super().__torch_function__(func, types, args, kwargs)

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or not 0 < p < 1 or self.mesh.sp_size == 1:
            return F.dropout(input, p, training, inplace)
        dropped = dropout_by_rank(input, p, self.mesh.sp_rank)
        return input.copy_(dropped) if inplace else dropped

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, same_tokens: bool | None, **options: Any
    ) -> Tensor:
        where: dict[str, Any] = {
            "layout": self.layout,
            "kv_layout": self.kv_layout,
            "mesh": self.mesh,
            "route": self.route,
        }
        where |= {"before": self.given[0], "after": self.given[1]}
        return opaque_attention(
            "wrapped attention", q, k, v, key_bias=key_bias, same_tokens=same_tokens, **where, **options
        )[0]


@attention_body("wrapped attention")
def _attend(
    mesh: Mesh,
    route: str,
    before: int,
    after: int,
    layout: Layout | None = None,
    kv_layout: Layout | None = None,
    key_bias: Tensor | None = None,
    same_tokens: bool | None = None,
    attn_mask: Tensor | None = None,
    **arguments: Any,
) -> Tensor:
    return Intercept(layout, kv_layout, mesh, route, (before, after)).attend(
        key_bias=key_bias, same_tokens=same_tokens, attn_mask=attn_mask, **arguments
    )


def verify_when_run(wrapper: Any, args: tuple, kwargs: dict, mode: Intercept) -> None:
    """The verifier is no part of a graph, so the graph hands the call's arguments to it."""
    flat: dict[str, Any] = {}
    for name, value in (*enumerate(args), *kwargs.items()):
        if isinstance(value, (list, tuple)) and all(isinstance(x, Tensor) for x in value):
            flat.update({f"{name}/{index}": x for index, x in enumerate(value)})
        elif value is None:
            flat[f"{name}/none"] = True
        elif isinstance(value, (Tensor, Layout, bool, int, float, torch.SymInt, torch.SymFloat)):
            flat[f"{name}/"] = value
        elif wrapper.module.training in wrapper.verified:
            return
        else:
            raise SeqparError(
                f"A compiled graph cannot hand the argument {name} to wrap's verifier. Call the module once "
                "uncompiled first, or pass verify=False to seqpar.wrap."
            )
    flat.update(layout=mode.layout, kv_layout=mode.kv_layout, mesh=mode.mesh, before=mode.given[0], after=mode.given[1])
    opaque("wrap's verifier", [], torch.empty(0), differentiable=False, wrapper=wrapper, **flat)


@body("wrap's verifier")
def _verify(
    wrapper: Any,
    mesh: Mesh,
    before: int,
    after: int,
    layout: Layout | None = None,
    kv_layout: Layout | None = None,
    **flat: Any,
) -> list[Tensor]:
    given: dict[str, Any] = {}
    for key, value in flat.items():
        name, _, part = key.partition("/")
        given[name] = (*given.get(name, ()), value) if part.isdigit() else None if part else value
    args = tuple(given.pop(name) for name in list(given) if name.isdigit())
    if wrapper() is not None:
        wrapper().verify_compiled((args, given), Intercept(layout, kv_layout, mesh, given=(before, after)))
    return []
