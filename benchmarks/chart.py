"""The README's chart: how many times faster than each peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measuring import Result

COLOURS = {"TorchRL": "#4477aa", "cpprb": "#228833", "Stable-Baselines3": "#ccbb44", "Minari": "#aa3377"}
LIMITS = ("fio", "synced sequential write", "synced cp")


def draw(results: list[Result], path: Path) -> None:
    shown = [result for result in results if result.peer in COLOURS] + [r for r in results if r.peer in LIMITS]
    ratios = [(result.theirs or 0) / result.ours for result in shown]
    figure = Figure((10, 0.27 * len(shown) + 0.9), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.work}  vs {result.peer}" for result in shown]
    colours = [COLOURS.get(result.peer, "#999999") for result in shown]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2g}x" if ratio < 10 else f"{ratio:.0f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(1, *ratios) / 2.2, max(ratios) * 2), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel("Times as fast (grey: against the disk's limit)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "diskreplay"}):
        figure.savefig(path, metadata={"Date": None})
