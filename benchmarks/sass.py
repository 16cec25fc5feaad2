"""Compare the machine code of our tensor-core matmuls with Triton's. It needs no GPU.

    pip install triton '.[cuda]'
    python benchmarks/sass.py [--arch sm_80 sm_90] [--size 4096] [--tile M N K] [--stages 4]

Both compilers get the same tile, warps and stages, and the same `ptxas` assembles both. On sm_90
Triton compiles twice, with pointers and with tensor maps, and its shorter loop counts. Our loop's
count includes its share of the producer's loop, which one warp runs for all the others.

The exit status is 1 if our main loop has more instructions for each HMMA or HGMMA than Triton's,
or if a matmul or an attention kernel of ours spills, has a stack or draws a warning such as C7510.
"""

import argparse
import itertools
import math
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import triton
import triton.language as tl
import triton_matmul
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
ATTENTION = """
!x = tensor<8x{n}x{d}x{t}>
!s = tensor<8x{n}x{n}xf32>
!o = tensor<8x{n}x{d}xf32>
func.func @main(%q: !x, %k: !x, %v: !x) -> !x {{
  %zeros = arith.constant dense<0.0> : !s
  %s = linalg.batch_matmul indexing_maps = [affine_map<(b, i, j, d) -> (b, i, d)>,
      affine_map<(b, i, j, d) -> (b, j, d)>, affine_map<(b, i, j, d) -> (b, i, j)>]
      ins(%q, %k : !x, !x) outs(%zeros : !s) -> !s
  %masked = linalg.map ins(%s : !s) outs(%zeros : !s) (%x: f32, %out: f32) {{
    %i = linalg.index 1 : index
    %j = linalg.index 2 : index
    %is_seen = arith.cmpi sle, %j, %i : index
    %lowest = arith.constant 0xFF800000 : f32
    %y = arith.select %is_seen, %x, {hidden} : f32
    linalg.yield %y : f32
  }}
  %p = linalg.softmax dimension(2) ins(%masked : !s) outs(%zeros : !s) -> !s
  %narrow = arith.truncf %p : !s to tensor<8x{n}x{n}x{t}>
  %start = arith.constant dense<0.0> : !o
  %o = linalg.batch_matmul ins(%narrow, %v : tensor<8x{n}x{n}x{t}>, !x) outs(%start : !o) -> !o
  %y = arith.truncf %o : !o to !x
  return %y : !x
}}
"""
DEFAULTS = {"sm_80": ((128, 128, 32), (2, 2), "HMMA"), "sm_90": ((128, 256, 64), (8, 1), "HGMMA")}
"""The tile, the warps that compute, and the tensor cores' instruction."""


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


def ours(text, arch, tuning):
    """The one kernel that uses the tensor cores."""
    compilation = api.prepare(terrace.parse(text), api.Options("cuda-sim", arch=arch))
    compilation.context.tuning = tuning
    compilation.lower()
    (ptx,) = (
        each.ptx for each in binary.kernels_of(compilation.module).values() if "mma" in each.ptx
    )
    return ptx


def theirs(element, arch, size, tile, warps, stages):
    """By name, each of Triton's kernels."""
    constants = dict(zip(("n", "height", "width", "depth"), (size, *tile), strict=True))
    element = {"f16": "fp16", "bf16": "bf16"}[element]
    signature = dict.fromkeys("abc", f"*{element}") | dict.fromkeys(constants, "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    source, target = ASTSource(matmul, signature, constants, aligned), int(arch[3:])
    choices = {"num_warps": warps, "num_stages": stages}
    kernels = {"triton": triton.compile(source, GPUTarget("cuda", target, 32), choices)}
    if arch == "sm_90":
        kernels["triton TMA"] = triton_matmul.ahead_of_time_with_maps(element, tile, warps, stages)
    return {name: kernel.asm["ptx"] for name, kernel in kernels.items()}


def loops_of(code):
    """The opcodes of each loop, the shortest first."""
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code)
        file.flush()
        command = [tool, "-sass", file.name]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\w+)([^;]*);", text)
    lines = [(int(address, 16), opcode, rest) for address, opcode, rest in found]
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in lines if opcode == "BRA"]
    loops = [Counter(op for at, op, _ in lines if start <= at <= end) for start, end in jumps]
    return sorted(loops, key=Counter.total)


def is_clean(title, cubin):
    print(
        f"{title}; {cubin.registers} registers, {cubin.spill_bytes} bytes of spills, "
        f"{cubin.stack_bytes} of stack, {len(cubin.warnings)} warnings",
        *cubin.warnings,
        sep="\n    ",
    )
    return not (cubin.spill_bytes or cubin.stack_bytes or cubin.warnings)


def matmul_passes(element, arch, options):
    tile, warps, product = DEFAULTS[arch]
    tile, warps = tuple(options.tile or tile), tuple(options.warps or warps)
    tuning, count = (
        Tuning(tile, warps if arch == "sm_80" else None, options.stages),
        math.prod(warps),
    )
    kernels = {"terrace": ours(MATMUL.format(n=options.size, t=element), arch, tuning)}
    kernels |= theirs(element, arch, options.size, tile, count, options.stages)
    ratios, clean = [], []
    for name, ptx in kernels.items():
        loops = loops_of((cubin := ptxas.assemble(ptx, arch)).code)
        loop = next(each for each in loops if product in each)
        fills = [each for each in loops if {"UTMALDG", "SYNCS"} <= {*each} and product not in each]
        extra = fills[0].total() / count if fills and "UTMALDG" not in loop else 0
        ratios.append((loop.total() + extra) / loop[product])
        title = f"{arch} {element:4} {name:10} {ratios[-1]:.2f} instructions for each {product}"
        clean.append(is_clean(title, cubin))
        listed = ", ".join(f"{count} {opcode}" for opcode, count in loop.most_common())
        print("   ", listed + f", and {extra:.1f} of the producer's" * bool(extra))
    return clean[0] and ratios[0] <= min(ratios[1:])


def attention_passes(element, head, is_causal, size):
    hidden = "%lowest" if is_causal else "%x"
    ptx = ours(ATTENTION.format(n=size, d=head, t=element, hidden=hidden), "sm_90", Tuning())
    cubin = ptxas.assemble(ptx, "sm_90")
    loop = next(each for each in loops_of(cubin.code) if "HGMMA" in each and "MUFU" in each)
    title = f"sm_90 {element:4} {'causal ' * is_causal}attention with heads of {head}"
    return is_clean(f"{title}: {loop.total()} instructions in its loop", cubin)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--arch", nargs="+", choices=DEFAULTS, default=list(DEFAULTS))
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--tile", type=int, nargs=3)
    parser.add_argument("--warps", type=int, nargs=2, help="on sm_90, only Triton's")
    parser.add_argument("--stages", type=int, default=4)
    options, elements = parser.parse_args(), ("f16", "bf16")
    passed = [matmul_passes(each, arch, options) for arch in options.arch for each in elements]
    if "sm_90" in options.arch:
        cases = itertools.product(elements, (64, 128, 256), (False, True))
        passed += [attention_passes(*case, options.size) for case in cases]
    return not all(passed)


if __name__ == "__main__":
    raise SystemExit(main())
