"""All that a module's code can reach and depend on: to notice when it changes, and to undo what a trace did to it."""

import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from operator import is_, methodcaller
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from seqpar._compat.deepspeed import BOOKKEEPING, is_partitioned
from seqpar._compat.torch import global_hook_tables
from seqpar.models.arguments import LEAF, PLAIN

# Their own workings are taken never to change, though what they are given may.
_SETTLED = {"torch", "seqpar"}
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
# Beyond a module's own parts, this many objects are followed, the nearest first; and the first items of a container.
_MOST_OBJECTS, _MOST_ITEMS = 3000, 256


def package_of(value: Any) -> str:
    """The top-level package in which a function's code, or an object's class, was written."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    # A wrapper takes the name of what it wraps, but not its globals.
    name = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    return (name or "").partition(".")[0]


class State:
    """What was reachable from `module` and `others`: attributes, hooks, configs, classes, closures, named globals."""

    def __init__(self, module: nn.Module | None, *others: Any) -> None:
        self._tables: list[Mapping] = []
        self._lists: list[list | set | deque] = []
        self._slots: dict[tuple[int, str], Mapping] = {}
        self._cells: list[CellType] = []
        self._own = set() if module is None else set(map(id, module.modules()))
        self._packages = set() if module is None else set(map(package_of, module.modules())) - _SETTLED
        self._walk([module, *others, *global_hook_tables()])
        self._names = [name for _, name in self._slots]
        self._note(self._read())

    def holds(self) -> bool:
        """Whether all is as it was. Tensors count by their shapes, since no trace reads their values."""
        now = self._read()
        if list(map(id, now)) == self._ids:
            return True
        if len(now) != len(self._seen) or not all(map(_alike, map(_summary, now), self._seen)):
            return False
        self._note(now)
        return True

    def _note(self, values: list[Any]) -> None:
        # What is held cannot pass its id to another object.
        self._ids, self._seen = list(map(id, values)), list(map(_summary, values))

    def _read(self) -> list[Any]:
        return [
            *chain.from_iterable(map(methodcaller("values"), self._tables)),
            *chain.from_iterable(self._lists),
            *map(len, chain(self._tables, self._lists)),
            *map(_look_up, self._slots.values(), self._names),
            *map(_contents, self._cells),
        ]

    def saved(self) -> "Snapshot":
        tables = [table for table in (*self._tables, *self._lists) if hasattr(table, "clear")]
        slots = [(table, name) for table, name in zip(self._slots.values(), self._names, strict=True)]
        return Snapshot(tables, slots, self._cells)

    def _walk(self, roots: Iterable[Any]) -> None:
        waiting, seen = deque(roots), dict[int, Any]()
        most = _MOST_OBJECTS + 20 * len(self._own)
        while waiting:
            value = waiting.popleft()
            if isinstance(value, LEAF) or id(value) in seen:
                continue
            if len(seen) < most or id(value) in self._own:
                seen[id(value)] = value
                waiting.extend(self._visit(value))

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict):
            self._tables.append(value)
            return list(dict.values(value))[: None if len(value) < 8 * _MOST_ITEMS else _MOST_ITEMS]
        if isinstance(value, list | set | deque):
            self._lists.append(value)
        if isinstance(value, list | set | deque | tuple):
            return [x for x, _ in zip(value, range(_MOST_ITEMS), strict=False)]
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType) or type(value).__name__ == "builtin_function_or_method":
            owner = getattr(value, "__self__", None)
            return getattr(value, "__func__", None), None if isinstance(owner, ModuleType) else owner
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, nn.Module) and id(value) not in self._own:
            return [self._slot(vars(value), name) for name in vars(value) if name[0] != "_"]
        if isinstance(value, nn.Module):
            if is_partitioned(value):
                return (
                    *(self._slot(vars(value), name) for name in vars(value).keys() - BOOKKEEPING),
                    self._slot(vars(value), "forward"),
                    type(value),
                )
            return vars(value), type(value)
        is_settings = "Config" in type(value).__name__ or is_dataclass(value) or "Namespace" in type(value).__name__
        if package_of(value) not in _SETTLED and (is_settings or self._is_the_models(type(value).__module__)):
            return getattr(value, "__dict__", None), type(value)
        return ()

    def _is_the_models(self, name: str) -> bool:
        """Whether a Python module is the user's, or of the model's package. A logger's insides are left alone."""
        package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or ""
        is_library = package in _SETTLED or package in sys.stdlib_module_names or file.startswith(_INSTALLED)
        return package in self._packages or not is_library

    def _class(self, kind: type) -> Iterable[Any]:
        if kind in (nn.Module, object) or not kind.__flags__ & _HEAP_TYPE:
            return ()
        self._tables.append(vars(kind))
        # A library's classes have many methods that no forward calls.
        is_library = kind.__module__.startswith(("transformers.", "peft.")) or not self._is_the_models(kind.__module__)
        methods = [x for name, x in vars(kind).items() if name in ("forward", "__call__") or not is_library]
        return *methods, *kind.__bases__

    def _function(self, function: FunctionType) -> Iterable[Any]:
        self._cells += function.__closure__ or ()
        found = [*map(_contents, function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        file = function.__code__.co_filename
        if not self._is_the_models(function.__globals__.get("__name__") or ""):
            return found
        names = _names_in(function.__code__)
        for name in names & function.__globals__.keys():
            value = self._slot(function.__globals__, name)
            if isinstance(value, ModuleType):
                found += [self._slot(vars(value), inner) for inner in names & vars(value).keys()]
            elif package_of(function) != "transformers" or not _is_elsewhere(value, file):
                found.append(value)
        return found

    def _slot(self, table: Mapping, name: str) -> Any:
        self._slots[id(table), name] = table
        return table.get(name)


class Snapshot:
    """Copies of containers and variables, to put back."""

    def __init__(self, containers: list[Any], slots: list[tuple[Any, str]], cells: list[CellType]) -> None:
        self._containers = [(x, list(dict.items(x)) if isinstance(x, dict) else list(x)) for x in containers]
        self._slots = [(table, name, table[name]) for table, name in slots if name in table]
        self._cells = [(cell, _contents(cell)) for cell in cells]

    def restore(self) -> list[Any]:
        """Returns the numbers and texts that had been written since."""
        written: list[Any] = []
        for container, items in self._containers:
            is_dict = isinstance(container, dict)
            now = list(dict.values(container) if is_dict else container)
            if len(now) != len(items) or not all(map(is_, now, (x for _, x in items) if is_dict else items)):
                written += now
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for table, name, value in self._slots:
            if table.get(name) is not value:
                written.append(table.get(name))
                table[name] = value
        for cell, value in self._cells:
            if _contents(cell) is not value:
                written.append(_contents(cell))
                cell.cell_contents = value
        return [x for x in written if isinstance(x, int | float | str)]


_HEAP_TYPE = 1 << 9


def _is_elsewhere(value: Any, file: str) -> bool:
    """Whether this is one of transformers' own functions or classes, from another file."""
    if isinstance(value, FunctionType):
        return package_of(value) == "transformers" and value.__code__.co_filename != file
    return isinstance(value, type) and value.__module__.startswith("transformers.")


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _look_up(table: Mapping, name: str) -> Any:
    return table.get(name)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


class _Sizes(tuple):
    pass


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor):  # an engine resizes parameters as it gathers them
        return _Sizes(() if isinstance(value, nn.Parameter) else (value.shape, value.dtype))
    return value


def _alike(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, (*PLAIN, _Sizes)) and a == b)
