"""What the benchmark runs."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Case:
    """Forward and backward of one causal layer; in "exchange" of a kernel that costs nothing, in "step" of a model."""

    suite: str
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    document: int | None = None
    window: int | None = None
    ring: int | None = 1  # None for a ring of all ranks
    memory: Literal["default", "keep_attention", "save_memory"] | None = None

    def __str__(self) -> str:
        settings: dict[str, object] = {"documents of": self.document, "window": self.window, "memory": self.memory}
        settings["ring of"] = None if self.ring == 1 else self.ring or "all ranks"
        extras = "".join(f", {name} {value}" for name, value in settings.items() if value)
        return f"{self.suite}: B={self.batch} S={self.tokens} N={self.heads} Nkv={self.kv_heads}{extras}"


SUITES = {
    "exchange": [Case("exchange", 1, 256, 8, 8), Case("exchange", 1, 8192, 32, 8), Case("exchange", 4, 2048, 16, 16)],
    "layer": [Case("layer", 1, 4096, 9, 3), Case("layer", 1, 8192, 8, 8)],
    "masks": [Case("masks", 1, 8192, 8, 2, document=512), Case("masks", 1, 8192, 8, 2, window=512)],
    "ring": [Case("ring", 1, 8192, 4, 2, ring=None), Case("ring", 1, 8192, 1, 1, ring=None)],
    "hybrid": [Case("hybrid", 1, 8192, 4, 4, ring=2)],
    "overlap": [Case("overlap", 1, 4096, 16, 16)],
    "step": [
        Case("step", 1, 12288, 8, 2, memory="default"),
        Case("step", 1, 12288, 8, 2, memory="keep_attention"),
        Case("step", 1, 6144, 8, 2, memory="save_memory"),
        Case("step", 1, 12288, 8, 2, memory="save_memory"),
    ],
}
# On a CPU these take minutes, so they run only when named.
SLOW = ("step",)
