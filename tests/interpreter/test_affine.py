"""Affine arithmetic at its edges, and which values may be symbols."""

import pytest
from interpreted import lists, program, trap

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def applying(expr):
    body = f"%r = affine.apply affine_map<(d)[s] -> ({expr})>(%d)[%s] // here\nreturn %r : index"
    return program("(%d: index, %s: index) -> index", body)


@pytest.mark.parametrize("d", [LOWEST, -7, -6, 0, 6, 7, HIGHEST])
def test_divisions_are_exact(d):
    got = [lists(applying(f"d {name} s"), d, 3)[0] for name in ("floordiv", "ceildiv", "mod")]
    assert got == [d // 3, -(-d // 3), d % 3]


@pytest.mark.parametrize(("divisor", "s"), [("s", 0), ("s", -3), ("-3", 1)])
@pytest.mark.parametrize("name", ["floordiv", "ceildiv", "mod"])
def test_a_divisor_must_be_positive(name, divisor, s):
    assert "not positive" in trap(applying(f"d {name} {divisor}"), 7, s)


def test_factors_and_constants_wrap_round():
    assert lists(applying(f"d * {2**62} * 4 + d"), 7, 0) == [7]
    assert lists(applying(f"(d + {2**62}) * 6"), 7, 0) == [LOWEST + 42]


def test_the_place_of_no_indices_is_0():
    body = "%r = affine.linearize_index [] by () : index\nreturn %r : index"
    assert lists(program("() -> index", body)) == [0]


@pytest.mark.parametrize(
    ("symbol", "want"),
    [
        ("arith.divsi %n, %c2 : index", 4),
        ("arith.remui %n, %c7 : index", 2),
    ],
)
def test_a_quotient_of_symbols_is_a_symbol(symbol, want):
    body = f"""%r = affine.for %i = 0 to 1 iter_args(%unused = %c0) -> index {{
      %count = {symbol}
      %total = affine.for %j = 0 to %count iter_args(%sum = %c0) -> index {{
        %next = affine.apply affine_map<()[s] -> (s + 1)>()[%sum]
        affine.yield %next : index
      }}
      affine.yield %total : index
    }}
    return %r : index"""
    assert lists(program("(%n: index) -> index", body), 9) == [want]


def test_what_is_defined_outside_a_launch_is_a_symbol_in_it():
    body = """%m = memref.alloca() : memref<index>
    scf.for %i = %c0 to %c4 step %c1 {
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
        threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
        affine.for %j = 0 to %i { affine.store %j, %m[] : memref<index> }
        gpu.terminator
      }
    }
    %r = affine.load %m[] : memref<index>
    return %r : index"""
    assert lists(program("() -> index", body)) == [2]


def test_one_empty_loop_ends_a_nest_at_once():
    body = f"affine.parallel (%i, %j) = (0, 0) to ({2**60}, 0) {{}}\nreturn %c1 : index"
    assert lists(program("() -> index", body)) == [1]
