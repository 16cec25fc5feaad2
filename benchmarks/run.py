"""Check and time terrace and its peers, and print each workload's ratio to the fastest peer.

    pip install -e . -r benchmarks/requirements.txt
    python benchmarks/run.py --exports DIR --json times.json      # All kernels and models.
    python benchmarks/run.py bert softmax --peers terrace,ort     # A few.
    python benchmarks/run.py --show times.json --chart times.svg  # The tables again, and a chart.

The exit status is 1 if terrace failed on a workload or gave a wrong result.
"""

from __future__ import annotations

import argparse
import math
import mmap
import os
import platform
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import peers
import report


def weight_mb(mlir: Path) -> float:
    """The size of the program's resources and large constants, which are strings of hex digits."""
    digits = end = 0
    with mlir.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        while (start := text.find(b'"0x', end)) >= 0:
            end = text.find(b'"', start + 1)
            digits += end - start - 3
    return digits / 2e6


def describe_machine() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{peers.CORES} cores of {name[1] if name else platform.machine()}"


def measure_all(args: argparse.Namespace, scratch: Path) -> Iterator[report.Row]:
    from workload import select

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    # The fork server finds `preload` only through this.
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    warnings.simplefilter("ignore", FutureWarning)
    folder = Path(args.exports or scratch, "tiny" if args.tiny else "")
    for name, workload in select(args.catalog, args.names).items():
        if workload.group == "gpu" and not args.names:
            continue
        mlir = folder / f"{name}.mlir"
        if not (mlir.exists() and mlir.with_suffix(".npz").exists()):
            from export import export

            export(workload.case(args.tiny), folder, name)
        job = peers.Job(
            name, workload.group, mlir, scratch, args.catalog, args.tiny, workload.donate
        )
        facts = {"group": job.group, "donate": job.donate, "weight_mb": weight_mb(mlir)}
        for peer in args.peers:
            tried = [peers.measure(r, job, args.seconds, args.timeout) for r in peers.PEERS[peer]]
            best = min(tried, key=lambda r: (r.status != "ok", r.median_ms or math.inf))
            time = f"{best.median_ms:10.3f} ms" if best.median_ms else ""
            print(f"{name:20}{peer:10}{time}  {best.status} {best.variant}", file=sys.stderr)
            yield {"workload": name, "peer": peer, **facts, **asdict(best)}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", help="workloads or groups (default: all but the group gpu)")
    add("--peers", default=",".join(peers.PEERS), help="default: %(default)s")
    add("--exports", type=Path, help="keep exports and IREE's binaries here, and reuse them")
    add("--catalog", type=Path, help="a file that defines WORKLOADS")
    add("--tiny", action="store_true", help="use the shrunken sizes")
    add("--seconds", type=float, default=1, help="timing budget of one runner")
    add("--timeout", type=float, default=600, help="limit on one runner, in seconds")
    add("--json", type=Path, help="write the measurements to this file")
    add("--markdown", type=Path, help="write the tables to this file too")
    add("--chart", type=Path, metavar="SVG", help="draw the ratios into this .svg or .png file")
    add("--show", type=Path, metavar="JSON", help="measure nothing: print this file's tables")
    add("--against", type=Path, metavar="JSON", help="take the peers not in --peers from this file")
    args = parser.parse_intermixed_args()
    args.peers = args.peers.split(",")
    if unknown := set(args.peers) - set(peers.PEERS):
        parser.error(f"unknown peers: {sorted(unknown)}; known: {', '.join(peers.PEERS)}")
    return args


def main() -> int:
    args = arguments()
    if args.show:
        machine, rows = report.load(args.show)
    else:
        machine, rows = describe_machine(), []
        earlier_machine, earlier = report.load(args.against) if args.against else ("", [])
        if earlier := [row for row in earlier if row["peer"] not in args.peers]:
            machine += f", with peers from an earlier run on {earlier_machine}"
        with tempfile.TemporaryDirectory() as scratch:
            for row in measure_all(args, Path(scratch)):
                rows.append(row)
                if row["peer"] == args.peers[-1]:
                    rows += [old for old in earlier if old["workload"] == row["workload"]]
                if args.json:
                    report.save(args.json, machine, rows)
    tables = report.markdown(machine, rows)
    print(tables, end="")
    if args.markdown:
        args.markdown.write_text(tables)
    if args.chart:
        import chart

        chart.draw(args.chart, machine, rows)
    return int(any(row["peer"] == report.OURS and row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
