"""A result that a split model does not make."""

from typing import Any, NoReturn

from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.models.arguments import leaves


class Withheld:
    """Few callers read it, so the refusal waits for the reading."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SeqparError(self._message)

    __getitem__ = __iter__ = __len__ = __neg__ = __matmul__ = __array__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> NoReturn:
        next(x for x in leaves((args, kwargs)) if isinstance(x, cls))._refuse()

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()
