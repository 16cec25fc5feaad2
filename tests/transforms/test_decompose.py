import numpy as np
import pytest
from filechecked import transformed

import terrace
from terrace.interpreter import run


def numbers(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def result(parameters, type, body, gone, *arguments):
    """What `%r` is once the op `gone` has been decomposed, which must be the same when compiled."""
    text = f"func.func @main({parameters}) -> {type} {{ {body}\n return %r : {type} }}"
    module = transformed(text, "decompose")
    assert gone not in str(module)
    [found] = run(module, "main", [np.array(x) for x in arguments])
    np.testing.assert_allclose(terrace.compile(terrace.parse(text))(*arguments), found, rtol=1e-6)
    return found


def test_arithmetic_on_tensors():
    t = "tensor<?x3xf32>"
    body = f"""%0 = math.sqrt %x : {t}
      %1 = arith.cmpf ogt, %0, %y : {t}
      %r = arith.select %1, %0, %y : tensor<?x3xi1>, {t}"""
    x, y = numbers(2, 3), np.full((2, 3), 2, np.float32)
    found = result(f"%x: {t}, %y: {t}", t, body, "sqrt %x", x, y)
    np.testing.assert_array_equal(found, np.maximum(np.sqrt(x), y))


@pytest.mark.parametrize(("element", "dtype"), [("f32", "f4"), ("si32", "i4"), ("i32", "i4")])
def test_bitcast_of_unsigned_integers(element, dtype):
    old, new, x = "tensor<?xui32>", f"tensor<?x{element}>", np.array([0xBF800000, 0], np.uint32)
    body = f"%r = tensor.bitcast %x : {old} to {new}"
    found = result(f"%x: {old}", new, body, "tensor.bitcast", x)
    np.testing.assert_array_equal(found, x.view(dtype), strict=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax(dim):
    t, x = "tensor<?x3xf32>", numbers(2, 3) * 50
    body = f"%r = linalg.softmax dimension({dim}) ins(%x : {t}) outs(%x : {t}) -> {t}"
    weights = np.exp(x - x.max(dim, keepdims=True))
    found = result(f"%x: {t}", t, body, "softmax", x)
    np.testing.assert_allclose(found, weights / weights.sum(dim, keepdims=True), atol=1e-7)


def test_softmax_on_a_buffer_in_place():
    m, x = "memref<3xf32>", numbers(3)
    text = f"func.func @main(%x: {m}) {{ linalg.softmax dimension(0) ins(%x : {m}) outs(%x : {m})"
    terrace.compile(terrace.parse(text + "\n return }"))(x)
    np.testing.assert_allclose(x, np.exp(numbers(3)) / np.exp(numbers(3)).sum(), rtol=1e-6)


TILING = "outer_dims_perm = [2, 0, 1] inner_dims_pos = [2, 0] inner_tiles = [4, 2]"
PACKED = np.pad(numbers(5, 2, 7), [(0, 1), (0, 0), (0, 1)], constant_values=-1)
PACKED = PACKED.reshape(3, 2, 2, 2, 4).transpose(3, 0, 2, 4, 1)
SHAPES = [
    ("tensor<5x2x7xf32>", "tensor<2x3x2x4x2xf32>"),
    ("tensor<?x2x?xf32>", "tensor<?x?x2x4x2xf32>"),
    ("tensor<?x?x?xf32>", "tensor<2x3x2x4x2xf32>"),
]


@pytest.mark.parametrize(("plain", "packed"), SHAPES)
def test_pack(plain, packed):
    body = f"""%pad = arith.constant -1.0 : f32
      %r = linalg.pack %x padding_value(%pad : f32) {TILING} into %o : {plain} -> {packed}"""
    arguments = numbers(5, 2, 7), np.zeros_like(PACKED)
    found = result(f"%x: {plain}, %o: {packed}", packed, body, "linalg.pack", *arguments)
    np.testing.assert_array_equal(found, PACKED)


@pytest.mark.parametrize(("plain", "packed"), SHAPES)
def test_unpack(plain, packed):
    body = f"%r = linalg.unpack %x {TILING} into %o : {packed} -> {plain}"
    arguments = PACKED, 0 * numbers(5, 2, 7)
    found = result(f"%x: {packed}, %o: {plain}", plain, body, "linalg.unpack", *arguments)
    np.testing.assert_array_equal(found, numbers(5, 2, 7))


@pytest.mark.parametrize("parts", ["tensor<2x1x3x1xf32>", "tensor<2x3xf32>"])
def test_gather_and_scatter(parts):
    whole, ids = "tensor<4x3x5xf32>", "tensor<2x2xi32>"
    parameters, x, i = f"%x: {whole}, %i: {ids}", numbers(4, 3, 5), np.int32([[3, 1], [0, 4]])
    gather = f"tensor.gather %x[%i] gather_dims([0, 2]) : ({whole}, {ids}) -> {parts}"
    found = result(parameters, parts, f"%r = {gather}", "tensor.gather", x, i)
    np.testing.assert_array_equal(found.reshape(2, 3), x[i[:, 0], :, i[:, 1]])
    body = f"""%0 = {gather}
      %1 = arith.negf %0 : {parts}
      %r = tensor.scatter %1 into %x[%i] scatter_dims([0, 2]) unique
          : ({parts}, {whole}, {ids}) -> {whole}"""
    found = result(parameters, whole, body, "tensor.scatter", x, i)
    x[i[:, 0], :, i[:, 1]] *= -1
    np.testing.assert_array_equal(found, x)


def test_index_ops():
    body = """%bits = index.sizeof
      %five = index.constant 5
      %wide = index.casts %x : i8 to index
      %0 = index.ceildivs %bits, %wide
      %1 = index.mul %0, %five
      %less = index.cmp ult(%1, %five)
      %r = arith.select %less, %five, %1 : index"""
    assert result("%x: i8", "index", body, "= index.", np.int8(-5)) == -60


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_negative_amount_of_padding_crops(target):
    text = """func.func @main(%x: tensor<?x5xf32>, %n: index) -> tensor<?x6xf32> {
      %r = tensor.pad %x low[-2, 2] high[%n, -1] {
      ^bb0(%i: index, %j: index):
        %0 = arith.index_cast %i : index to i32
        %row = arith.sitofp %0 : i32 to f32
        tensor.yield %row : f32
      } : tensor<?x5xf32> to tensor<?x6xf32>
      return %r : tensor<?x6xf32> }"""
    program = terrace.compile(terrace.parse(text), target=target)
    wanted = [[0, 0, 11, 12, 13, 14], [1, 1, 16, 17, 18, 19], [2] * 6]
    np.testing.assert_array_equal(program(numbers(4, 5), 1), wanted)
    np.testing.assert_array_equal(program(numbers(2, 5), 1), [[0] * 6])
    with pytest.raises(terrace.ExecutionError, match=r"^<string>:2:"):
        program(numbers(1, 5), 1)
