"""The forward pass of a model under `auto_parallelize`."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqpar._compat.torch import pytree
from seqpar._runtime.agreement import Summary, agree, fingerprint
from seqpar._runtime.changes import Changes
from seqpar._runtime.randomness import draw_seed, seeded
from seqpar.errors import SeqparError
from seqpar.mesh import Mesh
from seqpar.models.graph import state
from seqpar.models.graph.capture import capture
from seqpar.models.graph.checkpoints import Backend
from seqpar.models.graph.program import Program
from seqpar.models.plan import Plan, registered_rules, styles_in

_REMEMBERED_GRAPHS = 32
# A trace takes any size that it finds to be 0 or 1, such as a short length less one, for a constant.
_SHORTEST = 6


@dataclass
class GraphSettings:
    seq_dims: Mapping[str, tuple[int, ...]]
    gather_outputs: bool | None
    backend: Backend
    mesh: Mesh
    overrides: Mapping[str, str]


class Call:
    """The arguments of one forward pass, as a flat list of tensors and everything else."""

    def __init__(
        self, forward: Callable[..., Any], bound: inspect.BoundArguments, seq_dims: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._forward, self._signature = forward, bound.signature
        paths, self._spec = pytree.tree_flatten_with_path(dict(bound.arguments))
        self._leaves = [leaf for _, leaf in paths]
        self.tensors: list[Tensor] = []
        self.token_dims: list[list[int]] = []
        self.named: dict[str, Any] = {}
        lengths: dict[str, int] = {}
        key: list[Any] = [self._spec]
        path: Any
        for path, leaf in paths:
            if bound.signature.parameters[path[0].key].kind is inspect.Parameter.VAR_KEYWORD:
                path = path[1:]
            name = path[0].key + pytree.keystr(path[1:])
            self.named[name] = leaf
            if not isinstance(leaf, Tensor):
                if not isinstance(leaf, bool | int | float | str | torch.dtype | None):
                    raise SeqparError(
                        f"{name} is a {type(leaf).__name__}, which a graph cannot take. Pass tensors, numbers, text "
                        "and None, alone or in lists and dicts."
                    )
                key.append((type(leaf), leaf))
                continue
            dims = seq_dims.get(path[0].key, ())
            if any(not -leaf.ndim <= dim < leaf.ndim for dim in dims):
                raise SeqparError(
                    f"seq_dims gives {name} the dims {list(dims)}, but its shape is {list(leaf.shape)}. "
                    "Name one of its dims."
                )
            self.tensors.append(leaf)
            self.token_dims.append([dim % leaf.ndim for dim in dims])
            lengths |= {f"{name} has {leaf.shape[dim]}": leaf.shape[dim] for dim in dims}
            sizes = tuple(None if dim in self.token_dims[-1] else size for dim, size in enumerate(leaf.shape))
            key.append((sizes, leaf.dtype, leaf.device, leaf.requires_grad))
        if len(set(lengths.values())) != 1:
            raise SeqparError(
                f"The inputs in seq_dims={dict(seq_dims)} must have one length, but "
                f"{', '.join(lengths) or 'none was passed'}. "
                "List the inputs that hold the sequence, and no others."
            )
        self.length, self.key = next(iter(lengths.values())), tuple(key)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """The model's own forward, with `tensors` in the place of those that were passed."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        bound = inspect.BoundArguments(self._signature, pytree.tree_unflatten(leaves, self._spec))
        return self._forward(*bound.args, **bound.kwargs)


class GraphModel:
    def __init__(self, model: nn.Module, settings: GraphSettings) -> None:
        self.model, self.settings, self.own_forward = model, settings, model.forward
        self.programs: list[tuple[Hashable, Program]] = []
        self.latest: Program | None = None
        self.changes = Changes()
        self.changes.set(model, "_seqpar_auto", self)
        self.changes.around(model, "forward", self.forward)

    def plan(self) -> Plan | None:
        return None if self.latest is None else self.latest.plan

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"programs": [], "latest": None}

    @torch.compiler.disable(reason="auto_parallelize compiles the model itself")
    def forward(self, _: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(self.own_forward)
        from_transformers = hasattr(self.model, "config") and hasattr(self.model, "can_generate")
        if from_transformers and hasattr(self.model.config, "use_cache"):
            kwargs.setdefault("use_cache", False)
        return state.unsharded(self.model, lambda: self._run(signature.bind(*args, **kwargs), from_transformers))

    def _run(self, bound: inspect.BoundArguments, from_transformers: bool) -> Any:
        mesh, prepared = self.settings.mesh, []

        def describe() -> Summary:
            call = Call(self.own_forward, bound, self.settings.seq_dims)
            tensors, key = state.read(self.model)
            long_enough = call.length >= max(2 * mesh.sp_size, _SHORTEST)
            program = self._program(call, tensors, key) if long_enough else None
            prepared.append((call, tensors, program))
            facts = {
                name: fingerprint(x) if isinstance(x, Tensor) else repr(x)
                for name, x in call.named.items()
                if mesh.sp_size > 1
            }
            facts |= {"the graph": str(program and program.checksum), "gradients enabled": str(torch.is_grad_enabled())}
            return Summary(facts, [draw_seed() if mesh.sp_size > 1 else 0])

        (seed,) = agree(mesh.sp_group, "the model's forward pass", describe)[0]
        ((call, tensors, program),) = prepared
        gather = self.settings.gather_outputs
        if gather is None:
            gather = not from_transformers or call.named.get("labels") is None
        # What runs on whole tensors must draw the same numbers on every rank, or the ranks' losses would differ.
        with seeded(mesh.device, seed) if mesh.sp_size > 1 else nullcontext():
            if program is None or program.shares(call.length) is None:
                return call.run(call.tensors)
            self.latest = program
            return program([*tensors, *call.tensors], call.length, gather)

    def _program(self, call: Call, tensors: list[Tensor], state_key: Hashable) -> Program:
        device = self.settings.mesh.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = call.key, torch.is_grad_enabled(), autocast, state_key, registered_rules()
        for known, program in self.programs:
            if known == key and program.holds_at(call.length):
                return program
        captured = capture(self.model, call.run, tensors, call.tensors, call.token_dims, self.settings.mesh)
        learned = [x.requires_grad for x in (*tensors, *call.tensors)]
        styles = styles_in(self.model, "", self.settings.overrides)
        gathered = [name for name, style in styles.items() if style == "gather"]
        program = Program(captured, learned, self.settings.mesh, self.settings.backend, gathered)
        self.programs = [(key, program), *self.programs[: _REMEMBERED_GRAPHS - 1]]
        return program
