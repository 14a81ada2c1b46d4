"""Finding the parts of a model: the stack of layers, the trunk that runs it, and the head around the trunk."""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from seqpar.errors import SeqparError
from seqpar.models.blocks import attends, blocks_in
from seqpar.models.plan import is_in
from seqpar.models.transformers.mixers import has_mixers


class Anatomy:
    """`trunk` is the innermost PreTrainedModel that owns `stack`. It is `model` itself where there is no head."""

    def __init__(self, model: PreTrainedModel) -> None:
        found = list(_stacks(model, model, ""))
        text = [stack for stack in found if stack[0].config is model.config.get_text_config()]
        if not found:
            raise SeqparError(f"{type(model).__name__} has no nn.ModuleList of layers. Use seqpar.wrap on its blocks.")
        self.model = model
        self.trunk, self.stack, self.stack_name = max(text or found, key=lambda stack: len(list(stack[1].modules())))
        # The largest modules that do not hold the stack: embeddings, the last norm, the head, a vision tower.
        self.parts = dict(_beside(model, self.stack, ""))
        self.layers = {f"{self.stack_name}.{index}": layer for index, layer in enumerate(self.stack)}

    @cached_property
    def mixing(self) -> set[str]:
        """The layers that have a convolution, a recurrence or an indexer."""
        return {name for name, layer in self.layers.items() if has_mixers(layer)}

    @cached_property
    def towers(self) -> dict[str, nn.Module]:
        """The parts that may turn images or sounds into features: towers, and the projectors beside them."""
        trunk = next(name for name, each in self.model.named_modules() if each is self.trunk)
        head = self.model.get_output_embeddings()
        encoders = {name for name, part in self.parts.items() if any(map(attends, blocks_in(part).values()))}
        is_composite = bool(trunk) and (self.config is not self.model.config or bool(encoders))

        def is_beside(name: str, part: nn.Module) -> bool:
            is_for_text = isinstance(part, nn.Embedding) or head in part.modules()
            return is_composite and not (is_in(name, trunk) or is_for_text) and any(True for _ in part.parameters())

        return {name: part for name, part in self.parts.items() if name in encoders or is_beside(name, part)}

    @property
    def config(self) -> Any:
        return self.trunk.config

    @cached_property
    def position_limit(self) -> int | None:
        """The size of a learned table of positions, if the model has one."""
        limit = getattr(self.config, "max_position_embeddings", None)
        tables = [module for module in self.trunk.modules() if isinstance(module, nn.Embedding)]
        return limit if len(tables) > 1 and not any(map(_is_rotary, self.trunk.modules())) else None

    def own_config(self) -> None:
        """Give the model a config of its own: other models may have been built from the same object."""
        copies: dict[int, Any] = {}
        copy.deepcopy(self.model.config, copies)
        for module in self.model.modules():
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig) and id(value) in copies:
                    vars(module)[name] = copies[id(value)]

    def spine(self) -> list[nn.Module]:
        """Return the modules between the model and its stack."""
        steps = self.stack_name.split(".")
        return [self.model.get_submodule(".".join(steps[:end])) for end in range(1, len(steps))]


def _beside(module: nn.Module, stack: nn.ModuleList, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if child is stack:
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or any(inner is stack for inner in child.modules()):
            yield from _beside(child, stack, f"{path}{name}.")
        else:
            yield path + name, child


def _is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))


def _stacks(
    module: nn.Module, owner: PreTrainedModel, path: str
) -> Iterator[tuple[PreTrainedModel, nn.ModuleList, str]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield owner, child, path + name
        else:
            yield from _stacks(child, child if isinstance(child, PreTrainedModel) else owner, f"{path}{name}.")
