"""`--fuse` and `--lay-out`, seen by the calls that they leave: one for each group."""

import numpy as np
import pytest
from filechecked import transformed
from tensor_programs import ADD, EXP, MULTIPLY_ADD, SUM, Program, assert_same, count, generics

import terrace
from terrace.analysis import nests
from terrace.dialects import arith, func
from terrace.ir.attributes import Elements
from terrace.target import named


def laid_out(text, remarks=None):
    context = {"chosen_target": named("avx2"), "remarks": [] if remarks is None else remarks}
    module = transformed(text, "simplify", "fuse", "lay-out", **context)
    assert_same(text, module)
    return module


def test_an_elementwise_chain_becomes_one_op():
    p = Program()
    grown = p.generic("m n -> m n", EXP, p.argument(5, 7))
    twice = p.generic("m n, m n -> m n", ADD, grown, p.generic("m n -> m n", EXP, grown))
    module = laid_out(p.text(twice))
    assert (len(generics(module)), count(module, "math.exp")) == (1, 2)


def test_costly_work_is_not_repeated_under_a_broadcast():
    p = Program()
    grown = p.generic("m -> m", EXP, p.argument(5))
    module = laid_out(p.text(p.generic("m n, m -> m n", ADD, p.argument(5, 7), grown)))
    assert len(generics(module)) == 2


def test_an_assertion_is_kept_though_its_element_is_not_read():
    p = Program()
    body = """%fine = arith.cmpf ord, %a, %a : f32
        cf.assert %fine, "a NaN"
        %r = arith.negf %a : f32"""
    checked = p.generic("n -> n", body, p.argument(8))
    text = p.text(p.generic("2*n -> n", EXP, checked, sizes={"n": 4}))
    with pytest.raises(terrace.Error, match="a NaN"):
        terrace.compile(terrace.parse(text))(np.float32([0, np.nan, 0, 0, 0, 0, 0, 0]))


def test_an_epilogue_joins_its_matmul_across_a_reshape():
    p = Program()
    product = p.matmul(p.argument(12, 9), p.argument(9, 20))
    batched = p.reshape("expand", product, [[0, 1], [2]], 3, 4, 20)
    module = laid_out(p.text(p.generic("b m n, n -> b m n", ADD, batched, p.argument(20))))
    assert count(module, "func.call") == 1


def test_a_transpose_joins_its_consumer_across_a_reshape():
    p = Program()
    turned = p.transpose(p.argument(3, 10, 4), 1, 0, 2)
    flat = p.reshape("collapse", turned, [[0], [1, 2]], 10, 12)
    assert count(laid_out(p.text(p.matmul(flat, p.argument(12, 16)))), "func.call") == 1


@pytest.mark.parametrize("rows", [300, "?"])
def test_a_softmax_is_one_group(rows):
    p = Program()
    assert count(laid_out(p.text(p.softmax(p.argument(rows, 77)))), "func.call") == 1


def test_ops_that_share_no_loop_stay_apart_with_a_reason():
    p, remarks = Program(), []
    x = p.argument(300, 100)
    total = p.generic("m n -> ", SUM, x)
    module = laid_out(p.text(p.generic("m n,  -> m n", ADD, x, total)), remarks)
    assert count(module, "func.call") == 2
    assert any("too few parallel trips" in remark.message for remark in remarks)


def test_a_result_read_in_between_closes_its_group():
    p = Program()
    product = p.matmul(p.argument(8, 8), p.argument(8, 8))
    row = p.op(f"tensor.extract_slice {product}[2, 0] [1, 8] [1, 1] : tensor<8x8xf32> to TYPE", 8)
    assert count(laid_out(p.text(p.generic("m n, n -> m n", ADD, product, row))), "func.call") == 2


def test_equal_layers_share_a_function_and_get_packed_weights():
    p = Program()
    x = p.argument(3, 40)
    for _ in range(3):
        x = p.generic("m n -> m n", "%r = math.tanh %a : f32", p.matmul(x, p.constant(40, 40)))
    module = transformed(p.text(x), "simplify", "fuse", "lay-out", chosen_target=named("avx2"))
    assert_same(p.text(x), module)
    weights = [op.value for op in module.find(arith.Constant) if isinstance(op.value, Elements)]
    assert [each.type.rank for each in weights] == [3, 3, 3]


def test_large_equal_layers_share_a_function():
    p = Program()
    x = p.argument(64, 256)
    for _ in range(3):
        x = p.generic("m n -> m n", EXP, p.matmul(x, p.constant(256, 256)))
    module = transformed(p.text(x), "simplify", "fuse", "lay-out", chosen_target=named("avx2"))
    assert (count(module, "func.call"), len(module.find(func.Func))) == (3, 2)


def test_a_convolution_accumulates_along_filters_and_writes_into_the_next_padding():
    p = Program()
    spec = "c y+i x+j, f c i j -> f y x"
    sizes = {"y": 7, "x": 7}
    conv = p.generic(spec, MULTIPLY_ADD, p.argument(3, 9, 9), p.constant(16, 3, 3, 3), sizes=sizes)
    module = laid_out(p.text(p.pad(p.generic("f y x -> f y x", EXP, conv), [0, 1, 1], [0, 1, 1])))
    (product,) = filter(nests.is_contraction, generics(module))
    assert product.results[0].type.shape == (7, 7, 16)
    assert count(product.parent, "tensor.insert_slice") == 1


def test_a_window_read_at_one_place_does_not_take_over_a_loop():
    p = Program()
    windows = p.generic("m+n -> m n", EXP, p.argument(9), sizes={"m": 7, "n": 3})
    laid_out(p.text(p.generic("m 0 -> m", EXP, windows)))
