"""Whether a config, with its files, is still the run that a folder holds."""

import json
import os
from typing import Any

import transformers

from seqpar.errors import SeqparError
from seqpar.train.config import Config

_NO_EFFECT = {"cache", "workers", "compile", "gradient_checkpointing", "liger"}
_PATHS = "model.name", "model.tokenizer", "model.chat_template", "data.files", "data.eval_files", "data.dataset"
# The other data settings count by the tokens that they give, so that files may move or be named another way.
_BY_TOKENS = "model.tokenizer", "model.chat_template", "data."
_ROWS = "data.seq_len", "data.eval_fraction", "data.packing", "data.order", "data.mix.weight"
_STATE = "train.seed", "train.optimizer", "train.optimizer_options"
_NOT_ARCHITECTURE = "transformers_version _name_or_path _commit_hash dtype torch_dtype use_cache architectures".split()


def changes(before: Config, after: Config) -> dict[str, str]:
    """A line for each setting that differs and that the loss curve depends on."""
    old, new = _settings(before), _settings(after)
    return {
        key: f"{key} was {old.get(key)!s:.200} and is {new.get(key)!s:.200}"
        for key in old | new
        if old.get(key) != new.get(key) and not (key in _PATHS and _real(old[key]) == _real(new[key]))
    }


def refused_changes(before: Config, after: Config, *, has_state: bool) -> dict[str, str]:
    """Those that cannot take effect from a checkpoint on. All others do, or are seen in the tokens."""
    fixed = [*_ROWS, "dpo", *_STATE * has_state, *["train.batch_size"] * (has_state and after.data.order == "by_cost")]
    # The optimizer has a group more for it.
    fixed += ["train.tower_lr"] * (has_state and (before.train.tower_lr is None) != (after.train.tower_lr is None))
    return {
        key: text
        for key, text in changes(before, after).items()
        if key in fixed or (key.startswith("model.") and not key.startswith(_BY_TOKENS))
    }


def training_changes(before: Config, after: Config) -> dict[str, str]:
    return {key: text for key, text in changes(before, after).items() if key.startswith(("train.", "dpo."))}


def architecture_facts(architecture: Any) -> dict[str, Any]:
    def flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in tree.items():
            if name not in _NOT_ARCHITECTURE:
                found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        return found

    settings = flat(json.loads(architecture.to_json_string(use_diff=False)))
    return {"transformers": transformers.__version__, "settings": settings}


def began_with_release(inputs: dict[str, Any]) -> bool:
    """Whether seqpar 0.1, which recorded no architecture, took the run's first steps."""
    return "architecture" not in inputs or "began with" in inputs


def check_inputs(before: dict[str, Any], now: dict[str, Any], since: str, settings: dict[str, str]) -> None:
    """Of the inputs that both know. `settings` are the changed ones, which may be the cause."""
    faults = {
        "tokens": "The training data, or the tokenizer, has changed",
        "frozen weights": "The model's frozen weights have changed",
        "reference weights": "The model's starting weights, which DPO compares with, have changed",
    }
    causes = "; ".join(text for key, text in settings.items() if key.startswith(_BY_TOKENS))
    for name, fault in faults.items():
        if name in before and name in now and before[name] != now[name]:
            hint = f" ({causes})" if causes and name == "tokens" else ""
            if name == "tokens" and "cache version" not in before:
                hint += ", or an earlier release read some of its records wrongly and the cache that it made is gone"
            raise _changed(f"{fault} since {since}{hint}")
    if "architecture" in before and "architecture" in now:
        old, new = (inputs["architecture"]["settings"] for inputs in (before, now))
        # Another transformers has other defaults to list.
        same_library = before["architecture"]["transformers"] == now["architecture"]["transformers"]
        keys = sorted(old.keys() | new.keys() if same_library else old.keys() & new.keys())
        if differences := [f"{k} was {old.get(k)} and is {new.get(k)}" for k in keys if old.get(k) != new.get(k)]:
            raise _changed(f"The model's config.json has changed since {since} ({'; '.join(differences):.400})")


def _changed(fault: str) -> SeqparError:
    return SeqparError(
        f"{fault}, so the run cannot go on as it began. Put the old files back, or pass output=ANOTHER_FOLDER."
    )


def _settings(config: Config) -> dict[str, Any]:
    sections = {name: getattr(config, name) for name in ("model", "data", "train", "dpo")}
    found = {
        f"{name}.{key}": value
        for name, section in sections.items()
        if section is not None
        for key, value in section.model_dump(exclude=_NO_EFFECT).items()
    }
    weights = [entry.weight for entry in config.data.mix if entry.weight is not None]
    if config.model.lora is not None:
        del found["model.lora"]["merge"]
    if config.model.rope_scaling is not None:  # which type that stands for shows in the model's config
        given = config.model.rope_scaling.model_dump(exclude_none=True)
        found["model.rope_scaling"] = {"type": "yarn"} | given
    return found | {"dpo": "off" if config.dpo is None else "on", "data.mix.weight": weights}


def _real(names: str | list[str] | None) -> list[str]:
    listed = [names] if isinstance(names, str) else names or []
    return [os.path.realpath(os.path.expanduser(name)) for name in listed]
