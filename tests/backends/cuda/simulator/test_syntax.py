"""Malformed PTX is refused at its place, however large the numbers in it."""

import pytest

import terrace
from terrace.backends.cuda.simulator import Function, Memory


def load(body):
    return Function(f".entry k() {{\n.reg .b32 %r<2>; .reg .f32 f;\n{body}\n}}", "k", Memory())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (".reg .b32 %x<1y>;", "expected a register's name"),
        (".reg .b24 x;", "kind of declaration"),
        ("mov.b32 %r2, 0;", "no register %r2"),
        ("mov.b32 %r01, 0;", "no register %r01"),
        (".global .align 0 .b8 x[4];", "not a power of 2"),
        (".global .b8 x[1] = {1, 2};", "2 values are given for 1"),
        (".global .b8 x[99999999999999];", "variables of at most"),
        (".param .b8 x[3]; mov.b32 %r0, x;", "does not have a register's size"),
        ("mov.f32 f, 0f3F8000000;", "8 hexadecimal digits"),
        ("mul.wide.u64 %r0, %r1, 4;", "does not know this form"),
        ("/* " * 10**5, r"this /\* does not end"),
        ("{" * 10**5, "nested more than"),
    ],
    ids=lambda text: text[:30],
)
def test_refusals(body, message):
    with pytest.raises(terrace.Error, match=f"^k.ptx:3:.*{message}"):
        load(body)


def test_a_billion_registers_take_no_room():
    function = load(".reg .b32 %x1<999999999>; mov.b32 %x1999999998, %x10;")
    assert len(function.entry.instructions) == 1
