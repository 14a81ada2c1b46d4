"""What the argument of `seqpar check` stands for."""

import runpy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig

from seqpar.errors import SeqparError
from seqpar.tools.check import diffusers
from seqpar.tools.check.shrink import shrink

# Two copies with their gradients, in float32 on two ranks, then take about 13 GB.
MAX_PARAMETERS = 400_000_000


def load_target(target: str, shrunken: bool | None) -> tuple[nn.Module, Any, str]:
    """The model, an example input if it needs one, and a line that says what it is."""
    file, _, function = target.rpartition(":")
    if file.endswith(".py"):
        build = runpy.run_path(file).get(function) if Path(file).is_file() else None
        if not callable(build):
            raise SeqparError(
                f"{file} is not a file that defines {function}(). That should return a model, or (module, example)."
            )
        built = build()
        model, example = built if isinstance(built, tuple) else (built, None)
        return model, example, f"{type(model).__name__} from {target}"
    if (found := diffusers.load_target(target, shrunken, MAX_PARAMETERS)) is not None:
        return found
    try:
        config = AutoConfig.from_pretrained(target, trust_remote_code=False)
        with torch.device("meta"):
            parameters = from_config(config).num_parameters()
        if shrunken is None:
            no_weights = Path(target).is_file() or (Path(target).is_dir() and not _has_weights(Path(target)))
            shrunken = no_weights or parameters > MAX_PARAMETERS
        if shrunken:
            model = from_config(shrink(config))
            return (
                model,
                None,
                f"{type(model).__name__}, shrunk from {parameters:,} to {model.num_parameters():,} parameters",
            )
        model = _model_class(config).from_pretrained(target, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise SeqparError(
            f"{target} cannot be loaded. Give a hub name, a model folder, a config.json, a run's YAML file or "
            f"FILE.py:FUNCTION. transformers said: {str(error).strip().splitlines()[0]}"
        ) from None
    return model, None, f"{type(model).__name__} with its {parameters:,} pretrained parameters"


def from_config(config: Any) -> Any:
    return _model_class(config)(config)


def _has_weights(folder: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())


def _model_class(config: Any) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    mappings = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    )
    found = named or next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if found is None:
        raise SeqparError(f"transformers has no model for the type {config.model_type}. Build it in FILE.py:FUNCTION.")
    return found
