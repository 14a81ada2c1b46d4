"""Square tensors, such as masks and tables of position biases, as recipes from which any of their rows can be made.

A deferred tensor is a `SplitTensor`, cut by its rows, that makes its shard only if something asks for it. Attention
does not: it takes a few rows at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.torch import direct_apply, no_autocast, version_of
from seqpar.models.arguments import tensors_in, with_tensors
from seqpar.models.tensor.program import Program, Rows
from seqpar.models.tensor.split import Described, SplitTensor, shard_of, split, unlinked


class Recipe(NamedTuple):
    """The tensor `number` of a `program` on `operands`. With no program, the one operand broadcast to `shape`."""

    operands: tuple  # recipes, and whole tensors that nothing else can write to
    program: Program | None = None
    number: int = 0
    shape: tuple[int, ...] = ()

    def rows(self, places: Tensor, kept: dict[int, Tensor] | None = None) -> Tensor:
        """Return the rows at `places`. `kept` collects those of its parts, which otherwise go after their last use."""
        made, order = {} if kept is None else kept, self._parts({})
        last_use = {id(x): key for key, each in order.items() for x in each.operands if type(x) is Recipe}
        for key, each in order.items():
            if key not in made:
                made[key] = each._own_rows(places, [made[id(x)] if type(x) is Recipe else x for x in each.operands])
            for x in each.operands if kept is None else ():
                if last_use.get(id(x)) == key:
                    made.pop(id(x), None)
        return made[id(self)]

    def _parts(self, found: dict[int, "Recipe"]) -> dict[int, "Recipe"]:
        """Return this recipe and all within it, each after its operands."""
        for x in self.operands:
            if type(x) is Recipe and id(x) not in found:
                x._parts(found)
        found[id(self)] = self
        return found

    def _own_rows(self, places: Tensor, values: list[Tensor]) -> Tensor:
        def unusual(step: Any, arguments: list) -> Tensor:
            if step.op is None:
                return arguments[0].index_select(arguments[2].dim, places)
            return step.op(arguments[0], [len(places) if x is Rows else x for x in arguments[1]])

        if self.program is None:
            return values[0].expand(self.shape).index_select(-2, places)
        values = [x.clone() if number in self.program.changed else x for number, x in enumerate(values)]
        with no_autocast():
            return self.program.run(values, unusual)[self.number]

    def with_leaves(self, convert: Callable[[Any], Any], made: dict[int, Any] | None = None) -> "Recipe":
        made = {} if made is None else made
        if id(self) not in made:
            parts = (x.with_leaves(convert, made) if type(x) is Recipe else convert(x) for x in self.operands)
            made[id(self)] = self._replace(operands=tuple(parts))
        return made[id(self)]

    def detached(self, known: dict[int, tuple["Recipe", "Recipe"]]) -> "Recipe":
        """Return it without gradients. `known` has each recipe that has been asked so far, with its answer.

        What was one part stays one, since a reentrant checkpoint must get the same parts with gradients and without.
        """
        if id(self) not in known:
            parts = (x.detached(known) if type(x) is Recipe else x.detach() for x in self.operands)
            made = self._replace(operands=tuple(parts))
            known[id(self)], known[id(made)] = (self, made), (made, made)
        return known[id(self)][1]

    def taken_apart(self) -> tuple["Recipe", list[Tensor]]:
        """Return the recipe with None for each of its tensors, and those."""
        found: list[Tensor] = []
        return self.with_leaves(found.append), found

    def filled(self, tensors: Iterator[Tensor]) -> "Recipe":
        return self.with_leaves(lambda _: next(tensors))

    def make_real(self, x: SplitTensor) -> Tensor:
        """Give `x` its shard, and so all its views."""
        made: dict[int, Tensor] = {}
        places = torch.arange(x.placement.spread.length, device=x.device)
        places = x.placement._replace(dim=0).cut(places, x.runner.mesh.sp_rank)
        # This happens once, so a checkpoint around it must not expect it again.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):
            for twin in [each() for each in x.twins]:
                if twin is not None and "local" not in vars(twin):
                    twin.local = twin.recipe.rows(places, made)
                    vars(twin)["real_version"] = version_of(twin.local)
        return x.local


def recipe_of(x: Any) -> Recipe | None:
    """Return the recipe of a deferred tensor, unless its shard has been made and changed."""
    if type(x) is not SplitTensor or x.recipe is None or x.mirrors or x.grad_fn is not x.node:
        return None
    return x.recipe if "local" not in vars(x) or version_of(x.local) == vars(x)["real_version"] else None


def deferred(recipe: Recipe, described: Described, runner: Any, view_of: SplitTensor | None = None) -> SplitTensor:
    form, tensors = recipe.taken_apart()
    memory = None if view_of is None else view_of.memory
    if torch.is_grad_enabled() and described.spec.dtype.is_floating_point and any(x.requires_grad for x in tensors):
        x = direct_apply(_AsDeferred)(form, described, runner, memory, *tensors)
    else:
        x = _AsDeferred.forward(None, form, described, runner, memory)
    x.recipe = recipe
    return x


class _AsDeferred(torch.autograd.Function):
    """Only what bypasses torch's function hook sends a gradient this way."""

    @staticmethod
    def forward(ctx: Any, form: Recipe, described: Described, runner: Any, memory: Any, *tensors: Tensor) -> Any:
        x = unlinked(torch.empty(0, dtype=described.spec.dtype, device="cpu"), described, runner, memory)
        del vars(x)["local"]
        if ctx is not None:
            x.node, ctx.rest = ctx, (form, described, runner, [each.detach() for each in tensors])
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        form, described, runner, tensors = ctx.rest
        tensors = [x.detach().requires_grad_(flag) for x, flag in zip(tensors, ctx.needs_input_grad[4:], strict=True)]
        local = deferred(form.filled(iter(tensors)), described, runner).local
        wanted, grad = [x for x in tensors if x.requires_grad], runner.gradient_for_shard(grad, described.placement)
        found = iter(torch.autograd.grad(local, wanted, grad, allow_unused=True))
        return None, None, None, None, *(next(found) if x.requires_grad else None for x in tensors)


class Form(NamedTuple):
    """All of a split tensor but its values."""

    described: Described
    recipe: Recipe | None = None
    parts: int = 1  # the number of plain tensors that hold its values


def taken_apart(tree: Any) -> tuple[list[Tensor], tuple[Form | None, ...]]:
    """Return the plain tensors that hold the values of those in `tree`, and the form of each that is split."""
    plain: list[Tensor] = []
    forms: list[Form | None] = []
    for x in tensors_in(tree):
        form, parts = recipe.taken_apart() if (recipe := recipe_of(x)) else (None, [shard_of(x)])
        forms.append(Form(x.described, form, len(parts)) if type(x) is SplitTensor else None)
        plain += parts
    return plain, tuple(forms)


def put_together(plain: Sequence[Tensor], forms: Sequence[Form | None], runner: Any) -> list[Tensor]:
    parts, made = iter(plain), list[Tensor]()
    for form in forms:
        if form is None or form.recipe is None:
            made.append(next(parts) if form is None else split(next(parts), form.described, runner))
        else:
            made.append(deferred(form.recipe.filled(parts), form.described, runner))
    return made


def in_checkpoint(
    runner: Any, own: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `own(function, ...)`. It keeps plain tensors and may offload them, so their forms go round it."""
    (plain, forms), hollow = taken_apart(args), with_tensors(args, [torch.empty(0)] * len(tensors_in(args)))
    ended: list[Any] = []

    def run(*plain: Tensor, **kwargs: Any) -> tuple[Tensor, ...]:
        result = function(*with_tensors(hollow, put_together(plain, forms, runner)), **kwargs)
        made, made_forms = taken_apart(result)
        ended[:] = with_tensors(result, [torch.empty(0)] * len(made_forms)), made_forms
        return tuple(made)

    made = own(run, *plain, **kwargs)
    for x in tensors_in(args):
        if type(x) is SplitTensor and x.recipe is None:
            x.after_a_change()
    return with_tensors(ended[0], put_together(made, ended[1], runner))
