"""What a pass did in each module, as a plan."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqpar._compat.torch import has_storage
from seqpar.models.arguments import tensors_in
from seqpar.models.functions import users_line
from seqpar.models.plan import Entry, Style
from seqpar.models.verify import BY_THE_PLAN

_STRENGTH = "shard", "exchange", "gather"


class Journal(TorchFunctionMode):
    """While it is active, it also counts the bytes of the results that are split and of those that are not."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._names = {id(module): name for name, module in modules.items()}
        self._order = {name: place for place, name in enumerate(modules)}
        self._entries: dict[str, Entry] = {}
        self._whole = self._split = 0
        self.counts = True
        self.under_checkpoint = False  # one that does not bring the pass's hooks back by itself

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.counts and isinstance(result, Tensor) and has_storage(result):
            given = [x.untyped_storage() for x in tensors_in(args) if has_storage(x)]
            size = result.shape.numel() * result.dtype.itemsize * all(x is not result.untyped_storage() for x in given)
            self._split += size * hasattr(result, "placement")
            self._whole += size * (not hasattr(result, "placement"))
        return result

    def note(self, style: Style, reason: str, name: str | None = None) -> None:
        """Of the module that is running, unless it is named."""
        name = self.present_module() if name is None else name
        if not name and style == "gather" and reason != BY_THE_PLAN:
            style, reason = "exchange", f"its own code gathers the tokens, since {reason}"
        before = self._entries.get(name)
        if before is None or _STRENGTH.index(style) > _STRENGTH.index(before.style):
            line = users_line() if style == "gather" else ""
            self._entries[name] = Entry(style, f"{reason} ({line})" if line else reason)

    def present_module(self) -> str:
        frame: Any = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._names:
                return self._names[id(frame.f_locals["self"])]
            frame = frame.f_back
        return ""

    @property
    def entries(self) -> dict[str, Entry]:
        return dict(sorted(self._entries.items(), key=lambda item: self._order[item[0]]))

    @property
    def whole_share(self) -> float:
        return self._whole / max(self._whole + self._split, 1)
