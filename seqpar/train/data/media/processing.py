"""The model's own processor, which is loaded when the first image is met."""

import inspect
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqpar.errors import SeqparError
from seqpar.train.config import Data, Model
from seqpar.train.data.media.decoding import decoded
from seqpar.train.data.media.references import KINDS, MARK, Reference

Arrays = dict[str, np.ndarray]
# Frames that are taken from each second of a video, where neither the processor nor the config says.
_FPS = 2.0


class Processing:
    """To a `ChatRenderer` it is a tokenizer, whose template gets each message as a list of parts."""

    def __init__(self, model: Model, data: Data, tokenizer: Any) -> None:
        self.model, self.data, self.tokenizer = model, data, tokenizer

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        model = self.model
        name = Path(model.name).expanduser()
        source = str(name.parent if name.is_file() else name) if name.exists() else model.name
        try:
            found = AutoProcessor.from_pretrained(
                source, revision=model.revision, trust_remote_code=model.trust_remote_code
            )
        except Exception as error:  # a damaged file ends in any of a dozen types
            fix = "Install seqpar[vision]" if isinstance(error, ImportError) else "Give a model that takes images"
            said = (str(error).strip() or repr(error)).splitlines()[0]
            raise SeqparError(
                f"the processor of {model.name} cannot be loaded. {fix}. transformers said: {said}"
            ) from None
        if not hasattr(found, "image_processor"):
            raise SeqparError(f"{model.name} takes only text. Use a model that takes images, or remove the record.")
        found.tokenizer = self.tokenizer if model.tokenizer else found.tokenizer
        if model.chat_template or not found.chat_template:
            found.chat_template = self.tokenizer.chat_template
        for kind, options in zip(KINDS, (self.data.image_options, self.data.video_options), strict=True):
            own = getattr(found, f"{kind}_processor", None)
            known = own.valid_kwargs.__annotations__ if own else {}
            if unknown := sorted(options.keys() - known.keys()):
                raise SeqparError(
                    f"data.{kind}_options has {unknown[0]}, which the processor of {model.name} does not read. Use "
                    f"some of: {', '.join(sorted(known)) or 'none'}."
                )
        return found

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr((self.processor.to_json_string(), self.chat_template)).encode())

    @property
    def chat_template(self) -> Any:
        return self.processor.chat_template

    def get_added_vocab(self) -> dict[str, int]:
        return self.tokenizer.get_added_vocab()

    def apply_chat_template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        return self.processor.apply_chat_template([x | {"content": _parts(x)} for x in messages], **options)

    def placeholder(self, kind: str) -> str | None:
        """Return the token that the template writes for one image or video, if the processor takes those."""
        token = getattr(self.processor, f"{kind}_token", None)
        return str(token) if token and hasattr(self.processor, f"{kind}_processor") else None

    def decoded(self, where: str, references: Sequence[Reference]) -> list[tuple[str, Any]]:
        fps = self.data.video_options.get("fps") or _FPS
        return [(x.kind, decoded(where, x, self._sample, fps)) for x in references]

    def run(self, where: str, media: Sequence[tuple[str, Any]], text: str | None = None) -> tuple[Arrays, Arrays]:
        """Return the model's inputs that have an entry for each token, and the others."""
        images, videos = ([x for kind, x in media if kind == wanted] for wanted in KINDS)
        given: dict[str, Any] = {"images": [images], "images_kwargs": dict(self.data.image_options)} if images else {}
        if videos:
            sampled = {"do_sample_frames": False, "video_metadata": [metadata for _, metadata in videos]}
            given |= {"videos": [[frames for frames, _ in videos]], "videos_kwargs": self.data.video_options | sampled}
        text = text or "".join(self.placeholder(kind) or "" for kind, _ in media)
        try:
            made = self.processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")
            arrays = {name: np.asarray(x) for name, x in made.items() if name not in ("attention_mask", "labels")}
        except Exception as error:  # it passes on whatever its options and its libraries raise
            raise SeqparError(
                f"{where} is refused by the model's processor: {' '.join(str(error).split()):.300} Mend the record, "
                "data.image_options or data.video_options."
            ) from None
        size = arrays["input_ids"].shape
        by_token = {name: x[0] for name, x in arrays.items() if name.endswith("_ids") and x.shape == size}
        rest = {name: x for name, x in arrays.items() if name not in by_token}
        for name, x in rest.items():
            if (
                x.dtype == object
                or not x.ndim
                or (x.shape[:2] == size and name.endswith("mask") and "pixel" not in name)
            ):
                raise SeqparError(
                    f"The processor of {self.model.name} gives {name}, which cannot be packed with other samples. "
                    "Train this model with seqpar.Trainer and its own collator."
                )
        return by_token, rest

    def _sample(self, metadata: Any) -> Sequence[int]:
        """Sample frames as the processor would. One that keeps them all gets a rate."""
        own, options = self.processor.video_processor, self.data.video_options
        if options.get("do_sample_frames") is False:
            return range(metadata.total_num_frames)
        taken = inspect.signature(own.sample_frames).parameters
        given = {name: value for name, value in options.items() if name in taken}
        if not given.keys() & {"fps", "num_frames"}:
            given |= (
                {name: getattr(own, name, None) for name in ("fps", "num_frames")}
                if own.do_sample_frames
                else {"fps": _FPS}
            )
        if given.get("num_frames"):
            given["num_frames"] = min(given["num_frames"], metadata.total_num_frames)
        if given.get("fps"):
            given["fps"] = min(given["fps"], metadata.fps)
        if metadata.total_num_frames < 2 or metadata.duration * (given.get("fps") or metadata.fps) < 2:
            return [0, metadata.total_num_frames - 1]  # towers take frames in pairs
        return list(own.sample_frames(metadata, **given))


def _parts(message: dict[str, Any]) -> Any:
    pieces = MARK.split(message["content"])
    if message["role"] == "tool" and len(pieces) == 1:
        return message["content"]
    parts: list[dict[str, str]] = []
    for text, kind in zip(pieces[::3], [*pieces[1::3], None], strict=True):
        parts += [{"type": "text", "text": text}] * bool(text or len(pieces) == 1) + [{"type": kind}] * bool(kind)
    return parts


def joined(arrays: Sequence[np.ndarray], shape: Sequence[int] | None = None) -> np.ndarray:
    """Join along the first dim. The others are filled up with zeros, as processors do in a batch."""
    shape = np.max([x.shape[1:] for x in arrays], 0).astype(int).tolist() if shape is None else shape
    whole, at = np.zeros((sum(map(len, arrays)), *shape), arrays[0].dtype), 0
    for x in arrays:
        whole[slice(at, at := at + len(x)), *map(slice, x.shape[1:])] = x
    return whole
