"""Made-up images, videos and sounds for a model with towers, in whichever form its forward takes.

The names of its arguments narrow the forms down, and the model itself says which one fits: it is called on each, and
watched for how many places in the text its features need.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqpar.models.transformers.samples import ordinary_tokens

Media = dict[str, Any]
# The rows and columns of each image, in groups of patches that become one token.
SIZES = (2, 3), (4, 2), (1, 1), (3, 3), (2, 2)
_FRAMES = 2
# Among a form's arguments: whether each frame of a video has a stretch of the text to itself.
_BY_FRAME = "by frame"
_TYPES = {"image": 1, "video": 2, "audio": 3}
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


class Maker:
    """For one model that is not parallelized."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.accepted = inspect.signature(type(inner).forward).parameters
        self._forms: dict[str, int | None] = {}

    def takes(self, kind: str) -> bool:
        return self._form(kind) is not None

    def batches(self) -> dict[str, dict[str, Any]]:
        """Return those that `check` tries, by their names."""
        wanted = {"one image": {"images": 1}, "images": {"images": 3, "rows": 2}} if self.takes("image") else {}
        wanted |= {"video": {"images": int(self.takes("image")), "videos": 1}} if self.takes("video") else {}
        wanted |= {"sounds": {"sounds": 3, "rows": 2}} if self.takes("audio") else {}
        found = {}
        for name, counts in wanted.items():
            with suppress(Exception):  # the model itself does not take every mix
                self._run(batch := self.batch(**counts))
                found[name] = batch
        return found

    def batch(self, images: int = 0, videos: int = 0, sounds: int = 0, rows: int = 1) -> dict[str, Any]:
        """Return text with labels around so many of each. With several `rows`, the later ones are shorter."""
        pieces: list[tuple[str, int]] = []
        batch: dict[str, Any] = {}
        for kind, count in zip(_TYPES, (images, videos, sounds), strict=True):
            if count:
                media = list(self._candidates(kind, count))[self._form(kind) or 0]()
                pieces += [(kind, length) for length in self._lengths(kind, media, count)]
                batch |= media
        size = -(-len(pieces) // rows) or 1
        return batch | self._text([pieces[row * size : (row + 1) * size] for row in range(rows)])

    def _text(self, rows: Sequence[Sequence[tuple[str, int]]]) -> dict[str, Tensor]:
        length = max(sum(n + 2 for _, n in row) for row in rows) + 6
        ids = ordinary_tokens(self.config, (len(rows), length))
        types, real = torch.zeros_like(ids), torch.ones_like(ids)
        for number, row in enumerate(rows):
            at = 2
            for kind, count in row:
                ids[number, at : at + count], types[number, at : at + count] = self._token(kind) or 0, _TYPES[kind]
                at += count + 2
            real[number, at + 4 :] = 0
        batch = {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill((types != 0) | (real == 0), -100)}
        return batch | {name: types for name in ("mm_token_type_ids", "token_type_ids") if name in self.accepted}

    def _token(self, kind: str) -> int | None:
        names = f"{kind}_token_id", f"{kind}_token_index"
        return next((x for name in names if isinstance(x := getattr(self.config, name, None), int)), None)

    def _form(self, kind: str) -> int | None:
        """Return the number of the first candidate that the model takes."""
        if kind not in self._forms:
            self._forms[kind] = None
            for number, make in enumerate(self._candidates(kind, 2)):
                with suppress(Exception):
                    lengths = self._lengths(kind, media := make(), 2)
                    self._run(media | self._text([[(kind, n) for n in lengths]]))
                    self._forms[kind] = number
                    break
        return self._forms[kind]

    def _run(self, batch: dict[str, Any]) -> None:
        weight = next(self.model.parameters())
        with torch.no_grad():
            self.model(**on(batch, weight.device, weight.dtype), use_cache=False)

    def _lengths(self, kind: str, media: Media, count: int) -> list[int]:
        """Return the tokens of each stretch of the text that the features go to."""
        by_frame = media.pop(_BY_FRAME, False)
        with _Counting() as counting, suppress(_Counted):
            self._run(media | self._text([[(kind, 2)]]))
        if not (total := counting.numbers // self.model.get_input_embeddings().weight.shape[1] or counting.features):
            raise ValueError("The model puts no features into its text.")
        if (grids := media.get(f"{kind}_grid_thw")) is None:
            return [total // count + (place < total % count) for place in range(count)]
        # Where a model counts its positions by the grids, each image needs its own number of tokens.
        areas = [n for t, h, w in grids.tolist() for n in ([h * w] * t if by_frame else [t * h * w])]
        lengths = [total * area // sum(areas) for area in areas]
        return [*lengths[:-1], total - sum(lengths[:-1])]

    def _candidates(self, kind: str, count: int) -> Iterator[Callable[[], Media]]:
        if _PIXELS[kind] not in self.accepted or self._token(kind) is None:
            return
        part = next((x for name in _sub_configs(kind) if (x := getattr(self.config, name, None))), self.config)
        forms = _sounds(part, count) if kind == "audio" else _pictures(self.config, part, kind, count, self.accepted)
        for shape, beside in forms:
            known = {name: x for name, x in beside.items() if name in self.accepted or name == _BY_FRAME}
            yield lambda shape=shape, known=known: {_PIXELS[kind]: torch.randn(shape)} | known  # type: ignore[misc]


def on(batch: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    def moved(x: Tensor) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None)

    return {name: moved(x) if isinstance(x, Tensor) else x for name, x in batch.items()}


def _sub_configs(kind: str) -> tuple[str, ...]:
    return ("audio_config", "encoder_config") if kind == "audio" else ("vision_config", "visual_config")


def _number(configs: Sequence[Any], names: str, default: int) -> int:
    values = (getattr(config, name, None) for name in names.split() for config in configs)
    value = next((x for x in values if x), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _pictures(config: Any, part: Any, kind: str, count: int, accepted: Any) -> Iterator[tuple[tuple[int, ...], Media]]:
    both = part, config
    patch, colors = _number(both, "patch_size spatial_patch_size", 4), _number(both, "num_channels in_channels", 3)
    merge = _number(both, "spatial_merge_size merge_kernel_size pooling_kernel_size downsample_factor hidden_stride", 2)
    side, frames = _number(both, "image_size", 4 * patch), _FRAMES if kind == "video" else 1
    sizes = torch.tensor([SIZES[place % len(SIZES)] for place in range(count)]) * merge
    areas, flat = sizes.prod(1), colors * patch * patch
    if f"{kind}_grid_thw" in accepted:
        grids, total = torch.nn.functional.pad(sizes, (1, 0), value=frames), int(areas.sum()) * frames
        shapes = [
            (total, flat * _number(both, "temporal_patch_size patch_temporal", 1)),
            (total, flat),
            (total, colors, patch, patch),
        ]
        for shape, by_frame in product([*shapes, (1, *shapes[2])], (False, True)[:frames]):
            merges = {f"{kind}_merge_sizes": torch.full([count], merge)}
            yield shape, {f"{kind}_grid_thw": grids, _BY_FRAME: by_frame} | merges
    most, real = int(areas.max()), torch.arange(int(areas.max())) < areas[:, None]
    if f"{kind}_position_ids" in accepted:
        places, width = torch.arange(most), sizes[:, 1:]
        for step, size in ((1, flat), (merge, flat * merge**2)):
            positions = torch.stack([places % (width // step), places // (width // step)], -1)
            positions = positions.where((places < areas[:, None] // step**2)[..., None], -1)
            beside = {f"{kind}_position_ids": positions.repeat_interleave(frames, 0)}
            yield (
                (count * frames, most, size),
                beside | {"num_frames_per_video": torch.full([count], frames)} if frames > 1 else beside,
            )
            yield (count, frames, most, size), {f"{kind}_position_ids": positions[:, None].repeat(1, frames, 1, 1)}
    if "spatial_shapes" in accepted and kind == "image":
        yield (count, most, flat), {"spatial_shapes": sizes, "pixel_attention_mask": real.int()}
    picture = colors, side, side
    if kind == "video":
        yield from (((count, frames, *picture), {}), ((count * frames, *picture), {}))
        return
    if "image_sizes" in accepted:
        yield (count, colors, *(patch * sizes.amax(0)).tolist()), {"image_sizes": patch * sizes}
    yield from (((count, *picture), {}), ((1, count, *picture), {}))
    yield (1, count, *picture), {"pixel_attention_mask": torch.ones(1, count, side, side, dtype=torch.bool)}
    for tiles in (2, 3, 5) if "image_sizes" in accepted else ():
        yield (count, tiles, *picture), {"image_sizes": torch.full([count, 2], side)}


def _sounds(part: Any, count: int) -> Iterator[tuple[tuple[int, ...], Media]]:
    bins = _number([part], "num_mel_bins input_feat_size feature_size input_dim input_size", 128)
    length = 2 * _number([part], "max_source_positions", 32)
    real = torch.arange(length) < length - length // 4 * (torch.arange(count)[:, None] % 3)
    masks = {"feature_attention_mask": real.long(), "input_features_mask": real}
    for each in (masks, {name: x.long() for name, x in masks.items()}):
        yield from (((count, bins, length), each), ((count, length, bins), each))


class _Counted(Exception):
    """The model has compared its features with their places, and gets no further."""


class _Counting(TorchFunctionMode):
    """Finds how many numbers the model means to put into its text, whatever the places that it has been given."""

    numbers = features = 0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (Tensor.masked_scatter, Tensor.masked_scatter_):
            self.numbers = args[2].numel()
            raise _Counted
        if func is Tensor.numel and args[0].is_floating_point() and args[0].ndim > 1:
            self.numbers = math.prod(args[0].shape)
        return func(*args, **kwargs or {})

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:  # type: ignore[override]
        super().__exit__(kind, error, trace)
        if refusal := re.search(r"tokens.*features\D{0,3}(\d+)", str(error)):
            self.features = int(refusal[1])
        return refusal is not None
