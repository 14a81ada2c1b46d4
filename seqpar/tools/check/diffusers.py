"""Tiny transformers of diffusers, and made-up inputs for them, from the table in diffusers.yaml."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from seqpar.errors import SeqparError
from seqpar.models.arguments import mapped

# No count of tokens that they give is a multiple of 2 or 3.
SIZES = {"f": 5, "h": 5, "w": 7, "t": 11}


@cache
def table() -> dict[str, dict[str, dict[str, Any]]]:
    entries = yaml.safe_load(files(__package__).joinpath("diffusers.yaml").read_bytes())
    return {name: entry for name, entry in entries.items() if not name.startswith("_")}


def load_target(target: str, shrunken: bool | None, most_parameters: int) -> tuple[Any, None, str] | None:
    """For the name of a class, or the folder or hub name of a transformer or of its pipeline. Else None."""
    if find_spec("diffusers") is None:
        return None
    if target in table():
        return tiny_model(target), None, f"{target}, tiny and with random weights"
    folder, config = _config_in(target)
    if config is None:
        return None
    kind = getattr(import_module("diffusers.models.transformers"), config["_class_name"], None)
    if kind is None:
        raise SeqparError(f"{target} is a {config['_class_name']}, which is no transformer of the installed diffusers.")
    with torch.device("meta"):
        parameters = kind.from_config(config).num_parameters()
    has_weights = not Path(target).exists() or any(Path(target, folder).glob("diffusion_pytorch_model*"))
    if shrunken or (shrunken is None and (parameters > most_parameters or not has_weights)):
        model = tiny_model(kind.__name__, config)
        return model, None, f"{kind.__name__}, shrunk from {parameters:,} to {model.num_parameters():,} parameters"
    return kind.from_pretrained(target, subfolder=folder), None, f"{kind.__name__} with its {parameters:,} parameters"


def _config_in(target: str) -> tuple[str, dict[str, Any] | None]:
    from transformers.utils import cached_file

    for folder in ("", "transformer"):
        with suppress(OSError, ValueError):
            path = target if Path(target).is_file() else cached_file(target, "config.json", subfolder=folder)
            config = json.loads(Path(path or "").read_bytes())
            return folder, config if "_class_name" in config else None
    return "", None


def tiny_model(name: str, config: Mapping[str, Any] | None = None) -> Any:
    """It has random weights, and the switches of `config`."""
    switches = {key: x for key, x in (config or {}).items() if isinstance(x, bool | str) and not key.startswith("_")}
    settings = _entry(name)["config"] | switches
    model = getattr(import_module("diffusers.models.transformers"), name).from_config(settings)
    # Many gates start at zero, and would hide their blocks. Some parameters start as bare memory.
    with torch.no_grad():
        for parameter in model.parameters():
            is_scale = bool((parameter == 1).all())
            parameter.normal_(is_scale, 0.1 if parameter.ndim < 2 else max(parameter.shape[1:].numel(), 1) ** -0.5)
    return model


def inputs_for(model: Any, **sizes: int) -> dict[str, Any]:
    name = next((kind.__name__ for kind in type(model).__mro__ if kind.__name__ in table()), type(model).__name__)
    inputs = _made(_entry(name)["inputs"], dict(model.config) | SIZES | sizes)
    if model.config.get("guidance_embeds"):
        inputs.setdefault("guidance", torch.randn(2))
    return mapped(lambda x: x.to(model.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, inputs)


def _entry(name: str) -> dict[str, dict[str, Any]]:
    if name not in table():
        raise SeqparError(
            f"check cannot make up inputs for a {name}. Pass them by name: seqpar.check(model, inputs); or on the "
            "command line, FILE.py:FUNCTION for a function that returns (model, inputs)."
        )
    return table()[name]


def _made(value: Any, known: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {name: _made(x, known) for name, x in value.items()}
    if isinstance(value, list):
        return [_made(x, known) for x in value]
    if not isinstance(value, str):
        return value

    def size(text: str) -> int:
        return sum(math.prod(int(known.get(x, x)) for x in term.split("*")) for term in text.split("+"))

    first, *rest = value.split()
    kind, _, dtype = first.partition(":")
    if not rest:
        return size(first)
    x = _tensor(kind, [*map(size, rest)])
    return x.to(getattr(torch, dtype)) if dtype else x


def _tensor(kind: str, numbers: list[int]) -> Tensor:
    if kind == "below":
        return torch.randint(numbers[0], numbers[1:])
    if kind == "after":
        return (torch.arange(numbers[-1]) >= numbers[0]).expand(numbers[1:]).clone()
    if kind == "range":
        return torch.arange(*numbers)
    if kind == "mask":
        mask = torch.ones(numbers, dtype=torch.bool)
        mask[-1, -numbers[-1] // 3 :] = False
        return mask
    return {"normal": torch.randn, "ones": torch.ones}[kind](numbers)
