"""Keeping a model's plan true: verdicts are remembered for as long as all that they rest on stays as it was."""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from seqpar.errors import SeqparWarning
from seqpar.models.arguments import PLAIN, Shards, leaves
from seqpar.models.plan import Entry, Plan, is_in, joined, registered_rules, styles_in
from seqpar.models.records import Fault
from seqpar.models.state import State
from seqpar.models.trace import Subject
from seqpar.models.verify import Lengths, Verdict, Verifier

# A module may go back and forth between states, such as training and evaluation, or adapters on and off.
_STATES, _VERDICTS = 4, 64


@dataclass
class _Known:
    state: State
    rules: tuple
    styles: dict[str, str]
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)


class Planner:
    """For one model, whose parts are planned as they are called. A copy or a pickle of it starts afresh."""

    def __init__(self, overrides: Mapping[str, str], *, on_shards: bool = False) -> None:
        self.overrides, self.on_shards = overrides, on_shards
        self._known: dict[Any, list[_Known]] = {}  # by module or function, the present state first
        self._current: set[Any] = set()
        self.latest: dict[str, Verdict] = {}  # by the module's name
        self._styles: dict[str, dict[str, str]] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple:
        return _fresh, (self.overrides, self.on_shards, self._warned)

    def refresh(self, modules: Mapping[str, nn.Module]) -> bool:
        """Call it before a pass, with all that may be planned. Returns whether any of them has changed."""
        present = set(modules.values())
        gone = [key for key in self._known if isinstance(key, nn.Module) and key not in present]
        self._known = {key: known for key, known in self._known.items() if key not in gone}
        self.latest = {name: verdict for name, verdict in self.latest.items() if name in modules}
        changed, rules, self._current = bool(gone), registered_rules(), set()
        for key, known in self._known.items():
            place = next((i for i, each in enumerate(known) if each.rules == rules and each.state.holds()), None)
            changed |= place != 0
            if place is not None:
                known.insert(0, known.pop(place))
                self._current.add(key)
        return changed

    def forget(self, verdicts_only: bool = False) -> None:
        self._known, self._current, self.latest = {}, set(), self.latest if verdicts_only else {}

    def verdict(
        self,
        name: str | None,
        owner: Any,
        given: Any,
        guesses: Iterable[Shards],
        subject_for: Callable[[Shards], Subject],
        whole: Lengths,
        shards: Collection[Lengths],
    ) -> Verdict:
        """For a call of `owner`, a module or a function, on the first guess that fits. `given` is its arguments."""
        if owner not in self._current:
            module = owner if isinstance(owner, nn.Module) else None
            present = _Known(
                State(module),
                registered_rules(),
                {} if module is None else styles_in(module, name or "", self.overrides),
            )
            self._known[owner] = [present, *self._known.get(owner, ())][:_STATES]
            self._current.add(owner)
        known, lengths, tried = self._known[owner][0], frozenset((whole, *shards)), []
        wanted = {each for each in lengths if all(each)}
        for guess in guesses:
            key = _key(given, guess)
            verdict = known.verdicts.get((key, lengths)) or known.verdicts.get(key)
            if verdict is None or not (verdict.fault or verdict.holds_at_any_length or verdict.lengths >= wanted):
                verifier = Verifier(subject_for(guess), known.styles, self.on_shards)
                if verdict is None or not verifier.extend(verdict, wanted):
                    verdict = verifier.verdict(whole, shards)
                    # A fault may be gone at another length, or come from sizes that happen to be equal.
                    by_length = verdict.fault and (verdict.fault.kind == "length" or _is_ambiguous(given, guess, whole))
                    known.verdicts[(key, lengths) if by_length or key in known.verdicts else key] = verdict
                    if len(known.verdicts) > _VERDICTS:
                        del known.verdicts[next(iter(known.verdicts))]
            tried.append(verdict)
            # What a caller has cut cannot be taken as whole, but among dims of size 1 any guess may be the right one.
            if verdict.fault is None or (self.on_shards and verdict.fault.kind != "dims" and min(map(min, shards)) > 1):
                break
        else:
            verdict = next((each for each in tried if each.fault and each.fault.kind != "dims"), tried[0])
        if name is not None:
            self.latest[name], self._styles[name] = verdict, known.styles
        return verdict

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
                for path, style in self._styles.get(name, {}).items()
                if style != "gather"
            }
            faults = _faults(verdict)
            inside = {path: entry for path, entry in inside.items() if not any(is_in(path, each) for each in faults)}
            inside |= {path: Entry("gather", _why(name, path, fault)) for path, fault in faults.items()}
            entries[name] = Entry("shard", "it works on each token apart" + ", but for the parts below" * bool(inside))
            entries |= {joined(name, path): entry for path, entry in inside.items()}
        return Plan(entries, self._whole_share())

    def _whole_share(self) -> float:
        sizes = {name: sum(verdict.whole.bytes_made.values()) for name, verdict in self.latest.items()}
        whole = total = 0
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
        faults = {
            joined(name, path): (name, _why(name, path, fault))
            for name, verdict in self.latest.items()
            for path, fault in _faults(verdict).items()
            if name in names and self._styles.get(name, {}).get(path) != "gather"
        }
        if not self._warned.issuperset(faults):
            first = next(path for path in faults if path not in self._warned)
            self._warned.update(faults)
            owners = list(dict.fromkeys(name for name, _ in faults.values()))
            text = message(owners, f"{first or 'the module'}: {faults[first][1]}", self._whole_share())
            warnings.warn(text, SeqparWarning, stacklevel=3)


def _fresh(overrides: Mapping[str, str], on_shards: bool, warned: set[str]) -> Planner:
    planner = Planner(overrides, on_shards=on_shards)
    planner._warned = warned
    return planner


def _faults(verdict: Verdict) -> Mapping[str, Fault]:
    return verdict.gathered if verdict.fault is None else {"": verdict.fault}


def _why(name: str, path: str, fault: Fault) -> str:
    return fault.reason if is_in(path, fault.module) else f"in {joined(name, fault.module)}, {fault.reason}"


def _is_ambiguous(given: Any, guess: Shards, whole: Lengths) -> bool:
    tensors = [x for x in leaves(given) if isinstance(x, Tensor)]
    return any(x.shape.count(whole[0]) != (shard is not None) for x, shard in zip(tensors, guess, strict=True))


def _key(given: Any, guess: Shards) -> Hashable:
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
    return torch.is_grad_enabled(), len(args), *kwargs, *map(summary, leaves(given))
