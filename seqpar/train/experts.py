"""Experts whose weights are made for each call: widened from their held form, with their adapters added."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from seqpar._compat.peft import expert_factors
from seqpar._compat.torch import saved_tensor_hooks, uncompiled
from seqpar._runtime.changes import Changes
from seqpar.train.frozen import Form, forms_of


def experts_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that hold the weights of all of a layer's experts, each as one tensor."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.replace(".base_layer", "").endswith(".experts")
        and type(module).__name__.endswith("Experts")
        and any(p.ndim > 1 for p in module.parameters(recurse=False))
    }


class MadeWeights:
    """It takes the place of an experts module's forward, and calls that. Backward makes the weights again."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.module, self.dtype, self.inner = module, dtype, module.forward
        self.adapters: dict[str, nn.Module] = {}  # PEFT's, by the weight
        self.own = slice(None)  # the experts of this rank
        module.forward = vars(module)["_seqpar_weights"] = self

    @classmethod
    def of(cls, module: nn.Module, dtype: torch.dtype) -> "MadeWeights":
        return cls.find(module) or cls(module, dtype)

    @staticmethod
    def find(module: nn.Module) -> "MadeWeights | None":
        return vars(module).get("_seqpar_weights")

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forms, recipes = forms_of(self.module), dict[int, _Recipe]()
        outer: Any = saved_tensor_hooks() or (Tensor.detach, _itself)
        try:
            with Changes() as changes:
                for name in forms | self.adapters:
                    held = getattr(self.module, name)
                    recipe = _Recipe(partial(self._weight, held, forms.get(name), self._factors(name)))
                    changes.set(self.module, name, made := recipe.make())  # it hides the parameter of that name
                    if made is not held:
                        recipes[id(made.untyped_storage())] = recipe
                with saved_tensors_hooks(partial(_pack, recipes, outer[0]), partial(_unpack, outer[1])):
                    return self.inner(*args, **kwargs)
        finally:
            recipes.clear()  # autograd holds on to the hooks

    def _factors(self, name: str) -> Callable[[], tuple[Tensor, Tensor, float]] | None:
        return expert_factors(self.adapters[name]) if name in self.adapters else None

    def _weight(self, held: Tensor, form: Form | None, factors: Callable[[], tuple] | None) -> Tensor:
        weight = held.to(self.dtype) if form is None else form.widened(held)
        if factors is None:
            return weight
        left, right, scale = factors()
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left[self.own].to(self.dtype), right[self.own].to(self.dtype), alpha=scale)


class _Recipe:
    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = make

    @cached_property
    def again(self) -> Tensor:
        """It goes with the last of the saved tensors that stand for it."""
        with torch.no_grad():
            return self.make()


def _itself(x: Tensor) -> Tensor:
    return x


def _pack(recipes: dict[int, _Recipe], keep: Callable[[Tensor], Any], x: Tensor) -> tuple[_Recipe | None, Any]:
    recipe = recipes.get(id(x.untyped_storage())) if x.is_floating_point() else None
    return recipe, keep(x) if recipe is None else (x.shape, x.stride(), x.storage_offset())


def _unpack(restore: Callable[[Any], Tensor], packed: tuple[_Recipe | None, Any]) -> Tensor:
    recipe, kept = packed
    return restore(kept) if recipe is None else recipe.again.as_strided(*kept)
