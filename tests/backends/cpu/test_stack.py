"""A call that would overflow its thread's stack is a fault, however small that stack is."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native import function, native, outlined

import terrace
from terrace.backends.cpu import link, runtime

SMALL, USUAL = 256 << 10, 8 << 20

COUNT = """
func.func private @count(%n: index) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %end = arith.cmpi eq, %n, %c0 : index
  %r = scf.if %end -> index { scf.yield %c0 : index } else {
    %less = arith.subi %n, %c1 : index
    CALL
    %more = arith.addi %rest, %c1 : index
    scf.yield %more : index
  }
  return %r : index
}
"""
BY_NAME = "%rest = func.call @count(%less) : (index) -> index"
BY_VALUE = """%f = func.constant @count : (index) -> index
    %rest = func.call_indirect %f(%less) : (index) -> index"""


def on_a_stack_of(size, run, *arguments):
    usual = threading.stack_size(size)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run, *arguments).result()
    finally:
        threading.stack_size(usual)


def storing(lines, in_kernel):
    """`lines` make %value from %n."""
    body = [*lines, "memref.store %value, %out[] : memref<index>"]
    if in_kernel:
        sizes = "blocks(%a, %b, %c) in (%d = %c1, %e = %c1, %f = %c1)"
        sizes += " threads(%g, %h, %i) in (%j = %c1, %k = %c1, %l = %c1)"
        body = [f"gpu.launch {sizes} {{", *body, "gpu.terminator }"]
    result = "memref.load %out[] : memref<index>", "index"
    return function("%n: index, %out: memref<index>", *body, result)


@pytest.mark.parametrize(("call", "in_kernel"), [(BY_NAME, 0), (BY_NAME, 1), (BY_VALUE, 0)])
def test_endless_recursion(call, in_kernel):
    main = storing(["%value = func.call @count(%n) : (index) -> index"], in_kernel)
    run, out = native(COUNT.replace("CALL", call) + main), np.zeros((), np.int64)
    with pytest.raises(terrace.ExecutionError, match="@count are nested too deeply"):
        on_a_stack_of(SMALL, run, -1, out)
    assert on_a_stack_of(SMALL, run, 500, out) == 500


@pytest.mark.parametrize("in_kernel", [False, True])
def test_large_stack_buffers(in_kernel):
    type, lines = "memref<4000xindex>", ["%v0 = arith.addi %n, %c0 : index"]
    for i in range(15):
        lines += [
            f"%m{i} = memref.alloca() : {type}",
            f"memref.store %n, %m{i}[%c3] : {type}",
            f"%v{i + 1} = memref.load %m{i}[%v{i}] : {type}",
        ]
    run = native(storing([*lines, "%value = arith.addi %v15, %c1 : index"], in_kernel))
    with pytest.raises(terrace.ExecutionError, match="a thread with more stack"):
        on_a_stack_of(SMALL, run, 3, np.zeros((), np.int64))
    assert on_a_stack_of(USUAL, run, 3, np.zeros((), np.int64)) == 4


def test_other_programs_do_not_ask_where_the_stack_ends():
    main = storing(["%value = func.call @count(%n) : (index) -> index"], False)
    compilation = outlined(COUNT.replace("CALL", "%rest = arith.muli %less, %less : index") + main)
    assert runtime.STACK_END not in link.Layout(compilation.module, compilation.context).host_text()
