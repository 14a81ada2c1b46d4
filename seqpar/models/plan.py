"""A plan: for each module, how it is split and why. And the ways in which users change one."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from torch import nn

from seqpar._compat.torch import hook_tables
from seqpar._compat.transformers import belongs_to_an_engine, forward_under_engines
from seqpar.errors import SeqparError
from seqpar.models.origins import KERNEL_PACKAGES, is_users, package_of

Style = Literal["shard", "exchange", "gather"]
CHOICES = "shard", "gather"
BY_THE_PLAN = "the plan says so"
_rules: dict[type, str] = {}


class Entry(NamedTuple):
    style: Style
    reason: str


@dataclass(frozen=True, repr=False)
class Plan(Mapping[str, Entry]):
    """A mapping from a module's name to its `style` and the `reason` for it. Printing it gives a table.

    A module that is not listed runs as the one that holds it does.
    """

    entries: Mapping[str, Entry]
    whole_share: float  # of the activations' bytes, the part that every rank computes for the whole sequence
    memory: str | None = None  # what the layers kept in the latest pass
    prefixes: str | None = None  # whether its rows were computed once where they start alike, or why not

    def __getitem__(self, name: str) -> Entry:
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        # Modules that differ in their numbers alone share a line.
        alike: dict[tuple[str, Entry], list[str]] = {}
        for name, entry in self.entries.items():
            alike.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1), entry), []).append(name)
        rows = [(_together(pattern, names) or "(the model)", *entry) for (pattern, entry), names in alike.items()]
        width = max((len(row[0]) for row in rows), default=0)
        lines = [
            f"{name:<{width}}  {style:<8}  {reason}" for name, style, reason in [("module", "style", "why"), *rows]
        ]
        lines += [f"Memory: {self.memory}"] * bool(self.memory) + [f"Prefixes: {self.prefixes}"] * bool(self.prefixes)
        return "\n".join([*lines, f"Not split: {self.whole_share:.0%} of the activations"])


def _together(pattern: str, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    before, _, after = pattern.partition("*")
    numbers = sorted(int(name.removeprefix(before).removesuffix(after)) for name in names)
    is_run = numbers == list(range(numbers[0], numbers[-1] + 1))
    return f"{before}{f'{numbers[0]}-{numbers[-1]}' if is_run else ','.join(map(str, numbers))}{after}"


def register_rule(module_class: type[nn.Module], style: str) -> None:
    """Say how every module of a class is to be split, where seqpar cannot find that out or should not try.

    Args:
        module_class: Your class. A subclass that keeps its `forward` follows the same rule.
        style: "shard" promises that its `forward` works on each token apart, as a fused kernel or a mixture of experts
            may; nothing checks that promise but `seqpar.check`. "gather" runs it on the whole sequence.

    Example:
        >>> class Routed(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.index_put((x[..., 0] > 0,), -x[x[..., 0] > 0])
        >>> seqpar.register_rule(Routed, "shard")
    """
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise SeqparError(f"register_rule got {module_class!r}. Pass a subclass of nn.Module, not an instance.")
    _rules[module_class] = _checked(module_class.__name__, style)


def registered_rules() -> tuple:
    return tuple(_rules.items())


def checked_overrides(plan: object, names: Collection[str], prefix: str = "") -> dict[str, str]:
    """The patterns of `plan=`, with their styles. `names` are those of the modules that it may speak of."""
    if plan is None:
        return {}
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise SeqparError(f"plan={plan!r} must map module names to styles, such as {{'layers.*.adapter': 'gather'}}.")
    # A plan that explain gave may be passed back. What it found safe is examined again, and not taken on trust.
    asked = {
        name: x.style if isinstance(x, Entry) else x
        for name, x in plan.items()
        if not isinstance(x, Entry) or x.style == "gather"
    }
    styles = {pattern.removeprefix(prefix): _checked(pattern, style) for pattern, style in asked.items()}
    for pattern in styles:
        if not any(matches(name, pattern) for name in names):
            raise SeqparError(
                f"plan names {pattern!r}, which matches no layer, nor a module inside or beside the layers. Use the "
                "names in named_modules(), with * for one part of a name."
            )
    return styles


def _checked(what: str, style: object) -> str:
    if style not in CHOICES:
        raise SeqparError(f"The style {style!r} for {what} is not known. Use 'shard' or 'gather'.")
    return str(style)


def matches(name: str, pattern: str) -> bool:
    """Wrappers for checkpointing and compiling do not count as a part of the name."""
    parts, wanted = (
        [p for p in text.split(".") if p not in ("_checkpoint_wrapped_module", "_orig_mod")] for text in (name, pattern)
    )
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def joined(name: str, path: str) -> str:
    return ".".join(filter(None, (name, path)))


def is_in(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def styles_in(module: nn.Module, name: str, overrides: Mapping[str, str]) -> dict[str, str]:
    """What `plan=` and the rules say of the module called `name` and of those inside, by their names within it."""
    styles = {}
    for path, inner in module.named_modules():
        asked = [style for pattern, style in overrides.items() if matches(joined(name, path), pattern)]
        if style := asked[-1] if asked else _style_by_rule(inner):
            styles[path] = style
    return styles


def _style_by_rule(module: nn.Module) -> str | None:
    """The style "skip" is "shard" for a module whose result is like its input, so that a trace need not run it."""
    for kind in type(module).__mro__:
        if _rules.get(kind) == "gather":
            return "gather"
    forward = forward_under_engines(module) or module.forward
    vouched = [getattr(kind, "forward", None) for kind in type(module).__mro__ if kind in _rules]
    is_registered = getattr(forward, "__func__", forward) in vouched
    name, package = type(module).__name__, package_of(forward)
    is_kernel = package in KERNEL_PACKAGES and (
        isinstance(module, nn.Linear) or name.endswith(("RMSNorm", "LayerNorm", "MLP"))
    )
    is_stock = package == "transformers" or (
        package_of(type(module).forward) == "transformers" and not is_users(forward)
    )
    is_experts = is_stock and name.endswith("Experts")
    if not (is_registered or is_kernel or is_experts):
        return None
    # A rule speaks for the class, and not for what has been hung on it.
    hooks = [hook for inner in module.modules() for table in hook_tables(inner) for hook in table.values()]
    if not all(map(belongs_to_an_engine, hooks)):
        return None
    if is_registered:
        return "shard"
    trusted = {"torch", "peft", package, *KERNEL_PACKAGES, *["transformers"] * is_experts}
    return "skip" if all(package_of(inner.forward) in trusted for inner in module.modules()) else None
