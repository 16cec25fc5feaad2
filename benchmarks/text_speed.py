"""Time terrace-opt's start-up, parsing and printing, and the loading of weights.

    python benchmarks/text_speed.py [FILE.mlir ...]

Each figure is the best of several runs, in CPU time, so that other work on the machine counts
for little. The exit status is 1 if start-up or the rate of ops misses its target.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from terrace.ir.syntax import op_text, parse_file, parse_text

MOST_START_UP_SECONDS = 0.35
LEAST_OPS_PER_SECOND = 15_000
RUNS = 5

LAYER = """
func.func @layer{n}(%x: tensor<{m}x64xf32>, %w: tensor<64x{m}xf32>, %buffer: memref<?xf32>)
    -> tensor<{m}x{m}xf32> {{
  %zero = arith.constant 0.0 : f32
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %empty = tensor.empty() : tensor<{m}x{m}xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<{m}x{m}xf32>) -> tensor<{m}x{m}xf32>
  %product = linalg.matmul ins(%x, %w : tensor<{m}x64xf32>, tensor<64x{m}xf32>)
      outs(%init : tensor<{m}x{m}xf32>) -> tensor<{m}x{m}xf32>
  %result = linalg.generic
      {{indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]}}
      ins(%product : tensor<{m}x{m}xf32>) outs(%empty : tensor<{m}x{m}xf32>) {{
  ^bb0(%in: f32, %out: f32):
    %positive = arith.cmpf ogt, %in, %zero : f32
    %exp = math.exp %in : f32
    %chosen = arith.select %positive, %in, %exp : f32
    linalg.yield %chosen : f32
  }} -> tensor<{m}x{m}xf32>
  %row = tensor.extract_slice %result[0, 0] [1, {m}] [1, 1] : tensor<{m}x{m}xf32> to tensor<{m}xf32>
  %size = memref.dim %buffer, %c0 : memref<?xf32>
  scf.for %i = %c0 to %size step %c1 {{
    %old = memref.load %buffer[%i] : memref<?xf32>
    %new = tensor.extract %row[%i] : tensor<{m}xf32>
    %sum = arith.addf %old, %new : f32
    memref.store %sum, %buffer[%i] : memref<?xf32>
  }}
  return %result : tensor<{m}x{m}xf32>
}}
"""


def program(layers: int) -> str:
    functions = (LAYER.format(n=n, m=8 + n % 50) for n in range(layers))
    return "#map = affine_map<(d0, d1) -> (d0, d1)>\n" + "".join(functions)


def best(work, clock=time.process_time) -> float:
    times = []
    for _ in range(RUNS):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def start_up(folder: str) -> float:
    """With Python's bytecode cached in `folder`, as it is after `pip install`."""

    def children() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    command = [Path(sys.executable).with_name("terrace-opt"), "--canonicalize"]
    text = program(1).encode()
    env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    return best(lambda: subprocess.check_output(command, input=text, env=env), children)


def ops_per_second(text: str) -> tuple[float, float]:
    """Parsed, verified and printed: all ops, and just those that the custom form writes out."""
    module = parse_text(text)
    written = sum(line.strip()[:1] not in "#^}" for line in op_text(module).splitlines())
    seconds = best(lambda: op_text(parse_text(text)))
    return len(module.walk()) / seconds, written / seconds


def load_rate(path: Path) -> float:
    return path.stat().st_size / best(lambda: parse_file(path))


def write_weights(path: Path, count: int = 1 << 24) -> None:
    digits = np.random.default_rng(0).standard_normal(count, np.float32).tobytes().hex().upper()
    path.write_text(
        f"%w = arith.constant dense_resource<w> : tensor<{count}xf32>\n"
        f'{{-# dialect_resources: {{ builtin: {{ w: "0x04000000{digits}" }} }} #-}}'
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="exported models to load as well")
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        seconds, (rate, written) = start_up(folder), ops_per_second(program(500))
        print(f"start-up    {seconds:8.3f} s      (target: at most {MOST_START_UP_SECONDS})")
        print(f"text        {rate:8,.0f} ops/s  (target: at least {LEAST_OPS_PER_SECOND:,})")
        print(f"            {written:8,.0f} ops/s  without implied terminators and bodies")
        write_weights(weights := Path(folder, "weights.mlir"))
        for path in weights, *files:
            print(f"{path.stem:11} {load_rate(path) / 1e6:8,.0f} MB/s   of file")
    return int(seconds > MOST_START_UP_SECONDS or rate < LEAST_OPS_PER_SECOND)


if __name__ == "__main__":
    sys.exit(main())
