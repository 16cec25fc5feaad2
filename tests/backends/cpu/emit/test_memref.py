"""Views, copies, allocation and control flow against the interpreter."""

import numpy as np
import pytest
from native import agree, native

import terrace

ANY = "memref<?x?xf32, strided<[?, ?], offset: ?>>"
GRID = np.arange(48, dtype=np.float32).reshape(6, 8)


@pytest.mark.parametrize("steps", [(1, 1), (2, 1), (1, 2), (2, 3)])
def test_a_copy_is_right_for_any_strides(steps):
    text = f"""
    func.func @main(%a: memref<6x8xf32>, %n: index, %s: index, %t: index) -> memref<?x?xf32> {{
      %view = memref.subview %a[1, 1] [%n, %n] [%s, %t] : memref<6x8xf32> to {ANY}
      %out = memref.alloc(%n, %n) : memref<?x?xf32>
      memref.copy %view, %out : {ANY} to memref<?x?xf32>
      %row = memref.subview %a[0, 2] [1, 6] [1, 1]
        : memref<6x8xf32> to memref<6xf32, strided<[1], offset: 2>>
      %column = memref.subview %a[0, 0] [6, 1] [1, 1]
        : memref<6x8xf32> to memref<6xf32, strided<[8]>>
      memref.copy %row, %column
        : memref<6xf32, strided<[1], offset: 2>> to memref<6xf32, strided<[8]>>
      return %out : memref<?x?xf32>
    }}""".replace("offset: ?", "offset: 9")
    agree(text, [GRID, 3, *steps], [GRID, 1, *steps], [GRID, 0, *steps])


def test_a_unit_dimension_says_nothing_of_a_collapsed_stride():
    column, flat = (
        "memref<?x?xf32, strided<[8, 1], offset: 2>>",
        "memref<?xf32, strided<[?], offset: 2>>",
    )
    text = f"""
    func.func @main(%a: memref<6x8xf32>, %m: index, %n: index) -> {flat} {{
      %view = memref.subview %a[0, 2] [%m, %n] [1, 1] : memref<6x8xf32> to {column}
      %flat = memref.collapse_shape %view [[0, 1]] : {column} into {flat}
      return %flat : {flat}
    }}"""
    run = native(text)
    assert run(GRID, 5, 1).tolist() == GRID[:5, 2].tolist()
    assert run(GRID, 1, 5).tolist() == GRID[0, 2:7].tolist()


def test_reshapes_and_casts():
    agree(
        """
    func.func @main(%a: memref<?x8xf32>, %n: index)
        -> (memref<?x2x4xf32>, index, memref<*xf32>, f32) {
      %c1 = arith.constant 1 : index
      %split = memref.expand_shape %a [[0], [1, 2]] output_shape [%n, 2, 4]
        : memref<?x8xf32> into memref<?x2x4xf32>
      %any = memref.cast %split : memref<?x2x4xf32> to memref<*xf32>
      %size = memref.dim %any, %c1 : memref<*xf32>
      %odd = memref.reinterpret_cast %any to offset: [3], sizes: [4], strides: [5]
        : memref<*xf32> to memref<4xf32, strided<[5], offset: 3>>
      %x = memref.load %odd[%c1] : memref<4xf32, strided<[5], offset: 3>>
      return %split, %size, %any, %x : memref<?x2x4xf32>, index, memref<*xf32>, f32
    }""",
        [GRID, 6],
    )


def test_affine_division_rounds_down():
    maps = ["d0 floordiv 3", "d0 mod 3", "d0 ceildiv 3", "d0 floordiv 4", "d0 mod 4", "d0 mod s0"]
    body = [
        f"%r{i} = affine.apply affine_map<(d0)[s0] -> ({m})>(%x)[%y]" for i, m in enumerate(maps)
    ]
    types = ", ".join(["index"] * len(maps))
    text = f"""func.func @main(%x: index, %y: index) -> ({types}) {{
      {" ".join(body)}
      return {", ".join(f"%r{i}" for i in range(len(maps)))} : {types}
    }}"""
    agree(text, *([x, 5] for x in (-(2**63), -7, -6, -1, 0, 1, 6, 8, 2**63 - 1)))


@pytest.mark.parametrize("type", ["i8", "index"])
@pytest.mark.parametrize("step", ["%s", "%fifty"])
def test_a_loop_ends_where_its_counter_would_overflow(type, step):
    top = 127 if type == "i8" else 2**63 - 1
    run = native(f"""
    func.func @main(%lo: {type}, %hi: {type}, %s: {type}) -> i32 {{
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %fifty = arith.constant 50 : {type}
      %n = scf.for %i = %lo to %hi step {step} iter_args(%t = %zero) -> i32 : {type} {{
        %u = arith.addi %t, %one : i32
        scf.yield %u : i32
      }}
      return %n : i32
    }}""")
    assert [run(top - gap, top, 50) for gap in (0, 1, 100, 101)] == [0, 1, 2, 3]


@pytest.mark.parametrize("step", [1, 3, 2**62])
def test_an_unrolled_loop_runs_its_trips_whatever_its_bounds(step):
    run = native(f"""
    func.func @main(%lo: index, %hi: index) -> index {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %step = arith.constant {step} : index
      %n = scf.for %i = %lo to %hi step %step iter_args(%t = %zero) -> index {{
        %u = arith.addi %t, %one : index
        scf.yield %u : index
      }} {{terrace.unroll = 4}}
      return %n : index
    }}""")
    top = 2**63 - 1
    for low, high in (-5, 20), (top, 8 - top), (top - 10, top), (-top, 12 - top):
        assert run(low, high) == len(range(low, high, step))


def test_a_global_with_a_layout_is_refused():
    type = "memref<2x2xi8, strided<[1, 2]>>"
    with pytest.raises(terrace.UnsupportedError, match=r"test.mlir:2:.*cannot lay a global out"):
        native(f"""memref.global "private" @g : {type} = dense<[[1, 2], [3, 4]]>
        func.func @main() {{ %g = memref.get_global @g : {type} return }}""")


def test_branches_in_any_order_and_recursion():
    text = """
    func.func private @triangle(%n: i64) -> i64 {
      %zero = arith.constant 0 : i64
      %one = arith.constant 1 : i64
      %end = arith.cmpi eq, %n, %zero : i64
      cf.cond_br %end, ^join(%zero : i64), ^down
    ^add:
      %sum = arith.addi %rest, %n : i64
      %big = arith.cmpi sgt, %sum, %zero : i64
      cf.cond_br %big, ^join(%sum : i64), ^join(%one : i64)
    ^down:
      %less = arith.subi %n, %one : i64
      %rest = func.call @triangle(%less) : (i64) -> i64
      cf.br ^add
    ^join(%r: i64):
      return %r : i64
    }
    func.func @main(%n: i64, %case: index) -> (i64, i64) {
      %limit = arith.constant 99 : i64
      %t = func.call @triangle(%n) : (i64) -> i64
      %grown = scf.while (%x = %t) : (i64) -> i64 {
        %small = arith.cmpi slt, %x, %limit : i64
        scf.condition(%small) %x : i64
      } do {
      ^bb0(%y: i64):
        %z = arith.addi %y, %y : i64
        scf.yield %z : i64
      }
      %chosen = scf.index_switch %case -> i64
      case 2 { scf.yield %t : i64 }
      default { scf.yield %n : i64 }
      return %grown, %chosen : i64, i64
    }"""
    agree(text, [4, 2], [20, 0])
    run = native(text)
    with pytest.raises(terrace.ExecutionError, match="@triangle are nested too deeply"):
        run(-1, 0)
    assert run(10_000, 2)[1] == 50_005_000


def test_a_large_or_dynamic_stack_buffer_in_a_loop_does_not_pile_up():
    run = native("""
    func.func @main(%n: index, %trips: index) -> index {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %total = scf.for %i = %c0 to %trips step %c1 iter_args(%t = %c0) -> index {
        %fixed = memref.alloca() : memref<4000000xindex>
        %sized = memref.alloca(%n) : memref<?xindex>
        memref.store %i, %fixed[%i] : memref<4000000xindex>
        memref.store %t, %sized[%i] : memref<?xindex>
        %x = memref.load %fixed[%i] : memref<4000000xindex>
        %y = memref.load %sized[%i] : memref<?xindex>
        %sum = arith.addi %x, %y : index
        scf.yield %sum : index
      }
      return %total : index
    }""")
    assert run(4_000_000, 1000) == sum(range(1000))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("%x = arith.constant 1 : i128", "i128 cannot be compiled"),
        ("%x = arith.constant dense<1.0> : vector<[4]xf32>", "does not fit the CPU's registers"),
        ("%x = arith.constant dense<1.0> : vector<5000xf32>", "does not fit the CPU's registers"),
        ("%x = arith.constant dense<1.0> : vector<64x65xf32>", "does not fit the CPU's registers"),
        ("%x = tensor.empty() : tensor<4xf32>", "'tensor.empty' op cannot be compiled"),
    ],
)
def test_what_has_no_rule_is_refused_at_its_line(op, message):
    with pytest.raises(terrace.UnsupportedError, match=f"(?s)test.mlir:2:.*{message}.*fix:"):
        native(f"func.func @main() {{\n{op}\nreturn\n}}")


PADDED = """
func.func @main(%n: index) -> index {
  %c0 = arith.constant 0 : index
  %rows = memref.alloc(%n) : memref<?x4xf32, strided<[8, 1]>>
  %size = memref.dim %rows, %c0 : memref<?x4xf32, strided<[8, 1]>>
  memref.dealloc %rows : memref<?x4xf32, strided<[8, 1]>>
  return %size : index
}"""


def test_a_buffer_with_gaps_may_be_empty_but_its_size_never_wraps_round():
    agree(PADDED, (0,), (3,))
    for size in -1, 2**61 + 1:
        with pytest.raises(terrace.Error, match="more memory than there is"):
            native(PADDED)(size)


@pytest.mark.parametrize("shape", ["?x?x?x?", "2x2x2x?"])
def test_strides_whose_sum_wraps_round_need_too_much_memory(shape):
    type = f"memref<{shape}xi8, strided<{[2**62] * 4}>>"
    run = native(f"""func.func @main(%n: index) {{
      %m = memref.alloc({", ".join(["%n"] * shape.count("?"))}) : {type}
      return
    }}""")
    with pytest.raises(terrace.ExecutionError, match="more memory than there is"):
        run(2)


@pytest.mark.parametrize(("count", "alignment"), [(1, 2**26), (300, 64)])
def test_stack_buffers_that_would_overflow_the_stack_are_on_the_heap(count, alignment):
    type = "memref<8192xi32>"
    steps = "\n".join(
        f"""%m{n} = memref.alloca() {{alignment = {alignment}}} : {type}
        memref.store %x{n}, %m{n}[%i] : {type}
        %x{n + 1} = memref.load %m{n}[%j] : {type}"""
        for n in range(count)
    )
    text = (
        f"func.func @main(%x0: i32, %i: index, %j: index) -> i32 {{{steps} return %x{count}: i32}}"
    )
    assert native(text)(7, 5, 5) == 7
