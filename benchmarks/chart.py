"""Draws a race: Lanewise's speed over the fastest peer's, with a dot for every case."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.harness import Result

_WON, _LOST = "#2a7fb8", "#d1603d"


def save(results: Sequence[Result], path: Path) -> None:
    ratios = defaultdict(list)
    for result in results:
        if result.speedup is not None:
            ratios[result.case.partition(":")[0]].append(result.speedup)
    means = {name: statistics.geometric_mean(values) for name, values in ratios.items()}
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "lanewise"}):
        figure = Figure((8, 0.8 + 0.21 * len(means)), layout="constrained")
        axes = figure.add_subplot(xscale="log")
        for name, mean in means.items():
            axes.barh(name, mean - 1, 0.7, left=1, color=_WON if mean >= 1 else _LOST)
            axes.plot(ratios[name], [name] * len(ratios[name]), ".", color="0.15", markersize=4)
            place = axes.get_yaxis_transform()
            axes.text(1.01, name, f"{mean:.2f}x", transform=place, verticalalignment="center")
        limits, ticks = axes.get_xlim(), [0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 50]
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.set(xlim=limits, ylim=(len(means) - 0.4, -0.6), axisbelow=True)
        axes.set_xlabel("Speed over the fastest peer. Dots: each size and thread count. Bars: mean")
        axes.minorticks_off()
        axes.grid(axis="x", color="0.9")
        axes.axvline(1, color="0.15", linewidth=1)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
