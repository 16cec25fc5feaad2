"""`--shorten-softmax`: fewer passes, and the source's result for every special value."""

import numpy as np
import pytest
from filechecked import transformed
from tensor_programs import ADD, MULTIPLY_ADD, SUM, Program, assert_same, count, random_arguments

import terrace
from terrace.dialects import linalg
from terrace.ir.attributes import IntegerAttr
from terrace.transforms.schedule.groups import LIVE

PASSES = "simplify", "fuse", "shorten-softmax"
HEADS, ROWS, COLUMNS, DEPTH = 2, 70, 275, 16
LOWEST = "%low = arith.constant 0xFF800000 : f32\n"


def attention(columns=COLUMNS, zero_empty_rows=True, mask=("m", "n"), scale="0.5", start=0.0):
    p = Program()
    q, k, v = (p.argument(HEADS, n, DEPTH) for n in (ROWS, columns, columns))
    added = p.argument(*({"m": ROWS, "n": columns}[index] for index in mask))
    scores = p.generic("h m d, h n d -> h m n", MULTIPLY_ADD, q, k)
    scaling = f"%s = arith.constant {scale} : f32\n%r = arith.mulf %a, %s : f32"
    scores = p.generic("h m n -> h m n", scaling, scores)
    scores = p.generic(f"h m n, {' '.join(mask)} -> h m n", ADD, scores, added)
    shares = p.softmax(scores, "h m")
    if zero_empty_rows:
        test = LOWEST + "%e = arith.cmpf oeq, %a, %low : f32\n%r = arith.andi %e, %o : i1"
        empty = p.generic("h m n -> h m", test, scores, element="i1", start=1)
        choice = "%z = arith.constant 0.0 : f32\n%r = arith.select %b, %z, %a : f32"
        shares = p.generic("h m n, h m -> h m n", choice, shares, empty)
    return p.text(p.generic("h m n, h n d -> h m d", MULTIPLY_ADD, shares, v, start=start))


def causal_arguments(text):
    q, k, v, _ = random_arguments(text, COLUMNS)
    hidden = np.arange(COLUMNS) > 3 * np.arange(ROWS)[:, None]
    return [q, k, v, np.where(hidden, -np.inf, 0).astype(np.float32)]


def agree(programs, arguments):
    got, wanted = (program(*arguments) for program in programs)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
    return got


def on_both(text, **options):
    module = terrace.parse(text)
    return terrace.compile(module, **options), terrace.compile(module, target="reference")


def test_an_attention_keeps_two_reductions_between_its_contractions():
    module = transformed(attention(columns=40), *PASSES)
    reductions = [op for op in module.find(linalg.Generic) if "reduction" in op.iterators]
    assert len(reductions) == 4
    (dividing,) = (op for op in module.find(linalg.Generic) if count(op, "arith.divf"))
    assert dividing.results[0].type.shape == (HEADS, ROWS, DEPTH)
    assert "terrace.live" not in str(module)


def test_strict_divides_where_the_source_does():
    module = transformed(attention(), *PASSES, strict=True)
    (dividing,) = (op for op in module.find(linalg.Generic) if count(op, "arith.divf"))
    assert dividing.results[0].type.shape == (HEADS, ROWS, COLUMNS)


@pytest.mark.parametrize(
    ("columns", "zero_empty_rows"), [(COLUMNS, True), (COLUMNS, False), ("?", True)]
)
def test_hidden_columns_are_skipped_unless_they_would_show(columns, zero_empty_rows):
    text = attention(columns, zero_empty_rows)
    assert "terrace.live" in str(transformed(text, *PASSES))
    assert "arith.maxsi" in str(transformed(text, *PASSES, "lay-out", "tile")).split("forall")[1]
    programs = on_both(text)
    assert np.isfinite(agree(programs, causal_arguments(text))).all()
    changes = [
        (1, (1, -1, 2), np.nan),  # A key that every row hides.
        (1, (0, -1, 0), 3e38),
        (2, (1, -1, 1), np.inf),
        (0, (0, 5, 0), -np.inf),
        (3, 7, -np.inf),  # A row with nothing to attend to.
        (3, (9, -1), np.nan),
        (3, (11, -1), 20),
        (3, (13, 0), np.inf),
    ]
    for position, where, value in changes:
        arguments = causal_arguments(text)
        arguments[position][where] = value
        agree(programs, arguments)


def test_a_mask_of_columns_alone_serves_every_row():
    text = attention(mask=("n",))
    assert "terrace.live" in str(transformed(text, *PASSES))
    arguments = random_arguments(text)
    arguments[3][41:] = -np.inf
    agree(on_both(text), arguments)


def test_a_scaled_operand_is_measured_before_its_scale():
    p = Program()
    q, k, v = (p.argument(HEADS, n, DEPTH) for n in (ROWS, COLUMNS, COLUMNS))
    doubling = "%s = arith.constant -2.0 : f32\n%r = arith.mulf %a, %s : f32"
    k = p.generic("h n d -> h d n", doubling, k)
    scores = p.generic("h m d, h d n -> h m n", MULTIPLY_ADD, q, k)
    masked = p.generic("h m n, m n -> h m n", ADD, scores, p.argument(ROWS, COLUMNS))
    text = p.text(p.generic("h m n, h n d -> h m d", MULTIPLY_ADD, p.softmax(masked, "h m"), v))
    assert "terrace.live" in str(transformed(text, *PASSES))
    programs, arguments = on_both(text), causal_arguments(text)
    assert np.isfinite(agree(programs, arguments)).all()
    arguments[1][0, -1, 0] = 2e38  # Every row hides this key, which overflows once it is doubled.
    assert np.isnan(agree(programs, arguments)).any()


def test_a_scale_that_could_overflow_skips_nothing():
    assert "terrace.live" not in str(transformed(attention(scale="1.0e30"), *PASSES))


@pytest.mark.parametrize("strict", [False, True])
def test_special_rows_give_what_the_source_gives(strict):
    p = Program()
    text = p.text(p.softmax(p.argument(6, 301)))
    assert count(transformed(text, *PASSES), "arith.maxnumf") == 1
    (x,) = random_arguments(text)
    x[0, 300], x[1, 17], x[2], x[3], x[4, 1:] = np.nan, np.inf, -np.inf, np.nan, -np.inf
    got = agree(on_both(text, strict=strict), [x])
    assert np.isnan(got[:4]).all() and got[4, 0] == 1


def test_what_the_last_contraction_starts_from_is_not_divided():
    text = attention(columns=40, start=1.5)
    assert_same(text, transformed(text, *PASSES), tolerance=1e-5)


def test_rows_that_turn_out_to_have_no_columns_give_zeros():
    p = Program()
    text = p.text(p.matmul(p.softmax(p.argument(64, "?")), p.argument("?", 16)))
    module = transformed(text, *PASSES)
    (dividing,) = (op for op in module.find(linalg.Generic) if count(op, "arith.divf"))
    assert dividing.results[0].type.shape == (64, 16)
    assert_same(text, module, dynamic=0)


def test_another_sum_of_the_scores_takes_the_hidden_columns_too():
    p = Program()
    q, k, v = (p.argument(HEADS, n, DEPTH) for n in (ROWS, COLUMNS, COLUMNS))
    scores = p.generic("h m d, h n d -> h m n", MULTIPLY_ADD, q, k)
    masked = p.generic("h m n, m n -> h m n", ADD, scores, p.argument(ROWS, COLUMNS))
    total = p.generic("h m n -> h m", SUM, scores)
    mixed = p.generic("h m n, h n d -> h m d", MULTIPLY_ADD, p.softmax(masked, "h m"), v)
    text = p.text(p.generic("h m d, h m -> h m d", ADD, mixed, total))
    assert "terrace.live" not in str(transformed(text, *PASSES))


def test_an_assertion_about_the_shares_is_not_made_of_the_product():
    p = Program()
    check = """%one = arith.constant 1.0 : f32
        %ok = arith.cmpf ole, %a, %one : f32
        cf.assert %ok, "a share is above 1"
        %r = arith.mulf %a, %one : f32"""
    shares = p.generic("m n -> m n", check, p.softmax(p.argument(64, 8)))
    text = p.text(p.matmul(shares, p.argument(8, 16)))
    assert_same(text, transformed(text, *PASSES), tolerance=1e-5)


def test_a_mask_of_integers_is_not_taken_for_counts_that_were_dropped():
    p = Program()
    body = "%f = arith.sitofp %b : i32 to f32\n%r = arith.addf %a, %f : f32"
    masked = p.generic("m n, m -> m n", body, p.argument(8, 300), p.argument(8, element="i32"))
    total = p.generic("m n -> m", SUM, masked)
    text = p.text(p.generic("m n, m -> m", "%r = arith.addf %a, %o : f32", masked, total))
    module = transformed(text, "simplify", "fuse")
    (marked,) = (op for op in module.find(linalg.Generic) if count(op, "arith.sitofp"))
    marked.attributes[LIVE] = IntegerAttr(1)
    assert_same(text, transformed(str(module), "tile"), tolerance=1e-5)
