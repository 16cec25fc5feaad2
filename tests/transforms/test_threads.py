import numpy as np
import pytest
from filechecked import same_results, transformed
from launching import main

import terrace
from terrace import interpreter
from terrace.dialects import gpu
from terrace.errors import ExecutionError, UnsupportedError
from terrace.transforms.outline import outline_kernels
from terrace.transforms.sink import sink
from terrace.transforms.threads import threads_to_loops

PASSES = sink, outline_kernels, threads_to_loops
OUT, TILE = "memref<2x8xindex>", "memref<8xindex, #gpu.address_space<workgroup>>"
PRIVATE = "memref<2xindex, #gpu.address_space<private>>"

# Each thread gets its right-hand neighbour's value, plus its own number.
ROTATE = f"""
func.func private @rotate(%tile: {TILE}, %mine: index) -> index {{
  %one = arith.constant 1 : index
  %t = gpu.thread_id x
  %n = gpu.block_dim x
  memref.store %mine, %tile[%t] : {TILE}
  gpu.barrier
  %next = arith.addi %t, %one : index
  %j = arith.remui %next, %n : index
  %theirs = memref.load %tile[%j] : {TILE}
  gpu.barrier
  %sum = arith.addi %theirs, %t : index
  return %sum : index
}}"""


def rotate(value):
    return f"func.call @rotate(%tile, {value}) : ({TILE}, index) -> index"


def kernel(body, threads="%c8", before=ROTATE):
    """`body` turns `%x`, this thread's element, into `%y`."""
    return main(
        f"%out: {OUT}, %n: index",
        f"""LAUNCH(%c2; {threads}) workgroup(%tile : {TILE}) private(%own : {PRIVATE}) {{
              %x = memref.load %out[%bx, %tx] : {OUT}
              {body}
              memref.store %y, %out[%bx, %tx] : {OUT}
              gpu.terminator
            }}""",
        before,
    )


def numbers():
    return np.random.default_rng(0).integers(0, 1000, (2, 8))


BODIES = {
    "for, whose counter would wrap": f"""%first = arith.constant -30 : i8
        %end = arith.constant 127 : i8
        %step = arith.constant 50 : i8
        %y = scf.for %i = %first to %end step %step iter_args(%a = %x) -> index : i8 {{
          %r = {rotate("%a")}
          scf.yield %r : index
        }}""",
    "straight": f"%r = {rotate('%x')}\n %y = arith.muli %r, %x : index",
    "for": f"""%y, %unused = scf.for %i = %bx to %n step %c2 iter_args(%a = %x, %b = %tx)
                   -> (index, index) {{
                 %r = {rotate("%a")}
                 %s = arith.addi %r, %i : index
                 %t = arith.addi %b, %a : index
                 scf.yield %t, %s : index, index
               }}""",
    "affine": f"""%y = affine.for %i = 0 to 3 iter_args(%a = %x) -> index {{
                    %r = {rotate("%a")}
                    %v = affine.load %out[%bx, %i + 5] : {OUT}
                    gpu.barrier
                    %s = arith.addi %r, %v : index
                    affine.yield %s : index
                  }}""",
    "if": f"""%first = arith.cmpi eq, %bx, %c0 : index
              scf.if %first {{ gpu.barrier }}
              %y = scf.if %first -> index {{
                %r = {rotate("%x")}
                scf.yield %r : index
              }} else {{ scf.yield %tx : index }}""",
    "while": f"""%k, %y = scf.while (%i = %c0, %a = %x) : (index, index) -> (index, index) {{
                   %r = {rotate("%a")}
                   %more = arith.cmpi ult, %i, %n : index
                   scf.condition(%more) %i, %r : index, index
                 }} do {{
                 ^bb0(%j: index, %b: index):
                   %next = arith.addi %j, %c2 : index
                   scf.yield %next, %b : index, index
                 }}""",
    "switch": f"""%y = scf.index_switch %bx -> index
                  case 1 {{ %r = {rotate("%x")}
                            scf.yield %r : index }}
                  default {{ scf.yield %c8 : index }}""",
    "blocks": f"""cf.br ^head(%c0, %x : index, index)
                ^turn:
                  %r = {rotate("%y")}
                  %next = arith.addi %i, %c2 : index
                  cf.br ^head(%next, %r : index, index)
                ^head(%i: index, %y: index):
                  %more = arith.cmpi ult, %i, %n : index
                  cf.cond_br %more, ^turn, ^done
                ^done:""",
    "private": f"""%cell = memref.alloca() : memref<index>
                   %heap = memref.alloc() : memref<3xindex>
                   %view = memref.subview %heap[1] [1] [1]
                     : memref<3xindex> to memref<index, strided<[], offset: 1>>
                   memref.store %x, %own[%c1] : {PRIVATE}
                   memref.store %tx, %cell[] : memref<index>
                   memref.store %x, %heap[%c1] : memref<3xindex>
                   %r = {rotate("%x")}
                   %a = memref.load %own[%c1] : {PRIVATE}
                   %b = memref.load %cell[] : memref<index>
                   %c = memref.load %view[] : memref<index, strided<[], offset: 1>>
                   memref.dealloc %heap : memref<3xindex>
                   %y = affine.apply affine_map<(a, b, c, r) -> (a + b * 3 + c * 5 + r * 7)>
                     (%a, %b, %c, %r)""",
    "view and vector": f"""%row = memref.subview %out[%bx, %tx] [1, 1] [1, 1]
                     : {OUT} to memref<index, strided<[], offset: ?>>
                   %v = vector.broadcast %x : index to vector<2x3xindex>
                   %r = {rotate("%x")}
                   %a = memref.load %row[] : memref<index, strided<[], offset: ?>>
                   %b = vector.extract %v[1, 2] : index from vector<2x3xindex>
                   %y = affine.apply affine_map<(a, b, r) -> (a + b * 3 + r * 7)>(%a, %b, %r)""",
    "swapped buffers": f"""%p = memref.alloca() : memref<index>
                   %q = memref.alloca() : memref<index>
                   memref.store %x, %p[] : memref<index>
                   memref.store %tx, %q[] : memref<index>
                   %last:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %p, %b = %q)
                       -> (memref<index>, memref<index>) {{
                     %v = memref.load %a[] : memref<index>
                     %r = {rotate("%v")}
                     memref.store %r, %b[] : memref<index>
                     scf.yield %b, %a : memref<index>, memref<index>
                   }}
                   %y = memref.load %last#1[] : memref<index>""",
}


@pytest.mark.parametrize("threads", ["%c1", "%c8", "%n"])
@pytest.mark.parametrize("body", BODIES)
def test_threads_wait_for_each_other(body, threads):
    text = kernel(BODIES[body], threads)
    module = transformed(text, *PASSES)
    assert not any(each.find(gpu.Barrier) for each in module.find(gpu.Module))
    assert module.find(gpu.Func)[0].known_block_size == (1, 1, 1)
    same_results(text, module, numbers(), 5)


@pytest.mark.parametrize("body", BODIES)
def test_they_do_so_in_native_code(body):
    module = terrace.parse(kernel(BODIES[body], "%n"))
    native, expected = numbers(), numbers()
    terrace.compile(module)(native, 5)
    terrace.compile(module, target="reference")(expected, 5)
    np.testing.assert_array_equal(native, expected)


def test_blocks_of_three_dimensions():
    shape = "memref<4x3x2xindex>"
    text = main(
        f"%out: {shape}",
        f"""LAUNCH(; %c2, %c3, %c4) {{
              %i = affine.apply affine_map<(i, n) -> (n - 1 - i)>(%tx, %sx)
              %j = affine.apply affine_map<(i, n) -> (n - 1 - i)>(%ty, %sy)
              %k = affine.apply affine_map<(i, n) -> (n - 1 - i)>(%tz, %sz)
              %v = memref.load %out[%k, %j, %i] : {shape}
              gpu.barrier
              memref.store %v, %out[%tz, %ty, %tx] : {shape}
              gpu.terminator
            }}""",
    )
    out = np.arange(24).reshape(4, 3, 2)
    interpreter.run(transformed(text, *PASSES), "main", [out])
    assert out.ravel().tolist() == list(reversed(range(24)))


def test_threads_that_have_returned_are_not_waited_for():
    body = """%active = arith.cmpi ult, %tx, %c3 : index
              cf.cond_br %active, ^work, ^leave
            ^leave:
              gpu.terminator
            ^work:
              gpu.barrier
              %y = arith.addi %x, %c1 : index"""
    out = np.zeros((2, 8), np.int64)
    interpreter.run(transformed(kernel(body), *PASSES), "main", [out, np.array(0)])
    assert out.tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]] * 2


def test_threads_at_different_barriers_are_a_fault():
    body = """%low = arith.cmpi ult, %tx, %c3 : index
              scf.if %low { gpu.barrier } else { gpu.barrier }
              %y = arith.addi %x, %c1 : index"""
    with pytest.raises(ExecutionError, match="different barriers"):
        interpreter.run(transformed(kernel(body), *PASSES), "main", [numbers(), np.array(0)])


@pytest.mark.parametrize(
    "text",
    [
        kernel("%y = arith.addi %x, %tx : index"),
        kernel("gpu.barrier\n %y = arith.addi %x, %tx : index", "%c1"),
    ],
)
def test_kernels_in_which_nobody_waits_are_left_alone(text):
    assert str(transformed(text, *PASSES)) == str(transformed(text, *PASSES[:2]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("func.call @again() : () -> ()", "recursive"),
        ("scf.forall (%i) in (2) { gpu.barrier }", "inside 'scf.forall'"),
        ("gpu.barrier\n %lane = gpu.lane_id", "cannot run on a CPU"),
        (
            """%t = memref.alloca(%n) : memref<?xindex>
               gpu.barrier
               memref.store %x, %t[%c0] : memref<?xindex>""",
            "%t of type memref<.xindex> lives across a barrier",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(body, message):
    again = "func.func private @again() { gpu.barrier\n call @again() : () -> ()\n return }"
    with pytest.raises(UnsupportedError, match=message):
        transformed(kernel(f"{body}\n %y = arith.addi %x, %x : index", before=again), *PASSES)
