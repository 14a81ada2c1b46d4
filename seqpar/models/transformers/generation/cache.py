"""What a split generation remembers of its tokens, and the stand-in for a cache that transformers sees."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from seqpar.collectives.picks import Picks
from seqpar.errors import SeqparError
from seqpar.layout import Layout, runs_by_rank
from seqpar.models.transformers.generation.keys import Keys, Shares, stretches_of
from seqpar.models.transformers.own_attention import OwnAttention
from seqpar.models.transformers.packing import Packing
from seqpar.parallel.options import Options
from seqpar.parallel.scan import scan_to_states


class CannotSplit(SeqparError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The generation cannot be split: {reason}. Use model.generate, which runs whole on each rank."
        )
        self.reason = reason


class SplitCache(Cache):
    """It counts tokens, as the model's code expects. Attention, convolutions and recurrences keep the rest in it."""

    is_compileable = is_croppable = False
    is_sliding = is_linear = is_dummy = (False,)  # type: ignore[assignment]

    def __init__(self, length: int, prompts: np.ndarray) -> None:
        """`prompts` has, for each row of the generation, its row in the prefill."""
        super().__init__(layers=[])
        self.length, self.prompts, self.is_open = length, prompts, True
        self.keys: list[Keys] = []  # for each call of attention in a pass, in order
        self.states: list[Tensor] = []  # the same for convolutions and recurrences. Every rank has all, by row.

    @property
    def nbytes(self) -> int:
        """The memory that this rank holds."""
        return sum(each.nbytes for each in self.keys) + sum(x.nbytes for x in self.states)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.get_seq_length()
        return key_states, value_states

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        if not self.is_open:
            raise SeqparError(
                "The cache that seqpar.generate returns holds one rank's share, and cannot be passed back. Pass all "
                "the tokens so far as a new prompt."
            )
        return self.length

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.get_seq_length() + 1, 0

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beams change places only with others of their prompt."""
        self.states = [x[beam_idx.to(x.device)] for x in self.states]
        for each in self.keys:
            each.reorder(beam_idx)

    def __repr__(self) -> str:
        return f"this rank's share of a cache of {self.length} tokens"


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise CannotSplit(f"the model calls {name} of its cache")


for _name, _method in vars(Cache).items():
    if callable(_method) and not _name.startswith("_") and _name not in vars(SplitCache):
        setattr(SplitCache, _name, partial(_refuse, _name))


class Recorder:
    """It fills a cache during a split pass. `packing` is that of the layer which is running, if it has one."""

    def __init__(self, cache: SplitCache, real: Tensor | None) -> None:
        self.cache = cache
        self.packing: Packing | None = None
        self._shares: dict[tuple[Layout, int | None], Shares] = {}
        self._real = None if real is None else real.numpy()[cache.prompts]

    @property
    def windows(self) -> set[int | None]:
        return {window for _, window in self._shares}

    def start(self) -> None:
        """A pass may start again."""
        self.cache.keys, self.cache.states = [], []

    def attention(self, k: Tensor, v: Tensor, layout: Layout, options: Options) -> None:
        is_plain = options.attn_mask is options.rule is None and not isinstance(options.kernel, OwnAttention)
        if not (is_plain and options.causal):
            raise CannotSplit("its attention has a function, a mask or a bias of its own")
        if (key := (layout, options.window)) not in self._shares:
            length, places = self.cache.length, self._places(len(k))
            seen = np.broadcast_to(np.arange(length) > length - (options.window or length + 1), places.shape)
            stretches = stretches_of(places, seen if self._real is None else seen & self._real)
            self._shares[key] = Shares(runs_by_rank(layout, len(k)), stretches, bool(options.window), layout.mesh)
        self.cache.keys.append(Keys(k, v, self._shares[key], layout.mesh))

    def halo(self, x: Tensor, layout: Layout, dim: int, before: int) -> None:
        """Keep the last tokens of each row, [B, before, ...], with zeros before its first."""
        rows, mesh = x.movedim(dim, 1), layout.mesh
        last = self._places(len(x))[:, max(self.cache.length - before, 0) :]
        picks = Picks(runs_by_rank(layout, len(x)), [last.flatten()] * mesh.sp_size, mesh, "cache")
        found = picks(rows.flatten(0, 1)).unflatten(0, last.shape)
        self.cache.states.append(
            torch.cat([found.new_zeros(len(last), before - last.shape[1], *rows.shape[2:]), found], 1)
        )

    def scan(
        self, fn: Callable[..., Any], *tensors: Tensor, layout: Layout, values: int | None, **options: Any
    ) -> Tensor:
        if values is None:
            raise CannotSplit("its recurrence cannot go on from a state")
        y, states = scan_to_states(
            fn, tensors, options.get("weights", ()), values, layout, options.get("packed", False)
        )
        ends = (divmod(last, layout.seq_len) for last in self._places(len(y))[:, -1].tolist())
        self.cache.states.append(torch.stack([states[row, last + 1] for row, last in ends]))
        return y

    def _places(self, rows: int) -> np.ndarray:
        """Return [B, S]: for each place of the generation's rows, its token in the running layer."""
        places = np.arange(rows * self.cache.length) if self.packing is None else self.packing.row.places
        return places.reshape(-1, self.cache.length)[self.cache.prompts]
