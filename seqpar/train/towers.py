"""Which of a model's towers and projectors learn."""

import re
from typing import Any

from torch import nn

from seqpar.errors import SeqparError
from seqpar.models.transformers.anatomy import Anatomy

_HEARS = re.compile("audio|speech|sound")
_PROJECTS = re.compile("merger|projector|connector|adapter|aligner")


def seeing_parts(model: Any) -> dict[str, nn.Module]:
    """Return the towers and projectors through which images pass."""
    return {name: part for name, part in Anatomy(model).towers.items() if not _HEARS.search(name)}


def trained_parts(model: Any, setting: str) -> list[nn.Module]:
    """Return the modules that `model.tower` names. A projector may be a part of its own, or the end of a tower."""
    if setting == "frozen":
        return []
    found: list[nn.Module] = []
    for name, part in seeing_parts(model).items():
        is_tower = hasattr(part, "config") and any(isinstance(x, nn.ModuleList) for x in part.modules())
        if setting == "trained" or not is_tower or _PROJECTS.search(name):
            found.append(part)
        else:
            found += [child for inner, child in part.named_children() if _PROJECTS.search(inner)]
    if not found:
        raise SeqparError(f"model.tower={setting}, but {type(model).__name__} has none for images. Leave it out.")
    return found
