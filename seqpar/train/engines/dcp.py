"""torch.distributed.checkpoint for tensors alone, with a reader that runs no code."""

import pickle
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from seqpar._compat.torch import CHECKPOINT_INDEX_NAMES
from seqpar.errors import SeqparError
from seqpar.train.files import cannot_write, system_error
from seqpar.train.ranks import together


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePosixPath
        if name in CHECKPOINT_INDEX_NAMES.get(module, ()) or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index asks for {module}.{name}, which is not plain data")


class _Reader(dcp.FileSystemReader):
    """torch's own reader unpickles the index, and any entry that is not a tensor, with no limits."""

    def __init__(self, folder: Path, state: dict[str, Tensor]) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.index = _Unpickler(file).load()
            entries = self.index.state_dict_metadata
            if not all(isinstance(entry, TensorStorageMetadata) for entry in entries.values()):
                raise ValueError("it holds something other than tensors")
            if odd := sorted(entries.keys() ^ state.keys()):
                raise ValueError(f"only one of it and the model has {odd[0]}")
        except Exception as error:  # unpickling damaged bytes can raise anything
            raise cannot_load(folder, error) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            raise system_error(error) from None  # the other ranks get an error without its context


def save(state: dict[str, Tensor], folder: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(state, storage_writer=_Writer(folder))
    except CheckpointException as error:
        raise cannot_write(folder.parent, _cause(error)) from None


def load(state: dict[str, Tensor], folder: Path) -> None:
    reader = together("reading a checkpoint", lambda: _Reader(folder, state))
    try:
        dcp.load(state, storage_reader=reader)
    except CheckpointException as error:
        raise cannot_load(folder, _cause(error)) from None


def cannot_load(folder: Path, error: object) -> SeqparError:
    reason = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return SeqparError(
        f"The checkpoint {folder} cannot be loaded: {reason}. Move it out of its folder to resume from the one before."
    )


def _cause(error: CheckpointException) -> BaseException:
    return error.failures[min(error.failures)][0]
