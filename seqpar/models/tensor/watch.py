"""Watching the calls on whole tensors too: to defer square results, and to split work on tokens that came whole."""

from collections.abc import Collection
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqpar._compat.torch import no_torch_function, saved_tensor_hooks
from seqpar.models.arguments import leaves, tensors_in
from seqpar.models.shapes import Spec
from seqpar.models.tensor.program import ANY_ROWS, Operand, frozen, program_for
from seqpar.models.tensor.recipes import Recipe, deferred, recipe_of
from seqpar.models.tensor.runner import Runner
from seqpar.models.tensor.split import Described, SplitTensor, split_in


def _named(names: str) -> set[Any]:
    spellings = [spelling for name in names.split() for spelling in (name, f"__{name}__", f"__r{name}__")]
    return {getattr(owner, name) for owner in (torch, Tensor) for name in spellings if hasattr(owner, name)}


# Their result has the shape to which their tensors broadcast.
_BROADCASTS = _named(
    "eq ne lt le gt ge add sub mul and or xor invert where masked_fill logical_and logical_or logical_not minimum "
    "maximum to float double bool long int type_as clone contiguous tril triu"
) - {torch.float, torch.double, torch.bool, torch.long, torch.int}
_FILLS = {torch.ones, torch.zeros, torch.full, Tensor.new_ones, Tensor.new_zeros, Tensor.new_full}
_TRIANGLES = {torch.tril: torch.le, Tensor.tril: torch.le, torch.triu: torch.ge, Tensor.triu: torch.ge}
# The place of the argument that holds tokens, and whether its last dim may.
_WORK = {F.embedding: True, F.linear: False, torch.matmul: False, Tensor.matmul: False, Tensor.__matmul__: False}
_ATTENTION = {F.scaled_dot_product_attention: 2, F.multi_head_attention_forward: 0}
# A smaller square is not worth a recipe.
_SHORTEST = 16


class Watch(TorchFunctionMode):
    def __init__(self, runner: Runner, lengths: Collection[int], *, cuts: bool) -> None:
        """`lengths` are those of the sequences. With `cuts`, whole tokens are split where work on them starts."""
        super().__init__()
        self.runner, self.lengths, self.cuts = runner, lengths, cuts
        self._long = {length for length in lengths if length >= _SHORTEST}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self.runner.is_styled:
            self.runner.styled_hooks.add(saved_tensor_hooks())
        else:
            if (result := self.lazily(func, args, kwargs, SplitTensor in types)) is not NotImplemented:
                self.runner.note_checkpoint()
                return result
            if self.cuts and args and type(args[0]) is not SplitTensor and (func in _WORK or func in _ATTENTION):
                args = self._cut(func, args)
        return func(*args, **kwargs)

    def _cut(self, func: Any, args: tuple) -> tuple:
        """Any choice is exact, and a wrong one only costs more."""
        shape = args[0].shape
        dims = range(len(shape) - (not _WORK[func])) if func in _WORK else [_ATTENTION[func] - (len(shape) == 3) % 2]
        dims = [0] if func is F.multi_head_attention_forward else dims
        dim = next((dim for dim in dims if dim < len(shape) and shape[dim] in self.lengths), None)
        if dim is None or isinstance(args[0], torch.nn.Parameter):
            return args
        self.runner.note_checkpoint()
        placed = self.runner.evenly(dim, shape[dim])
        cut = {
            id(x): self.runner.split(self.runner.local(x, placed).contiguous(), placed)
            for x in args[: 1 if func in _WORK else 3]
            if isinstance(x, Tensor)
            and type(x) is not SplitTensor
            and x.ndim == len(shape)
            and x.shape[dim] == shape[dim]
        }
        return tuple(cut.get(id(x), x) for x in args)

    def lazily(self, func: Any, args: tuple, kwargs: dict, has_split: bool) -> Any:
        """Return the call's result as a deferred tensor, or NotImplemented."""
        if not has_split:
            if not self._long or not (func in _FILLS or func in _BROADCASTS) or "out" in kwargs:
                return NotImplemented
            if func in _FILLS:
                return self._filled(func, args, kwargs)
            if (given := self._with_a_square(args, kwargs)) is None or (func is Tensor.to and _keeps(args, kwargs)):
                return NotImplemented
            result = self.lazily(func, *given, True)
            return NotImplemented if result is given[0][0] else result
        found = split_in((args, kwargs))
        if not found or found[0].recipe is None or not all(map(recipe_of, found)):
            return NotImplemented
        if func in _TRIANGLES and found[0] is args[0]:
            rows, columns = (torch.arange(size, device=args[0].device) for size in args[0].shape[-2:])
            diagonal = args[1] if len(args) > 1 else kwargs.get("diagonal", 0)
            with self:
                return torch.where(_TRIANGLES[func](columns, rows[:, None] + diagonal), args[0], args[0].new_zeros(()))
        if func == Tensor.requires_grad.__set__ and args[0].recipe.program is None:  # type: ignore[attr-defined]
            return None  # T5 does this to its zeros for the sake of checkpoints, and nobody reads that gradient
        return self._followed(func, args, kwargs)

    def _filled(self, func: Any, args: tuple, kwargs: dict) -> Any:
        owner = args[: func not in (torch.ones, torch.zeros, torch.full)]
        rest = args[len(owner) :]
        shape, value = (rest[0], rest[1:]) if rest and isinstance(rest[0], list | tuple) else (rest, ())
        if not self._is_square(shape) or kwargs.get("requires_grad"):
            return NotImplemented
        return self._leaf(func(*owner, (), *value, **kwargs), tuple(shape))

    def _is_square(self, shape: Any) -> bool:
        return len(shape) > 1 and all(type(n) is int for n in shape) and {*shape[-2:]} <= self._long

    def _with_a_square(self, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """Return the arguments with the first tensor as a deferred square, if the result is one and no operand is."""
        tensors = tensors_in((args, kwargs))
        if not tensors or not args or args[0] is not tensors[0] or any(map(self._is_dense, tensors)):
            return None
        shape = tuple(map(max, zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1)))[::-1]
        if not self._is_square(shape) or any(
            n not in (1, m) for n, m in zip(args[0].shape[::-1], shape[::-1], strict=False)
        ):
            return None
        return (self._leaf(_private(args[0]), shape), *args[1:]), kwargs

    def _is_dense(self, x: Tensor) -> bool:
        return (type(x) not in (Tensor, torch.nn.Parameter) and not hasattr(x, "fake_mode")) or (
            self._is_square(x.shape) and 0 not in x.stride()[-2:]
        )

    def _leaf(self, x: Tensor, shape: tuple[int, ...]) -> SplitTensor:
        placed = self.runner.evenly(len(shape) - 2, shape[-2])
        return deferred(Recipe((x,), shape=shape), Described(Spec.of(x).resized(shape), placed), self.runner)

    def _followed(self, func: Any, args: tuple, kwargs: dict) -> Any:
        given: list[Any] = []
        try:
            with no_torch_function():
                key = frozen(args, kwargs, given)
        except TypeError:
            return NotImplemented
        program = program_for(func, key, ANY_ROWS, self.runner.surroundings())
        if isinstance(program, str) or any(type(x) is not SplitTensor and self._is_dense(x) for x in given):
            return NotImplemented
        if not (program.changed or (program.instructions and type(program.result) is Operand)):
            return NotImplemented
        operands = tuple(x.recipe if type(x) is SplitTensor else _private(x) for x in given)
        if not torch.is_grad_enabled():
            known = self.runner.memo.setdefault("detached", {})
            operands = Recipe(operands).detached(known).operands
        if program.changed:
            x = given[0]
            is_alone = type(x) is SplitTensor and "local" not in vars(x) and sum(t() is not None for t in x.twins) == 1
            if program.changed != {0} or not is_alone or any(each.requires_grad for each in given):
                return NotImplemented
            x.recipe = Recipe(operands, program)
            return None if program.result is None else x
        described, base = program.tensors[program.result.number], program.bases[program.result.number]
        source = None if base is None else given[base]
        if described.placement is None or (source is not None and "local" in vars(source)):
            return NotImplemented
        return deferred(Recipe(operands, program, program.result.number), described, self.runner, source)


def _keeps(args: tuple, kwargs: dict) -> bool:
    """Return whether `Tensor.to` may give back its first argument, or reads another tensor's dtype alone."""
    return any(isinstance(x, Tensor) for x in leaves((args[1:], kwargs)))


def _private(x: Tensor) -> Tensor:
    """Return a copy that later changes to `x` do not reach. What `x` only repeats is not copied."""
    return x[tuple(slice(None if step else 1) for step in x.stride())].clone().expand(x.shape)
