"""The marks by which data says "do not learn this", in the formats of other trainers."""

from collections.abc import Mapping
from typing import Any

from seqpar.errors import SeqparError

_LEARN = "weight", "loss_weight", "sample_weight", "loss_scale", "loss", "loss_mask", "train", "training", "trainable"
_VERDICTS = "label", "kto_tag"
_HIDE = "masked", "mask"
_STRETCHES = [f"{of}{x}_detail{s}" for of in ("", "reasoning_") for x in ("train", "training") for s in ("", "s")]
MARKS = *_LEARN, *_VERDICTS, *_HIDE, *_STRETCHES
_WORDS = {"true": True, "false": False}
_BAD = 0, -1, "bad", "rejected", "undesirable", "no", "n", "f", "falsch", "faux", "falso"


def wishes(where: str, owner: str, given: Mapping[str, Any]) -> dict[str, bool]:
    """Return, by the name of each mark on a message or on a part of one, whether it says to learn."""
    found: dict[str, bool] = {}
    for name in (name for name in MARKS if given.get(name) is not None):
        value = _typed(given[name])
        if name in _VERDICTS:
            found |= _verdict(where, name, value)
        elif name in _STRETCHES:
            if value != []:
                raise _refusal(where, owner, name, value, "Only whole turns can be marked: give input_ids and labels")
        elif value in (0, 1):
            found[name] = bool(value) != (name in _HIDE)
        else:
            raise _refusal(where, owner, name, value, "A mark is 1 or 0, or true or false")
    return found


def record_wishes(where: str, given: Mapping[str, Any], *, has_answer: bool) -> dict[str, bool]:
    """Return the same for a whole record, where some of these names usually mean something else."""

    def is_mark(name: str, value: Any) -> bool:
        if name == "label":  # beside a plain text, it is a class
            return has_answer
        if name == "loss":  # a number is some model's score
            return isinstance(value, bool)
        if name == "mask" and isinstance(value, str):  # NeMo names the speakers that are not learned
            return "assistant" in value.lower()
        return not isinstance(value, str | dict) or name not in ("weight", "mask")

    typed = {name: _typed(given[name]) for name in MARKS if name in given}
    return wishes(where, "", {name: value for name, value in typed.items() if is_mark(name, value)})


def _verdict(where: str, name: str, value: Any) -> dict[str, bool]:
    if isinstance(value, bool) or (name == "kto_tag" and value in (0, 1)):
        return {name: bool(value)}
    if name == "kto_tag":
        raise _refusal(where, "", name, value, "A mark is 1 or 0, or true or false")
    if (value.lower() if isinstance(value, str) else value) in _BAD:
        fix = "If that marks a bad answer, write false, or set data.fields.kto_tag=label for 0 and 1"
        raise _refusal(where, "", name, value, fix)
    return {}


def _typed(value: Any) -> Any:
    """Return a cell of a table as the truth value or the number that it spells, if it does."""
    if not isinstance(value, str):
        return value
    if (word := value.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return float(value.replace(",", "."))
    except ValueError:
        return value


def _refusal(where: str, owner: str, name: str, value: Any, fix: str) -> SeqparError:
    return SeqparError(
        f"{where} has {owner and f'{owner} with '}{name} = {value!r:.40}. {fix}. If the field does not say what to "
        f"learn, set data.ignore_fields=[{name}]."
    )
