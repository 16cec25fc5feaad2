"""Types, attributes and constants, from text and to text."""

import numpy as np
import pytest
from upstream_opt import mlir_opt, needs_mlir_opt

from terrace.errors import ParseError, UnsupportedError
from terrace.ir.attributes import DenseElements, FloatAttr, StringAttr
from terrace.ir.syntax import attribute_text, parse_text
from terrace.ir.types import (
    BF16,
    DYNAMIC,
    F16,
    F32,
    F64,
    I1,
    I32,
    IntegerType,
    RankedTensorType,
    dtype_of,
)

UNCHANGED = [
    "(si8, ui64) -> ((i1) -> none)",
    "tuple<complex<f32>, tuple<>, f8E4M3FN>",
    'tensor<0x?x1xbf16, "encoded">',
    "tensor<*xvector<[4]x2xindex>>",
    "memref<?x3xf16, strided<[?, -1], offset: ?>, #gpu.address_space<workgroup>>",
    "memref<*xi8, 3>",
    "!other.type<  kept > ",
    '[unit, true, -3, 2 : index, "a\\\\b\\22\\0A\\FF", @a::@"b c", {k, l = []}]',
    "[1.500000e+00 : f16, 0x7FC00001 : f32, -0.000000e+00 : f64, 0.333333343 : f32]",
    "[array<i8>, array<i1: true, false>, array<f32: 2.500000e-01>]",
    "affine_map<(d0, d1)[s0] -> (-d0 + (d1 - s0 * 2) mod 3, d0 * s0 - 1, d1 ceildiv s0)>",
    "affine_set<(d0) : (d0 - 1 >= 0, d0 mod 2 == 0)>",
    "dense<[[1, -2], [3, 4]]> : tensor<2x2xi5>",
    "dense<[(1.000000e+00,2.000000e+00), (0.000000e+00,0xFF800000)]> : tensor<2xcomplex<f32>>",
    "dense<> : tensor<0x3xf32>",
    "dense<[1.0, 2.0]> : tensor<2xf8E5M2>",
    "sparse<[[0]], [1.0]> : tensor<2xf32>",
    "dense_resource<elided> : tensor<9xf32>",
    '"typed" : i1',
    "strided<[?, 1], offset: 2>",
    "distinct[0]<1 : i32>",
    "170141183460469231731687303715884105727 : i128",
]
RESPELLED = {
    "255 : i8": "-1 : i8",
    "0x10": "16 : i64",
    "1 : i1": "true",
    "tensor< 4 x ? x f32 >": "tensor<4x?xf32>",
    "memref<2xf32, affine_map<(i) -> (i)>, 0>": "memref<2xf32>",
    "memref<2xf32, affine_map<(i) -> (i * 1 + 0)>>": "memref<2xf32>",
    "affine_map<(i, j) -> (j + 1 - 1, i * 0, i + 1)>": "affine_map<(d0, d1) -> (d1, 0, d0 + 1)>",
    "#vector.kind< add >": "#vector.kind<add>",
    "dense<[7, // seven >\n 7]> : vector<2xi32>": "dense<7> : vector<2xi32>",
    'dense<"0x0100FEFF"> : tensor<2xi16>': "dense<[1, -2]> : tensor<2xi16>",
    'dense<"0x0000803F"> : tensor<3xf32>': "dense<1.000000e+00> : tensor<3xf32>",
    'dense<"0xFF"> : tensor<20xi1>': "dense<true> : tensor<20xi1>",
    'dense<"0x05"> : tensor<3xi1>': "dense<[true, false, true]> : tensor<3xi1>",
    'dense<"0x0107"> : tensor<2xi3>': "dense<[1, -1]> : tensor<2xi3>",
    "affine_set<(i) : (i <= 4)>": "affine_set<(d0) : (4 - d0 >= 0)>",
}
REFUSED = {
    "dense<=1> : tensor<i8>": "=1 is not a value",
    f"dense<[1]> : tensor<{'1x' * 65}i8>": "no array can have",
    f"dense<> : tensor<0x{2**62}x{2**62}xi8>": "no array can have",
    "256 : i8": "out of range for i8",
    "-1 : ui8": "out of range",
    "1 : f32": "not a value of type f32",
    "1.5 : i32": "not a value of type i32",
    "0x1FFFF : f16": "more bits than f16",
    "1 : tensor<2xi32>": "a number cannot have the type",
    "9" * 5000: "too long",
    '"\\q"': "unknown escape",
    "{a, a}": "given twice",
    "#missing": "the alias #missing is not defined",
    "tensor<2xf33>": "expected a type",
    "tensor<99999999999999999999xf32>": "expected a type",
    "vector<?xf32>": "positive constants",
    "vector<2xtensor<f32>>": "cannot have elements",
    "tensor<[2]xf32>": "only a vector",
    "memref<2xf32, strided<[1, 1]>>": "rank 2",
    "dense<[1, 2, 3]> : tensor<2xi32>": "do not have the shape",
    "dense<[[1], [2]]> : tensor<1x2xi32>": "do not have the shape",
    "dense<[1]> : tensor<999999999999x999999999xi32>": "do not have the shape",
    "dense<1> : tensor<?xi32>": "cannot have the type",
    'dense<"0x010203"> : tensor<2xi16>': "holds 3 bytes",
    'dense<"0xZZ"> : tensor<1xi8>': "hexadecimal digits",
    "affine_map<(i, j) -> (i * j)>": "not affine",
    "affine_map<(i) -> (j)>": "declared names",
    "affine_map<(i, i) -> (i)>": "the same name",
    "affine_map<(i) -> (" + "i + " * 300 + "i)>": "over 200 operators",
    "tensor<*f32>": "expected 'x'",
    "vector<2xf32, 1>": "too many attributes",
    f"tensor<{2**63}xf32>": "does not fit in 64 bits",
    "memref<2xf32, 1, strided<[1]>>": "a layout, then a memory space",
    "affine_map<(i) : (i >= 0)>": "this is not an affine_map",
    "affine_set<(i) : (i)>": "expected '>=', '<=' or '=='",
    "strided<[1.5]>": "expected an integer",
    "#a.b<(>": "closes no bracket",
    "[" * 5000: "nested too deeply",
}


def holding(text):
    return f"module attributes {{test.value = {text}}} {{}}"


def read(text):
    return parse_text(holding(text)).attributes["test.value"]


def test_spaces_stay_where_a_bracket_would_join_its_neighbour():
    assert str(read("#gpu.odd<  = x-  >")) == "#gpu.odd< = x- >"


@pytest.mark.parametrize("text", UNCHANGED)
def test_it_prints_as_it_was_written(text):
    assert attribute_text(read(text)) == text.strip()


@pytest.mark.parametrize("text", RESPELLED)
def test_other_spellings_mean_the_same(text):
    assert attribute_text(read(text)) == RESPELLED[text]


@needs_mlir_opt
def test_upstream_agrees_on_what_they_mean():
    texts = [*UNCHANGED, *RESPELLED]
    wanted = mlir_opt(map(holding, texts))
    assert all(wanted)
    assert mlir_opt(str(parse_text(holding(text))) for text in texts) == wanted


@pytest.mark.parametrize("text", REFUSED, ids=REFUSED.values())
def test_a_wrong_one_is_refused(text):
    with pytest.raises(ParseError) as caught:
        read(text)
    assert REFUSED[text] in caught.value.message


@pytest.mark.parametrize("type", [F16, BF16, F32, F64])
def test_every_float_keeps_its_bits(type):
    edges = [0, 1, 2 ** (type.width - 1), 2**type.width - 1]
    for bits in [*edges, *np.random.default_rng(0).integers(2**type.width, size=300, dtype="u8")]:
        assert read(attribute_text(number := FloatAttr(int(bits), type))) == number


@pytest.mark.parametrize("element", [F32, BF16, I32, I1, IntegerType(8, "u"), IntegerType(7)])
@pytest.mark.parametrize("rows", [3, 60])
def test_a_constant_with_any_strides_keeps_its_values(element, rows):
    values = np.random.default_rng(0).integers(0, 3, (4, rows)).astype(dtype_of(element)).T[::-1]
    text = attribute_text(DenseElements(RankedTensorType(values.shape, element), values))
    assert ('"0x' in text) == (rows > 3 and element not in (I1, IntegerType(7)))
    assert np.array_equal(read(text).array(), values)


@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [
        ("i * 8 + j + 3", (8, 1), 3),
        ("i * s + j * 2 + s", (DYNAMIC, 2), DYNAMIC),
        ("(i + 1) * s + j", (DYNAMIC, 1), DYNAMIC),
        ("(i + j) * s", (DYNAMIC, DYNAMIC), 0),
        ("i * s + i", (DYNAMIC, 0), 0),
    ],
)
def test_a_layout_map_has_strides(layout, strides, offset):
    found = read(f"memref<4x4xf32, affine_map<(i, j)[s] -> ({layout})>>").value.strided
    assert (found.strides, found.offset) == (strides, offset)


@pytest.mark.parametrize("layout", ["i mod 2", "(i floordiv 2) * s", "(i + i mod 2) * s * s"])
def test_a_layout_that_divides_a_dimension_has_none(layout):
    type = read(f"memref<4xf32, affine_map<(i)[s] -> ({layout})>>").value
    with pytest.raises(UnsupportedError, match="is not strided"):
        _ = type.strided


def test_a_string_holds_any_bytes():
    string = StringAttr(bytes(range(256)).decode(errors="surrogateescape") + 'é"\n')
    assert read(attribute_text(string)) == string
