"""A model's config and tokenizer, and its shape with no weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils import cached_file

from seqpar.errors import SeqparError
from seqpar.train.config import Config, Model
from seqpar.train.config_file import MAX_BYTES
from seqpar.train.frozen import require_bitsandbytes
from seqpar.train.overrides import overridden
from seqpar.train.rope import longest_sequence, scale_rope
from seqpar.train.text import read_text

# transformers gives their weights back in full precision.
_READABLE = "bitsandbytes", "fp8", "mxfp4"
_PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


def load_architecture(config: Config) -> Any:
    """The transformers config, with its positions extended. Refuses a length that the model cannot take."""
    model = config.model
    with opening("config", "model.name", model.name) as name:
        architecture = AutoConfig.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
        if model.config:
            stored = type(architecture).get_config_dict(name, revision=model.revision)[0]
            architecture = overridden(architecture, stored, model.config)
    method = quantization_of(architecture).get("quant_method") if model.pretrained else None
    if method not in (None, *_READABLE):
        raise SeqparError(
            f"model.name={name} is quantized with {method}, and only {', '.join(_READABLE)} can be read. Use the "
            "unquantized model, with model.quantize=nf4."
        )
    if method == "bitsandbytes":
        require_bitsandbytes(f"model.name={name}")
    text = architecture.get_text_config()
    if model.rope_scaling is not None:
        scale_rope(text, model.rope_scaling, name)
    limit = longest_sequence(text)
    if limit is not None and config.data.seq_len > limit:
        extend = ", or extend them with model.rope_scaling.factor" if getattr(text, "rope_parameters", None) else ""
        raise SeqparError(
            f"data.seq_len={config.data.seq_len} is beyond the {limit} positions of {name}. Use {limit} or "
            f"fewer{extend}."
        )
    return architecture


def quantization_of(architecture: Any) -> dict[str, Any]:
    """Return what a model's config says of its quantized weights, or nothing."""
    found = (getattr(part, "quantization_config", None) for part in (architecture, architecture.get_text_config()))
    settings: dict[str, Any] = next(filter(None, found), {})
    return {"quant_method": "bitsandbytes"} | settings if settings else {}  # its oldest checkpoints name no method


def processor_files(model: Model, architecture: Any) -> dict[str, bytes]:
    """Return the files that say how a model with towers takes its images and sounds."""
    if architecture.get_text_config() is architecture or not model.pretrained:
        return {}
    with opening("processor", "model.name", model.name) as name:
        settings: dict[str, Any] = {"revision": model.revision, "_raise_exceptions_for_missing_entries": False}
        paths = {file: cached_file(name, file, **settings) for file in _PROCESSOR_FILES}
        return {file: Path(path).read_bytes() for file, path in paths.items() if path is not None}


def load_tokenizer(model: Model) -> Any:
    key, source = ("model.tokenizer", model.tokenizer) if model.tokenizer else ("model.name", model.name)
    with opening("tokenizer", key, source) as name:
        tokenizer = AutoTokenizer.from_pretrained(
            str(Path(name).parent) if Path(name).is_file() else name,
            revision=None if model.tokenizer else model.revision,
            trust_remote_code=model.trust_remote_code,
        )
        # With no files to read, some classes build a tokenizer that knows their special tokens and nothing else.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("it has no vocabulary")
    if model.chat_template is not None:
        tokenizer.chat_template = read_text(Path(model.chat_template).expanduser(), MAX_BYTES)
    return tokenizer


def auto_class(architecture: Any, *, with_images: bool = False) -> Any:
    """A model that takes images may also have a class for its text alone."""
    kind = type(architecture)
    takes_images = with_images or (
        kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if takes_images else AutoModelForCausalLM


def build_skeleton(model: Model, architecture: Any, *, with_images: bool = False) -> Any:
    """The model on the meta device."""
    with opening("architecture", "model.name", model.name), torch.device("meta"):
        with_images = with_images or (model.tower != "frozen" and architecture.get_text_config() is not architecture)
        return auto_class(architecture, with_images=with_images).from_config(
            copy.deepcopy(architecture), dtype=torch.float32, trust_remote_code=model.trust_remote_code
        )


@contextmanager
def opening(part: str, key: str, name: str) -> Iterator[str]:
    try:
        yield str(Path(name).expanduser()) if name.startswith("~") else name
    except SeqparError:
        raise
    except Exception as error:  # a damaged file ends in any of a dozen types, from as many libraries
        fix = "Give the hub name or the folder of a causal language model"
        fix += {"weights": ", or set model.pretrained=false", "tokenizer": ", or set model.tokenizer"}.get(part, "")
        if "trust_remote_code" in str(error):
            fix = "It comes with code of its own. Read that, and set model.trust_remote_code=true to run it"
        if key == "MODEL":  # the argument of `seqpar eval`
            is_code = "trust_remote_code" in str(error)
            fix = "Read its own code, and pass --trust-remote-code" if is_code else "Give a language model or a run"
        said = (str(error).strip() or repr(error)).splitlines()[0]
        raise SeqparError(f"The {part} of {key}={name} cannot be loaded. {fix}. transformers said: {said}") from None
