"""The flags that the subcommands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from terrace.target import KERNELS

Commands = Any
"""What `add_subparsers` returns, which argparse gives no public name."""


def at_least(lowest: int, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    """A flag's type: a finite number that has a lower limit."""

    def parse(text: str) -> Any:
        try:
            if lowest <= (number := kind(text)) < math.inf:
                return number
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {lowest} up")

    return parse


def _positions(text: str) -> list[int]:
    return [at_least(0)(word) for word in text.split(",")]


def command(
    commands: Commands,
    name: str,
    summary: str,
    examples: str,
    execute: Callable[[argparse.Namespace], int | None],
) -> argparse.ArgumentParser:
    """Add a subcommand that takes a file and the options of a compilation."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:\n" + "\n".join(f"  {line}" for line in examples.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(execute=execute, threads=None, keeps_saved_options=False)
    parser.add_argument(
        "file", metavar="FILE", help="MLIR text, a saved program, or - for standard input"
    )
    add = parser.add_argument_group("compiling").add_argument
    add("--entry", metavar="F", help="the function to call (default: main, or the only public one)")
    add(
        "--target",
        choices=("cpu", "reference", "cuda", "cuda-sim"),
        default="cpu",
        metavar="T",
        help="cpu (the default), cuda, cuda-sim (the PTX simulator) or reference (the interpreter)",
    )
    add("--arch", metavar="A", help="native (the default), x86-64, avx2, avx512, neon, or sm_80...")
    add("--strict", action="store_true", help="keep the source's order and rounding of floats")
    add("--tf32", action="store_true", help="allow TensorFloat-32 where the target has it")
    add(
        "--kernel",
        choices=KERNELS,
        metavar="K",
        help=f"on sm_90, force one kind of matmul kernel: {', '.join(KERNELS)}",
    )
    add(
        "--donate",
        type=_positions,
        action="extend",
        default=[],
        metavar="N[,N...]",
        help="the positions of tensor arguments that a call may overwrite",
    )
    return parser


def add_calling(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a subcommand that calls the program."""
    add = parser.add_argument_group("calling").add_argument
    add("--inputs", type=Path, metavar="X.npz", help="arrays arg0, arg1, ... (default: random)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="of random inputs (default: 0)")
    add(
        "--size",
        type=at_least(0),
        default=8,
        metavar="N",
        help="of each dynamic dimension of random inputs (default: 8)",
    )
    add("--threads", type=at_least(1), metavar="N", help="default: one for each core")


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=at_least(0, float),
        metavar="R",
        help="the error allowed in floats, as a share of the largest (default: 1e-4 for f32)",
    )


def keep_saved_options(parser: argparse.ArgumentParser) -> None:
    """Let a saved program's own options, its target too, stand where no flag is given."""
    parser.set_defaults(keeps_saved_options=True, target=None)
