"""A run's folder: whose it is, which of its files are ours, and its record of every step. For the first rank alone."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
import yaml
from filelock import FileLock, Timeout

from seqpar.errors import SeqparError
from seqpar.train import files
from seqpar.train.checkpoints import Checkpoints, Saved, checksum
from seqpar.train.config import Config
from seqpar.train.config_file import load_config
from seqpar.train.resume_checks import refused_changes

_RECORD = "seqpar.json"
_RECORD_FORMAT = 1


@dataclass
class EarlierRun:
    """What the folder holds already."""

    config: Config
    inputs: dict[str, Any]
    last_step: int  # that was logged
    sequences: int | None  # that it had taken at its end, if that is known
    finished: bool


class Output:
    def __init__(self, config: Config) -> None:
        self.config, self.folder, self.checkpoints = config, config.folder, Checkpoints(config.folder)
        self.final, self.metrics = self.folder / "final", self.folder / "metrics.jsonl"
        self.record: dict[str, Any] = {}
        self._lock: FileLock | None = None

    @staticmethod
    def recorded_settings(folder: Path) -> dict[str, Any] | None:
        """Return the settings of the run in `folder`, or None if it holds no run."""
        return _read_record(folder).get("config")

    def earlier(self) -> EarlierRun | None:
        """A folder that holds another program's results, or those of a run that this one cannot go on, is refused."""
        self.record = _read_record(self.folder)
        finished, saved, last_step = self.final.exists(), self.checkpoints.latest(), self._last_step()
        if not finished and not self.checkpoints.complete() and not last_step:
            return None
        if finished and not last_step and saved is None and not self.record.get("complete"):
            raise self._foreign(self.final)
        if "config" in self.record and (finished or saved is None):
            before = config_of(self.record["config"], self.folder)
        elif (finished or saved is None) and (self.folder / "config.yaml").is_file():  # seqpar 0.1 kept no record
            before = load_config(str(self.folder / "config.yaml"))
        elif saved is not None:
            before = config_of(saved.config, saved.folder)
        elif last_step and not self.checkpoints.complete():
            raise self._foreign(self.metrics)
        else:
            return None  # every checkpoint is damaged, and resuming says how
        if changed := refused_changes(before, self.config, has_state=saved is not None):
            raise self.other_settings(changed)
        if saved is not None and self.config.train.epochs is None and saved.position.step > self.config.train.steps:
            raise SeqparError(
                f"train.steps={self.config.train.steps}, but {self.folder} is at step {saved.position.step} already. "
                "Use at least that many."
            )
        inputs = self.record.get("inputs") or (saved.inputs if saved else {})
        return EarlierRun(before, inputs, last_step, self.record.get("sequences"), finished)

    def other_settings(self, changed: dict[str, str], advice: str = "") -> SeqparError:
        sections = " and ".join(dict.fromkeys(key.partition(".")[0] for key in changed))
        return SeqparError(
            f"{self.folder} holds the results of a run with other {sections} settings: {'; '.join(changed.values())}. "
            f"Change them back, {advice}pass output=ANOTHER_FOLDER, or delete that one."
        )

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

    def start(self, saved: Saved | None, inputs: dict[str, Any]) -> list[str]:
        """Forget whatever came after `saved`. Returns what the user should know of that."""
        step, notes = saved.position.step if saved else 0, []
        with files.writing(self.folder):
            self.checkpoints.clear_partial()
            self.checkpoints.set_damaged_aside()
            if self.final.exists():
                kept = self.final.rename(files.free_name(self.folder / f"final-step-{self._last_step()}"))
                notes.append(f"The model that the run had ended with is now in {kept}")
            self.record = {
                key: self.record[key] for key in ("written", "trackers", "evaluations") if step and key in self.record
            } | {"written": self.record.get("written") or self._written_by_release(saved)}
            self.record.setdefault("trackers", {"wandb": uuid.uuid4().hex[:12]})
            self.remember(config=self.config.model_dump(mode="json"), inputs=inputs)
            if not self._holds_this_config():  # the file may be the very one that the user wrote and passed
                text = yaml.safe_dump(self.config.model_dump(mode="json"), sort_keys=False)
                if (path := self.write("config.yaml", text.encode())).name != "config.yaml":
                    notes.append(f"{self.folder / 'config.yaml'} is not seqpar's, so the run's settings are in {path}")
            with self.metrics.open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line in iter(file.readline, b"") if 0 < _step_of(line) <= step))
        return notes

    def remember(self, **facts: Any) -> None:
        self.record = {"seqpar": _RECORD_FORMAT} | self.record | facts
        with files.writing(self.folder):
            files.replace_bytes(self.folder / _RECORD, (json.dumps(self.record, indent=1) + "\n").encode())

    def write(self, name: str, content: bytes) -> Path:
        """Under `name`, unless a file that we did not write, or that has been edited, is there: then beside it."""
        written: dict[str, list[str]] = self.record["written"]
        with files.writing(self.folder):
            path = files.free_name(self.folder / name, lambda p: p.is_file() and checksum(p) in written.get(p.name, ()))
            # Both checksums, so that a crash leaves the file ours, whichever content it has.
            own = [checksum(path)] if path.exists() else []
            self.remember(written=written | {path.name: [*own, xxhash.xxh3_128_hexdigest(content)]})
            files.replace_bytes(path, content)
        return path

    def log(self, metrics: dict[str, Any]) -> None:
        with files.writing(self.folder), self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def _last_step(self) -> int:
        if not self.metrics.is_file():
            return 0
        with self.metrics.open("rb") as file:
            first = file.readline()
            # A crash may have cut our own first line short.
            if first and not _step_of(first) and not ("config" in self.record and not first.endswith(b"\n")):
                raise self._foreign(self.metrics)
            return max(_step_of(first), max(map(_step_of, file), default=0))

    def _foreign(self, path: Path) -> SeqparError:
        return SeqparError(
            f"{self.folder} holds results of some other program, in {path.name}. Pass output=ANOTHER_FOLDER."
        )

    def _written_by_release(self, saved: Saved | None) -> dict[str, list[str]]:
        """seqpar 0.1 kept no list. Its config.yaml is known by being exactly the checkpoint's settings."""
        path = self.folder / "config.yaml"
        ours = saved and path.is_file() and path.read_bytes() == yaml.safe_dump(saved.config, sort_keys=False).encode()
        return {path.name: [checksum(path)]} if ours else {}

    def _holds_this_config(self) -> bool:
        try:
            return load_config(str(self.folder / "config.yaml")) == self.config
        except SeqparError:
            return False


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / _RECORD
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        if record["seqpar"] > _RECORD_FORMAT:
            raise SeqparError(f"{path} has format {record['seqpar']}, which is newer than this seqpar. Upgrade it.")
    except (OSError, ValueError, KeyError, TypeError):
        raise SeqparError(
            f"{path} is damaged, or is not seqpar's record of a run. Move it away, or pass output=ANOTHER_FOLDER."
        ) from None
    return record


def config_of(settings: dict[str, Any], folder: Path) -> Config:
    try:
        return Config.model_validate(settings)
    except ValueError:
        raise SeqparError(f"{folder} was saved with settings that this seqpar lacks. Upgrade it.") from None


def _step_of(line: bytes) -> int:
    """0 for a line that a crash left unfinished, or that is not ours."""
    try:
        metrics = json.loads(line) if line.endswith(b"\n") else {}
        return int(metrics["step"]) if {"grad_norm", "tokens_per_second", "peak_memory"} <= metrics.keys() else 0
    except (ValueError, KeyError, TypeError, AttributeError):
        return 0
