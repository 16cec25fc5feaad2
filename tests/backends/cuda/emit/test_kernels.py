"""Launches written by hand: control flow, memory, vectors, faults, and what is refused."""

import numpy as np
import pytest
from on_gpu import agree, launched, lowered, needs_ptxas, ptx_of, whole

import terrace
from terrace.backends.cuda import ptxas
from terrace.backends.cuda.emit.emitter import RULES
from terrace.transforms.gpu import device

SHARED = "memref<64xi32, #gpu.address_space<workgroup>>"

CONTROL = (
    launched(
        "%m: memref<40xi32>, %n: index",
        """
        %one = arith.constant 1 : i32
        %x = memref.load %m[%t] : memref<40xi32>
        %a, %b = scf.for %i = %t to %n step %c1 iter_args(%p = %x, %q = %one) -> (i32, i32) {
          scf.yield %q, %p : i32, i32
        }
        %left:2 = scf.while (%k = %t, %s = %a) : (index, i32) -> (index, i32) {
          %more = arith.cmpi sgt, %k, %c1 : index
          scf.condition(%more) %k, %s : index, i32
        } do {
        ^bb0(%k: index, %s: i32):
          %half = arith.shrui %k, %c1 : index
          %next = func.call @step(%s, %t) : (i32, index) -> i32
          scf.yield %half, %next : index, i32
        }
        %r = scf.index_switch %left#0 -> i32
        case 0 {
          scf.yield %b : i32
        }
        default {
          %late = affine.apply affine_map<(t) -> (t floordiv 3)>(%t)
          %v = arith.index_cast %late : index to i32
          %w = arith.addi %v, %left#1 : i32
          scf.yield %w : i32
        }
        %again = affine.apply affine_map<(t) -> (t floordiv 3)>(%t)
        %u = arith.index_cast %again : index to i32
        %sum = arith.addi %r, %u : i32
        memref.store %sum, %m[%t] : memref<40xi32>""",
        40,
    )
    + """
    func.func private @step(%s: i32, %t: index) -> i32 {
      %ten = arith.constant 10 : index
      %low = arith.cmpi slt, %t, %ten : index
      cf.cond_br %low, ^done(%s : i32), ^other
    ^other:
      %rest = arith.remui %t, %ten : index
      %by = arith.index_cast %rest : index to i32
      %more = arith.addi %s, %by : i32
      cf.br ^done(%more : i32)
    ^done(%r: i32):
      return %r : i32
    }"""
)

MEMORIES = launched(
    "%m: memref<64xi32>",
    f"""
    %x = memref.load %m[%t] : memref<64xi32>
    memref.store %x, %shared[%t] : {SHARED}
    gpu.barrier
    %far = affine.apply affine_map<(t) -> (63 - t)>(%t)
    %y = memref.load %shared[%far] : {SHARED}
    %own = memref.alloca() : memref<64xi32>
    memref.store %y, %own[%t] : memref<64xi32>
    %odd = arith.index_cast %t : index to i1
    %either = arith.select %odd, %own, %m : memref<64xi32>
    %z = memref.load %either[%t] : memref<64xi32>
    %one = arith.constant 1 : i32
    %all = arith.constant 32 : i32
    %w, %valid = gpu.shuffle xor %z, %one, %all : i32
    memref.store %w, %m[%t] : memref<64xi32>""",
    64,
    f"workgroup(%shared : {SHARED})",
)

ATOMICS = launched(
    "%i: memref<1xi32>, %f: memref<1xf32>, %h: memref<4xi8>",
    """
    %n = arith.index_cast %t : index to i32
    %x = arith.sitofp %n : i32 to f32
    %small = arith.index_cast %t : index to i8
    %at = affine.apply affine_map<(t) -> (t mod 4)>(%t)
    %0 = memref.atomic_rmw addi %n, %i[%c0] : (i32, memref<1xi32>) -> i32
    %1 = memref.atomic_rmw maximumf %x, %f[%c0] : (f32, memref<1xf32>) -> f32
    %2 = memref.atomic_rmw addi %small, %h[%at] : (i8, memref<4xi8>) -> i8""",
    36,
)

VECTORS = launched(
    "%m: memref<5x7xf32>, %o: memref<4x3xf32>, %n: index",
    """
    %pad = arith.constant 9.0 : f32
    %mask = vector.create_mask %n, %n : vector<3x4xi1>
    %v = vector.transfer_read %m[%n, %c1], %pad, %mask
        {permutation_map = affine_map<(i, j) -> (j, i)>} : memref<5x7xf32>, vector<4x3xf32>
    %row = vector.extract %v[%n] : vector<3xf32> from vector<4x3xf32>
    %sums = vector.multi_reduction <add>, %v, %row [0] : vector<4x3xf32> to vector<3xf32>
    %column = vector.load %m[%c0, %c1] : memref<5x7xf32>, vector<4xf32>
    %outer = vector.outerproduct %column, %sums, %v : vector<4xf32>, vector<3xf32>
    %part = vector.extract_strided_slice %column {offsets = [1], sizes = [2], strides = [1]}
        : vector<4xf32> to vector<2xf32>
    %mended = vector.insert_strided_slice %part, %outer {offsets = [2, 1], strides = [1]}
        : vector<2xf32> into vector<4x3xf32>
    %turned = vector.transpose %mended, [1, 0] : vector<4x3xf32> to vector<3x4xf32>
    vector.transfer_write %turned, %o[%c1, %c0]
        {permutation_map = affine_map<(i, j) -> (j, i)>} : vector<3x4xf32>, memref<4x3xf32>""",
)

ASSERTION = launched(
    "%m: memref<64xi32>",
    f"""
    %x = memref.load %m[%t] : memref<64xi32>
    %seven = arith.constant 7 : i32
    %fine = arith.cmpi ne, %x, %seven : i32
    cf.assert %fine, "no sevens\\22; trap; //"
    memref.store %x, %shared[%t] : {SHARED}
    gpu.barrier
    %y = memref.load %shared[%c0] : {SHARED}
    memref.store %y, %m[%t] : memref<64xi32>""",
    64,
    f"workgroup(%shared : {SHARED})",
)

PRINTING = launched(
    "%x: f32, %i: i8, %n: index", 'gpu.printf "%d %.1f %lld\\n", %i, %x, %n : i8, f32, index'
)


def test_loops_branches_and_calls_that_differ_from_thread_to_thread():
    agree(CONTROL, [whole(40, dtype=np.int32), 0], [whole(40, dtype=np.int32), 23])


def test_shared_local_and_generic_memory_and_shuffles():
    agree(MEMORIES, [np.arange(64, dtype=np.int32)])


def test_atomics_with_and_without_an_instruction():
    agree(ATOMICS, [np.int32([5]), np.float32([-1]), np.int8([1, 2, 3, 4])])


def test_vectors_with_masks_edges_and_transposes():
    agree(VECTORS, *([whole(5, 7), whole(4, 3), n] for n in (0, 2, 3)))


def test_a_failed_assertion_is_an_error_with_its_line_and_breaks_no_barrier():
    compilation = lowered(ASSERTION)
    assert "sevens" not in ptx_of(compilation)[0]
    program = compilation.link()
    with pytest.raises(terrace.Error, match=r"test.mlir:12:\d+: .*no sevens"):
        program(np.arange(7, 71, dtype=np.int32))
    program(numbers := np.arange(8, 72, dtype=np.int32))
    assert (numbers == 8).all()


def test_a_quotient_is_rounded_up_at_the_ends_of_the_range():
    body = """%x = memref.load %m[%t] : memref<5xindex>
        %q = affine.apply affine_map<(x) -> (x ceildiv 3)>(%x)
        memref.store %q, %m[%t] : memref<5xindex>"""
    given = [2**63 - 1, 2**63 - 2, -(2**63), -4, 0]
    lowered(launched("%m: memref<5xindex>", body, 5)).link()(numbers := np.array(given))
    assert numbers.tolist() == [-(-x // 3) for x in given]


@pytest.mark.parametrize(("sign", "least"), [("", -(2**63)), ("unsigned", 0)])
def test_a_loop_ends_where_its_counter_would_wrap(sign, least):
    body = f"""%n = scf.for {sign} %i = %lower to %upper step %step iter_args(%k = %c0) -> index {{
          memref.store %i, %m[%k] : memref<4xindex>
          %next = arith.addi %k, %c1 : index
          scf.yield %next : index
        }}"""
    text = launched("%m: memref<4xindex>, %lower: index, %upper: index, %step: index", body)
    program, most = lowered(text).link(), least + 2**64 - 1
    for bounds in (most - 7, most, 3), (least, least + 1, 5), (least, most, 2**63 - 1), (2, 8, 3):
        program(
            seen := np.zeros(4, np.int64), *np.array([n % 2**64 for n in bounds], "u8").view("i8")
        )
        wanted = [*range(*bounds), 0, 0, 0][:4]
        assert seen.view("u8").tolist() == [n % 2**64 for n in wanted]


def test_printing(capsys):
    lowered(PRINTING).link()(np.float32(2.5), np.int8(-3), 2**40)
    assert capsys.readouterr().out == f"-3 2.5 {2**40}\n"


@needs_ptxas
def test_ptxas_accepts_all_of_these():
    for text in CONTROL, MEMORIES, ATOMICS, VECTORS, ASSERTION, PRINTING:
        cubin = ptxas.assemble(ptx_of(lowered(text))[0], "sm_80")
        assert cubin.code.startswith(b"\x7fELF") and cubin.registers and not cubin.warnings


BIG = "memref<50000xf32, #gpu.address_space<workgroup>>"
USE = "%x = memref.load %b[%t] : {0}\nmemref.store %x, %m[%t] : memref<?xf32>"
HUGE = "memref<5000000xf32>"
SWAP = """%a = memref.load %old[%c0] : memref<2xf32>
    memref.store %a, %new[%c1] : memref<2xf32>
    %z = memref.load %old[%c1] : memref<2xf32>
    memref.store %z, %new[%c0] : memref<2xf32>"""
CARRIED = f"""%b = scf.for %i = %c0 to %n step %c1 iter_args(%old = %first) -> memref<2xf32> {{
      %more = arith.cmpi ne, %i, %c1 : index
      %next = scf.if %more -> memref<2xf32> {{
        %new = memref.alloc() : memref<2xf32>
        {SWAP}
        scf.yield %new : memref<2xf32>
      }} else {{
        scf.yield %old : memref<2xf32>
      }}
      scf.yield %next : memref<2xf32>
    }}
    {USE.format("memref<2xf32>")}"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            launched("%m: memref<?xf32>", USE.format(BIG), 1, f"workgroup(%b : {BIG})"),
            "needs 200064 bytes of shared memory, and sm_80 allows 166912",
        ),
        (
            launched("%m: memref<?xf32>, %b: memref<?xf32>", USE.format("memref<?xf32>"), 2048),
            "needs 2048 threads a block",
        ),
        (
            launched(
                "%m: memref<?xf32>, %n: index",
                "%b = memref.alloca(%n) : memref<?xf32>\n" + USE.format("memref<?xf32>"),
            ),
            "known only at run time",
        ),
        (
            launched("", "func.call @f() : () -> ()")
            + "func.func private @f() {\n call @f() : () -> ()\n return\n}",
            "cannot call @f, which is recursive",
        ),
        (
            launched("%m: memref<?xf32>", USE.format(HUGE), 1, f"private(%b : {HUGE})"),
            "needs 20000000 bytes of a thread's own memory",
        ),
        (
            launched("%m: memref<?xf32>, %first: memref<2xf32>, %n: index", CARRIED),
            "may still be in use when its loop runs it again",
        ),
        (
            launched("%m: memref<?xf32>", "func.call @f(%m, %t) : (memref<?xf32>, index) -> ()")
            + f"""memref.global "private" constant @g : {HUGE} = dense<1.0>
            func.func private @f(%m: memref<?xf32>, %t: index) {{
              %b = memref.get_global @g : {HUGE}
              {USE.format(HUGE)}
              return
            }}""",
            "too many for a kernel's module",
        ),
    ],
)
def test_what_no_kernel_can_do_is_refused_with_a_place_and_a_fix(text, message):
    with pytest.raises(terrace.Error, match=message) as caught:
        lowered(text)
    assert "test.mlir:" in str(caught.value) and "fix:" in str(caught.value)


def test_the_mapping_knows_which_ops_the_emitter_has():
    assert {name for name in RULES if name.startswith("vector.")} == device.VECTOR_OPS
    assert not device.HOST_ONLY & RULES.keys()
