"""Names, signatures, flags and config keys are kept for good. Add to public_surface.txt; never change or drop a line.

`python -m tests.test_public_surface` prints the present list.
"""

import inspect
import re
from pathlib import Path

import seqpar
import seqpar.trl
from seqpar.cli import make_parser
from seqpar.train.config import Config
from seqpar.train.config_file import section_in

ROOT = Path(__file__).parents[1]
# Members of exported classes that seqpar's own code shares, and that the docs do not offer.
INTERNAL = {
    "Mask.band",
    "Mask.segments",
    "Mask.memo",
    "Mask.visibility",
    "Mask.reach",
    "Mask.excerpt",
    "Mask.excerpted",
    "Mask.layers",
    "Mask.trees",
    "Mask.rectangles",
    "Mask.real_keys",
    "Request.by_place",
    "UlyssesAttention.extra_repr",
}


def parameters(name, function):
    """One line for each, so that a new keyword is a new line."""
    for place, p in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        if p.name[0] != "_":
            where = {p.KEYWORD_ONLY: "keyword", p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}.get(p.kind, place)
            yield f"{name}({p.name}{'' if p.default is p.empty else f'={p.default!r}'}) {where}"


def of_object(name, value):
    yield name
    if inspect.ismodule(value):
        for inner in value.__all__:
            yield from of_object(f"{name}.{inner}", getattr(value, inner))
    elif inspect.isfunction(value):
        yield from parameters(name, value)
    elif not issubclass(value, BaseException):
        # Users get a Mesh from init, and a Request or Mask from seqpar, and never build one.
        if value.__name__ not in ("Mesh", "Request", "Mask", "Kernel", "RingKernel"):
            yield from parameters(name, value)
        for inner in dict.fromkeys([*inspect.get_annotations(value), *vars(value)]):
            member = getattr(value, inner, None)
            if inner[0] != "_" and f"{value.__name__}.{inner}" not in INTERNAL:
                yield f"{name}.{inner}"
                yield from (
                    parameters(f"{name}.{inner}", member)
                    if inspect.isfunction(member) or inspect.ismethod(member)
                    else ()
                )


def of_config(section, prefix="config "):
    for name, field in section.model_fields.items():
        if inner := section_in(field.annotation):
            yield from of_config(inner, f"{prefix}{name}.")
        else:
            yield prefix + name + ("" if field.is_required() else f"={field.default!r}")


def surface():
    lines = [*of_object("seqpar", seqpar), *of_config(Config)]
    for name in ("Accelerator", "Trainer", "TrainerMixin"):
        lines += [f"seqpar.{name}"]
        lines += [line for line in parameters(f"seqpar.{name}", getattr(seqpar, name)) if "keyword" in line]
    for name in seqpar.trl.__all__:
        lines += [f"seqpar.trl.{name}"]
        lines += [line for line in parameters(f"seqpar.trl.{name}", getattr(seqpar.trl, name)) if "keyword" in line]
    for command, parser in make_parser()._subparsers._group_actions[0].choices.items():
        lines += [f"seqpar {command} {flag}" for action in parser._actions for flag in action.option_strings]
    return sorted(set(lines))


def test_the_public_surface_is_the_recorded_one():
    assert surface() == (ROOT / "tests" / "public_surface.txt").read_text().splitlines()


def test_the_manual_has_every_public_name_and_argument():
    words = {word for page in (ROOT / "docs").glob("*.md") for word in re.findall(r"\w+", page.read_text())}
    lines = [line for line in surface() if line.startswith("seqpar.")]
    assert {name for line in lines for name in re.findall(r"\w+", re.split("[=)]", line)[0])} - words <= {"kwargs"}


if __name__ == "__main__":
    print(*surface(), sep="\n")
