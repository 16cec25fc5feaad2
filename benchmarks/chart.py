"""Draw each workload's ratio to its fastest peer as a bar that starts at 1."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import matplotlib
import report
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

FASTER, SLOWER = "#2a6fb0", "#c8571b"
TICKS = 0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 16, 32, 64


def draw(path: Path, machine: str, rows: Sequence[report.Row]) -> None:
    """The scale is logarithmic, so that half the speed looks as bad as twice looks good."""
    workloads = report.by_workload(rows)
    ratios = {
        name: ratio
        for name, runs in workloads.items()
        if (ratio := report.speed(runs)) and not runs[report.OURS]["donate"]
    }
    if not ratios:
        raise SystemExit("there is nothing to draw: measure terrace and at least one peer")
    names = sorted(ratios, key=ratios.__getitem__)
    figure = Figure(figsize=(8, 1.3 + 0.26 * len(names)), layout="constrained")
    axes = figure.subplots()
    values = [ratios[name] for name in names]
    colours = [FASTER if value >= 1 else SLOWER for value in values]
    bars = axes.barh(names, [value - 1 for value in values], 0.7, left=1, color=colours)
    peers = [report.fastest_peer(workloads[name]) for name in names]
    labels = [f"{value:.2f} ({peer})" for value, peer in zip(values, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    low, high = min(values[0], 1), max(values[-1], 1.1)
    margin = (high / low) ** 0.3
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(low / margin if low < 1 else 1 / margin**0.1, high * margin)
    axes.set_ylim(-0.6, len(names) - 0.4)
    axes.set_xlabel(f"Above 1, terrace is faster. Geometric mean: {geometric_mean(values):.2f}")
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.suptitle(f"Speed against the fastest peer\n{machine}", wrap=True, parse_math=False)
    with matplotlib.rc_context({"svg.hashsalt": "terrace"}):  # The same bytes for the same data.
        figure.savefig(path, metadata={"Date": None})
