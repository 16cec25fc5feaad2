"""`--pair-products`: small integers through the dot-product instructions, exactly."""

import numpy as np
import pytest
from filechecked import transformed
from tensor_programs import Program

import terrace
from terrace.cli.main import main
from terrace.target import named


def product(m, k, n, element="i8", widen="extsi", zero=0):
    p = Program()
    body = f"""%x = arith.{widen} %a : {element} to i32
        %y = arith.extsi %b : {element} to i32
        %zero = arith.constant {zero} : i32
        %z = arith.subi %x, %zero : i32
        %p = arith.muli %z, %y : i32
        %r = arith.addi %o, %p : i32"""
    inputs = p.argument(m, k, element=element), p.argument(k, n, element=element)
    return p.text(p.generic("m k, k n -> m n", body, *inputs, element="i32", start=0))


def is_paired(text):
    remarks = []
    transformed(text, "simplify", "pair-products", chosen_target=named("avx2"), remarks=remarks)
    return any("two at a time" in remark.message for remark in remarks)


@pytest.mark.parametrize(
    ("k", "element", "widen", "zero", "paired"),
    [
        (38, "i8", "extsi", 0, True),
        (2, "i8", "extsi", 0, True),
        (38, "i8", "extui", 131, True),
        (38, "i16", "extsi", 0, True),
        (37, "i8", "extsi", 0, False),
        (38, "i16", "extui", 0, False),
        (38, "i8", "extsi", 40000, False),
    ],
)
def test_sums_are_exact_at_the_ends_of_the_range(k, element, widen, zero, paired):
    text = product(19, k, 45, element, widen, zero)
    assert is_paired(text) == paired
    kind, random = np.iinfo(f"int{element[1:]}"), np.random.default_rng(0)
    x, y = (random.integers(kind.min, kind.max + 1, s, kind.dtype) for s in ((19, k), (k, 45)))
    x[0], y[:, 0] = kind.min, kind.min
    wide = x.view(f"u{x.itemsize}") if widen == "extui" else x
    wanted = (wide.astype(np.int64) - zero) @ y.astype(np.int64)
    np.testing.assert_array_equal(terrace.compile(terrace.parse(text))(x, y), wanted.astype("i4"))


@pytest.mark.parametrize("arch", ["avx2", "avx512"])
def test_the_inner_loop_multiplies_pairs(arch, tmp_path):
    (source := tmp_path / "product.mlir").write_text(product(96, 64, 192))
    assert main(["compile", str(source), "--arch", arch, "--emit", "asm", "-o", str(tmp_path)]) == 0
    assembly = "".join(path.read_text() for path in tmp_path.glob("*.s"))
    assert "vpmaddwd" in assembly and "vpmulld" not in assembly
