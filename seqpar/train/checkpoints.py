"""A run's checkpoints: OUTPUT/checkpoints/step-N, each complete or absent."""

import json
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seqpar.errors import SeqparError
from seqpar.train import files

FORMAT = 1
_STATE = "state.json"


@dataclass
class Position:
    """How far a run is. With the config it fixes the learning rate, the next rows and every random stream."""

    step: int = 0
    sequences: int = 0
    tokens: int = 0


@dataclass
class Saved:
    folder: Path
    position: Position
    engine: str
    config: dict[str, Any]
    inputs: dict[str, Any]  # checksums of what the run reads again when it resumes


class Checkpoints:
    """For the first rank alone. The engine writes the tensors, between `begin` and `commit`."""

    def __init__(self, output: Path) -> None:
        self.root = output / "checkpoints"

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08}"

    def complete(self) -> list[Path]:
        named = (path for path in self.root.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(named, key=lambda path: int(path.name.removeprefix("step-")))

    def latest(self) -> Saved | None:
        if not self.complete():
            return None
        folder = self.complete()[-1]
        try:
            state = json.loads((folder / _STATE).read_text(encoding="utf-8"))
            if state["format"] != FORMAT:
                raise SeqparError(
                    f"The checkpoint {folder} has format {state['format']}, and this seqpar reads format {FORMAT}. "
                    "Upgrade seqpar."
                )
            for name, size in state["files"].items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} does not have the {size:,} bytes that were written")
            return Saved(folder, Position(**state["position"]), state["engine"], state["config"], state["inputs"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SeqparError(
                f"The checkpoint {folder} is damaged: {error}. Move it out of its folder to resume from the one before."
            ) from None

    def begin(self, step: int) -> None:
        with files.writing(self.root):
            self.clear_partial()
            files.start_folder(self.folder(step))

    def commit(self, saved: Saved, keep: int) -> None:
        partial = files.partial_of(saved.folder)
        with files.writing(self.root):
            sizes = {p.relative_to(partial).as_posix(): p.stat().st_size for p in partial.rglob("*") if p.is_file()}
            state = {"format": FORMAT, **asdict(saved), "files": dict(sorted(sizes.items()))}
            del state["folder"]
            (partial / _STATE).write_text(json.dumps(state, indent=1) + "\n", encoding="utf-8")
            files.commit(saved.folder)
            for old in self.complete()[:-keep]:
                files.discard(old)

    def clear_partial(self) -> None:
        for folder in self.root.glob("step-*.partial"):
            shutil.rmtree(folder, ignore_errors=True)
