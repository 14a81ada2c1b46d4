"""A model's config and tokenizer, and its shape with no weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from seqpar.errors import SeqparError
from seqpar.train.config import Config, Model, RopeScaling
from seqpar.train.config_file import MAX_BYTES
from seqpar.train.text import read_text


def load_architecture(config: Config) -> Any:
    """The transformers config, with its positions extended. Refuses a length that the model cannot take."""
    model = config.model
    with opening("config", "model.name", model.name) as name:
        architecture = AutoConfig.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    if getattr(architecture, "quantization_config", None):
        raise SeqparError(f"model.name={name} has quantized weights, which cannot be trained. Use the unquantized one.")
    text = architecture.get_text_config()
    if model.rope_scaling is not None:
        _scale_rope(text, model.rope_scaling, name)
    limit = getattr(text, "max_position_embeddings", None)
    if limit is not None and config.data.seq_len > limit:
        extend = ", or extend them with model.rope_scaling.factor" if getattr(text, "rope_parameters", None) else ""
        raise SeqparError(
            f"data.seq_len={config.data.seq_len} is beyond the {limit} positions of {name}. Use {limit} or "
            f"fewer{extend}."
        )
    return architecture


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


def build_skeleton(model: Model, architecture: Any) -> Any:
    """The model on the meta device."""
    with opening("architecture", "model.name", model.name), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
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
        said = (str(error).strip() or repr(error)).splitlines()[0]
        raise SeqparError(f"The {part} of {key}={name} cannot be loaded. {fix}. transformers said: {said}") from None


def _scale_rope(text: Any, scaling: RopeScaling, name: str) -> None:
    rope = getattr(text, "rope_parameters", None) or {}
    # Sliding layers, where they have settings of their own, never see far.
    rope = rope.get("full_attention", rope)
    if "rope_theta" not in rope:
        raise SeqparError(f"{name} has no rotary positions for model.rope_scaling to scale. Leave that out.")
    if scaling.type != "theta":
        if rope.get("rope_type", "default") != "default":
            raise SeqparError(
                f"{name} is scaled with {rope['rope_type']} already, which model.rope_scaling.type={scaling.type} "
                "would undo. Use type: theta with a larger theta, which keeps it."
            )
        rope.update(rope_type=scaling.type, factor=scaling.factor)
    if scaling.type == "yarn":
        rope["original_max_position_embeddings"] = text.max_position_embeddings
    if scaling.theta is not None:
        rope["rope_theta"] = scaling.theta
    text.max_position_embeddings = int(text.max_position_embeddings * scaling.factor)
