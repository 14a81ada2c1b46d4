"""One new token for each row. Every rank runs the stock model on it, but attends only to its own share of the keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from seqpar._runtime.changes import Changes
from seqpar.layout import Layout
from seqpar.models.arguments import mapped
from seqpar.models.transformers.anatomy import Anatomy
from seqpar.models.transformers.generation.cache import CannotSplit, SplitCache
from seqpar.models.transformers.interface import current
from seqpar.models.transformers.masks import LayerMask, band_of
from seqpar.models.transformers.mixers import Mixers
from seqpar.parallel.options import Options


class Step:
    """It takes the place of a pass, for the mask function."""

    def __init__(self, anatomy: Anatomy, cache: SplitCache) -> None:
        self.anatomy, self.cache = anatomy, cache
        self._keys, self._states = iter(cache.keys), iter(range(len(cache.states)))

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current.set(self)
        try:
            with Changes() as changes:
                for name in self.anatomy.mixing:
                    layer = self.anatomy.layers[name]
                    changes.around(layer, "forward", self._call_mixing, layer)
                yield
        finally:
            current.reset(token)
        if next(self._keys, None) is not None or next(self._states, None) is not None:
            _differs()
        self.cache.length += 1

    def mask(self, arguments: dict[str, Any]) -> LayerMask | None:
        if arguments.get("config", self.anatomy.config) is not self.anatomy.config:
            return None
        if (options := band_of(arguments, self.cache.length + 1)) is None:
            raise CannotSplit("its mask hides more than a window does")
        return LayerMask(cast(Layout, None), options, _differs, self._attend)

    def advance(self, step: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        """`step` makes a result and a new state from the next state that the cache holds."""
        place = next(self._states, None)
        if place is None:
            _differs()
        y, self.cache.states[place] = step(self.cache.states[place])
        return y

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, _: Layout, options: Options) -> Tensor:
        if (keys := next(self._keys, None)) is None or k.shape[2] != 1:
            _differs()
        return keys.attend(q, k, v, self.cache.length, options)

    def _call_mixing(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """With no cache, such a layer calls the same functions as it did in the prefill."""
        args, kwargs = mapped(lambda _: None, (args, kwargs), SplitCache)
        return _FromStates(layer, self).run(forward, *args, **kwargs)


class _FromStates(Mixers):
    def __init__(self, layer: nn.Module, step: Step) -> None:
        super().__init__(layer, cast(Layout, None), cast(Layout, None), Options())
        self.step = step

    def halo(self, x: Tensor, dim: int, before: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
        def step(earlier: Tensor) -> tuple[Tensor, Tensor]:
            wide = torch.cat([earlier, x.movedim(dim, 1)], 1)
            return apply(wide.movedim(1, dim)), wide[:, 1:]

        return self.step.advance(step)

    def scan(self, fn: Callable[..., Any], *tensors: Tensor, values: int | None = None, **options: Any) -> Tensor:
        return self.step.advance(lambda state: fn(*tensors, *options.get("weights", ()), state=state))


def _differs() -> NoReturn:
    raise CannotSplit("its layers do something else for a new token than for the prompt")
