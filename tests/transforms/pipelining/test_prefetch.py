"""Prefetches for a CPU: where they go, and which addresses they ask for."""

import numpy as np
import pytest
from filechecked import check, transformed
from tensor_programs import MULTIPLY_ADD, Program

from terrace import api, interpreter, target
from terrace.dialects import memref
from terrace.interpreter import machine
from terrace.transforms.pipelining.prefetch import insert_prefetches


def test_a_marked_transfer_asks_for_each_line():
    text = """
    func.func @main(%x: memref<?x64xf32>, %i: index, %j: index, %v: vector<32xf32>) {
      // CHECK-DAG: d0 + 1024
      // CHECK-DAG: d0 + 1040
      // CHECK-COUNT-2: memref.prefetch {{.*}} write
      // CHECK-NOT: terrace.prefetch
      vector.transfer_write %v, %x[%i, %j] {terrace.prefetch = 4096}
          : vector<32xf32>, memref<?x64xf32>
      return
    }"""
    check(text, insert_prefetches)


def product(panels=1024, strips=2):
    """Each of two tasks reads its panel once for each strip."""
    whole, part = (
        f"memref<{panels}x256x2xf32>",
        "memref<1x256x2xf32, strided<[512, 2, 1], offset: ?>>",
    )
    return f"""
    func.func @main(%w: {whole}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %strips = arith.constant {strips} : index
      %depth = arith.constant 256 : index
      %zero = arith.constant 0.0 : f32
      gpu.launch blocks(%task, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
                 threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {{
        %block = memref.subview %w[%task, 0, 0] [1, 256, 2] [1, 1, 1] : {whole} to {part}
        scf.for %strip = %c0 to %strips step %c1 {{
          scf.for %k = %c0 to %depth step %c1 iter_args(%sum = %zero) -> f32 {{
            %v = vector.transfer_read %block[%c0, %k, %c0], %zero : {part}, vector<2xf32>
            %next = vector.contract {{indexing_maps = [affine_map<(k) -> (k)>,
                affine_map<(k) -> (k)>, affine_map<(k) -> ()>], iterator_types = ["reduction"]}}
                %v, %v, %sum : vector<2xf32>, vector<2xf32> into f32
            scf.yield %next : f32
          }}
        }}
        gpu.terminator
      }}
      return
    }}"""


def prefetched(text):
    return transformed(text, insert_prefetches, chosen_target=target.named("avx2"))


def test_the_strips_share_out_the_next_block(monkeypatch):
    asked = []

    def record(frame, buffer, *indices):
        asked.extend(np.ravel(np.dot(np.stack(np.broadcast_arrays(*indices), -1), buffer.strides)))

    monkeypatch.setitem(machine.RULES, "memref.prefetch", lambda op: record)
    interpreter.run(prefetched(product()), "main", [np.zeros((1024, 256, 2), np.float32)])
    assert asked == list(range(512, 3 * 512))


@pytest.mark.parametrize("text", [product(panels=2), product(strips=1)], ids=["few", "once"])
def test_no_prefetch_where_it_would_not_pay(text):
    assert not prefetched(text).find(memref.Prefetch)


def test_a_convolution_prefetches_its_next_filters():
    p = Program()
    image, filters = p.argument(32, 9, 9), p.constant(768, 32, 3, 3)
    spec = "c y+i x+j, f c i j -> f y x"
    text = p.text(p.generic(spec, MULTIPLY_ADD, image, filters, sizes={"y": 7, "x": 7}))
    compilation = api.prepare(api.parse(text), api.Options(arch="avx2"))
    compilation.lower()
    assert len(compilation.module.find(memref.Prefetch)) == 1
