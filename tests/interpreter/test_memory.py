"""Buffers: views, and every fault of memory that the interpreter promises to trap."""

import numpy as np
import pytest
from interpreted import lists, program, results, trap

from terrace.interpreter import Interpreter
from terrace.ir.syntax import parse_text

M = "memref<4xf32>"
FILLED = f"%m = memref.alloc() : {M}\nlinalg.fill ins(%one : f32) outs(%m : {M})\n"
FREE = f"memref.dealloc %m : {M}"
TABLE = f"memref.global constant @table : {M} = dense<[1.0, 2.0, 3.0, 4.0]>"
STACK = f"func.func @stack() -> {M} {{ %m = memref.alloca() : {M} return %m : {M} }}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{FILLED} %x = memref.load %m[%c4] : {M}", "index 4 in dimension 0, whose size is 4"),
        (f"{FILLED} {FREE}\n %x = memref.load %m[%c0] : {M}", "reads a buffer that was already"),
        (f"{FILLED} {FREE}\n memref.store %one, %m[%c0] : {M}", "writes to a buffer that was"),
        (f"{FILLED} {FREE}\n {FREE}", "frees a buffer that was already freed"),
        (f"%m = memref.alloca() : {M}\n {FREE}", "frees stack memory"),
        (f"%m = call @stack() : () -> {M}\n memref.store %one, %m[%c0] : {M}", "already freed"),
        (f"%m = memref.get_global @table : {M}\n {FREE}", "frees global memory"),
        (
            f"%m = memref.get_global @table : {M}\n linalg.fill ins(%one : f32) outs(%m : {M})",
            "writes to a constant",
        ),
        (
            f"{FILLED} %s = memref.subview %m[%c2] [3] [1] : {M}"
            " to memref<3xf32, strided<[1], offset: ?>>",
            "a slice with offset 2, size 3",
        ),
        (
            f"{FILLED} %d = memref.alloc(%c3) : memref<?xf32>\n"
            f"memref.copy %m, %d : {M} to memref<?xf32>",
            "sizes that disagree",
        ),
        (
            f"%d = memref.alloc(%c3) : memref<?xf32>\n %m = memref.cast %d : memref<?xf32> to {M}",
            "a buffer of [3] is no memref<4xf32>",
        ),
        (
            f"{FILLED} %s = memref.subview %m[%c1] [2] [1] : {M}"
            " to memref<2xf32, strided<[1], offset: ?>>\n"
            "%t = memref.cast %s : memref<2xf32, strided<[1], offset: ?>> to memref<2xf32>",
            "offset 1, which is no memref<2xf32>",
        ),
        (
            "%a = memref.alloc() : memref<20xi8>\n"
            f"%m = memref.view %a[%c8][] : memref<20xi8> to {M}",
            "bytes 8 to 24 of 20",
        ),
        (
            f"{FILLED} %r = memref.reinterpret_cast %m to offset: [0], sizes: [5], strides: [1]"
            f" : {M} to memref<5xf32>\n %x = memref.load %r[%c4] : memref<5xf32>",
            "out of bounds",
        ),
        (
            "%m = memref.alloc() : memref<i1>\n %x = memref.load %m[] : memref<i1>\n scf.if %x {}",
            "'memref.alloc' left it undefined",
        ),
        ("%n = arith.subi %c0, %c1 : index\n %m = memref.alloc(%n) : memref<?xf32>", "negative"),
    ],
)
def test_faults(body, message):
    assert message in trap(program("()", f"{body} // here\nreturn", f"{TABLE}\n{STACK}"))


def test_a_leak_traps_on_request_only():
    text = program(f"() -> {M}", f"%lost = memref.alloc() : {M} // here\n{FILLED} return %m : {M}")
    assert lists(text) == [[1, 1, 1, 1]]
    assert "leaks" in trap(text, check_leaks=True)
    freed = text.replace("return", f"memref.dealloc %lost : {M}\nreturn")
    assert lists(freed, check_leaks=True) == [[1, 1, 1, 1]]


def test_views_of_an_arena_share_bytes_and_what_is_defined():
    text = program(
        "(%i: index) -> i16",
        """%arena = memref.alloc() : memref<16xi8>
        %floats = memref.view %arena[%c4][] : memref<16xi8> to memref<2xf32>
        %halves = memref.view %arena[%c0][%c8] : memref<16xi8> to memref<?xi16>
        memref.store %one, %floats[%c0] : memref<2xf32>
        %x = memref.load %halves[%i] : memref<?xi16>
        return %x : i16 // here""",
    )
    assert lists(text, 3) == [0x3F80]
    assert "undefined" in trap(text, 4)


def test_undefined_data_may_be_copied():
    text = program(
        "(%i: index) -> f32",
        f"""{FILLED} %half = memref.alloc() : {M}
        memref.store %zero, %half[%c1] : {M}
        memref.copy %half, %m : {M} to {M}
        %x = memref.load %m[%i] : {M}
        return %x : f32 // here""",
    )
    assert lists(text, 1) == [0]
    assert "undefined" in trap(text, 2)


def test_strided_views_compose():
    part, wide = "strided<[12, 2], offset: 7>", "strided<[12, 6, 2], offset: 7>"
    text = program(
        f"(%m: memref<24xf32>) -> memref<2x1x3xf32, {wide}>",
        f"""%e = memref.expand_shape %m [[0, 1]] output_shape [4, 6]
          : memref<24xf32> into memref<4x6xf32>
        %s = memref.subview %e[1, 1] [2, 3] [2, 2] : memref<4x6xf32> to memref<2x3xf32, {part}>
        %r = memref.expand_shape %s [[0], [1, 2]] output_shape [2, 1, 3]
          : memref<2x3xf32, {part}> into memref<2x1x3xf32, {wide}>
        return %r : memref<2x1x3xf32, {wide}>""",
    )
    assert lists(text, np.arange(24, dtype=np.float32)) == [[[[7, 9, 11]], [[19, 21, 23]]]]


@pytest.mark.parametrize("type", [M, "memref<4xf32, strided<[?], offset: ?>>"])
@pytest.mark.parametrize("step", [1, 2, -2])
def test_a_memref_argument_changes_in_place(type, step):
    text = program(f"(%m: {type})", f"memref.store %one, %m[%c1] : {type} // here\nreturn")
    array = np.zeros(8, np.float32)[::step][:4]
    results(text, array)
    assert array.tolist() == [0, 1, 0, 0]
    array.flags.writeable = False
    assert "read-only argument" in trap(text, array)


def test_a_mutable_global_lasts_between_calls_of_one_interpreter():
    module = parse_text(
        program(
            "() -> memref<f32>",
            """%m = memref.get_global @count : memref<f32>
            %x = memref.load %m[] : memref<f32>
            %y = arith.addf %x, %one : f32
            memref.store %y, %m[] : memref<f32>
            return %m : memref<f32>""",
            "memref.global @count : memref<f32> = dense<5.0>",
        )
    )
    interpreter = Interpreter(module)
    assert [interpreter.call("main", [])[0] for _ in range(2)] == [6, 7]
    assert Interpreter(module).call("main", []) == [6]
