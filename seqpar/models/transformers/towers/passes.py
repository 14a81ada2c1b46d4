"""The part of a pass that comes before the text's first layer, and calls the towers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from seqpar._runtime.changes import Changes
from seqpar.memory.losses import BYTES_PER_LOGIT
from seqpar.memory.settings import Auto
from seqpar.memory.tiles import tile_tokens
from seqpar.models.arguments import mapped
from seqpar.models.blocks import call_as_styled
from seqpar.models.plan import styles_in
from seqpar.models.tensor.journal import Journal
from seqpar.models.tensor.split import split_in
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.dispatch import Dispatcher
from seqpar.models.transformers.towers.abreast import Abreast
from seqpar.models.transformers.towers.attention import EDGES
from seqpar.models.transformers.towers.held import HeldRows
from seqpar.models.transformers.towers.running import Tower

# What a layer of the text needs for its backward pass under a checkpoint, in units of its input.
_WORKING = 32


@dataclass(eq=False, kw_only=True)
class TowersPass(Dispatcher):
    anatomy: Anatomy
    towers: Mapping[str, Tower] = field(default_factory=dict)
    guarded: frozenset[str] = frozenset()  # the modules that run code of the user's
    # The bytes of whole tensors that each part with no split tokens made; under "", those of code on split tensors.
    whole_parts: dict[str, int] = field(default_factory=dict)
    split_bytes: int = 0  # that the towers made
    kept_by_towers: float = 0  # until backward, by the estimate of "auto"
    before_layers: bool = True
    _abreast: Abreast | None = None
    _edges: list[Any] = field(default_factory=list)

    def taken_in(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments for the model's forward."""
        self._edges = [kwargs[name] for name in EDGES if kwargs.get(name) is not None]
        return mapped(lambda x: x.as_split(self), kwargs, HeldRows) if self.towers else kwargs

    def _keep_abreast(self, changes: Changes, calls: Mapping[str, Callable[..., Any]]) -> None:
        """`calls` has the way into each part."""
        if not self.towers or self.is_dry:
            return
        self._abreast = abreast = Abreast(self.anatomy, self.mesh, lambda name, a, kw: calls[name](*a, **kw))

        def part(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return abreast.call(name, args, kwargs) if self.before_layers else call(*args, **kwargs)

        def trunk(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            abreast.catch_up()
            return call(*args, **kwargs)

        for name, module in self.anatomy.parts.items():
            changes.around_call(module, part, name)
        inside = set(self.anatomy.trunk.modules()) if abreast.meets else ()
        if inside and not any(tower in inside for tower in self.anatomy.towers.values()):
            changes.around_call(self.anatomy.trunk, trunk)  # an engine's hooks on it come next

    def _at_a_layer(self, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """Return a layer's arguments. The first one ends the time of the towers."""
        abreast, self._abreast = self._abreast, None
        if abreast is not None and args:
            args = abreast.tied(args[0]), *args[1:]
        elif abreast is not None:
            kwargs = kwargs | {"hidden_states": abreast.tied(kwargs["hidden_states"])}
        self.before_layers = False
        return args, kwargs

    def _call_tower(self, name: str, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        tower, memory = self.towers[name], self.memory
        styles = styles_in(tower.module, name, self.planner.overrides)
        if self.mesh.sp_size > 1 and styles.get("") == "gather":
            return self._call_unsplit(
                name, partial(call_as_styled, self, name, tower.module, "gather", call), args, kwargs
            )
        # Some models hand their tower all their keywords, and so the edges of the text's documents.
        kwargs = {key: x for key, x in kwargs.items() if key not in EDGES or not any(x is y for y in self._edges)}
        # ZeRO-3 gathers weights again for a recomputation, so all groups have to make the same.
        if isinstance(memory, Auto) and "checkpoint" not in memory.given and self._abreast and self._abreast.meets:
            memory = replace(memory, checkpoint="layers", given=(*memory.given, "checkpoint"))
        saver = tower.saver(memory, (args, kwargs), self, self.anatomy.model, self._least_for_the_text())
        self.kept_by_towers += saver.choice.kept if saver else 0
        with self._counted("") as counter:
            result = tower.run(self, call, (args, kwargs), styles, self.guarded, saver, self.anatomy.config)
        self.split_bytes += counter.split
        return result

    def _least_for_the_text(self) -> float:
        """Estimate the bytes that the text needs on a rank with its leanest settings."""
        config, rows, length = self.anatomy.config, *(self.size or (0, 0))
        tokens, width = rows * length / self.mesh.sp_size, getattr(config, "hidden_size", 0)
        logits = min(tokens, tile_tokens(True, self.mesh.device.type)) * getattr(config, "vocab_size", 0)
        return 4 * tokens * width * (len(self.anatomy.layers) + _WORKING) + BYTES_PER_LOGIT * logits

    def _is_for_a_tower(self, name: str, has_text: bool) -> bool:
        """A part inside the trunk that gets the text is one more of its layers."""
        if name not in self.towers or not self.before_layers or self.is_dry or not all(self.keeps_shards):
            return False
        return not (has_text and self.in_trunk)

    def _call_unsplit(self, name: str, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """Call a part that gets none of the sequence's tokens, and count what it makes."""
        with self._counted("" if split_in((args, kwargs)) else name):
            return call(*args, **kwargs)

    @contextmanager
    def _counted(self, name: str) -> Iterator[Journal]:
        counter = Journal({})
        with counter if self.journal.is_new and not self.is_dry else nullcontext():
            yield counter
        self.whole_parts[name] = self.whole_parts.get(name, 0) + counter.whole
