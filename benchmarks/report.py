"""Turn measurements into tables of ratios. Needs only the standard library."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

FORMAT = 1
OURS = "terrace"
DISTURBED = 0.1
"""The share of the cores, taken by other processes, beyond which a time is not to be trusted."""

Row = dict[str, Any]
"""One peer on one workload: a `peers.Result` with `workload`, `peer`, `group`, `donate` and
`weight_mb`."""


def save(path: Path, machine: str, rows: Sequence[Row]) -> None:
    document = {"format": FORMAT, "machine": machine, "rows": rows}
    path.write_text(json.dumps(document, indent=1) + "\n")


def load(path: Path) -> tuple[str, list[Row]]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise SystemExit(f"{path} is not in format {FORMAT}; write it again with run.py --json")
    return document["machine"], document["rows"]


def by_workload(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    workloads: dict[str, dict[str, Row]] = {}
    for row in rows:
        workloads.setdefault(row["workload"], {})[row["peer"]] = row
    return workloads


def markdown(machine: str, rows: Sequence[Row]) -> str:
    """Every workload's times and ratio, the mean, then the models' compile time and memory."""
    workloads = by_workload(rows)
    measured = {name: runs for name, runs in workloads.items() if OURS in runs}
    apart = {name: runs for name, runs in measured.items() if runs[OURS]["donate"]}
    main = {name: runs for name, runs in workloads.items() if name not in apart}
    models = {name: runs for name, runs in measured.items() if runs[OURS]["group"] == "model"}
    peers = list(dict.fromkeys(row["peer"] for row in rows))
    parts = [
        f"Median milliseconds on {machine}. Speed is the fastest correct peer's time over "
        "terrace's, so above 1 terrace is faster."
    ]
    if busy := [row for row in rows if row.get("others", 0) > DISTURBED]:
        names = ", ".join(dict.fromkeys(row["workload"] for row in busy))
        parts.append(
            "**Other processes were using the cores**, which slows some peers a hundredfold. "
            f"Measure these again: {names}."
        )
    if main:
        parts += [_speed_table(main, peers), _mean(main)]
    if apart:
        parts += ["Outside the mean, with the argument donated:", _speed_table(apart, peers)]
    if models:
        parts += [
            "Compiling with an empty cache. Memory is the compiling process's peak, and its "
            "budget is 4 times the weights plus 500 MB.",
            _compile_table(models),
        ]
    return "\n\n".join(parts) + "\n"


def fastest_peer(runs: dict[str, Row]) -> str:
    right = (peer for peer, row in runs.items() if row["status"] == "ok" and peer != OURS)
    return min(right, key=lambda peer: runs[peer]["median_ms"])


def speed(runs: dict[str, Row]) -> float | None:
    times = {peer: row["median_ms"] for peer, row in runs.items() if row["status"] == "ok"}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if ours and times else None


def _mean(workloads: dict[str, dict[str, Row]]) -> str:
    speeds = {name: ratio for name, runs in workloads.items() if (ratio := speed(runs))}
    if not speeds:
        return "No workload has a right result from both terrace and a peer."
    lowest = min(speeds, key=speeds.__getitem__)
    text = (
        f"Geometric mean of {len(speeds)}: **{geometric_mean(speeds.values()):.2f}**. "
        f"Lowest: {speeds[lowest]:.2f} (`{lowest}`)."
    )
    if missing := [name for name in workloads if name not in speeds]:
        text += f" Left out, for want of two right results: {', '.join(missing)}."
    return text


def _speed_table(workloads: dict[str, dict[str, Row]], peers: list[str]) -> str:
    def cell(row: Row | None) -> str:
        if row is None:
            return "-"
        if row["status"] == "ok":
            return f"{row['median_ms']:.3f}"
        return "wrong" if row["status"] == "wrong" else "failed"

    lines = [
        [f"`{name}`", *(cell(runs.get(peer)) for peer in peers), _number(speed(runs), 2)]
        for name, runs in workloads.items()
    ]
    return table(["Workload", *peers, "Speed"], lines)


def _compile_table(models: dict[str, dict[str, Row]]) -> str:
    lines = [
        [
            f"`{name}`",
            _number(runs[OURS]["compile_s"], 1),
            *(_number(runs.get(peer, {}).get("compile_s"), 1) for peer in ("inductor", "iree")),
            _number(runs[OURS]["weight_mb"], 0),
            _number(runs[OURS]["peak_mb"], 0),
            _number(4 * runs[OURS]["weight_mb"] + 500, 0),
        ]
        for name, runs in models.items()
    ]
    head = ["Model", "terrace s", "torch.compile s", "IREE s", "Weights MB", "Peak MB", "Budget MB"]
    return table(head, lines)


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def table(head: list[str], lines: list[list[str]]) -> str:
    first, *widths = (max(4, *map(len, column)) for column in zip(head, *lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        "| " + " | ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + " |"
        for name, *cells in [head, rule, *lines]
    )
