import numpy as np
import pytest
from filechecked import transformed
from tensor_programs import MULTIPLY_ADD, SUM, Program, generics, random_arguments

import terrace

LARGEST = "%r = arith.maximumf %a, %o : f32"


def total(body, *shape, spec="n -> "):
    p = Program()
    return p.text(p.generic(spec, body, p.argument(*shape), start=1.5))


@pytest.mark.parametrize(
    ("text", "strict", "splits"),
    [
        (total(SUM, 1 << 20), False, True),
        (total(SUM, 1 << 20), True, False),
        (total(LARGEST, 1 << 20), True, True),
        (total(SUM, 1000), False, False),
        (total(SUM, 500, 4000, spec="m n -> m"), False, False),
    ],
    ids=["sum", "strict sum", "strict maximum", "short", "many rows"],
)
def test_only_long_reductions_with_few_outputs_are_split(text, strict, splits):
    before = generics(transformed(text, "simplify", "fuse"))
    after = generics(transformed(text, "simplify", "fuse", "split-reductions", strict=strict))
    assert (len(after) > len(before)) == splits


@pytest.mark.parametrize("threads", [1, 3])
def test_the_parts_the_remainder_and_the_start_each_count_once(threads):
    program = terrace.compile(terrace.parse(total(SUM, 1_000_003)), threads=threads)
    values = (np.arange(1_000_003) % 7).astype(np.float32)
    assert program(values) == values.sum(dtype=float) + 1.5


def test_a_long_vector_times_a_narrow_matrix_is_split():
    p = Program()
    text = p.text(p.generic("k, k n -> n", MULTIPLY_ADD, p.argument(9001), p.argument(9001, 37)))
    assert len(generics(transformed(text, "simplify", "fuse", "split-reductions"))) > 2
    x, y = random_arguments(text)
    got = terrace.compile(terrace.parse(text))(x, y)
    np.testing.assert_allclose(got, x.astype(float) @ y, atol=5e-3)


def test_parts_keep_the_sign_of_a_zero_sum():
    p = Program()
    text = p.text(p.generic("n -> ", SUM, p.argument(1 << 17), start=-0.0))
    assert np.signbit(terrace.compile(terrace.parse(text))(np.full(1 << 17, -0.0, np.float32)))
