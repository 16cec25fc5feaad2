"""Attention whose operands are slices, reshapes and gathers of other tensors."""

import re
from dataclasses import replace

import numpy as np
import pytest
from attention_programs import Case, said
from on_gpu import lowered

import terrace

CASE = Case(sizes=(4, 1, 24, 24, 64, 64), mask="select")
WHOLE = "tensor<4x24x64xf16>"


def generic(inputs, maps, body, type=WHOLE, loops="b, s, d"):
    maps = ", ".join(f"affine_map<({loops}) -> ({each})>" for each in (*maps, loops))
    kinds = ", ".join(['"parallel"'] * len(loops.split()))
    return f"""linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
        {inputs} outs(%empty : {type}) {{ {body} }} -> {type}"""


def sliced(shape, offsets, strides="1, 1, 1"):
    part = f"[{offsets}] [4, 24, 64] [{strides}] : tensor<{shape}xf16> to {WHOLE}"
    return shape, f"%view = tensor.extract_slice %source{part}"


def moved(shape, subscripts):
    body = "^bb0(%x: f16, %out: f16): linalg.yield %x : f16"
    return shape, "%view = " + generic(f"ins(%source : tensor<{shape}xf16>)", [subscripts], body)


def gathered(shape, subscripts, computed=""):
    indices = "".join(f"%{name} = linalg.index {n} : index\n" for n, name in enumerate("BSD"))
    body = f"""^bb0(%out: f16): {indices} {computed}
        %x = tensor.extract %source[{subscripts}] : tensor<{shape}xf16>
        linalg.yield %x : f16"""
    return shape, "%view = " + generic("", [], body)


def repeated(subscripts):
    """As a key's head serves several heads of queries."""
    type, body = "tensor<2x2x24x64xf16>", "^bb0(%x: f16, %out: f16): linalg.yield %x : f16"
    made = generic("ins(%source : tensor<2x24x64xf16>)", [subscripts], body, type, "b, g, s, d")
    return (
        "2x24x64",
        f"""%wide = tensor.empty() : {type}
        %all = {made.replace("%empty", "%wide")}
        %view = tensor.collapse_shape %all [[0, 1], [2], [3]] : {type} into {WHOLE}""",
    )


def reshaped(shape, kind, groups):
    sizes = "output_shape [4, 24, 64]" * (kind == "expand")
    types = f"tensor<{shape}xf16> into {WHOLE}"
    return shape, f"%view = tensor.{kind}_shape %source {groups} {sizes} : {types}"


def applied(expression):
    return f"%at = affine.apply affine_map<(b, s) -> ({expression})>(%B, %S)"


VIEWS = {
    "a third of each row": sliced("4x24x192", "0, 0, 64"),
    "columns that are not aligned": sliced("4x24x72", "0, 0, 3"),
    "the first rows of a cache": sliced("4x40x64", "0, 0, 0"),
    "rows from a given one on": sliced("4x40x64", "0, %n, 0"),
    "columns from a given one on": sliced("4x24x128", "0, 0, %n"),
    "heads from a given one on": sliced("9x24x64", "%n, 0, 0"),
    "every other row and head": sliced("8x48x64", "1, 1, 0", "2, 2, 1"),
    "rows of all heads in one": reshaped("96x64", "expand", "[[0, 1], [2]]"),
    "one row a head": reshaped("4x1536", "expand", "[[0], [1, 2]]"),
    "heads in two dimensions": reshaped("2x2x24x64", "collapse", "[[0, 1], [2], [3]]"),
    "rows in two dimensions": reshaped("4x4x6x64", "collapse", "[[0], [1, 2], [3]]"),
    "columns in two dimensions": reshaped("4x24x8x8", "collapse", "[[0], [1], [2, 3]]"),
    "each head twice": repeated("b, s, d"),
    "all heads twice": repeated("g, s, d"),
    "transposed": moved("4x64x24", "b, d, s"),
    "heads side by side": moved("24x256", "s, b * 64 + d"),
    "reversed heads": moved("4x24x64", "3 - b, s, d"),
    "gathered in order": gathered("24x4x64", "%S, %B, %D"),
    "gathered from more rows": gathered("4x30x64", "%B, %S, %D"),
    "gathered with a shift": gathered("4x30x64", "%B, %at, %D", applied("s + b")),
    "gathered in reverse": gathered("4x24x64", "%B, %at, %D", applied("23 - s")),
    "gathered from a ring": gathered("4x24x64", "%B, %at, %D", applied("(s + 5) mod 24")),
}


def program(name, case):
    """Queries, keys and values are each such a view, of an argument of their own."""
    shape, view = VIEWS[name]
    given = ", ".join(f"%source_{x}: tensor<{shape}xf16>" for x in "qkv")
    views = [
        re.sub(r"%(source|wide|all)\b", rf"%\1_{x}", view).replace("%view", f"%{x}") for x in "qkv"
    ]
    rest = case.text().partition("\n")[2]
    text = f"""func.func @main({given}, %given: index) -> {WHOLE} {{
        %empty = tensor.empty() : {WHOLE}
        {chr(10).join(views).replace("%n", "%given")}
        {rest}"""
    sizes, random = [int(size) for size in shape.split("x")], np.random.default_rng(0)
    return text, [*(random.standard_normal(sizes).astype(np.float16) for _ in "qkv"), 5]


@pytest.mark.slow
@pytest.mark.parametrize("name", VIEWS)
def test_one_kernel_reads_through_the_view(name):
    text, arguments = program(name, CASE if len(name) % 2 else replace(CASE, mask=None))
    compilation = lowered(text, arch="sm_90")
    assert "is one kernel" in said(compilation.context)
    wanted = terrace.compile(terrace.parse(text), target="reference")(*arguments)
    np.testing.assert_allclose(compilation.link()(*arguments), wanted, 2**-8, 2**-8)
