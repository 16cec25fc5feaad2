"""On each kind of machine, a contraction's inner loop keeps its accumulators in registers."""

import re

import pytest
from tensor_programs import MULTIPLY_ADD, Program

from terrace.cli.main import main

FMA = re.compile(r"\b(vfmadd\d+p[sd]|fmla)\b")
VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\bq\d+, \[sp")


def convolution(p, size, filters, taps, stride):
    image = p.argument(40, *[(size - 1) * stride + taps] * 2)
    spec = f"c {stride}*y+i {stride}*x+j, f c i j -> f y x"
    weights, sizes = p.argument(filters, 40, taps, taps), {"y": size, "x": size}
    return p.generic(spec, MULTIPLY_ADD, image, weights, sizes=sizes)


PRODUCTS = {
    "matmul": lambda p: p.matmul(p.argument(500, 700), p.argument(700, 900)),
    "dynamic": lambda p: p.matmul(p.argument("?", 700), p.argument(700, 320)),
    "vecmat": lambda p: p.generic("k, k n -> n", MULTIPLY_ADD, p.argument(90), p.argument(90, 900)),
    "convolution": lambda p: convolution(p, 20, 96, 3, 1),
    "strided convolution": lambda p: convolution(p, 9, 128, 5, 2),
}


def innermost_loops(assembly):
    """The blocks that end by jumping to their own start."""
    for label, body in re.findall(r"^(\.LBB\w+):\n((?:[ \t].*\n)+)", assembly, re.MULTILINE):
        if jump := re.search(rf"\s{re.escape(label)}\n", body):
            yield body[: jump.end()]


@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_no_inner_loop_spills(name, arch, tmp_path):
    p, source = Program(), tmp_path / "product.mlir"
    source.write_text(p.text(PRODUCTS[name](p)))
    flags = ["--arch", arch, "--emit", "asm", "-o", str(tmp_path / "out")]
    assert main(["compile", str(source), *flags]) == 0
    assembly = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    loops = [loop for loop in innermost_loops(assembly) if len(FMA.findall(loop)) >= 8]
    assert loops
    assert [line for loop in loops for line in VECTOR_ON_STACK.findall(loop)] == []
