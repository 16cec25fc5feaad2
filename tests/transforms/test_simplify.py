import numpy as np
import pytest
from filechecked import transformed
from tensor_programs import ADD, EXP, Program, assert_same, count, generics

import terrace
from terrace import limits
from terrace.dialects import arith
from terrace.ir.attributes import DenseElements, Elements


def simplified(text):
    module = transformed(text, "simplify")
    assert_same(text, module)
    return module


def test_a_transposed_weight_is_a_view_of_the_same_data():
    p = Program()
    turned = p.transpose(p.constant(40, 50), 1, 0)
    module = simplified(p.text(p.matmul(p.argument(3, 50), turned)))
    (weights,) = (op.value for op in module.find(arith.Constant) if isinstance(op.value, Elements))
    assert weights.type.shape == (50, 40)
    assert not weights.array().flags.c_contiguous


def test_a_chain_on_constants_is_folded():
    p = Program()
    grown = p.generic("n -> n", EXP, p.constant(9))
    folded = p.generic("n, n -> n", ADD, grown, p.constant(9))
    assert (
        len(generics(simplified(p.text(p.generic("n, n -> n", ADD, p.argument(9), folded))))) == 1
    )


def test_a_large_result_of_small_constants_is_not_folded():
    p = Program()
    text = p.text(p.generic("m, n -> m n", ADD, p.constant(1024), p.constant(1024)))
    assert len(generics(transformed(text, "simplify"))) == 1


@pytest.mark.parametrize("is_splat", [False, True])
def test_large_weights_are_flipped_once_but_a_splat_is_not_expanded(is_splat):
    p, count = Program(), limits.FOLDED_ELEMENTS + 1
    table = p.op("arith.constant dense<1.5> : TYPE", count) if is_splat else p.constant(count)
    flip = f"""%i = linalg.index 0 : index
        %j = affine.apply affine_map<(d) -> ({count - 1} - d)>(%i)
        %r = tensor.extract {table}[%j] : {p.type(table)}"""
    module = transformed(p.text(p.generic("n -> n", flip, p.argument(count))), "simplify")
    sizes = [op.value.array().nbytes for op in module.find(arith.Constant) if _is_dense(op)]
    assert (len(generics(module)), sizes) == ((1, []) if is_splat else (0, [4 * count]))


@pytest.mark.parametrize(("size", "left"), [(8, 0), (limits.FOLDED_REDUCTION + 1, 1)])
def test_a_body_with_a_loop_is_folded_only_for_few_elements(size, left):
    p = Program()
    table = p.constant(size)
    body = f"""%i = linalg.index 0 : index
        %one = arith.constant 1 : index
        %first = arith.constant 0 : index
        %zero = arith.constant 0.0 : f32
        %end = arith.andi %i, %one : index
        %r = scf.for %k = %first to %end step %one iter_args(%sum = %zero) -> f32 {{
          %term = tensor.extract {table}[%k] : {p.type(table)}
          %next = arith.addf %sum, %term : f32
          scf.yield %next : f32
        }}"""
    text = p.text(p.generic("n -> n", body, p.argument(size)))
    assert len(generics(simplified(text))) == left


def _is_dense(constant):
    return isinstance(constant.value, DenseElements) and not constant.value.splat


def test_a_fault_on_constants_waits_for_run_time():
    p = Program()
    body = """%no = arith.cmpf uno, %a, %a : f32
        cf.assert %no, "not a NaN"
        %r = arith.negf %a : f32"""
    program = terrace.compile(terrace.parse(p.text(p.generic("n -> n", body, p.constant(4)))))
    with pytest.raises(terrace.Error, match="not a NaN"):
        program()


@pytest.mark.parametrize("rows", [5, "?"])
def test_unit_dimensions_go(rows):
    p = Program()
    grown = p.generic("b m n -> b m n", EXP, p.argument(1, rows, 7))
    module = simplified(p.text(p.generic("b m n, b 0 n -> b m n", ADD, grown, p.argument(1, 1, 7))))
    first, second = generics(module)
    assert [len(op.iterators) for op in (first, second)] == [2, 2]
    assert second.inputs[0] is first.results[0]


@pytest.mark.parametrize(
    ("groups", "shape", "reshapes"),
    [([[0, 1], [2]], (6, 4), 0), ([[0, 1, 2]], (24,), 1), ([[0], [1, 2]], (2, 12), 2)],
)
def test_reshapes_compose_where_one_can_say_both(groups, shape, reshapes):
    p = Program()
    fine = p.reshape("expand", p.argument(6, 4), [[0, 1], [2]], 2, 3, 4)
    module = simplified(p.text(p.reshape("collapse", fine, groups, *shape)))
    assert count(module, "tensor.expand_shape") + count(module, "tensor.collapse_shape") == reshapes


@pytest.mark.parametrize(("sizes", "reshapes"), [("%m, %n", 0), ("%n, %m", 2)])
def test_dynamic_reshapes_cancel_only_with_the_same_sizes(sizes, reshapes):
    text = f"""func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %m = tensor.dim %x, %c0 : tensor<?x?xf32>
      %n = tensor.dim %x, %c1 : tensor<?x?xf32>
      %flat = tensor.collapse_shape %x [[0, 1]] : tensor<?x?xf32> into tensor<?xf32>
      %y = tensor.expand_shape %flat [[0, 1]] output_shape [{sizes}]
          : tensor<?xf32> into tensor<?x?xf32>
      return %y : tensor<?x?xf32>
    }}"""
    module = simplified(text)
    assert count(module, "tensor.expand_shape") + count(module, "tensor.collapse_shape") == reshapes


ARGMAX = """func.func @main(%x: tensor<3x9xf32>, %top: tensor<3xf32>, %at: tensor<3xi64>)
    -> tensor<3xELEMENT> {
  %r:2 = linalg.generic {indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (m)>,
      affine_map<(m, n) -> (m)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x9xf32>) outs(%top, %at : tensor<3xf32>, tensor<3xi64>) {
  ^bb0(%a: f32, %best: f32, %where: i64):
    %n = linalg.index 1 : index
    %i = arith.index_cast %n : index to i64
    %larger = arith.maximumf %a, %best : f32
    %wins = arith.cmpf ogt, %a, %best : f32
    %place = arith.select %wins, %i, %where : i64
    linalg.yield %larger, %place : f32, i64
  } -> (tensor<3xf32>, tensor<3xi64>)
  return %r#USED : tensor<3xELEMENT>
}"""


@pytest.mark.parametrize(("used", "element", "kept"), [("0", "f32", 1), ("1", "i64", 2)])
def test_an_unused_result_goes_unless_another_needs_it(used, element, kept):
    (op,) = generics(simplified(ARGMAX.replace("USED", used).replace("ELEMENT", element)))
    assert len(op.results) == kept


@pytest.mark.parametrize(
    ("shape", "low", "high"),
    [((1, 3, 4), [0, 1, 0], [0, 2, 3]), ((1, 1, 4), [0, 2, 0], [0, 0, 1]), ((1,), [1], [1])],
)
def test_a_pad_becomes_a_fill_and_a_copy_into_it(shape, low, high):
    p = Program()
    module = simplified(p.text(p.pad(p.argument(*shape), low, high)))
    assert (count(module, "tensor.pad"), count(module, "tensor.insert_slice")) == (0, 1)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_pad_to_one_row_reads_no_row_that_is_not_there(rows):
    text = """func.func @main(%x: tensor<?x4xf32>, %high: index) -> tensor<1x4xf32> {
      %seven = arith.constant 7.0 : f32
      %padded = tensor.pad %x low[0, 0] high[%high, 0] {
        ^bb0(%i: index, %j: index): tensor.yield %seven : f32
      } : tensor<?x4xf32> to tensor<1x4xf32>
      return %padded : tensor<1x4xf32>
    }"""
    padded = terrace.compile(terrace.parse(text))(np.ones((rows, 4), np.float32), 1 - rows)
    assert padded.tolist() == [[1 if rows else 7] * 4]


@pytest.mark.parametrize(
    "op",
    [
        """tensor.pad %x low[1] high[%n] { ^bb0(%i: index): tensor.yield %one : f32 }
            : tensor<3xf32> to tensor<3xf32>""",
        """tensor.concat dim(0) %x, %x, %y
            : (tensor<3xf32>, tensor<3xf32>, tensor<?xf32>) -> tensor<3xf32>""",
    ],
    ids=["pad", "concat"],
)
def test_parts_that_can_never_fit_are_a_fault_at_run_time(op):
    text = f"""func.func @main(%x: tensor<3xf32>, %y: tensor<?xf32>, %n: index) -> tensor<3xf32> {{
      %one = arith.constant 1.0 : f32
      %r = {op}
      return %r : tensor<3xf32>
    }}"""
    program, ones = terrace.compile(terrace.parse(text)), np.ones(3, np.float32)
    with pytest.raises(terrace.ExecutionError, match=r"tensor\.(pad|concat)"):
        program(ones, ones, 0)


@pytest.mark.parametrize("constant", ["dense<100>", "dense<[100, 100, 101]>"])
@pytest.mark.parametrize("element", ["ui8", "si8"])
def test_a_constant_with_a_sign_is_not_made_a_scalar(element, constant):
    text = f"""func.func @main(%x: tensor<3xi8>) -> tensor<3xi8> {{
      %signed = arith.constant {constant} : tensor<3x{element}>
      %bits = tensor.bitcast %signed : tensor<3x{element}> to tensor<3xi8>
      %r = arith.addi %bits, %x : tensor<3xi8>
      return %r : tensor<3xi8>
    }}"""
    assert terrace.compile(terrace.parse(text))(np.int8([1, 2, 3]))[:2].tolist() == [101, 102]


def test_a_concat_of_dynamic_parts_keeps_their_order():
    text = """func.func @main(%x: tensor<1x?xf32>, %y: tensor<1x2xf32>) -> tensor<1x?xf32> {
      %z = tensor.concat dim(1) %x, %y, %x
          : (tensor<1x?xf32>, tensor<1x2xf32>, tensor<1x?xf32>) -> tensor<1x?xf32>
      return %z : tensor<1x?xf32>
    }"""
    assert count(simplified(text), "tensor.concat") == 0
    x, y = np.float32([[1, 2, 3]]), np.float32([[8, 9]])
    assert terrace.compile(terrace.parse(text))(x, y).tolist() == [[1, 2, 3, 8, 9, 1, 2, 3]]


@pytest.mark.parametrize(("other", "known"), [(6, True), (7, False)])
def test_forgotten_sizes_come_back_unless_they_disagree(other, known):
    p = Program()
    x, y = (
        p.op(f"tensor.cast {v} : {p.type(v)} to TYPE", "?") for v in map(p.argument, (6, other))
    )
    module = transformed(p.text(p.generic("n, n -> n", ADD, x, y)), "simplify")
    (op,) = generics(module)
    assert [value.type.is_static for value in op.inputs] == [known] * 2


@pytest.mark.parametrize("element", ["i8", "i32"])
def test_an_integer_product_that_is_truncated_is_summed_in_32_bits(element):
    p = Program()
    body = f"""%x = arith.extsi %a : {element} to i64
        %y = arith.extui %b : {element} to i64
        %p = arith.muli %x, %y : i64
        %r = arith.addi %o, %p : i64"""
    inputs = p.argument(5, 9, element=element), p.argument(9, 7, element=element)
    wide = p.generic("m k, k n -> m n", body, *inputs, element="i64", start=2**40 + 3)
    cut = f"%r = arith.trunci %a : i64 to {element}"
    text = p.text(p.generic("m n -> m n", cut, wide, element=element))
    module = transformed(text, "simplify")
    assert {str(op.values[0].type) for op in module.walk() if op.name == "arith.muli"} == {"i32"}
    assert_same(text, module)
