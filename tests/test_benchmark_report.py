import runpy
from pathlib import Path

import pytest

REPORT = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "report.py"))


def row(workload, peer, median_ms, status="ok", **more):
    facts = {"group": "kernel", "donate": [], "weight_mb": 0, "compile_s": None, "peak_mb": None}
    return (
        facts
        | {"workload": workload, "peer": peer, "median_ms": median_ms, "status": status}
        | more
    )


ROWS = [
    row("net", "terrace", 1.0, group="model", compile_s=2.0, weight_mb=100, peak_mb=700),
    row("net", "inductor", 8.0, compile_s=9.0),
    row("net", "iree", 9.0, compile_s=7.0),
    row("net", "ort", 0.1, "wrong"),
    row("sum", "terrace", 4.0),
    row("sum", "inductor", 3.0),
    row("sum", "ort", 2.0),
    row("bad", "terrace", 0.001, "wrong"),
    row("bad", "ort", 2.0),
    row("update", "terrace", 0.01, donate=[0]),
    row("update", "ort", 20.0, donate=[0]),
]


def test_mean_counts_only_right_results_and_no_donation():
    text = " ".join(REPORT["markdown"]("a CPU", ROWS).split())
    assert "Geometric mean of 2: **2.00**. Lowest: 0.50 (`sum`)." in text
    assert "two right results: bad." in text
    assert "| `update` | 0.010 | - | - | 20.000 | 2000.00 |" in text
    assert "| `net` | 2.0 | 9.0 | 7.0 | 100 | 700 | 900 |" in text


def test_disturbed_measurements_are_named():
    assert "again" not in REPORT["markdown"]("a CPU", ROWS)
    disturbed = [*ROWS, row("sum", "eager", 300.0, others=0.4)]
    assert "Measure these again: sum." in REPORT["markdown"]("a CPU", disturbed)


def test_measurements_round_trip_and_other_files_are_refused(tmp_path):
    path = tmp_path / "times.json"
    REPORT["save"](path, "a CPU", ROWS)
    assert REPORT["load"](path) == ("a CPU", ROWS)
    path.write_text("[]")
    with pytest.raises(SystemExit, match="not in format 1"):
        REPORT["load"](path)
