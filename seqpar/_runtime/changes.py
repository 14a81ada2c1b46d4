"""The one place where seqpar alters a model: a stack of changes that can be undone."""

from collections.abc import Callable, MutableMapping
from functools import partial, update_wrapper
from typing import Any, Generic, Self, TypeVar

from torch import nn

from seqpar._compat.torch import CALL_OVERRIDE, own_call

T = TypeVar("T")


class _Absent:
    pass


class Changes:
    """As a context, it undoes its changes at the end. One that a model holds follows its copies and pickles."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, Any, Any]] = []

    def set(self, owner: Any, name: Any, value: Any) -> None:
        """An entry of a dict, or an attribute in an object's own table."""
        table = _table(owner)
        self._made.append((owner, name, table.get(name, _Absent)))
        table[name] = value

    def remove(self, owner: Any, name: Any) -> None:
        if name in (table := _table(owner)):
            self._made.append((owner, name, table.pop(name)))

    def around(self, module: nn.Module, name: str, through: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        """A method, such as forward, becomes `through(*first, method, ...)`, inside the hooks. Returns `method`."""
        # Unlike a closure, a partial follows a deep copy of the model.
        inner = vars(module).get(name) or partial(_as_the_class_has_it, module, name)
        outer = update_wrapper(partial(through, *first, inner), getattr(module, name), ("__name__", "__doc__"), ())
        self.set(module, name, outer)
        return inner

    def around_call(self, module: nn.Module, through: Callable[..., Any], *first: Any) -> None:
        """The same for the module's whole call, its hooks included."""
        self.set(module, CALL_OVERRIDE, partial(through, *first, own_call(module)))

    def undo(self) -> None:
        while self._made:
            owner, name, before = self._made.pop()
            if before is _Absent:
                _table(owner).pop(name, None)
            else:
                _table(owner)[name] = before

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _as_the_class_has_it(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looked up at each call, since the class may be patched later."""
    return getattr(type(module), name)(module, *args, **kwargs)


def _table(owner: Any) -> MutableMapping:
    return owner if isinstance(owner, dict) else vars(owner)


class Unsaved(Generic[T]):
    """A value of this process, such as a mesh. A copy of its holder shares it, and a pickle comes back with None."""

    def __init__(self, value: T | None = None) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce__(self) -> tuple:
        return Unsaved, ()
