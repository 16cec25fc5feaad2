"""Vectors, masks and transfers."""

import numpy as np
import pytest
from interpreted import lists, program, results, trap

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def read(kind, shape, options, mask=""):
    type, vector = f"{kind}<?x?xf32>", f"vector<{shape}xf32>"
    return program(
        f"(%t: {type}, %i: index, %j: index) -> {vector}",
        f"""%pad = arith.constant -1.0 : f32
        {mask and f"%mask = vector.create_mask {mask}"}
        %v = vector.transfer_read %t[%i, %j], %pad {mask and ", %mask"} // here
          {{{options}}} : {type}, {vector}
        return %v : {vector}""",
    )


def mapped(results):
    return f"permutation_map = affine_map<(i, j) -> ({results})>"


@pytest.mark.parametrize("kind", ["tensor", "memref"])
@pytest.mark.parametrize(
    ("shape", "options", "mask", "at", "want"),
    [
        ("3", "in_bounds = [true]", "", (1, 1), [5, 6, 7]),
        ("3", "", "", (1, 2), [6, 7, -1]),
        ("2", "", "", (1, 9), [-1, -1]),
        ("3", mapped("i"), "", (1, 2), [6, 10, -1]),
        ("3x2", mapped("j, i"), "", (1, 2), [[6, 10], [7, 11], [-1, -1]]),
        ("2x2", mapped("i, 0") + ", in_bounds = [true, true]", "", (0, 1), [[1, 1], [5, 5]]),
        ("3", "in_bounds = [true]", "%c1 : vector<3xi1>", (2, 3), [11, -1, -1]),
        ("3", "in_bounds = [true]", "%c0 : vector<3xi1>", (3, 4), [-1, -1, -1]),
        # The mask's dimensions are in the order of the tensor's.
        ("3x2", mapped("j, i"), "%c1, %c2 : vector<2x3xi1>", (0, 0), [[0, -1], [1, -1], [-1, -1]]),
    ],
)
def test_reads(kind, shape, options, mask, at, want):
    assert lists(read(kind, shape, options, mask), GRID, *at) == [want]


@pytest.mark.parametrize(
    ("options", "mask", "at"),
    [
        ("in_bounds = [true]", "", (0, 2)),
        ("in_bounds = [true]", "%c2 : vector<3xi1>", (0, 3)),
        ("", "", (3, 0)),
        ("", "", (0, -1)),
    ],
)
def test_a_read_past_what_it_promised_traps(options, mask, at):
    assert "out of bounds" in trap(read("tensor", "3", options, mask), GRID, *at)


def test_a_write_to_a_tensor_leaves_the_old_one():
    type = "tensor<3x4xf32>"
    text = program(
        f"(%t: {type}) -> ({type}, {type})",
        f"""%v = arith.constant dense<[[20.0, 21.0], [22.0, 23.0], [24.0, 25.0]]> : vector<3x2xf32>
        %mask = vector.create_mask %c1, %c3 : vector<2x3xi1>
        %w = vector.transfer_write %v, %t[%c1, %c2], %mask {{{mapped("j, i")}}}
          : vector<3x2xf32>, {type}
        return %t, %w : {type}, {type}""",
    )
    want = GRID.copy()
    want[1, 2:] = 20, 22
    assert lists(text, GRID) == [GRID.tolist(), want.tolist()]


def test_undefined_lanes_may_be_computed_with_and_dropped():
    text = program(
        "(%i: index) -> f32",
        """%e = tensor.empty() : tensor<4xf32>
        %t = tensor.insert %one into %e[%c0] : tensor<4xf32>
        %v = vector.transfer_read %t[%c0], %zero : tensor<4xf32>, vector<4xf32>
        %s = arith.addf %v, %v : vector<4xf32>
        %r = vector.shuffle %s, %v [4, 1, 0] : vector<4xf32>, vector<4xf32>
        %x = vector.extract %r[%i] : f32 from vector<3xf32>
        return %x : f32 // here""",
    )
    assert lists(text, 0) + lists(text, 2) == [1, 2]
    assert "undefined" in trap(text, 1)


def test_a_contraction_has_the_bits_of_a_matmul():
    text = program(
        "(%a: tensor<3x9xf16>, %b: tensor<9x5xf16>, %c: tensor<3x5xf32>)"
        " -> (tensor<3x5xf32>, vector<3x5xf32>)",
        """%m = linalg.matmul ins(%a, %b : tensor<3x9xf16>, tensor<9x5xf16>)
          outs(%c : tensor<3x5xf32>) -> tensor<3x5xf32>
        %pad = arith.constant 0.0 : f16
        %x = vector.transfer_read %a[%c0, %c0], %pad : tensor<3x9xf16>, vector<3x9xf16>
        %y = vector.transfer_read %b[%c0, %c0], %pad : tensor<9x5xf16>, vector<9x5xf16>
        %z = vector.transfer_read %c[%c0, %c0], %zero : tensor<3x5xf32>, vector<3x5xf32>
        %t = vector.transpose %y, [1, 0] : vector<9x5xf16> to vector<5x9xf16>
        %v = vector.contract {
          indexing_maps = [affine_map<(k, i, j) -> (i, k)>, affine_map<(k, i, j) -> (j, k)>,
                           affine_map<(k, i, j) -> (i, j)>],
          iterator_types = ["reduction", "parallel", "parallel"]
        } %x, %t, %z : vector<3x9xf16>, vector<5x9xf16> into vector<3x5xf32>
        return %m, %v : tensor<3x5xf32>, vector<3x5xf32>""",
    )
    normal = np.random.default_rng(0).standard_normal
    a, b = normal((3, 9)).astype(np.float16), normal((9, 5)).astype(np.float16)
    whole, contracted = results(text, a, b, c := normal((3, 5), np.float32))
    assert whole.tobytes() == contracted.tobytes()
    np.testing.assert_allclose(whole, a.astype(float) @ b + c, atol=1e-5)


def test_a_reduction_starts_from_its_accumulator_and_keeps_order():
    text = program(
        "(%v: vector<3xf32>) -> f32",
        "%s = vector.reduction <add>, %v, %one : vector<3xf32> into f32\nreturn %s : f32",
    )
    assert lists(text, [1e8, -1e8, 2]) == [2]


def test_one_element_may_be_extracted_as_a_vector():
    body = "%r = vector.extract %v[2] : vector<1xi32> from vector<3xi32>\nreturn %r : vector<1xi32>"
    assert lists(program("(%v: vector<3xi32>) -> vector<1xi32>", body), [5, 6, 7]) == [[7]]


def test_the_offsets_of_a_gather_are_signed_even_in_one_bit():
    text = program(
        "(%t: tensor<3xi32>, %at: vector<2xi1>, %v: vector<2xi32>) -> vector<2xi32>",
        """%all = vector.constant_mask [2] : vector<2xi1>
        %r = vector.gather %t[%c1][%at], %all, %v
          : tensor<3xi32>, vector<2xi1>, vector<2xi1>, vector<2xi32> into vector<2xi32>
        return %r : vector<2xi32>""",
    )
    assert lists(text, [5, 6, 7], [True, False], [0, 0]) == [[5, 6]]


def test_the_rank_of_a_tensor_of_vectors_leaves_out_theirs():
    text = program(
        "(%v: vector<2xi32>) -> index",
        """%t = tensor.from_elements %v : tensor<1xvector<2xi32>>
        %r = tensor.rank %t : tensor<1xvector<2xi32>>
        return %r : index""",
    )
    assert lists(text, [1, 2]) == [1]


@pytest.mark.parametrize(
    ("axes", "mask", "want"),
    [
        ("j, i", "[1, 2] : vector<2x2xi1>", [[0, -1], [1, -1]]),
        ("i, 0", "[1] : vector<2xi1>", [[0, 0], [-1, -1]]),
    ],
)
def test_a_passthru_fills_the_lanes_that_the_mask_of_a_read_leaves_out(axes, mask, want):
    type = "vector<2x2xf32>"
    text = program(
        f"(%t: tensor<3x4xf32>) -> {type}",
        f"""%mask = vector.constant_mask {mask}
        %other = arith.constant dense<-1.0> : {type}
        %v = vector.mask %mask, %other {{
          vector.transfer_read %t[%c0, %c0], %one {{{mapped(axes)}, in_bounds = [true, true]}}
            : tensor<3x4xf32>, {type}
        }} : {mask.partition(":")[2]} -> {type}
        return %v : {type}""",
    )
    assert lists(text, GRID) == [want]
