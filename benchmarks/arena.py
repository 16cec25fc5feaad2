"""Print each program's arena against the largest sum of its temporaries that is alive at once.

    python benchmarks/export.py DIR model
    python benchmarks/arena.py DIR/{mlp,resnet18,bert,gpt2}.mlir

Each FILE.mlir needs its FILE.npz. The exit status is 1 if an arena is more than 1.15 times that
sum, or if a second call allocates anything but its results.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import reference

from terrace import api
from terrace.backends.cpu import memory
from terrace.dialects import memref
from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Step
from terrace.transforms.memory import plan_memory

LIMIT = 1.15


class Planned(Observer):
    """Counts the allocations that the plan leaves anywhere, and times it."""

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        if step.pass_ is plan_memory:
            allocations = module.find(memref.Alloc)
            self.allocations = sum("terrace.arena" not in op.attributes for op in allocations)
            self.seconds = seconds


def measure(path: Path) -> bool:
    compilation, planned = api.prepare(path, api.Options()), Planned()
    compilation.lower([planned])
    (plan,) = (remark.data for remark in compilation.context.remarks if remark.kind == "memory")
    program, arguments = compilation.link(), reference.load(path.with_suffix(".npz"), "arg")
    # The results are kept, so all that the allocator then holds idle was a temporary. If a second
    # call needed a block that the first did not leave, that block would be idle afterwards too.
    results, idle = [], []
    for _ in range(2):
        results.append(program(*arguments))
        idle.append(memory.allocator().idle_bytes())
    others = planned.allocations - (len(results[0]) if isinstance(results[0], tuple) else 1)
    grown = max(idle[1] - idle[0], 0)
    ratio = plan["arena_bytes"] / plan["arena_live_bytes"] if plan["arena_bytes"] else 1
    print(
        f"| {path.stem} | {plan['temporaries']} | {plan['arena_bytes']} "
        f"| {plan['arena_live_bytes']} | {ratio:.3f} | {others} | {grown} "
        f"| {planned.seconds * 1000:.0f} |",
        flush=True,
    )
    return ratio <= LIMIT and others <= 0 and not grown


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    files = parser.parse_args().files
    print(
        "| Program | Temporaries | Arena (bytes) | Alive at once (bytes) | Ratio "
        "| Other allocations | New bytes in a second call | Planning (ms) |"
    )
    print("| --- " + "| ---: " * 7 + "|")
    failures = [path for path in files if not measure(path)]
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
