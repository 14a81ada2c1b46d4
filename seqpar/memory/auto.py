"""The arithmetic of `save_memory="auto"`: the settings, layer by layer, that repeat the least work and fit.

The settings form a ladder from the fastest to the leanest. Each rung makes one more layer leaner, from the first layer
on, because backward reaches those last, when the others have freed what they kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from typing import NamedTuple

from seqpar.memory.settings import LEAN, Auto, Settings, checkpoint_of

_STAGES = (
    Settings(),
    Settings(tile_layers=True, checkpoint="keep_attention"),
    replace(LEAN, checkpoint="keep_output"),
    replace(LEAN, checkpoint="layers"),
)
# From this stage on, offload is tried before more is recomputed.
_OFFLOADS_FROM = 2


class Layer(NamedTuple):
    """The bytes of one layer on one rank."""

    hidden: float  # its input
    saved: float  # what it saves for backward, beside its input and what attention keeps
    casts: float = 0  # copies of its weights in another dtype
    qkv: float = 0
    out: float = 0  # attention's output and log-sum-exp
    largest: float = 0  # one tensor
    gradients: float = 0  # of its weights, in float32
    most_chunks: int = 1  # of heads
    tile_share: float | None = None  # the part of the tokens that a tile holds; None if it cannot run in tiles
    replays: bool = False  # "two_level" may run it again from the input of an earlier layer

    def kept(self, settings: Settings) -> float:
        kind, is_tiled = checkpoint_of(settings), self._is_tiled(settings)
        casts = 0 if is_tiled else self.casts
        if kind == "off" and not is_tiled:
            return self.hidden + self.saved + casts + self.qkv + self.out
        attention = {"off": self.qkv + 2 * self.out, "keep_attention": self.qkv + 2 * self.out, "keep_output": self.out}
        return self.hidden + casts + attention.get(kind, 0)

    def working(self, settings: Settings) -> float:
        """Return the most that its backward pass needs beside what it has kept."""
        kind, is_tiled = checkpoint_of(settings), self._is_tiled(settings)
        share = (self.tile_share or 1) if is_tiled else 1
        has_attention, has_all = kind in ("off", "keep_attention"), kind == "off" and not is_tiled
        remade = 0 if has_attention else self.qkv + self.out * (1 if kind == "keep_output" else 2)
        saved = 0 if has_all else share * self.saved + self.casts
        around = saved + 2 * share * self.largest + is_tiled * (2 * self.gradients + self.hidden + self.out)
        # The gradients of q, k and v exist by heads, in the messages, and by tokens.
        inside = (
            self.out
            + self.qkv * (1 + 1.5 / min(settings.head_chunks or 1, self.most_chunks))
            + (not is_tiled) * saved / 4
        )
        return 2 * self.hidden + remade + max(around, inside)

    def _is_tiled(self, settings: Settings) -> bool:
        return bool(settings.tile_layers) and self.tile_share is not None


@dataclass(frozen=True)
class Needs:
    """The bytes of one pass on one rank."""

    layers: Sequence[Layer]
    beside: float = 0  # held throughout, such as gathered weights
    at_the_end: float = 0  # for the work after the last layer: the head and the loss
    by_route: float = 0  # what the routes that send the least may keep in addition, in all layers
    learns: bool = True

    def peak(self, settings: Sequence[Settings]) -> float:
        if not self.learns:
            busiest = max(x.working(replace(each, checkpoint="layers")) for x, each in self._with(settings))
            return self.beside + max(busiest, self.at_the_end)
        held = most = 0.0
        for place, (layer, each) in enumerate(self._with(settings)):
            kept = layer.kept(each)
            if each.offload is not None:  # it is on the device while it runs, and while the next layer does
                most = max(most, held + 2 * kept + layer.working(each))
                continue
            most = max(most, held + kept + layer.working(each))
            # The first half's inputs come back only when the second half has freed its own.
            is_replayed = checkpoint_of(each) == "two_level" and layer.replays and place < len(self.layers) // 2 - 1
            held += kept - is_replayed * layer.hidden
        # An untiled norm after the layers keeps its input twice more.
        return self.beside + max(most, held + self.at_the_end + 2 * layer.hidden * (not each.tile_layers))

    def on_host(self, settings: Sequence[Settings]) -> float:
        return sum(layer.kept(each) for layer, each in self._with(settings) if each.offload == "host")

    def _with(self, settings: Sequence[Settings]) -> zip:
        return zip(self.layers, settings, strict=True)


class Rung(NamedTuple):
    """A place on the ladder. Ranks take the largest of each number that any of them needs."""

    height: int  # 0 keeps everything on any route, 1 does so on lean routes, and each further one changes one layer
    offloaded: int = 0  # how many of the first layers


@dataclass(frozen=True)
class Choice:
    """The settings of each layer in one pass."""

    layers: tuple[Settings, ...]
    lean: bool  # no route may keep much more than Ulysses
    fits: bool = True
    kept: float = field(default=0, compare=False)  # the bytes that the layers hold until backward, if known

    def __str__(self) -> str:
        parts, start = [], 0
        for text, group in groupby(map(_described, self.layers)):
            stop = start + len(list(group))
            where = f"layer {start}" if stop == start + 1 else f"layers {start}-{stop - 1}"
            parts.append(f"{text} in {'all layers' if stop - start == len(self.layers) else where}")
            start = stop
        return "; ".join(parts) + " (the leanest, and still over the limit)" * (not self.fits)


@dataclass(frozen=True)
class Ladder:
    auto: Auto
    needs: Needs

    def lowest_that_fits(self, room: float, host_room: float) -> Rung:
        """Return the leanest rung if none fits."""
        needs, count = self.needs, len(self.needs.layers)
        if needs.peak(self.choice(Rung(0)).layers) + needs.by_route <= room:
            return Rung(0)
        top, fits = 2 + (len(_STAGES) - 1) * count, lambda rung: needs.peak(self.choice(rung).layers) <= room
        leanest = Rung(top)
        for height in range(1, top + 1) if needs.learns else (1,):
            if fits(Rung(height)):
                return Rung(height)
            if top > height > _OFFLOADS_FROM * count and (most := self._most_offloaded(height, host_room)):
                if fits(Rung(height, most)):
                    return next(Rung(height, n) for n in range(1, most + 1) if fits(Rung(height, n)))
                leanest = min(leanest, Rung(height, most), key=lambda rung: needs.peak(self.choice(rung).layers))
        return leanest

    def judged(self, rung: Rung, room: float) -> Choice:
        choice = self.choice(rung)
        return replace(choice, fits=self.needs.peak(choice.layers) <= room)

    def choice(self, rung: Rung) -> Choice:
        layers, given = self.needs.layers, {name: getattr(self.auto, name) for name in self.auto.given}
        stage, changed = divmod(max(rung.height - 1, 0), len(layers))
        if stage * len(layers) + changed > (len(_STAGES) - 1) * len(layers):
            stages = [LEAN if all(layer.replays for layer in layers) else _STAGES[-1]] * len(layers)
        else:
            stages = [_STAGES[stage + (place < changed)] for place in range(len(layers))]
        wanted = [
            (each, layer.tile_share is not None, place < rung.offloaded)
            for place, (each, layer) in enumerate(zip(stages, layers, strict=True))
        ]
        made = {key: _adapted(*key, given) for key in set(wanted)}
        return Choice(tuple(map(made.__getitem__, wanted)), rung.height > 0)

    def _most_offloaded(self, height: int, host_room: float) -> int:
        if "offload" in self.auto.given or host_room <= 0:
            return 0
        settings = self.choice(Rung(height, len(self.needs.layers))).layers
        for count, (layer, each) in enumerate(zip(self.needs.layers, settings, strict=True)):
            if (host_room := host_room - layer.kept(each)) < 0:
                return count
        return len(settings)


def same_in_all(settings: Settings, layers: int) -> Choice:
    plain = Settings(**{each.name: getattr(settings, each.name) for each in fields(Settings)})
    return Choice((plain,) * layers, bool(settings.tile_layers))


def _adapted(stage: Settings, is_tileable: bool, is_offloaded: bool, given: dict) -> Settings:
    chosen = replace(stage, tile_layers=stage.tile_layers and is_tileable, offload="host" if is_offloaded else None)
    return replace(chosen, **given)


def _described(settings: Settings) -> str:
    kind = checkpoint_of(settings)
    words = ["keep everything" if kind == "off" and not settings.tile_layers else kind]
    return ", ".join([*words, *["tiled"] * bool(settings.tile_layers), *["offloaded"] * bool(settings.offload)])
