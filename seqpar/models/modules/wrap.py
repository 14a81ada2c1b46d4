"""`seqpar.wrap`."""

import inspect
import weakref
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from seqpar._runtime.handles import handle_for
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.errors import SeqparError
from seqpar.layout import Layout
from seqpar.mesh import MeshLike
from seqpar.models.modules import trial
from seqpar.models.modules.compiled import CompiledIntercept, verify_when_run
from seqpar.models.modules.intercept import Intercept
from seqpar.parallel.inputs import mesh_for
from seqpar.parallel.options import check_route

M = TypeVar("M", bound=nn.Module)


def wrap(module: M, *, verify: bool = True, route: str = "auto", mesh: MeshLike | None = None) -> M:
    """Make a module's SDPA and nn.MultiheadAttention calls span the SP group. Returns it, changed in place.

    Call it on this rank's tokens: `module(x_local, layout=layout)`, with `kv_layout=` for cross attention. All else in
    it must work token by token. Unless `verify` is off, the first call tries that out and refuses a module that fails.
    """
    if not isinstance(module, nn.Module):
        raise SeqparError(
            f"wrap got a {type(module).__name__}. Pass an nn.Module, or use seqpar.UlyssesAttention for a function."
        )
    check_route(route)
    if is_wrapped(module):
        vars(vars(module)["_seqpar_wrap"]).update(mesh=mesh, verify=verify, route=route)
    else:
        wrapper = vars(module)["_seqpar_wrap"] = _Wrapper(module, mesh, verify, route)
        module.forward = partial(wrapper.forward)
    return module


def is_wrapped(module: nn.Module) -> bool:
    return "_seqpar_wrap" in vars(module)


class _Wrapper:
    def __init__(self, module: nn.Module, mesh: MeshLike | None, verify: bool, route: str) -> None:
        self.route = route
        self.module, self.own_forward, self.mesh, self.verify = module, module.forward, mesh, verify
        self.takes = {"layout", "kv_layout"} & inspect.signature(module.forward).parameters.keys()
        self.verified: set[bool] = set()  # by training mode
        self._handle = handle_for(weakref.ref(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=handle_for(weakref.ref(self)))

    def verify_once(self, args: tuple, kwargs: dict, mode: Intercept) -> None:
        training = self.module.training
        due = self.verify and training not in self.verified
        if due and trial.verify(self.module, self.own_forward, args, kwargs, mode):
            self.verified.add(training)

    def forward(self, *args: Any, layout: Layout | None = None, kv_layout: Layout | None = None, **kwargs: Any) -> Any:
        outer = Intercept.active()
        if outer is not None and layout is None:
            layout, kv_layout = outer.layout, outer.kv_layout
        for name, given in (("layout", layout), ("kv_layout", kv_layout)):
            if not isinstance(given, Layout | None):
                raise SeqparError(f"{name} is a {type(given).__name__}. Pass a seqpar.Layout, or None.")
            if name in self.takes and given is not None:
                kwargs[name] = given
        if outer is not None and (
            type(outer) not in (Intercept, CompiledIntercept)
            or (outer.layout is layout and outer.kv_layout is kv_layout)
        ):
            return self.own_forward(*args, **kwargs)

        mesh, training = mesh_for(self.mesh, layout, kv_layout), self.module.training
        if torch.compiler.is_compiling():
            compiled = CompiledIntercept(layout, kv_layout, mesh, self.route)
            if self.verify and mesh.sp_size > 1:
                verify_when_run(self, args, kwargs, compiled)
            with compiled:
                return self.own_forward(*args, **kwargs)
        split, mode = mesh.sp_size > 1, Intercept(layout, kv_layout, mesh, self.route)
        if split:
            self.verify_once(args, kwargs, mode)
        # Ranks that were seeded alike would drop the same units from their different tokens.
        with seeded(mesh.device, draw_seed(), mesh.sp_rank) if split and training else nullcontext(), mode:
            output = self.own_forward(*args, **kwargs)
        if mode.under_checkpoint:
            mode.resume_in_backward(output)
        return output
