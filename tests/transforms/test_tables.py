"""`--fuse` computes and checks a gather's coordinates once, where it can."""

import numpy as np
import pytest
from filechecked import transformed
from tensor_programs import Program, count, random_arguments

import terrace

ROAD = "insert-runtime-checks", "simplify", "fuse"


def gather(coordinate, columns=21):
    """y[m, n] = x[m, %j] + bias[m], where `coordinate` computes %j from %n."""
    p = Program()
    x, bias = p.argument(9, 21), p.argument(9)
    body = f"""%m = linalg.index 0 : index
        %n = linalg.index 1 : index
        {coordinate}
        %e = tensor.extract {x}[%m, %j] : {p.type(x)}
        %r = arith.addf %e, %a : f32"""
    return p.text(p.generic("m -> m n", body, bias, sizes={"n": columns}))


SCALED = """%i = arith.index_cast %n : index to i32
    %f = arith.sitofp %i : i32 to f32
    %s = arith.constant {} : f32
    %g = arith.mulf %f, %s : f32
    %h = arith.fptosi %g : f32 to i32
    %j = arith.index_cast %h : i32 to index"""
FLIPPED = "%last = arith.constant 20 : index\n%j = arith.subi %last, %n : index"


@pytest.mark.parametrize(
    ("coordinate", "columns"),
    [
        (SCALED.format(0.4), (np.arange(50, dtype=np.float32) * np.float32(0.4)).astype(int)),
        (SCALED.format(2.0), 2 * np.arange(11)),
        (FLIPPED, 20 - np.arange(21)),
    ],
)
def test_coordinates_and_their_checks_leave_the_body(coordinate, columns):
    text = gather(coordinate, len(columns))
    module = transformed(text, *ROAD)
    assert count(module, "cf.assert") == count(module, "arith.sitofp") == 0
    x, bias = random_arguments(text)
    got = terrace.compile(terrace.parse(text))(x, bias)
    np.testing.assert_array_equal(got, x[:, columns] + bias[:, None])


def test_a_flipped_row_is_read_as_a_vector():
    module = transformed(gather(FLIPPED), *ROAD, "vectorize")
    assert count(module, "vector.from_elements") == 0


def test_a_coordinate_out_of_range_is_still_a_fault():
    text = gather(SCALED.format(0.5), 43)
    with pytest.raises(terrace.ExecutionError, match="out of bounds"):
        terrace.compile(terrace.parse(text))(*random_arguments(text))


def test_a_coordinate_out_of_range_in_the_middle_is_a_fault_too():
    peak = """%last = arith.constant 44 : index
        %back = arith.subi %last, %n : index
        %j = arith.minsi %n, %back : index"""
    text = gather(peak, 45)
    with pytest.raises(terrace.ExecutionError, match="out of bounds"):
        terrace.compile(terrace.parse(text))(*random_arguments(text))
