"""Compare the machine code of our tensor-core matmuls with Triton's. It needs no GPU.

    pip install triton '.[cuda]'
    python benchmarks/sass.py [--size 4096] [--tile 128 128 32] [--warps 2 2] [--stages 4]

Both compilers get the same tile, warps and stages, and the same sizes as constants. The same
`ptxas` assembles both. The exit status is 1 if our kernel spills, has a stack or draws a warning,
or if its main loop has more instructions for each HMMA than Triton's.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import terrace
from terrace import api
from terrace.backends.cuda import binary, ptxas
from terrace.target import Tuning

MATMUL = """
func.func @main(%a: tensor<{n}x{n}x{t}>, %b: tensor<{n}x{n}x{t}>) -> tensor<{n}x{n}x{t}> {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<{n}x{n}xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<{n}x{n}xf32>) -> tensor<{n}x{n}xf32>
  %sum = linalg.matmul ins(%a, %b : tensor<{n}x{n}x{t}>, tensor<{n}x{n}x{t}>)
      outs(%start : tensor<{n}x{n}xf32>) -> tensor<{n}x{n}xf32>
  %c = arith.truncf %sum : tensor<{n}x{n}xf32> to tensor<{n}x{n}x{t}>
  return %c : tensor<{n}x{n}x{t}>
}}
"""


@triton.jit
def matmul(
    a, b, c, n: tl.constexpr, height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr
):
    rows = tl.program_id(0) * height + tl.arange(0, height)
    columns = tl.program_id(1) * width + tl.arange(0, width)
    terms = tl.arange(0, depth)
    xs = a + rows[:, None] * n + terms[None, :]
    ys = b + terms[:, None] * n + columns[None, :]
    total = tl.zeros((height, width), tl.float32)
    for _ in range(n // depth):
        total = tl.dot(tl.load(xs), tl.load(ys), total)
        xs += depth
        ys += depth * n
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(c.dtype.element_ty))


def ours(element, options):
    module = terrace.parse(MATMUL.format(n=options.size, t=element))
    compilation = api.prepare(module, api.Options("cuda-sim", arch="sm_80"))
    compilation.context.tuning = Tuning(tuple(options.tile), tuple(options.warps), options.stages)
    compilation.lower()
    (kernel,) = binary.kernels_of(compilation.module).values()
    return kernel.ptx


def theirs(element, options):
    constants = dict(
        zip(("n", "height", "width", "depth"), (options.size, *options.tile), strict=True)
    )
    pointer = {"f16": "*fp16", "bf16": "*bf16"}[element]
    signature = dict.fromkeys("abc", pointer) | dict.fromkeys(constants, "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    choices = {"num_warps": options.warps[0] * options.warps[1], "num_stages": options.stages}
    source = ASTSource(matmul, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 80, 32), choices).asm["ptx"]


def main_loop(code):
    """The opcodes of the shortest loop that has an HMMA."""
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code)
        file.flush()
        command = [tool, "-sass", file.name]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\w+)([^;]*);", text)
    lines = [(int(address, 16), opcode, rest) for address, opcode, rest in found]
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in lines if opcode == "BRA"]
    loops = [[op for at, op, _ in lines if start <= at <= end] for start, end in jumps]
    return Counter(min((loop for loop in loops if "HMMA" in loop), key=len))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--tile", type=int, nargs=3, default=[128, 128, 32])
    parser.add_argument("--warps", type=int, nargs=2, default=[2, 2])
    parser.add_argument("--stages", type=int, default=4)
    options, failed = parser.parse_args(), False
    for element in "f16", "bf16":
        ratios = []
        for name, compiler in ("terrace", ours), ("triton", theirs):
            cubin = ptxas.assemble(compiler(element, options), "sm_80")
            loop = main_loop(cubin.code)
            ratios.append(loop.total() / loop["HMMA"])
            print(
                f"{element:4} {name:7} {ratios[-1]:.2f} instructions for each HMMA; "
                f"{cubin.registers} registers, {cubin.spill_bytes} bytes of spills, "
                f"{cubin.stack_bytes} of stack, {len(cubin.warnings)} warnings"
            )
            print("   ", ", ".join(f"{count} {opcode}" for opcode, count in loop.most_common()))
            if compiler is ours:
                failed |= bool(cubin.spill_bytes or cubin.stack_bytes or cubin.warnings)
        failed |= ratios[0] > ratios[1]
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
