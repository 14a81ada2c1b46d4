"""Taking over calls of torch's flex_attention, which has no `__torch_function__` hook before it checks its lengths.

Callers hold the function itself, so for the time of a pass its code is replaced. Tested with torch 2.13.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from types import FunctionType
from typing import Any

from torch.nn.attention import flex_attention as module


def _copy(function: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function, updated=())


# These two stay torch's own.
flex_attention, create_block_mask = _copy(module.flex_attention), _copy(module.create_block_mask)
for _each in (flex_attention, create_block_mask):
    del _each.__wrapped__


@contextmanager
def redirected(name: str, to: Callable[..., Any]) -> Iterator[None]:
    """In this block, calls of the module's function `name` go to `to`."""
    function, alias = getattr(module, name), f"_seqpar_{name}"
    before = function.__code__, vars(module).get(alias)
    function.__code__, vars(module)[alias] = _STUBS[name].__code__, to
    try:
        yield
    finally:
        function.__code__, vars(module)[alias] = before


# They run with the globals of torch's module.
_STUBS = {
    "flex_attention": lambda *args, **kwargs: globals()["_seqpar_flex_attention"](*args, **kwargs),
    "create_block_mask": lambda *args, **kwargs: globals()["_seqpar_create_block_mask"](*args, **kwargs),
}
