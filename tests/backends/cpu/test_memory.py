"""The allocator: what it reuses, what it keeps, and how it fails."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native import native

import terrace
from terrace.backends.cpu import memory

FILLED = """
func.func @main(%n: index, %x: i8, %fine: i1) -> (memref<?xi8>, memref<?xi8>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %forgotten = memref.alloc(%n) : memref<?xi8>
  %out = memref.alloc(%n) : memref<?xi8>
  scf.for %i = %c0 to %n step %c1 {
    memref.store %x, %forgotten[%i] : memref<?xi8>
    memref.store %x, %out[%i] : memref<?xi8>
  }
  cf.assert %fine, "not fine"
  return %out, %out : memref<?xi8>, memref<?xi8>
}"""


def test_memory_is_reused_only_when_its_last_view_has_died():
    run, size = native(FILLED), 3 << 20
    kept = run(size, 1, True)[1][5:]
    for _ in range(3):
        run(size, 2, True)
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    addresses = {run(size, 3, True)[0].ctypes.data for _ in range(20)}
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 20
    assert len(addresses) <= 3 and all(address % 64 == 0 for address in addresses)
    del run
    gc.collect()
    assert (kept == 1).all()


def test_a_fault_leaks_nothing():
    run = native(FILLED)
    run(1 << 20, 0, True)
    idle = memory.allocator().idle_bytes()
    with pytest.raises(terrace.ExecutionError, match="not fine"):
        run(1 << 20, 0, False)
    assert memory.allocator().idle_bytes() == idle


def test_idle_memory_is_bounded():
    run = native("""func.func @main(%n: index) -> memref<?xi8> {
      %out = memref.alloc(%n) : memref<?xi8>
      return %out : memref<?xi8>
    }""")
    for size, count in (1 << 17, 100), (100 << 20, 15):
        held = [run(size) for _ in range(count)]
        assert len({array.ctypes.data for array in held}) == count
        del held
        assert size <= memory.allocator().idle_bytes() <= memory.IDLE_LIMIT


@pytest.mark.parametrize("size", [-1, 2**55, 2**63 - 1])
def test_a_failed_allocation_is_an_error(size):
    run = native(FILLED)
    with pytest.raises(terrace.ExecutionError, match=r"test.mlir:5:.*more memory than there is"):
        run(size, 0, True)
    assert run(2, 7, True)[0].tolist() == [7, 7]


def test_concurrent_calls_have_their_own_memory():
    run = native(FILLED)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: set(np.unique(run(1 << 17, x, True)[0])), range(40)))
    assert results == [{x} for x in range(40)]
