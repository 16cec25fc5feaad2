"""Barriers in memory, the copy engine and clusters, in blocks of two threads."""

import numpy as np
import pytest

import terrace

SPACE = "#gpu.address_space<workgroup>"
PROGRAM = f"""
!tile = memref<2x8xf16, {SPACE}>
!bars = !nvgpu.mbarrier.group<memorySpace = {SPACE}, num_barriers = 2>
!map = !nvgpu.tensormap.descriptor<tensor = !tile, swizzle = none, l2promo = none, oob = zero,
                                   interleave = none>
func.func @main(%x: memref<3x8xf16>, %y: memref<3x8xf16>) {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  gpu.launch clusters(%kx, %ky, %kz) in (%sx = %c2, %sy = %c1, %sz = %c1)
      blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
      threads(%t, %ty, %tz) in (%nx = %c2, %ny = %c1, %nz = %c1) workgroup(%tile: !tile) {{
    %c8 = arith.constant 8 : index
    %bytes = arith.constant 32 : index
    %both = arith.constant 3 : i16
    %parity = arith.constant false
    %ux = memref.cast %x : memref<3x8xf16> to memref<*xf16>
    %uy = memref.cast %y : memref<3x8xf16> to memref<*xf16>
    %from = nvgpu.tma.create.descriptor %ux box[%c2, %c8] : memref<*xf16> -> !map
    %to = nvgpu.tma.create.descriptor %uy box[%c2, %c8] : memref<*xf16> -> !map
    %bars = nvgpu.mbarrier.create -> !bars
    %leads = arith.cmpi eq, %t, %c0 : index
    scf.if %leads {{
      nvgpu.mbarrier.init %bars[%c0], %c1 : !bars
      nvgpu.mbarrier.init %bars[%c1], %c2 : !bars
    }}
    nvvm.cluster.arrive
    nvvm.cluster.wait
    %token = nvgpu.mbarrier.arrive %bars[%c1] {{terrace.remote}} : !bars -> !nvgpu.mbarrier.token
    nvgpu.mbarrier.try_wait.parity %bars[%c1], %parity, %c1 : !bars
    scf.if %leads {{
      nvgpu.mbarrier.arrive.expect_tx %bars[%c0], %bytes : !bars
      %sends = arith.cmpi eq, %bx, %c1 : index
      scf.if %sends {{
        nvgpu.tma.async.load %from[%c0, %c2], %bars[%c0] to %tile multicast_mask = %both
          : !map, !bars -> !tile
      }}
    }} else {{
      nvgpu.mbarrier.try_wait.parity %bars[%c0], %parity, %c1 : !bars
      %row = arith.muli %bx, %c2 : index
      nvgpu.tma.async.store %tile to %to[%c0, %row] : !tile -> !map
      nvvm.cp.async.bulk.commit.group
      nvvm.cp.async.bulk.wait_group 0 {{read}}
    }}
    gpu.terminator
  }}
  return
}}"""
X = np.arange(24, dtype=np.float16).reshape(3, 8)


def run(text):
    y = np.ones_like(X)
    terrace.compile(terrace.parse(text), target="reference")(X.copy(), y)
    return y


def test_a_box_reaches_both_blocks_with_zeros_past_the_edge_and_is_clipped_when_stored():
    assert np.array_equal(run(PROGRAM), [X[2], np.zeros(8), X[2]])


WAIT = "nvvm.cp.async.bulk.wait_group 0 {read}"
OVERWRITE = "%v = arith.constant 9.0 : f16\n memref.store %v, %tile[%c0, %c0] : !tile\n"


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        (
            "nvgpu.mbarrier.try_wait.parity %bars[%c0], %parity, %c1 : !bars",
            "gpu.barrier",
            "in flight|undefined",
        ),
        ("constant 32", "constant 48", "waits for ever: phase 0 lacks 0 arrivals and 16 bytes"),
        ("constant 32", "constant 16", "16 more bytes"),
        ("%bars[%c1], %c2", "%bars[%c1], %c8", "lacks 6 arrivals"),
        ("%bars[%c1], %c2", "%bars[%c2], %c2", "barrier 2 of 2"),
        ("nvvm.cluster.wait", "", "not set up"),
        ("nvvm.cluster.arrive", "", "out of turn"),
        ("constant 3 :", "constant 5 :", "mask 0b101"),
        (WAIT, "", "ends while a store still reads"),
        (WAIT, OVERWRITE + WAIT, "overwritten in flight"),
        (WAIT, f"{WAIT}\n%v = memref.load %y[%row, %c0] : memref<3x8xf16>", "in flight"),
    ],
)
def test_trap(right, wrong, words):
    assert right in PROGRAM
    with pytest.raises(terrace.ExecutionError, match=words):
        run(PROGRAM.replace(right, wrong))
