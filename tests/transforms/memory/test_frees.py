import numpy as np
import pytest
from filechecked import check, transformed

from terrace import interpreter
from terrace.dialects import memref
from terrace.transforms.memory import deallocate

USE = "func.func private @use(memref<4xf32>)\n"


def test_a_buffer_is_freed_after_the_last_use_of_its_views():
    check(
        USE
        + """
        // CHECK-LABEL: @main
        // CHECK: %[[A:.*]] = memref.alloc() : memref<8xf32>
        // CHECK: call @use
        // CHECK-NEXT: memref.dealloc %[[A]]
        // CHECK-NEXT: call @use
        // CHECK-NEXT: return
        func.func @main(%x: memref<4xf32>) {
          %a = memref.alloc() : memref<8xf32>
          %v = memref.reinterpret_cast %a to offset: [0], sizes: [4], strides: [1]
              : memref<8xf32> to memref<4xf32>
          call @use(%v) : (memref<4xf32>) -> ()
          call @use(%x) : (memref<4xf32>) -> ()
          return
        }""",
        deallocate,
    )


def test_a_loop_that_replaces_a_buffer_it_was_given_needs_no_flag():
    module = check(
        USE
        + """
        // CHECK: scf.for
        // CHECK: call @use
        // CHECK: memref.dealloc
        // CHECK: memref.alloc
        // CHECK: scf.yield
        // CHECK: call @use
        // CHECK: memref.dealloc
        // CHECK-NEXT: return
        func.func @main(%n: index) {
          %a = memref.alloc() : memref<4xf32>
          %r = scf.for %i = %n to %n step %n iter_args(%old = %a) -> memref<4xf32> {
            func.call @use(%old) : (memref<4xf32>) -> ()
            %new = memref.alloc() : memref<4xf32>
            scf.yield %new : memref<4xf32>
          }
          call @use(%r) : (memref<4xf32>) -> ()
          return
        }""",
        deallocate,
    )
    assert "i1" not in str(module)


def test_a_loop_that_swaps_its_buffers_only_borrows_them():
    module = check(
        USE
        + """
        // CHECK: call @use
        // CHECK-NEXT: memref.dealloc
        // CHECK-NEXT: memref.dealloc
        // CHECK-NEXT: return
        func.func @main(%n: index) {
          %a = memref.alloc() : memref<4xf32>
          %b = memref.alloc() : memref<4xf32>
          %r:2 = scf.for %i = %n to %n step %n iter_args(%x = %a, %y = %b)
              -> (memref<4xf32>, memref<4xf32>) {
            scf.yield %y, %x : memref<4xf32>, memref<4xf32>
          }
          call @use(%r#0) : (memref<4xf32>) -> ()
          return
        }""",
        deallocate,
    )
    assert "i1" not in str(module)


MAYBE_FRESH = """
func.func {visibility} @f(%c: i1, %x: {type}) -> {type} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.if %c -> {type} {{
    %a = memref.alloc(){symbols} : {type}
    memref.copy %x, %a : {type} to {type}
    scf.yield %a : {type}
  }} else {{
    scf.yield %x : {type}
  }}
  return %r : {type}
}}
func.func @main(%c: i1, %x: {type}) -> f32 {{
  %c1 = arith.constant 1 : index
  %r = call @f(%c, %x) : (i1, {type}) -> {type}
  %v = memref.load %r[%c1] : {type}
  return %v : f32
}}"""


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    "type",
    ["memref<4xf32>", "memref<4xf32, strided<[?], offset: ?>>", "memref<4xf32, strided<[2]>>"],
)
@pytest.mark.parametrize(("visibility", "results", "copies"), [("private", 2, 1), ("", 1, 2)])
def test_a_private_function_returns_a_flag_and_a_public_one_a_copy(
    fresh, type, visibility, results, copies
):
    symbols = "[%c0, %c1]" if "?" in type else ""
    text = MAYBE_FRESH.format(visibility=visibility, type=type, symbols=symbols)
    module = transformed(text, deallocate)
    assert len(module.body.entry.first.function_type.results) == results
    assert len(module.find(memref.Copy)) == copies
    x = np.arange(4, dtype=np.float32)
    assert interpreter.run(module, "main", [fresh, x], check_leaks=True) == [1]


def test_pointers_are_compared_only_where_a_choice_outlives_its_owners():
    text = """
    func.func @main(%c: i1) -> memref<f32> {
      %one = arith.constant 1.0 : f32
      %a = memref.alloc() : memref<f32>
      %b = memref.alloc() : memref<f32>
      %r = arith.select %c, %a, %b : memref<f32>
      memref.store %one, %r[] : memref<f32>
      return RESULT : memref<f32>
    }"""
    module = transformed(text.replace("RESULT", "%r"), deallocate, entry="main")
    assert "extract_aligned_pointer_as_index" in str(module)
    for choice in False, True:
        assert interpreter.run(module, "main", [choice], check_leaks=True) == [1]
    module = transformed(text.replace("RESULT", "%a"), deallocate, entry="main")
    assert "extract_aligned_pointer_as_index" not in str(module)
    assert [str(op.memref) for op in module.find(memref.Dealloc)] == ["%b"]


def test_what_the_program_frees_or_stores_is_left_alone():
    text = """
    func.func private @drop(%x: memref<f32>) {
      memref.dealloc %x : memref<f32>
      return
    }
    func.func private @make() -> memref<f32> {
      %a = memref.alloc() : memref<f32>
      return %a : memref<f32>
    }
    func.func @main(%box: memref<memref<f32>>) {
      %a = memref.alloc() : memref<f32>
      call @drop(%a) : (memref<f32>) -> ()
      %b = call @make() : () -> memref<f32>
      memref.dealloc %b : memref<f32>
      %c = memref.alloc() : memref<f32>
      memref.store %c, %box[] : memref<memref<f32>>
      %ours = call @make() : () -> memref<f32>
      return
    }"""
    frees = transformed(text, deallocate).find(memref.Dealloc)
    assert len(frees) == 3
    assert str(frees[-1].memref.producer.operands[0]) == "%ours"


def test_a_second_run_frees_nothing_again():
    text = MAYBE_FRESH.format(visibility="private", type="memref<4xf32>", symbols="")
    assert len(transformed(text, deallocate, deallocate).find(memref.Dealloc)) == 1


def test_a_buffer_is_freed_in_the_launch_that_allocates_it():
    check(
        """
        // CHECK: memref.store
        // CHECK-NEXT: memref.dealloc
        // CHECK-NEXT: gpu.terminator
        func.func @main(%n: index, %v: f32) {
          gpu.launch blocks(%x, %y, %z) in (%gx = %n, %gy = %n, %gz = %n)
                     threads(%i, %j, %k) in (%bx = %n, %by = %n, %bz = %n) {
            %a = memref.alloc(%n) : memref<?xf32>
            memref.store %v, %a[%i] : memref<?xf32>
            gpu.terminator
          }
          return
        }""",
        deallocate,
    )


def test_a_public_function_clones_an_unranked_argument_that_it_returns():
    text = "func.func @f(%x: memref<*xf32>) -> memref<*xf32> { return %x : memref<*xf32> }"
    assert "bufferization.clone" in str(transformed(text, deallocate))


@pytest.mark.parametrize("way", range(3))
def test_each_edge_of_a_switch_frees_what_it_does_not_pass_on(way):
    text = """
    func.func @main(%way: i32, %x: memref<i32>) {
      %a = memref.alloc() : memref<i32>
      memref.store %way, %a[] : memref<i32>
      cf.switch %way : i32, [default: ^end(%x : memref<i32>), 0: ^end(%a : memref<i32>), 1: ^new]
    ^new:
      %b = memref.alloc() : memref<i32>
      memref.store %way, %b[] : memref<i32>
      cf.br ^end(%b : memref<i32>)
    ^end(%r: memref<i32>):
      %v = memref.load %r[] : memref<i32>
      memref.store %v, %x[] : memref<i32>
      return
    }"""
    x = np.array(2, np.int32)
    interpreter.run(transformed(text, deallocate), "main", [way, x], check_leaks=True)
    assert x == way


def test_a_returned_copy_of_a_reversed_view_has_room_for_it():
    type = "memref<4xf32, strided<[-1], offset: 3>>"
    text = f"""func.func @main(%x: memref<4xf32>) -> {type} {{
      %r = memref.subview %x[3] [4] [-1] : memref<4xf32> to {type}
      return %r : {type}
    }}"""
    module = transformed(text, deallocate)
    assert module.find(memref.Copy)
    [result] = interpreter.run(module, "main", [np.arange(4, dtype=np.float32)])
    assert result.tolist() == [3, 2, 1, 0]


def test_a_buffer_lives_while_its_address_is_in_use():
    check(
        """
        func.func private @library(i64)
        // CHECK: call @library
        // CHECK-NEXT: memref.dealloc
        func.func @main(%offset: index) {
          %a = memref.alloc() : memref<8xf32>
          %start = memref.extract_aligned_pointer_as_index %a : memref<8xf32> -> index
          %inside = arith.addi %start, %offset : index
          %pointer = arith.index_cast %inside : index to i64
          call @library(%pointer) : (i64) -> ()
          return
        }""",
        deallocate,
    )


def test_a_buffer_lives_until_the_launch_that_uses_it_is_waited_for():
    check(
        """
        // CHECK: gpu.wait
        // CHECK-NEXT: memref.dealloc
        func.func @main(%n: index, %x: f32) {
          %a = memref.alloc() : memref<8xf32>
          %token = gpu.launch async blocks(%i, %j, %k) in (%gx = %n, %gy = %n, %gz = %n)
                                    threads(%p, %q, %r) in (%sx = %n, %sy = %n, %sz = %n) {
            memref.store %x, %a[%i] : memref<8xf32>
            gpu.terminator
          }
          gpu.wait [%token]
          return
        }""",
        deallocate,
    )
