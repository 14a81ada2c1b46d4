"""Finding the parts of a model: the stack of layers, the trunk that runs it, and the head around the trunk."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from seqpar.errors import SeqparError
from seqpar.models.state import is_rotary


class Anatomy:
    """`trunk` is the innermost PreTrainedModel that owns `stack`. It is `model` itself where there is no head."""

    def __init__(self, model: PreTrainedModel) -> None:
        if model.config.is_encoder_decoder:
            raise SeqparError(
                f"{type(model).__name__} is an encoder-decoder, and parallelize splits one stack of layers. Build its "
                "attention from seqpar.attention with kv_layout= instead."
            )
        found = list(_stacks(model, model, ""))
        text = [stack for stack in found if stack[0].config is model.config.get_text_config()]
        if not found:
            raise SeqparError(f"{type(model).__name__} has no nn.ModuleList of layers. Use seqpar.wrap on its blocks.")
        self.model = model
        self.trunk, self.stack, self.stack_name = max(text or found, key=lambda stack: len(list(stack[1].modules())))

    @property
    def config(self) -> Any:
        return self.trunk.config

    @cached_property
    def position_limit(self) -> int | None:
        """The size of a learned table of positions, if the model has one."""
        limit = getattr(self.config, "max_position_embeddings", None)
        tables = [module for module in self.trunk.modules() if isinstance(module, nn.Embedding)]
        return limit if len(tables) > 1 and not any(map(is_rotary, self.trunk.modules())) else None

    def own_config(self) -> None:
        """Give the model a config of its own: other models may have been built from the same object."""
        copies: dict[int, Any] = {}
        copy.deepcopy(self.model.config, copies)
        for module in self.model.modules():
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig) and id(value) in copies:
                    vars(module)[name] = copies[id(value)]

    def use_attention(self, name: str) -> None:
        # The public setter would also switch sub-models, such as a vision tower, that run whole.
        self.config._attn_implementation_internal = name

    @contextmanager
    def using_attention(self, name: str) -> Iterator[None]:
        before = self.config._attn_implementation
        self.use_attention(name)
        try:
            yield
        finally:
            self.use_attention(before)

    @contextmanager
    def layers_run_by(self, run: Callable[[int, nn.Module, tuple, dict], Any]) -> Iterator[None]:
        """Send the trunk's calls of its layers through `run(index, layer, args, kwargs)`.

        Unlike hooks, this stands outside every kind of checkpointing, so nothing of it is recomputed.
        """
        layers = list(self.stack)
        for index, layer in enumerate(layers):
            self.stack[index] = _StandIn(index, layer, run)
        try:
            yield
        finally:
            for index, layer in enumerate(layers):
                self.stack[index] = layer


def reads_longest_position(module: nn.Module) -> bool:
    """Whether this is a rotary embedding that may scale by the largest position that it is given."""
    kinds = getattr(module, "rope_type", None)
    return is_rotary(module) and set(kinds.values() if isinstance(kinds, dict) else [kinds]) != {"default"}


def _stacks(
    module: nn.Module, owner: PreTrainedModel, path: str
) -> Iterator[tuple[PreTrainedModel, nn.ModuleList, str]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield owner, child, path + name
        else:
            yield from _stacks(child, child if isinstance(child, PreTrainedModel) else owner, f"{path}{name}.")


class _StandIn(nn.Module):
    def __init__(self, index: int, layer: nn.Module, run: Callable[[int, nn.Module, tuple, dict], Any]) -> None:
        super().__init__()
        self._index, self._layer, self._run = index, layer, run
        self.training = layer.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._index, self._layer, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        layer = self.__dict__["_modules"]["_layer"]
        return layer if name == "_layer" else getattr(layer, name)
