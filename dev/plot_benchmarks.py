"""Draws docs/benchmarks.svg from the JSON files of `seqpar bench`.

python dev/plot_benchmarks.py docs/benchmarks.svg RESULTS.json ...
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from seqpar.tools.bench.cases import Case


def main(output, *files):
    ratios = {}
    for file in map(Path, files):
        for report in json.loads(file.read_text())["cases"]:
            if "DeepSpeed" in report["results"]:
                ratios[str(Case(**report["case"]))] = report["results"]["DeepSpeed"]["times_seqpar"]
    with rc_context({"svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(8, 0.8 + 0.26 * len(ratios)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#4c78a8")
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3)
        axes.set(xscale="log", xlim=(0.7, 2 * max(ratios.values())), xlabel="seqpar's speed over DeepSpeed's")
        axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        figure.savefig(output, metadata={"Date": None} if output.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
