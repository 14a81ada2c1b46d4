"""From a file to pixels. Of a video, only the frames that are sampled are converted and kept."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqpar.errors import SeqparError
from seqpar.train.data.media.references import Reference

# From a video's metadata, the numbers of the frames to keep.
Sampler = Callable[[Any], Sequence[int]]
# The seconds by which a whole file may fall short of the length that it states.
_SLACK = 0.5


def name_of(reference: Reference) -> str:
    return f"the {reference.kind} {reference.path or reference.url or 'that it holds'}"


def decoded(where: str, reference: Reference, sample: Sampler, fps: float) -> Any:
    """Return an image, or a video's frames with its metadata. A list of frames is taken to have `fps`."""
    from transformers.video_utils import VideoMetadata

    if reference.frames:
        frames = [decoded(where, frame, sample, fps) for frame in reference.frames]
        video, count = np.stack([frame.resize(frames[0].size) for frame in frames]), len(frames)
        return video, VideoMetadata(count, fps, duration=count / fps, frames_indices=list(range(count)))
    try:
        with open(reference.path, "rb") if reference.path else io.BytesIO(reference.data or b"") as file:
            return _image(file) if reference.kind == "image" else _video(file, sample)
    except ImportError as error:
        raise SeqparError(
            f"{where} has a {reference.kind}, which needs {error.name}. Install seqpar[vision]."
        ) from None
    except Exception as error:  # each format's decoder has errors of its own
        said = str(getattr(error, "strerror", None) or error).partition(" <_io")[0]
        raise SeqparError(
            f"{where} has {name_of(reference)}, which cannot be read: {said:.200}. Mend the file, or remove the record."
        ) from None


def _image(file: Any) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(file))
    image.load()
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits and no known range, so save it with 8 or 16")
    return image if image.mode in ("RGB", "RGBA") else image.convert("RGBA" if image.has_transparency_data else "RGB")


def _video(file: Any, sample: Sampler) -> tuple[np.ndarray, Any]:
    import av
    from transformers.video_utils import VideoMetadata

    # A playlist would have FFmpeg open the addresses in it.
    with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
        stream = container.streams.video[0]
        # Not every container states its frames, and one that was trimmed may state more than it shows.
        count, end = 0, 0.0
        for packet in (each for each in container.demux() if each.size):
            count += packet.stream is stream and not packet.is_discard
            end = max(end, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
        rate, stated = float(stream.average_rate or stream.guessed_rate or 1), (container.duration or 0) / av.time_base
        if not count or end + max(2 / rate, _SLACK) < stated:
            raise ValueError(f"it ends after {end:.1f} of its {stated:.1f} seconds")
        metadata = VideoMetadata(count, rate, stream.width, stream.height, count / rate)
        metadata.frames_indices = wanted = [min(int(number), count - 1) for number in sample(metadata)]
        container.seek(0)
        stream.thread_type, frames, numbers = "AUTO", {}, set(wanted)
        for number, frame in enumerate(container.decode(stream)):
            if number in numbers:
                frames[number] = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
                if len(frames) == len(numbers):
                    return np.stack([frames[each] for each in wanted]), metadata
    raise ValueError(f"it ends before its frame {max(wanted) + 1}")
