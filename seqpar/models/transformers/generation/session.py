"""One call of transformers' `generate`. Its first forward pass is split, and the later ones read the split cache."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DynamicCache

from seqpar._runtime.changes import Changes
from seqpar.errors import SeqparError, SeqparWarning
from seqpar.mesh import resolve
from seqpar.models.arguments import tensors_in
from seqpar.models.plan import is_in
from seqpar.models.transformers.generation.cache import CannotSplit, Recorder, SplitCache
from seqpar.models.transformers.generation.step import Step
from seqpar.models.transformers.marks import Marks, main_input
from seqpar.models.transformers.padding import SCORED, SKIPS_PADDING
from seqpar.models.withheld import CACHES, missing_cache, with_value

# These make `generate` feed several new tokens at once, take some back, or ask for what no rank holds.
_WHOLE_WITH = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "cache_implementation", "custom_generate"),
)
_BY_ROW = "input_ids", "attention_mask", "position_ids"
# A rank may have its own of these.
_NOT_COMPARED = "streamer", "tokenizer"


class Session:
    """`parallel` is the split model. Where the generation cannot be split, its forward passes run whole."""

    def __init__(self, parallel: Any) -> None:
        self.parallel, self.mesh = parallel, resolve(parallel.mesh.value)
        self.cache: SplitCache | None = None
        self.is_whole = False

    def generate(self, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        given = kwargs.get("generation_config")
        configs = [each.to_diff_dict() for each in (self.parallel.model.generation_config, given) if each is not None]
        settings = {name: x for each in (*configs, kwargs) for name, x in each.items() if name not in _NOT_COMPARED}

        def check() -> None:
            if settings.get("max_time") is not None:
                raise SeqparError("With max_time, the ranks would stop at different tokens. Use max_new_tokens.")

        with self.parallel.started(settings | {"inputs": args or settings.get("inputs")}, "generate", check):
            if given := [name for name in _WHOLE_WITH if settings.get(name) not in (None, False, "dynamic")]:
                self._go_whole(f"it is given {given[0]}")
            try:
                return method(*args, **kwargs)
            finally:
                if self.cache is not None:
                    self.cache.is_open = False

    def forward(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        cache = next((kwargs[name] for name in CACHES if kwargs.get(name) is not None), None)
        if self.cache is not None and cache is self.cache:
            with Changes() as changes, Step(self.parallel.anatomy, cache).running():
                changes.set(self.parallel, "is_off", True)
                return self._alike(forward(**kwargs))
        if self.cache is None and not self.is_whole:
            if cache is None and not kwargs.get("use_cache"):
                return self._alike(self.parallel.split(forward, kwargs))
            try:
                return self._alike(self._prefill(forward, kwargs, cache))
            except CannotSplit as error:
                self._go_whole(error.reason)
        return self._alike(self.parallel.unsplit(forward, **kwargs))

    def _prefill(self, forward: Callable[..., Any], kwargs: dict[str, Any], given: Any) -> Any:
        parallel, main, mask = self.parallel, main_input(kwargs), kwargs.get("attention_mask")
        if main is None or not (mask is None or (isinstance(mask, Tensor) and mask.shape == main.shape[:2])):
            raise CannotSplit("it goes on from a cache, or has a mask that is not [B, S]")
        if type(given) is not DynamicCache:
            raise CannotSplit("its cache is of another class than DynamicCache")
        if _holds_tokens(given):
            raise CannotSplit("it goes on from a cache")
        if Marks(kwargs).starts is not None:  # with a cache, the stock model reads few such marks
            raise CannotSplit("its positions jump, or it marks packed documents in another way")
        if "chunked_attention" in (getattr(parallel.anatomy.config, "layer_types", None) or ()):
            raise CannotSplit("its attention is in chunks")
        asked = {name: x for name, x in kwargs.items() if name not in (*CACHES, "logits_to_keep")}
        asked, prompts = _distinct(asked | {"use_cache": False}, len(main))
        last = torch.zeros(prompts.max() + 1, main.shape[1], dtype=torch.bool, device=main.device)
        last[:, -1] = True
        recorder = Recorder(SplitCache(main.shape[1], prompts), Marks(asked).real)
        with Changes() as changes:
            changes.set(parallel, "recorder", recorder)
            output = parallel.split(forward, asked | {SCORED: last, SKIPS_PADDING: True})
        for name, entry in parallel.split_plan().items():
            if entry.style == "gather" and any(is_in(name, layer) for layer in parallel.anatomy.layers):
                raise CannotSplit(f"{name} needs all tokens")
        if not {getattr(layer, "sliding_window", None) for layer in given.layers} <= {None, *recorder.windows}:
            raise CannotSplit("its cache forgets tokens that its mask does not hide")
        self.cache, logits = recorder.cache, output["logits"]
        output = with_value(output, "logits", logits[torch.from_numpy(prompts).to(logits.device)])
        return with_value(output, missing_cache(output) or CACHES[0], self.cache)

    def _go_whole(self, reason: str) -> None:
        self.is_whole = True
        if self.mesh.sp_size > 1:
            message = f"This generation runs whole on every rank, and saves neither time nor memory: {reason}."
            warnings.warn(message, SeqparWarning, stacklevel=2)

    def _alike(self, output: Any) -> Any:
        """Some kernels round differently from run to run, and the ranks must still choose one token."""
        if self.mesh.sp_size > 1:
            output["logits"] = output["logits"].contiguous()
            dist.broadcast(output["logits"], group=self.mesh.sp_group, group_src=0)
        return output


def _holds_tokens(cache: DynamicCache) -> bool:
    """A cache of recurrences alone counts none."""
    is_recurrent = bool(cache.layers) and all(cache.is_linear)
    return bool(cache.has_previous_state() if is_recurrent else cache.get_seq_length())


def _distinct(kwargs: dict[str, Any], rows: int) -> tuple[dict[str, Any], np.ndarray]:
    """Return the arguments with each prompt once, and for each row the number of its prompt."""
    tensors = {name: x for name, x in kwargs.items() if tensors_in(x)}
    if not all(name in _BY_ROW and isinstance(x, Tensor) and x.shape[-2:-1] == (rows,) for name, x in tensors.items()):
        return kwargs, np.arange(rows)
    keys = torch.cat([x.movedim(-2, 0).flatten(1).long() for x in tensors.values()], 1).cpu().numpy()
    numbers: dict[bytes, int] = {}
    prompts = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in keys])
    firsts = torch.from_numpy(np.unique(prompts, return_index=True)[1])
    return kwargs | {name: x.index_select(-2, firsts.to(x.device)) for name, x in tensors.items()}, prompts
