"""What a model's forward reads from its modules: tensors, which become inputs of the graph, and settings."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from seqpar._compat.torch import hook_tables
from seqpar._compat.tracing import fsdp_hook_numbers, tensor_tables
from seqpar.errors import SeqparError

_PLAIN = bool, int, float, str, type(None)


def describe(x: Tensor) -> Hashable:
    return tuple(x.shape), x.dtype, x.device, x.requires_grad


def read(model: nn.Module) -> tuple[list[Tensor], Hashable]:
    """Each of the model's tensors once, and a key that changes when a graph captured from it may be out of date."""
    tensors: dict[int, tuple[int, Tensor]] = {}
    key: list[Hashable] = []
    for module in model.modules():
        key.append((id(module), *(number for table in hook_tables(module) for number in table)))
        for table in tensor_tables(module):
            for name, value in table.items():
                if isinstance(value, _PLAIN):
                    key.append((name, value))
                elif isinstance(value, list | tuple):
                    key.append((name, *(x if isinstance(x, _PLAIN) else id(x) for x in value)))
                elif isinstance(value, Tensor):
                    key.append((name, tensors.setdefault(id(value), (len(tensors), value))[0], describe(value)))
    return [x for _, x in tensors.values()], tuple(key)


@contextmanager
def standing_in(model: nn.Module, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> Iterator[None]:
    """Exchange the model's tensors, take FSDP2's hooks off, and refuse a block that sets an attribute."""
    swap = {id(x): stand_in for x, stand_in in zip(tensors, stand_ins, strict=True)}
    modules = dict(model.named_modules(prefix=type(model).__name__))
    tables = [(path, table) for path, module in modules.items() for table in tensor_tables(module)]
    before = [
        (table, dict(table)) for module in modules.values() for table in (*tensor_tables(module), *hook_tables(module))
    ]
    containers = [
        (f"{path}.{name}", x, x.copy())
        for path, module in modules.items()
        for name, x in vars(module).items()
        if type(x) in (list, dict) and not any(x is table for table in tensor_tables(module))
    ]
    try:
        for module in modules.values():
            for number in fsdp_hook_numbers(module):
                for table in hook_tables(module):
                    table.pop(number, None)
        for _, table in tables:
            table.update({name: swap[id(x)] for name, x in table.items() if isinstance(x, Tensor)})
        given = [dict(table) for _, table in tables]
        yield
        for (path, table), old in zip(tables, given, strict=True):
            for name, value in table.items():
                if name not in old or not (value is old[name] or (isinstance(value, _PLAIN) and value == old[name])):
                    raise SeqparError(f"its forward assigns to {path}.{name}, which a graph would never do again")
        for name, x, copy in containers:
            if _members(x) != _members(copy):
                raise SeqparError(f"its forward changes {name}, which a graph would never do again")
    finally:
        for _, x, copy in containers:
            x.clear()
            (x.update if isinstance(x, dict) else x.extend)(copy)
        for table, old in before:
            table.clear()
            table.update(old)


def _members(container: list | dict) -> list[int]:
    return [id(x) for x in (container.values() if isinstance(container, dict) else container)]


def unsharded(model: nn.Module, run: Callable[[], Any]) -> Any:
    """`run()` between the FSDP2 hooks of all submodules, which one graph would otherwise never set off."""
    sharded = [
        (module, numbers)
        for module in model.modules()
        if module is not model and (numbers := fsdp_hook_numbers(module))
    ]
    for module, numbers in sharded:
        for number in numbers & hook_tables(module).before_forward.keys():
            hook_tables(module).before_forward[number](module, (), {})
    output = run()
    for module, numbers in reversed(sharded):
        for number in numbers & hook_tables(module).after_forward.keys():
            changed = hook_tables(module).after_forward[number](module, (), output)
            output = output if changed is None else changed
    return output
