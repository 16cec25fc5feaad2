"""`--split-phases`: a transposed convolution as dense ones."""

import numpy as np
import pytest
from filechecked import same_results, transformed
from tensor_programs import MULTIPLY_ADD, Program, assert_same, generics, random_arguments

import terrace
from terrace.analysis import nests


def transposed(taps, strides, offsets, batch=2, extra=0, background="0.0", weights=None):
    p = Program()
    x = p.argument(batch, 3, 5, 4)
    sizes = [
        (n - 1) * s + 1 + 2 * o + extra for n, s, o in zip((5, 4), strides, offsets, strict=True)
    ]
    zeros = p.op(f"arith.constant dense<{background}> : TYPE", batch, 3, *sizes)
    where = f"{[0, 0, *offsets]} {[batch, 3, 5, 4]} {[1, 1, *strides]}"
    text = f"tensor.insert_slice {x} into {zeros}{where} : {p.type(x)} into TYPE"
    spread = p.op(text, batch, 3, *sizes)
    w = weights(p, 6, 3, *taps) if weights else p.constant(6, 3, *taps)
    outputs = {index: n - k + 1 for index, n, k in zip("yx", sizes, taps, strict=True)}
    spec = "n c y+i x+j, f c i j -> n f y x"
    return p.text(p.generic(spec, MULTIPLY_ADD, spread, w, start=0.5, sizes=outputs))


def products(text, **context):
    module = transformed(text, "simplify", "split-phases", **context)
    return module, [nests.loop_sizes(op) for op in generics(module) if len(op.inputs) == 2]


@pytest.mark.parametrize(
    "shape",
    [
        {"taps": (4, 4), "strides": (2, 2), "offsets": (2, 2)},
        {"taps": (3, 3), "strides": (2, 2), "offsets": (1, 1), "extra": 1, "batch": 1},
        {"taps": (2, 2), "strides": (2, 2), "offsets": (1, 1)},
        {"taps": (2, 5), "strides": (3, 1), "offsets": (0, 3)},  # One phase has no weights.
        {"taps": (3, 2), "strides": (2, 4), "offsets": (3, 2), "extra": 2},
    ],
)
def test_phases_give_the_same_sums_with_fewer_products(shape):
    text = transposed(**shape)
    module, after = products(text)
    (before,) = products(text, strict=True)[1]
    assert sum(map(np.prod, after)) <= 1.2 * np.prod(before) / np.prod(shape["strides"])
    assert_same(text, module, tolerance=1e-6)
    arguments = random_arguments(text)
    got, wanted = (
        terrace.compile(terrace.parse(text), target=t)(*arguments) for t in ("cpu", "reference")
    )
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_sizes_may_be_dynamic_and_leave_a_phase_empty():
    weights = np.arange(2 * 3 * 5, dtype=np.float32)
    image, result = "tensor<?x3x?xf32>", "tensor<?x2x?xf32>"
    text = f"""func.func @main(%x: {image}, %start: {result}) -> {result} {{
      %w = arith.constant dense<"0x{weights.tobytes().hex()}"> : tensor<2x3x5xf32>
      %c0 = arith.constant 0 : index
      %c2 = arith.constant 2 : index
      %zero = arith.constant 0.0 : f32
      %batch = tensor.dim %x, %c0 : {image}
      %length = tensor.dim %x, %c2 : {image}
      %wide = affine.apply affine_map<(d) -> (d * 4 + 2)>(%length)
      %empty = tensor.empty(%batch, %wide) : {image}
      %zeros = linalg.fill ins(%zero : f32) outs(%empty : {image}) -> {image}
      %spread = tensor.insert_slice %x into %zeros[0, 0, 3] [%batch, 3, %length] [1, 1, 4]
        : {image} into {image}
      %y = linalg.conv_1d_ncw_fcw ins(%spread, %w : {image}, tensor<2x3x5xf32>)
        outs(%start : {result}) -> {result}
      return %y : {result}
    }}"""
    module, after = products(text)
    assert len(after) == 4
    program = terrace.compile(terrace.parse(text))
    for batch, length in (1, 1), (2, 2), (0, 3), (3, 21):
        x = np.arange(batch * 3 * length, dtype=np.float32).reshape(batch, 3, length)
        start = np.ones((batch, 2, 4 * length - 2), np.float32)
        (wanted,) = same_results(text, module, x, start)
        np.testing.assert_array_equal(program(x, start), wanted)


@pytest.mark.parametrize("batch", [0, 1])
def test_an_image_may_be_empty_where_the_zeros_have_size_1(batch):
    text = """func.func @main(%x: tensor<?x3xf32>) -> tensor<1x5xf32> {
      %w = arith.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
      %zeros = arith.constant dense<0.0> : tensor<1x7xf32>
      %start = arith.constant dense<0.5> : tensor<5xf32>
      %c0 = arith.constant 0 : index
      %batch = tensor.dim %x, %c0 : tensor<?x3xf32>
      %spread = tensor.insert_slice %x into %zeros[0, 1] [%batch, 3] [1, 2]
        : tensor<?x3xf32> into tensor<1x7xf32>
      %row = tensor.collapse_shape %spread [[0, 1]] : tensor<1x7xf32> into tensor<7xf32>
      %y = linalg.conv_1d ins(%row, %w : tensor<7xf32>, tensor<3xf32>)
        outs(%start : tensor<5xf32>) -> tensor<5xf32>
      %r = tensor.expand_shape %y [[0, 1]] output_shape [1, 5] : tensor<5xf32> into tensor<1x5xf32>
      return %r : tensor<1x5xf32>
    }"""
    (got,) = same_results(text, products(text)[0], np.ones((batch, 3), np.float32))
    np.testing.assert_array_equal(got, np.array([[2, 4, 2, 4, 2]]) * batch + 0.5)


def infinite(p, *shape):
    data = np.ones(shape, np.float32)
    data[0, 0, 0, 0] = np.inf
    return p.op(f'arith.constant dense<"0x{data.tobytes().hex()}"> : TYPE', *shape)


@pytest.mark.parametrize(
    "change", [{"weights": infinite}, {"weights": Program.argument}, {"background": "1.0"}]
)
def test_products_that_may_not_be_zero_are_kept(change):
    assert len(products(transposed((4, 4), (2, 2), (2, 2), **change))[1]) == 1


def test_taps_that_the_weights_do_not_have_are_kept():
    p = Program()
    x, zeros = p.argument(4, 2), p.op("arith.constant dense<0.0> : TYPE", 8, 2)
    insertion = f"tensor.insert_slice {x} into {zeros}[0, 0] [4, 2] [2, 1] : {p.type(x)} into TYPE"
    inputs = p.op(insertion, 8, 2), p.constant(3)
    text = p.text(p.generic("y+i i, f -> y f", MULTIPLY_ADD, *inputs, start=0.5, sizes={"y": 7}))
    module, after = products(text)
    assert len(after) == 1
    assert_same(text, module, tolerance=1e-6)
