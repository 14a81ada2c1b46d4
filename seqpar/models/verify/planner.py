"""Keeping a model's plan true: verdicts are remembered for as long as all that they rest on stays as it was."""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from seqpar.errors import SeqparWarning
from seqpar.models.arguments import LEAF, PLAIN, leaves
from seqpar.models.origins import has_users_forward, package_of
from seqpar.models.placement import Placements
from seqpar.models.plan import Entry, Plan, is_in, joined, registered_rules, styles_in
from seqpar.models.verify.records import Fault
from seqpar.models.verify.state import State
from seqpar.models.verify.trace import Subject
from seqpar.models.verify.verdicts import Lengths, Verdict, Verifier

# A module may go back and forth between states, such as training and evaluation, or adapters on and off.
_STATES, _VERDICTS = 4, 64
_DEVICES = "cpu", "cuda"
ON_SPLIT_TENSORS = "on split tensors, since it has code of yours that keeps or reads outside state"


@dataclass
class _Known:
    state: State
    rules: tuple
    styles: dict[str, str]
    is_open: bool
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)


class Question:
    """A call's arguments as a verdict depends on them, with the guesses at their token dims. It holds no tensor."""

    def __init__(self, given: Any, guesses: Iterable[Placements], whole: Lengths, shards: Collection[Lengths]) -> None:
        self.whole, self.shards, self.lengths = whole, shards, frozenset((whole, *shards))
        self.wanted = {each for each in self.lengths if all(each)}
        self.guesses = [(guess, _key(given, guess), _is_ambiguous(given, guess, whole)) for guess in guesses]
        self.has_objects = any(
            not isinstance(x, LEAF) and package_of(x) != "seqpar" and type(x).__name__ != "BlockMask"
            for x in leaves(given)
        )


class Planner:
    """For one model, whose parts are planned as they are called. A copy or a pickle of it starts afresh."""

    def __init__(self, overrides: Mapping[str, str], *, on_shards: bool = False) -> None:
        self.overrides, self.on_shards = overrides, on_shards
        self.follows_open_code = True  # its caller runs such code on split tensors, and needs no trace of it
        self._known: dict[Any, list[_Known]] = {}  # by module, the present state first
        self._current: set[Any] = set()
        self._rules = registered_rules()
        self.latest: dict[str, Verdict] = {}  # by the module's name
        self.styles: dict[str, dict[str, str]] = {}
        self._questions: dict[Hashable, Question] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple:
        return _fresh, (self.overrides, self.on_shards, self._warned)

    def for_one_call(self) -> "Planner":
        """Return a planner that knows nothing yet, and traces all code."""
        other = _fresh(self.overrides, self.on_shards, self._warned)
        other.follows_open_code = False
        return other

    def refresh(self, modules: Mapping[str, nn.Module]) -> bool:
        """Call it before a pass, with all that may be planned. Returns whether any of them has changed."""
        present = set(modules.values())
        changed = not present.issuperset(self._known)
        if changed or not self.latest.keys() <= modules.keys():
            self._known = {module: known for module, known in self._known.items() if module in present}
            self.latest = {name: verdict for name, verdict in self.latest.items() if name in modules}
        self._current, self._rules = set(), registered_rules()
        for module in self._known:
            changed |= self._find(module) != 0
        return changed

    def _find(self, module: nn.Module) -> int | None:
        """Put the state that the module is in first, and return where that stood; None if it is a new one."""
        for place, each in enumerate(known := self._known.get(module, [])):
            if each.rules == self._rules and each.state.holds():
                known.insert(0, known.pop(place))
                self._current.add(module)
                return place
        return None

    def question(self, key: Hashable, ask: Callable[[], Question]) -> Question:
        """Return `ask()`, which is kept for the calls of the kind `key`, unless that is None."""
        if key is None:
            return ask()
        if key not in self._questions:
            if len(self._questions) >= _VERDICTS:
                del self._questions[next(iter(self._questions))]
            self._questions[key] = ask()
        return self._questions[key]

    def forget(self, verdicts_only: bool = False) -> None:
        self._known, self._current, self.latest = {}, set(), self.latest if verdicts_only else {}

    def verdict(
        self, name: str | None, module: nn.Module, asked: Question, subject_for: Callable[[Placements], Subject]
    ) -> Verdict:
        """Return the verdict on a call of `module`, for the first guess that fits."""
        # A user's code may have changed something since the start of the pass.
        is_current = module in self._current and not self._known[module][0].state.has_users_code
        known = self._known[module][0] if is_current or self._find(module) is not None else self._learn(name, module)
        is_open = known.is_open or (known.state.has_users_code and asked.has_objects and "" not in known.styles)
        tried = []
        for guess, key, is_ambiguous in asked.guesses:
            verdict = known.verdicts.get((key, asked.lengths)) or known.verdicts.get(key)
            if verdict is None or not (verdict.fault or verdict.holds_at_any_length or verdict.lengths >= asked.wanted):
                verifier = self._verifier(module, known.styles, subject_for(guess), is_open)
                if verdict is None or not verifier.extend(verdict, asked.wanted):
                    verdict = verifier.verdict(asked.whole, asked.shards)
                    # No trace can try all the numbers that code may read from a tensor, or follow those that it stores.
                    has_numbers = verdict.whole.reads_numbers or (bool(verdict.whole.written) and not self.on_shards)
                    verdict.is_open = is_open or (known.state.has_users_code and has_numbers)
                    # A fault may be gone at another length, or come from sizes that happen to be equal.
                    by_length = verdict.fault and (verdict.fault.kind == "length" or is_ambiguous)
                    known.verdicts[(key, asked.lengths) if by_length or key in known.verdicts else key] = verdict
                    if len(known.verdicts) > _VERDICTS:
                        del known.verdicts[next(iter(known.verdicts))]
            tried.append(verdict)
            # What a caller has cut cannot be taken as whole, but among dims of size 1 any guess may be the right one.
            if verdict.fault is None or (
                self.on_shards and verdict.fault.kind != "dims" and min(map(min, asked.shards)) > 1
            ):
                break
        else:
            verdict = next((each for each in tried if each.fault and each.fault.kind != "dims"), tried[0])
        if name is not None:
            self.latest[name], self.styles[name] = verdict, known.styles
        return verdict

    def _learn(self, name: str | None, module: nn.Module) -> _Known:
        styles = styles_in(module, name or "", self.overrides)
        trusted = [module.get_submodule(path) for path in styles]
        state = State(module, trusted=trusted)
        is_open = state.is_open
        # What only the user's code reads cannot change a verdict that does not rest on that code.
        state = State(module, trusted=trusted, follows_users=False) if is_open and not self.on_shards else state
        self._known[module] = [_Known(state, self._rules, styles, is_open), *self._known.get(module, ())][:_STATES]
        self._current.add(module)
        return self._known[module][0]

    def _verifier(self, module: nn.Module, styles: dict[str, str], subject: Subject, is_open: bool) -> Verifier:
        """Code that may read and write anything is not run on made-up tensors, where a trace can do without it."""
        if is_open and self.follows_open_code:
            subject.hides_hooks = True
            unseen = [path for path, each in module.named_modules() if has_users_forward(each) and not self.on_shards]
            styles = dict.fromkeys(unseen, "skip") | styles
        return Verifier(subject, styles, self.on_shards)

    def plan(self, exchange: Entry) -> Plan:
        """From the latest verdicts. `exchange` stands for the modules that call attention."""
        entries: dict[str, Entry] = {}
        for name, verdict in self.latest.items():
            inside = dict.fromkeys(sorted(verdict.whole.attends), exchange)
            for path in sorted({path for path, _ in verdict.whole.mixes}):
                kinds = sorted(what for each, what in verdict.whole.mixes if each == path)
                inside[path] = Entry("exchange", " and ".join(kinds + [exchange.reason] * (path in inside)))
            inside |= {
                path: Entry("shard", "a rule or the plan says so")
                for path, style in self.styles.get(name, {}).items()
                if style != "gather"
            }
            faults = _faults(verdict)
            inside = {path: entry for path, entry in inside.items() if not any(is_in(path, each) for each in faults)}
            inside |= {path: Entry("gather", _why(name, path, fault)) for path, fault in faults.items()}
            why = ON_SPLIT_TENSORS if verdict.is_open else "it works on each token apart"
            entries[name] = Entry("shard", why + ", but for the parts below" * bool(inside and not verdict.is_open))
            entries |= {joined(name, path): entry for path, entry in inside.items()}
        return Plan(entries, self.whole_share())

    def whole_share(self, beside: int = 0, split: int = 0) -> float:
        """Return the share of the bytes that is not split, with `beside` more of that kind and `split` of the other."""
        sizes = {name: sum(verdict.whole.bytes_made.values()) for name, verdict in self.latest.items()}
        whole, total = beside, beside + split
        for name, verdict in self.latest.items():
            # A trace that failed has seen only a part, so the largest of its siblings stands for it.
            siblings = [size for other, size in sizes.items() if other.rpartition(".")[0] == name.rpartition(".")[0]]
            size = max(*siblings, 1) if verdict.whole.error and name.rpartition(".")[2].isdigit() else sizes[name]
            faults, made = _faults(verdict), verdict.whole.bytes_made.items()
            whole += (
                max(size, 1)
                if "" in faults
                else sum(n for path, n in made if any(is_in(path, each) for each in faults))
            )
            total += max(size, 1)
        return whole / max(total, 1)

    def warn(self, names: Collection[str], message: Callable[[list[str], str, float], str]) -> None:
        """Once for each of `names` that gathers unasked. `message` gets those, the first one's reason, and the cost."""
        gathering = [(name, each) for name, each in self.latest.items() if each.fault or each.gathered]
        faults = {
            joined(name, path): (name, _why(name, path, fault))
            for name, verdict in gathering
            for path, fault in _faults(verdict).items()
            if name in names and self.styles.get(name, {}).get(path) != "gather"
        }
        if not self._warned.issuperset(faults):
            first = next(path for path in faults if path not in self._warned)
            self._warned.update(faults)
            owners = list(dict.fromkeys(name for name, _ in faults.values()))
            text = message(owners, f"{first or 'the module'}: {faults[first][1]}", self.whole_share())
            warnings.warn(text, SeqparWarning, stacklevel=3)


def _fresh(overrides: Mapping[str, str], on_shards: bool, warned: set[str]) -> Planner:
    planner = Planner(overrides, on_shards=on_shards)
    planner._warned = warned
    return planner


def _faults(verdict: Verdict) -> Mapping[str, Fault]:
    if verdict.is_open:
        return {}
    return verdict.gathered if verdict.fault is None else {"": verdict.fault}


def _why(name: str, path: str, fault: Fault) -> str:
    return fault.reason if is_in(path, fault.module) else f"in {joined(name, fault.module)}, {fault.reason}"


def _is_ambiguous(given: Any, guess: Placements, whole: Lengths) -> bool:
    tensors = [x for x in leaves(given) if isinstance(x, Tensor)]
    return any(x.shape.count(whole[0]) != (shard is not None) for x, shard in zip(tensors, guess, strict=True))


def kind_of(given: tuple[tuple, dict]) -> tuple | None:
    """Return all of a call's arguments that its question depends on, or None if one of them may hold anything."""
    key: list[Any] = [len(given[0]), *given[1], torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _DEVICES)]
    for x in leaves(given):
        if isinstance(x, Tensor):
            key += x.shape, x.dtype, x.device, x.requires_grad, vars(x).get("placement")
        elif isinstance(x, PLAIN):
            key += type(x), x
        elif type(x).__module__.startswith("seqpar."):
            key.append(type(x))
        else:
            return None
    return tuple(key)


def _key(given: Any, guess: Placements) -> Hashable:
    """All that a verdict depends on among the arguments, but for the number of tokens."""
    shards = iter(guess)

    def summary(x: Any) -> tuple:
        if isinstance(x, Tensor):
            shard = next(shards)
            shape = x.shape if shard is None else shard.shape_at(x.shape, [0] * (shard.sequence + 1))
            return shard, shape, x.dtype, x.device, x.requires_grad
        if isinstance(x, slice):
            return x.start, x.stop, x.step
        if isinstance(x, PLAIN) or callable(x):
            return type(x), x if isinstance(x, Hashable) else id(x)
        fields = {} if type(x).__module__.startswith("seqpar.") else getattr(x, "__dict__", {})
        return type(x), *(value if isinstance(value, PLAIN) else id(value) for value in fields.values())

    args, kwargs = given
    return (
        torch.is_grad_enabled(),
        *map(torch.is_autocast_enabled, _DEVICES),
        len(args),
        *kwargs,
        *map(summary, leaves(given)),
    )
