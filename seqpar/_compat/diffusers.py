"""The private names of diffusers that seqpar uses. Tested with diffusers 0.43."""

from collections.abc import Callable
from typing import Any


def attention_backends() -> dict[Any, Callable[..., Any]]:
    """The table in which `dispatch_attention_fn` finds a back end's function, by a name whose `value` is text."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    return _AttentionBackendRegistry._backends


def has_own_context_parallelism(model: Any) -> bool:
    return getattr(model._parallel_config, "context_parallel_config", None) is not None
