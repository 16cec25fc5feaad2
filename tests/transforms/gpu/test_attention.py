"""What is taken for attention, and what its kernel makes of numbers that are not finite."""

from dataclasses import replace

import numpy as np
import pytest
from attention_programs import MINUS_INFINITY, Case, check, compiled, decision, said
from on_gpu import lowered

from terrace.target import Tuning

CAUSAL = Case(sizes=(1, 1, 200, 300, 64, 64), mask="add")
WRAPPING = Case(sizes=(1, 1, 8, 300, 16, 16), mask="add", offset=252)


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_row_of_minus_infinity_gives_what_the_source_gives(is_safe):
    case = Case(sizes=(1, 1, 8, 100, 16, 16), mask="ij", is_safe=is_safe)
    *_, mask = arguments = case.arguments()
    mask[0] = mask[1, :64] = mask[2, 64:] = -np.inf
    mask[3], mask[4, 70], mask[5, 3] = np.finfo(np.float32).min, np.inf, np.nan
    got = check(case, compiled(case).link(), arguments)[0]
    assert (got[0] == 0).all() if is_safe else np.isnan(got[0]).all()
    assert np.isfinite(got[1:4]).all() and np.isnan(got[4:6]).all()


def test_a_hidden_key_or_value_is_skipped_only_if_it_is_finite():
    case = replace(CAUSAL, sizes=(1, 1, 8, 300, 16, 16))
    program = compiled(case).link()
    for operand, number in (1, np.nan), (2, np.inf):
        arguments = case.arguments()
        arguments[operand][0, 290, 5] = number
        assert np.isnan(check(case, program, arguments)[0, :, 5]).all()


def changed(right, wrong, case=CAUSAL):
    assert right in case.text()
    return case.text().replace(right, wrong)


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (CAUSAL.text(), {"strict": True}, "strict"),
        (CAUSAL.text(), {"tuning": Tuning(kernel="cp-async")}, "set to cp-async"),
        (Case(sizes=(2, 1, 9, 9, 12, 16)).text(), {}, "multiples of 8"),
        (changed("%o_s = arith.constant 0.0", "%o_s = arith.constant 1.0"), {}, "start at zero"),
        (
            changed("return %y_ :", "return %p, %y_ : tensor<1x200x300xf16>,").replace(
                "-> tensor<1x200x64xf16> {", "-> (tensor<1x200x300xf16>, tensor<1x200x64xf16>) {"
            ),
            {},
            "something else uses",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_a_remark_says_why_it_declines(text, options, reason):
    assert reason in decision(text, **options)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("math.exp ", "math.exp2 "),
        ("arith.subf %a, %b", "arith.addf %a, %b"),
        ("arith.maximumf", "arith.minimumf"),
        (f"%top_s = arith.constant {MINUS_INFINITY}", "%top_s = arith.constant 0.0"),
        ("%total_s = arith.constant 0.0", "%total_s = arith.constant 1.0"),
        ("ins(%ex : ", "ins(%s : "),
        ("ins(%s, %top", "ins(%qk, %top"),
        ("arith.divf %a, %b", "arith.divf %b, %a"),
        ("cmpf oeq", "cmpf ogt"),
        ("arith.andi", "arith.ori"),
        ("%c, %zero, %x", "%c, %x, %zero"),
    ],
)
def test_what_is_no_softmax_is_left_alone(right, wrong):
    assert decision(changed(right, wrong, replace(CAUSAL, is_safe=True))) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("sle, %j, %l", "sge, %j, %l"),
        ("%seen, %zero, %lowest", "%seen, %zero, %f"),
        ("arith.addf %x, %h", "arith.subf %x, %h"),
        ("arith.addi %i, %n", "arith.addi %i, %i"),
    ],
)
def test_keys_are_skipped_only_behind_a_diagonal_of_minus_infinity(right, wrong):
    assert decision(changed(right, wrong)).startswith("attention is one kernel")


@pytest.mark.parametrize(("factor", "is_causal"), [(1, True), (2**23, False)])
def test_positions_that_may_wrap_in_32_bits_make_no_diagonal(factor, is_causal):
    narrowed = f"""%by = arith.constant {factor} : index
        %far = arith.muli %l, %by : index
        %l32 = arith.index_cast %far : index to i32
        %j32 = arith.index_cast %j : index to i32
        %seen = arith.cmpi sle, %j32, %l32 : i32"""
    text = changed("%seen = arith.cmpi sle, %j, %l : index", narrowed, WRAPPING)
    program = lowered(text, arch="sm_90")
    assert ("causal" in said(program.context)) == is_causal
    q, k, v = WRAPPING.arguments()
    last = ((np.arange(8) + WRAPPING.offset) * factor).astype(np.int32)
    mask = np.where(np.arange(300) <= last[:, None], 0, -np.inf)
    wanted = replace(WRAPPING, mask="ij").wanted(q, k, v, mask)
    np.testing.assert_allclose(program.link()(q, k, v), wanted, 2**-9, 2**-9)


@pytest.mark.parametrize("is_used_again", [False, True])
def test_a_buffer_that_is_only_filled_becomes_a_result_without_a_copy(is_used_again):
    again = "memref.store %x, %m[%c0] : memref<2xf32>" * is_used_again
    text = f"""
    func.func @main(%x: f32) -> tensor<2xf32> {{
      %c0 = arith.constant 0 : index
      %v = vector.broadcast %x : f32 to vector<2xf32>
      %m = memref.alloc() : memref<2xf32>
      vector.transfer_write %v, %m[%c0] : vector<2xf32>, memref<2xf32>
      %t = bufferization.to_tensor %m restrict writable : memref<2xf32> to tensor<2xf32>
      {again}
      return %t : tensor<2xf32>
    }}"""
    assert any(each.kind == "copy" for each in lowered(text).context.remarks) == is_used_again
