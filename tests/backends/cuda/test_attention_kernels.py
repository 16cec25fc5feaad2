"""Attention's kernels: ptxas spills and serializes nothing, and the simulator agrees with NumPy."""

import re
from dataclasses import replace

import numpy as np
import pytest
from attention_programs import Case, check, compiled, decision
from on_gpu import needs_ptxas, ptx_of

from terrace.backends.cuda import ptxas

pytestmark = needs_ptxas


def assembled(case, text=None):
    compilation = compiled(case, text)
    (ptx,) = (each for each in ptx_of(compilation) if "wgmma" in each)
    cubin = ptxas.assemble(ptx, "sm_90")
    assert (cubin.spill_bytes, cubin.stack_bytes, cubin.warnings) == (0, 0, ())
    assert not [each for each in compilation.context.remarks if "not specialized" in each.message]
    return compilation


@pytest.mark.parametrize(
    "case",
    [
        Case("bf16", (1, 1, 70, 280, 128, 128), mask="select", offset=210),
        Case("bf16", (1, 1, 70, 130, 256, 256), mask="add", offset=40),
        Case(sizes=(5, 1, 70, 600, 64, 64)),
        Case(sizes=(5, 1, 9, 40, 24, 72)),
        Case(sizes=(2, 2, 20, 30, 16, 8), layouts=("bigd", "bdj", "bje", "bige"), mask="bj"),
    ],
)
def test_results_are_right(case):
    check(case, assembled(case).link(), case.arguments())


def test_one_kernel_serves_all_lengths_and_no_score_is_stored():
    case = Case(dynamic="bij", mask="select", offset=3)
    compilation = assembled(case)
    assert "?x?x?xf32" not in str(compilation.module)
    assert not [remark for remark in compilation.context.remarks if remark.kind == "copy"]
    program = compilation.link()
    for sizes in (1, 1, 129, 131), (2, 1, 1, 1), (1, 1, 3, 0), (1, 1, 0, 3):
        each = replace(case, sizes=(*sizes, 64, 64))
        check(each, program, each.arguments())


def constant_mask(case, visible):
    """The same program, with its mask as a constant of 0 and minus infinity."""
    bits = np.where(visible, 0, -np.inf).astype("<f4").tobytes().hex()
    type = "tensor<{}x{}xf32>".format(*visible.shape)
    text = replace(case, mask="ij").text().replace(f", %m: {type}", "")
    return text.replace("%zero =", f'%m = arith.constant dense<"0x{bits}"> : {type}\n%zero =')


@pytest.mark.parametrize("offset", [-3, 2])
def test_a_constant_triangle_is_causal(offset):
    case = Case(sizes=(1, 1, 9, 14, 8, 8), mask="add", offset=offset, is_safe=True)
    visible = np.tri(9, 14, offset, bool)
    check(case, assembled(case, constant_mask(case, visible)).link(), case.arguments())
    visible[4, 12] = True
    assert decision(constant_mask(case, visible)).startswith("attention is one kernel")


def sliced(case, sizes):
    """The second contraction takes only a corner of the weights."""
    whole, part = (f"tensor<{'x'.join(map(str, s))}xf16>" for s in (case.shape("bij"), sizes))
    small = replace(case, sizes=(sizes[0], 1, *sizes[1:], *case.sizes[4:]))
    head, tail = case.text().partition("%o_0 =")[0], small.text().partition("%o_0 =")[2]
    head = head.replace(f"-> tensor<{'x'.join(map(str, case.shape('bie')))}xf16> {{", "-> !y {")
    head = re.sub(
        "%v: [^)]*", "%v: tensor<{}x{}x{}xf16>".format(*small.shape("bje")), head, count=1
    )
    cut = f"%part = tensor.extract_slice %p[0, 0, 0] {list(sizes)} [1, 1, 1] : {whole} to {part}"
    result = "!y = tensor<{}x{}x{}xf16>".format(*small.shape("bie"))
    return f"{result}\n{head}{cut}\n%o_0 ={tail.replace('ins(%p,', 'ins(%part,')}"


def test_some_of_the_queries_may_be_left_out_but_none_of_the_keys():
    case = Case(sizes=(2, 1, 12, 20, 8, 8))
    got = assembled(case, sliced(case, (2, 5, 20))).link()(*case.arguments())
    np.testing.assert_allclose(got, case.wanted(*case.arguments())[:, :5], atol=2**-9)
    assert decision(sliced(case, (2, 12, 16))) == ""


def test_a_loop_may_feed_the_result_back_and_the_keys_may_be_overwritten_afterwards():
    case, type = Case(sizes=(1, 1, 9, 9, 16, 16)), "tensor<1x9x16xf16>"
    head, _, body = case.text().partition("{\n")
    body, returns = body.rpartition("return")[0], f"-> ({type}, {type})"
    text = f"""{head.replace("%q", "%first").replace(f"-> {type}", returns)} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %last = scf.for %trip = %c0 to %c2 step %c1 iter_args(%q = %first) -> {type} {{
        {body}
        scf.yield %y_ : {type}
      }}
      %sum = linalg.add ins(%k, %last : {type}, {type}) outs(%k : {type}) -> {type}
      return %last, %sum : {type}, {type}
    }}"""
    q, k, v = case.arguments()
    last, total = compiled(case, text, donate=(0, 1)).link()(q.copy(), k.copy(), v)
    want = case.wanted(case.wanted(q, k, v), k, v)
    np.testing.assert_allclose([last, total], [want, k + want], atol=2**-8)
