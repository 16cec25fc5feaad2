"""`bufferization.buffer_layout` gives an argument its layout, or is refused."""

import pytest
from filechecked import transformed

import terrace
from terrace.ir.pipeline import Step
from terrace.transforms.bufferize import Options, one_shot_bufferize


def with_layout(layout):
    argument = f"%t: tensor<4xf32> {{bufferization.buffer_layout = {layout}}}"
    text = f"func.func @f({argument}) {{ return }}"
    step = Step(one_shot_bufferize, Options(bufferize_function_boundaries=True))
    return str(transformed(text, step))


@pytest.mark.parametrize("layout", ["affine_map<(i) -> (i * 2 + 3)>", "strided<[2], offset: 3>"])
def test_an_argument_has_the_layout_that_it_asks_for(layout):
    assert "memref<4xf32, strided<[2], offset: 3>>)" in with_layout(layout)


@pytest.mark.parametrize(
    "layout",
    [
        "strided<[1, 2]>",
        "affine_map<(i, j) -> (i + j)>",
        "affine_map<(i) -> ()>",
        "affine_map<(i) -> (i mod 2)>",
    ],
)
def test_a_layout_that_does_not_suit_the_argument_is_refused(layout):
    with pytest.raises(terrace.UnsupportedError, match=r"of rank 1, for which .* is not a strided"):
        with_layout(layout)
