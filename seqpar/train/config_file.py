"""From a YAML file and `key=value` overrides to a Config, or to one message that lists every fault."""

import difflib
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, ClassVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from seqpar.errors import SeqparError
from seqpar.train.config import Config
from seqpar.train.text import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 16
_NULL = re.compile(r"^(~|null|Null|NULL|)$")
_SWITCHES = "dpo", "wandb", "mlflow"
# Two ways to say one thing: an override of either takes the place of the other.
_RIVALS = {"train.steps": "epochs", "train.epochs": "steps"}
_RIVALS |= {"train.warmup_steps": "warmup_ratio", "train.warmup_ratio": "warmup_steps"}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read: YAML 1.1 takes `1e-4` for text, `010` for 8 and `no` for false."""

    yaml_implicit_resolvers: ClassVar[dict] = {None: [("tag:yaml.org,2002:null", _NULL)]}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value} is given twice; keep one", problem_mark=key.start_mark
                )
            seen.append(key.value)
        # Such a heading with nothing under it asks for the defaults. Only `null` turns it off.
        bare: dict = {key.value: {} for key, value in node.value if key.value in _SWITCHES and value.value == ""}
        return super().construct_mapping(node, deep) | bare


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """`source` is a file, or the name of a recipe that ships with the package."""
    path = _locate(source)
    tree = _parse(read_text(path, MAX_BYTES), str(path))
    if not isinstance(tree, dict):
        raise SeqparError(
            f"{path} holds no settings. It needs at least model.name, data.files, data.seq_len and output."
        )
    tree = {key: {} if value is None and key not in ("output", "dpo") else value for key, value in tree.items()}
    return config_from(tree, overrides, str(path))


def config_from(tree: dict, overrides: Sequence[str], source: str) -> Config:
    for override in overrides:
        _apply(tree, override)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        faults = "".join(f"\n  {text}" for text in dict.fromkeys(map(_explain, error.errors())))
        raise SeqparError(f"{source}{' with its overrides' * bool(overrides)} is not a valid run:{faults}") from None


def recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source in recipes():
        return recipes()[source]
    raise SeqparError(
        f"There is no config file {source}. Give a YAML file's path, or a recipe's name: {', '.join(recipes())}."
    )


def _parse(text: str, where: str) -> Any:
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Use spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise SeqparError(f"{where}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three from tags like !!int
        raise SeqparError(f"{where} is not valid YAML: {error}") from None


def _check_limits(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} levels deep"
        elif isinstance(event, yaml.AliasEvent):  # a few lines of them can stand for gigabytes
            problem = f"aliases such as *{event.anchor} are not read; write the value out, or quote it"
        else:
            continue
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def _apply(tree: dict, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise SeqparError(f"{override!r} is not an override. Write section.key=value, such as train.lr=1e-4.")
    *sections, name = key.split(".")
    inner: Any = tree
    for section, following in zip(sections, [*sections, name][1:], strict=True):
        if isinstance(inner, dict) and inner.get(section) is None:
            inner[section] = {}
        inner = inner[int(section) if isinstance(inner, list) else section]
        is_entry = isinstance(inner, list) and following != name and following in map(str, range(len(inner)))
        if not isinstance(inner, dict) and not is_entry:
            kind = f"a list of {len(inner)}, counted from 0" if isinstance(inner, list) else "a value"
            raise SeqparError(f"{override!r} cannot be applied: {section} is {kind}, not a section.")
    tree = inner
    if key in _RIVALS and not _NULL.match(text):
        tree.pop(_RIVALS[key], None)
    # Anything but a list, a mapping or a quotation stays as typed, so a path may hold "#" or ": ".
    structured = text[:1] + text[-1:] in ("[]", "{}", '""', "''")
    tree[name] = _parse(text, f"The override {override!r}") if structured else None if _NULL.match(text) else text


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a field holds, or may hold."""
    kinds = annotation, *get_args(annotation)  # a union's members, or a list's entries
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if inner := section_in(field.annotation):
            keys += _keys(inner, f"{prefix}{name}.")
    return keys


def _explain(fault: Any) -> str:
    key, keys = ".".join(map(str, fault["loc"])), _keys(Config)
    if fault["type"] == "extra_forbidden":
        section, _, name = re.sub(r"\.\d+\.", ".", key).rpartition(".")
        beside = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
        near = [known for known in keys if known.endswith(f".{name}")]
        near += [beside[match] for match in difflib.get_close_matches(name, beside)]
        return f"{key} is not a setting. " + (
            f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(beside)}."
        )
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    if key.startswith(("parallel.ring.", "parallel.overlap.")):  # one fault for each member of the union
        return f"parallel.{fault['loc'][1]} is {fault['input']!r:.60}. Use a whole number from 1 up, or auto."
    if key.startswith(("memory.tile_loss.", "memory.tile_layers.")):
        return f"memory.{fault['loc'][1]} is {fault['input']!r:.60}. Use true, false or a number of tokens."
    if key == "data.seq_len" and fault["type"].startswith("int_"):
        return f"{key} is {fault['input']!r:.60}. Use a whole number of tokens, such as 4096, 128k or 1m."
    if fault["type"] == "missing":
        return f"{key} is missing. Add it."
    if fault["type"] == "model_type":
        inside = ", ".join(known for known in keys if known.startswith(re.sub(r"\.\d+$", "", key) + "."))
        return f"{key} is {fault['input']!r:.60}, but it is a section with {inside}."
    return f"{key} is {fault['input']!r:.60}. {fault['msg']}."
