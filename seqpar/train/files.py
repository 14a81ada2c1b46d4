"""Writing so that a crash or a full disk leaves a result complete or absent."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from safetensors import SafetensorError

from seqpar.errors import SeqparError


@contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise cannot_write(place, error) from None


def system_error(error: BaseException) -> BaseException:
    """torch.save hides the system's error behind one of its own."""
    return error.__context__ if isinstance(error.__context__, OSError) else error


def cannot_write(place: Path, error: BaseException) -> SeqparError:
    cause = system_error(error)
    return SeqparError(
        f"Cannot write to {place}: {cause}. What was saved before is whole. Free some space, or choose a writable "
        "folder, and run the command again."
    )


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def start_folder(path: Path) -> Path:
    """An empty folder that `commit` turns into `path`."""
    shutil.rmtree(partial_of(path), ignore_errors=True)
    partial_of(path).mkdir(parents=True)
    return partial_of(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(path: Path) -> None:
    partial = partial_of(path)
    for inner in (*partial.rglob("*"), partial):
        sync(inner)
    partial.replace(path)
    sync(path.parent)


def discard(folder: Path) -> None:
    """Renamed first, so that a crash cannot leave half of it under a name that promises a whole."""
    shutil.rmtree(partial_of(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(partial_of(folder)))


def replace_bytes(path: Path, content: bytes) -> None:
    partial_of(path).write_bytes(content)
    commit(path)


def free_name(path: Path, is_ours: Callable[[Path], bool] = lambda path: False) -> Path:
    """`path`, or else the first of name-2, name-3 and so on under which nothing of anyone else's lies."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(name for name in chain([path], others) if not os.path.lexists(name) or is_ours(name))
