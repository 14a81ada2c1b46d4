"""Results of `measure`, by the name of each model, as a table, a picture and JSON."""

import io
import json
from collections.abc import Sequence
from typing import Any

from seqpar.train.text import printable

Results = dict[str, dict[str, Any]]


def as_json(results: Results) -> bytes:
    return (json.dumps(results, indent=1) + "\n").encode()


def as_table(results: Results) -> str:
    measured = {_on_one_line(name): each for name, each in results.items() if "needles" in each}
    spans = dict.fromkeys(span for each in measured.values() for span in each["loss_by_position"])
    losses = [each["loss_by_position"] for each in measured.values()]
    rows = [[span, *(f"{each[span]:.3f}" if span in each else "" for each in losses)] for span in spans]
    lines = ["Loss, in nats per token", *_columns([["tokens of context", *measured], *rows])]
    for name, each in measured.items():
        lengths, depths, found = _grid(each)
        rows = [[f"{length:,}", *(f"{share:.0%}" for share in row)] for length, row in zip(lengths, found, strict=True)]
        lines += ["", f"Needles found, of {each['samples']} at each depth: {name}"]
        lines += _columns([["tokens", *(f"at {depth:.0%}" for depth in depths)], *rows])
    return "\n".join(lines)


def as_picture(results: Results) -> bytes:
    """Return a PNG: the losses in one panel, and a grid of needles for each model."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    measured = {_on_one_line(name)[-40:]: each for name, each in results.items() if "needles" in each}
    with rc_context({"text.parse_math": False}):  # a model's name is no formula
        figure = Figure(figsize=(5 + 3.5 * len(measured), 3.8), layout="constrained")
        curves, *grids = figure.subplots(1, 1 + len(measured), width_ratios=[1.4, *[1] * len(measured)])
        for (name, each), axes in zip(measured.items(), grids, strict=True):
            ends = [int(span.partition("-")[2]) + 1 for span in each["loss_by_position"]]
            curves.plot(ends, list(each["loss_by_position"].values()), marker="o")
            lengths, depths, found = _grid(each)
            shown = axes.imshow(list(zip(*found, strict=True)), vmin=0, vmax=1, cmap="viridis", aspect="auto")
            axes.set_xticks(range(len(lengths)), map(_short, lengths))
            axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
            axes.set(xlabel="tokens", ylabel="depth of the needle", title=name)
        curves.set_xscale("log", base=2)
        curves.xaxis.set_major_formatter(lambda x, _: _short(int(x)))
        curves.set(xlabel="tokens of context, up to", ylabel="loss (nats per token)")
        curves.legend(curves.lines, list(measured))
        figure.colorbar(shown, ax=grids, label="share found")
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()


def _grid(result: dict[str, Any]) -> tuple[list[int], list[float], list[list[float]]]:
    found = {(each["length"], each["depth"]): each["found"] for each in result["needles"]}
    lengths, depths = (sorted({key[side] for key in found}) for side in (0, 1))
    return lengths, depths, [[found[length, depth] for depth in depths] for length in lengths]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _short(length: int) -> str:
    return f"{length // 1024}K" if length and not length % 1024 else str(length)


def _on_one_line(name: str) -> str:
    return " ".join(printable(name).split())
