"""Functions without a body, bound to Python and to C."""

import ctypes

import numpy as np
import pytest
from native import native

import terrace

CALLING = """
func.func private @cbrt(f64) -> f64
func.func private @look(memref<?xf32>, i32) -> (i32, memref<2xf32>)
func.func @main(%a: memref<?xf32>, %x: f64, %i: i32) -> (f64, i32, memref<2xf32>) {
  %root = func.call @cbrt(%x) : (f64) -> f64
  %j, %pair = func.call @look(%a, %i) : (memref<?xf32>, i32) -> (i32, memref<2xf32>)
  return %root, %j, %pair : f64, i32, memref<2xf32>
}"""


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_external_functions_are_bound_to_python_and_to_c(target):
    def look(array, index):
        array[index] = 9
        return index + 1, array[:2] * 2

    externals = {"cbrt": ctypes.CDLL("libm.so.6").cbrt, "look": look}
    run = terrace.compile(terrace.parse(CALLING), target=target, externals=externals)
    root, index, pair = run(data := np.ones(3, np.float32), 8, 1)
    assert (root, index, pair.tolist(), data.tolist()) == (2, 2, [2, 18], [1, 9, 1])
    with pytest.raises(IndexError):
        run(data, 8, 5)
    with pytest.raises(terrace.UnsupportedError, match="@cbrt, which has no body"):
        terrace.compile(terrace.parse(CALLING), target=target)(data, 8, 1)
    with pytest.raises(terrace.InputError, match=r"(?s)cannot bind 'cbrtf'.*bind 'cbrt'"):
        terrace.compile(terrace.parse(CALLING), target=target, externals={"cbrtf": abs})


def test_an_external_function_and_its_exception_may_be_falsy():
    class EmptyError(Exception):
        def __len__(self):
            return 0

    class Log(list):
        def __call__(self, x):
            raise EmptyError

    run = native(CALLING, externals={"cbrt": Log()})
    with pytest.raises(EmptyError):
        run(np.ones(3, np.float32), 8, 1)


def calling(declaration, arguments, target, function):
    """A program that hands its arguments to `function`, and returns what that does."""
    inputs, _, results = declaration.partition(" -> ")
    results = results.partition(" attributes")[0]
    parameters = ", ".join(f"%x{n}: {type}" for n, type in enumerate(arguments))
    names = ", ".join(f"%x{n}" for n in range(len(arguments)))
    text = f"""func.func private @f{declaration}
    func.func @main({parameters}) -> {results} {{
      %r = call @f({names}) : {inputs} -> {results}
      return %r : {results}
    }}"""
    return terrace.compile(terrace.parse(text), target=target, externals={"f": function})


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_c_function_gets_a_pointer_or_a_descriptor(target):
    strlen = ctypes.CDLL("libc.so.6").strlen
    run = calling("(memref<?xi8>) -> i64", ["memref<?xi8>"], target, strlen)
    assert run(np.int8([5, 5, 5, 0, 5])) == 3

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    def last(words):
        _, data, offset, size, stride = words[:5]
        return ctypes.c_int32.from_address(data + 4 * (offset + (size - 1) * stride)).value

    type = "memref<?xi32, strided<[?], offset: ?>>"
    run = calling(f"({type}) -> i64 attributes {{llvm.emit_c_interface}}", [type], target, last)
    assert run(np.arange(9, dtype=np.int32)[1::3]) == 7


@pytest.mark.parametrize(
    ("type", "function", "message"),
    [
        ("f32", 3, "cannot bind 'f' to a int"),
        ("f16", ctypes.CDLL("libm.so.6").cbrt, "cannot be a C function, since it has f16"),
    ],
)
def test_what_cannot_be_bound_is_refused(type, function, message):
    with pytest.raises(terrace.Error, match=f"<string>:1:.*{message}"):
        calling(f"({type}) -> f32", [type], "cpu", function)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_an_external_function_must_return_what_it_declares(target):
    externals = {"cbrt": abs, "look": lambda array, index: index}
    run = terrace.compile(terrace.parse(CALLING), target=target, externals=externals)
    with pytest.raises(terrace.InputError, match="did not return the 2 results"):
        run(np.ones(3, np.float32), 8, 1)
