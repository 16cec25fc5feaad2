"""`terrace.compile` and the arguments of a `Program`, on both targets."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from new_process import run_python

import terrace

ADD = """
func.func @main(%a: tensor<?x3xf32>, %b: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %sum = linalg.add ins(%a, %b : tensor<?x3xf32>, tensor<?x3xf32>)
                    outs(%a : tensor<?x3xf32>) -> tensor<?x3xf32>
  return %sum : tensor<?x3xf32>
}"""
X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(params=["cpu", "reference"])
def compiled(request):
    return lambda text, **how: terrace.compile(terrace.parse(text), target=request.param, **how)


def identity(type):
    return f"func.func @main(%x: {type}) -> {type} {{ return %x : {type} }}"


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class Exported:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)


def test_importing_terrace_loads_no_compiler():
    run_python("import sys, terrace; assert not {'numpy', 'llvmlite'} & set(sys.modules)")


def test_any_layout_gives_the_same_result(compiled):
    run = compiled(ADD)
    unaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    unaligned[:] = X
    strided, backward = np.repeat(X, 2, axis=1)[:, ::2], X[::-1].copy()[::-1]
    layouts = np.asfortranarray(X), strided, backward, X.astype(">f4"), unaligned, read_only(X)
    for x in X.copy(), *layouts:
        np.testing.assert_array_equal(run(x, x), 2 * X)
        np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(run(Exported(), X), 2 * X)
    assert run(X[:0], X[:0]).shape == (0, 3)


def test_donation_spares_what_overlaps_or_is_read_only(compiled):
    run = compiled(ADD, donate=[0])
    x = X.copy()
    np.testing.assert_array_equal(run(x[1:], x[:-1]), X[1:] + X[:-1])
    np.testing.assert_array_equal(x[:-1], X[:-1])
    np.testing.assert_array_equal(run(x := read_only(X), X), 2 * X)
    np.testing.assert_array_equal(x, X)


def test_a_donated_argument_becomes_the_result():
    module = terrace.parse("""func.func @main(%t: tensor<4x3xf32>, %x: f32) -> tensor<4x3xf32> {
      %c1 = arith.constant 1 : index
      %new = tensor.insert %x into %t[%c1, %c1] : tensor<4x3xf32>
      return %new : tensor<4x3xf32>
    }""")
    result = terrace.compile(module, donate=[0])(x := X.copy(), -1)
    assert np.shares_memory(result, x) and result[1, 1] == -1


def test_a_result_is_never_an_argument_that_was_not_donated(compiled):
    assert not np.shares_memory(compiled(identity("tensor<4x3xf32>"))(X), X)


def test_the_module_is_left_alone():
    module = terrace.parse(ADD)
    before = str(module)
    terrace.compile(module, donate=[0])
    assert str(module) == before


@pytest.mark.parametrize(
    ("type", "given", "want"),
    [
        ("i1", True, np.True_),
        ("i8", 255, np.int8(-1)),
        ("i8", np.uint8(200), np.int8(-56)),
        ("index", -3, np.int64(-3)),
        ("f16", 1, np.float16(1)),
        ("f64", 0.1, np.float64(0.1)),
        ("tensor<f32>", 0.5, np.float32(0.5)),
        ("tensor<1xbf16>", np.array([0x4020], ">u2"), np.array([2.5], ml_dtypes.bfloat16)),
        ("bf16", ml_dtypes.bfloat16(2.5), ml_dtypes.bfloat16(2.5)),
    ],
)
def test_scalars_and_bit_patterns(compiled, type, given, want):
    np.testing.assert_array_equal(compiled(identity(type))(given), want, strict=True)


@pytest.mark.parametrize(
    ("type", "given", "message"),
    [
        ("f32", [], "takes 1 argument, but got 0"),
        ("tensor<?x2xf32>", [X], r"got an array of shape \(4, 3\).*shape \(any, 2\)"),
        ("tensor<4x3xf32>", [X.astype(float)], r"array of float64.*astype\('float32'\)"),
        ("tensor<2xf32>", [[1, 2]], "got a Python list"),
        ("i8", [256], "from -128 to 255"),
        ("i32", [1.5], "got the float 1.5"),
        ("f32", ["1"], "got a Python str"),
    ],
)
def test_a_wrong_argument_is_named(compiled, type, given, message):
    with pytest.raises(terrace.InputError, match=f"(?s)<string>:1:1: .*{message}"):
        compiled(identity(type))(*given)


@pytest.mark.parametrize("layout", ["", ", strided<[?, ?], offset: ?>", ", strided<[1, 7]>"])
def test_a_memref_is_written_in_place(compiled, layout):
    type = f"memref<4x3xf32{layout}>"
    run = compiled(f"""func.func @main(%m: {type}, %x: f32) {{
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      memref.store %x, %m[%c1, %c2] : {type}
      return
    }}""")
    for x in X.copy(), np.asfortranarray(X), X.astype(">f4"), X[::-1].copy()[::-1]:
        assert run(x, -1) == ()
        np.testing.assert_array_equal(x, np.where(X == 5, -1, X))
    run(read_only(X), 5)
    with pytest.raises(terrace.InputError, match="read-only"):
        run(read_only(X), -1)


def test_overlapping_memrefs_that_need_a_copy_are_refused(compiled):
    run = compiled("func.func @main(%a: memref<3x3xf32>, %b: memref<3x3xf32>) { return }")
    x = np.zeros((3, 3), np.float32)
    run(x, x)
    with pytest.raises(terrace.InputError, match="overlaps argument 0"):
        run(x, x.T)


def test_the_entry_is_main_or_the_only_public_function(compiled):
    def constant(name, value):
        return f"func.func {name}() -> i32 {{ %c = arith.constant {value} : i32 return %c : i32 }}"

    hidden, shown = constant("private @hidden", 1), constant("@shown", 2)
    assert compiled(hidden + shown)() == 2
    assert compiled(hidden + shown, entry="hidden")() == 1
    assert compiled(shown + constant("@main", 3))() == 3
    with pytest.raises(terrace.InputError, match="@shown, @other"):
        compiled(shown + constant("@other", 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "no target 'gpu'"),
        ({"target": "cuda-sim", "arch": "avx2"}, "no GPU architecture"),
        ({"threads": 0}, "not a number of threads"),
        ({"donate": [2]}, "cannot donate 2"),
        ({"donate": 0}, "not a list"),
        ({"arch": "pentium"}, "no CPU architecture"),
        ({"entry": "mian"}, "(?s)no function @mian.*: @main"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(terrace.Error, match=message):
        terrace.compile(terrace.parse(ADD), **options)


def test_an_array_that_takes_no_memory_is_held_to_the_limit_on_sizes(compiled):
    run = compiled(identity("tensor<?x?xi8>"))
    assert run(np.zeros((0, 2**48), "i1")).shape == (0, 2**48)
    for array in np.zeros((0, 2**60), "i1"), np.broadcast_to(np.int8(0), (2**30, 2**30)):
        with pytest.raises(terrace.InputError, match="over the limit"):
            run(array)


@pytest.mark.parametrize("kind", ["tensor", "memref"])
def test_narrow_integers_may_be_given_unsigned_but_must_fit(compiled, kind):
    run = compiled(identity(f"{kind}<3xi4>"))
    for given in np.int8([15, 8, 7]), np.uint8([15, 8, 7]), read_only(np.int8([15, -8, 7])):
        assert run(given).tolist() == [-1, -8, 7]
    for number in 16, -9:
        with pytest.raises(terrace.InputError, match=f"got {number}.*\n(.*\n)*.*from -8 to 15"):
            run(np.int8([0, number, 0]))


def test_sources(tmp_path):
    (path := tmp_path / "add.mlir").write_text(ADD)
    for source in path, str(path):
        np.testing.assert_array_equal(terrace.compile(source, target="reference")(X, X), 2 * X)
    for source, message in (ADD, "terrace.parse"), (3, "not a"), (tmp_path / "no.mlir", "no.mlir"):
        with pytest.raises(terrace.InputError, match=message):
            terrace.compile(source)


def test_the_examples_in_the_manual_run():
    manual = (Path(__file__).parents[1] / "docs" / "python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
