"""A run's folder: whose it is, and its record of every step. For the first rank alone."""

import json
from typing import Any

import yaml
from filelock import FileLock, Timeout

from seqpar.errors import SeqparError
from seqpar.train import files
from seqpar.train.checkpoints import Checkpoints, Saved
from seqpar.train.config import Config
from seqpar.train.config_file import load_config

_NO_EFFECT = {"cache", "compile", "gradient_checkpointing"}


class Output:
    def __init__(self, config: Config) -> None:
        self.config, self.folder, self.checkpoints = config, config.folder, Checkpoints(config.folder)
        self.final, self.metrics, self.saved_config = (
            self.folder / name for name in ("final", "metrics.jsonl", "config.yaml")
        )
        self._lock: FileLock | None = None

    def is_finished(self) -> bool:
        """Whether this same run is complete already. A folder that holds another run's results is refused."""
        finished = self.final.exists()
        saved = None if finished else self.checkpoints.latest()
        if not finished and saved is None and not (self.metrics.is_file() and self.metrics.stat().st_size):
            return False
        if saved is None and not self.saved_config.is_file():
            raise SeqparError(f"{self.folder} holds results of some other program. Pass output=ANOTHER_FOLDER.")
        before = load_config(str(self.saved_config)) if saved is None else config_of(saved)
        fixed = ("model.", "data.", *["train."] * finished, *["train.seed"] * (saved is not None))
        if changed := {key: text for key, text in changes(before, self.config).items() if key.startswith(fixed)}:
            sections = " and ".join(dict.fromkeys(key.partition(".")[0] for key in changed))
            raise SeqparError(
                f"{self.folder} holds the results of a run with other {sections} settings: "
                f"{'; '.join(changed.values())}. Change them back, pass output=ANOTHER_FOLDER, or delete that one."
            )
        if saved is not None and saved.position.step > self.config.train.steps:
            raise SeqparError(
                f"train.steps={self.config.train.steps}, but {self.folder} is at step {saved.position.step} already. "
                "Use at least that many."
            )
        return finished

    def claim(self) -> None:
        """Keep other jobs out, until `release` or the death of this process."""
        with files.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.folder / ".lock")
            try:
                self._lock.acquire(timeout=3)
            except Timeout:
                raise SeqparError(
                    f"Another job is writing to {self.folder}. Stop it, or pass output=ANOTHER_FOLDER."
                ) from None

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def start(self, step: int) -> None:
        """Forget whatever came after `step`."""
        with files.writing(self.folder):
            self.checkpoints.clear_partial()
            # The file may be the very one that the user wrote and passed.
            if not self._holds_this_config():
                files.replace_text(self.saved_config, yaml.safe_dump(self.config.model_dump(), sort_keys=False))
            with self.metrics.open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line in iter(file.readline, b"") if 0 < _step_of(line) <= step))

    def log(self, metrics: dict[str, Any]) -> None:
        with files.writing(self.folder), self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def _holds_this_config(self) -> bool:
        try:
            return load_config(str(self.saved_config)) == self.config
        except SeqparError:
            return False


def config_of(saved: Saved) -> Config:
    try:
        return Config.model_validate(saved.config)
    except ValueError:
        raise SeqparError(f"The checkpoint {saved.folder} has settings that this seqpar lacks. Upgrade it.") from None


def changes(before: Config, after: Config) -> dict[str, str]:
    """A line for each setting that differs and that the loss curve depends on."""
    found = {}
    for section in ("model", "data", "train"):
        old, new = (getattr(config, section).model_dump(exclude=_NO_EFFECT) for config in (before, after))
        for name in old:
            if old[name] != new[name]:
                found[f"{section}.{name}"] = f"{section}.{name} was {old[name]} and is {new[name]}"
    return found


def _step_of(line: bytes) -> int:
    """0 for a line that a crash left unfinished."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else 0
    except (ValueError, KeyError, TypeError):
        return 0
