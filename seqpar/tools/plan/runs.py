"""The run that a plan starts from, and the YAML file that it ends in."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from seqpar.errors import SeqparError
from seqpar.train.config import Config, RopeScaling
from seqpar.train.config_file import config_from, load_config, recipes
from seqpar.train.loading import load_architecture
from seqpar.train.rope import longest_sequence


def starting_run(
    source: str, overrides: Sequence[str], *, on_cpu: bool, with_images: bool = False
) -> tuple[Config, int | None]:
    """A run's own file or recipe with its length; or a new run of the model that `source` names, with no length yet."""
    if source.endswith((".yaml", ".yml")) or source in recipes():
        config = load_config(source, overrides)
        return config, config.data.seq_len
    files = "data/*.jsonl" if with_images else "data/*.txt"
    tree = {"model": {"name": source}, "data": {"files": files, "seq_len": 2}, "output": "runs/planned"}
    config = config_from(tree | {"train": {"dtype": "float32" if on_cpu else "bfloat16"}}, overrides, "The plan")
    return config, config.data.seq_len if config.data.seq_len != 2 else None


def architecture_of(config: Config) -> Any:
    """At any length: the positions are seen to once one is chosen."""
    return load_architecture(config.model_copy(update={"data": config.data.model_copy(update={"seq_len": 2})}))


def with_positions(config: Config, architecture: Any) -> Config:
    """`config`, with the rotary positions stretched to its length if they fall short."""
    text = architecture.get_text_config()
    limit = longest_sequence(text)
    if limit is None or config.data.seq_len <= limit:
        return config
    given, factor = config.model.rope_scaling, math.ceil(config.data.seq_len / limit)
    scaling = (
        RopeScaling(factor=factor) if given is None else given.model_copy(update={"factor": given.factor * factor})
    )
    return config.model_copy(update={"model": config.model.model_copy(update={"rope_scaling": scaling})})


def learned_positions(architecture: Any) -> int | None:
    """The length that a model without rotary positions cannot pass."""
    text = architecture.get_text_config()
    return None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)


def write_run(config: Config, path: Path) -> None:
    text = yaml.safe_dump(config.model_dump(mode="json", exclude_defaults=True), sort_keys=False, allow_unicode=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SeqparError(f"--output {path} cannot be written: {error.strerror}. Name a new file.") from None
