"""An access one element outside a buffer is caught, and reported with its seed."""

import numpy as np
from native import native

from generated.guards import Guards
from generated.hunt import hunt

TEXT = """
memref.global "private" constant @weights : memref<16xi32> = dense<1>
func.func @main(%argument: memref<15xi32>, %at: memref<4xindex>) -> (i32, memref<15xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %i = memref.load %at[%c0] : memref<4xindex>
  %j = memref.load %at[%c1] : memref<4xindex>
  %k = memref.load %at[%c2] : memref<4xindex>
  %l = memref.load %at[%c3] : memref<4xindex>
  %weights = memref.get_global @weights : memref<16xi32>
  %x = memref.load %argument[%i] : memref<15xi32>
  %w = memref.load %weights[%j] : memref<16xi32>
  %result = memref.alloc() : memref<15xi32>
  memref.store %x, %result[%k] : memref<15xi32>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1)
      workgroup(%scratch : memref<16xi32, #gpu.address_space<workgroup>>) {
    memref.store %x, %scratch[%l] : memref<16xi32, #gpu.address_space<workgroup>>
    gpu.terminator
  }
  return %w, %result : i32, memref<15xi32>
}"""
CRASH = "the process died of SIGSEGV"
ACCESSES = [  # Into the argument, the weights, the result and the scratch; and what comes of it.
    ([14, 15, 14, 15], None),
    ([15, 0, 0, 0], CRASH),
    ([0, 16, 0, 0], CRASH),
    ([0, 0, 15, 0], "overrun"),
    ([0, 0, 16, 0], CRASH),
    ([0, 0, 0, 16], CRASH),
    ([-1, 0, 0, 0], CRASH),
    ([0, 0, -1, 0], CRASH),
    ([0, 0, 0, 0], None),
]


class Access:
    expected = ()

    def __init__(self, seed):
        self.at = np.array(ACCESSES[seed][0])


def test_each_kind_of_buffer_is_guarded():
    guards = Guards()
    with guards.installed():
        program = native(TEXT)

    def judge(access):
        guards.at_end, guards.overrun = access.at.min() >= 0, False
        program(guards.place(np.zeros(15, np.int32), True), access.at)
        if guards.overrun:
            raise AssertionError("overrun")

    problems = hunt(Access, judge, range(len(ACCESSES)))
    assert problems == {seed: outcome for seed, (_, outcome) in enumerate(ACCESSES) if outcome}
