"""How a trace of a model takes over the calls that the model makes to seqpar itself."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from seqpar._compat.torch import dispatch_mode

F = TypeVar("F", bound=Callable[..., Any])


def traced_as(method: str) -> Callable[[F], F]:
    """Under a trace, the function's calls go to this method of the trace, so that nothing is sent or tiled."""

    def decorate(function: F) -> F:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            stand_in = None if torch.compiler.is_compiling() else getattr(dispatch_mode(), method, None)
            return (stand_in or function)(*args, **kwargs)

        return cast(F, call)

    return decorate
