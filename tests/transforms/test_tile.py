"""`--tile` and `--vectorize`: the plain nest's numbers, for every target and remainder."""

import re
from dataclasses import replace

import numpy as np
import pytest
from filechecked import transformed
from ml_dtypes import bfloat16
from tensor_programs import (
    ADD,
    EXP,
    MULTIPLY_ADD,
    SUM,
    Program,
    assert_same,
    count,
    generics,
    random_arguments,
)

import terrace
from terrace.dialects import arith, scf, vector
from terrace.target import named
from terrace.transforms.schedule.products import product_tile
from terrace.transforms.schedule.registers import even_strips

ROAD = "simplify", "fuse", "lay-out", "tile", "vectorize"
CRAMPED = replace(named("avx2"), l1_bytes=256, l2_bytes=4096)
"""With caches this small, small programs get several tasks, blocks and panels."""

WINDOW = "%r = arith.maximumf %a, %o : f32"
NESTS = {
    "matmul": lambda p, m: p.matmul(p.argument(m, 37), p.argument(37, 29)),
    "weights": lambda p, m: p.matmul(p.argument(m, 37), p.constant(37, 29)),
    "all dynamic": lambda p, m: p.matmul(p.argument(m, m), p.argument(m, m)),
    "transposed": lambda p, m: p.generic(
        "k m, n k -> n m", MULTIPLY_ADD, p.argument(37, m), p.argument(19, 37)
    ),
    "matvec": lambda p, m: p.generic(
        "m k, k -> m", MULTIPLY_ADD, p.argument(m, 45), p.argument(45)
    ),
    "vecmat": lambda p, m: p.generic(
        "k, k n -> n", MULTIPLY_ADD, p.argument(21), p.argument(21, m)
    ),
    "strided convolution": lambda p, m: p.generic(
        "c 2*y+i 2*x+j, f c i j -> f y x",
        MULTIPLY_ADD,
        p.argument(3, 7, 16),
        p.argument(m, 3, 3, 2),
        sizes={"y": 3, "x": 8},
    ),
    "pooling": lambda p, m: p.generic(
        "c 2*x+j, j -> c x", WINDOW, p.argument(m, 43), p.argument(3), sizes={"x": 21}, start=-9.0
    ),
    "depthwise": lambda p, m: p.generic(
        "c y+i x+j, c i j -> c y x",
        MULTIPLY_ADD,
        p.argument(m, 11, 16),
        p.argument(m, 3, 3),
        sizes={"y": 9, "x": 14},
    ),
    "strided depthwise": lambda p, m: p.generic(
        "c 2*y+i 2*x+j, c i j -> c y x",
        MULTIPLY_ADD,
        p.argument(m, 11, 15),
        p.argument(m, 3, 3),
        sizes={"y": 5, "x": 7},
    ),
    "transpose": lambda p, m: p.generic(
        "m n, n m -> m n", ADD, p.argument(m, 19), p.argument(19, m)
    ),
    "reversal": lambda p, m: p.generic("m 20-n -> m n", EXP, p.argument(m, 21), sizes={"n": 21}),
    "column sum": lambda p, m: p.generic("m n -> n", SUM, p.argument(150, m)),
    "row sum": lambda p, m: p.generic("m n -> m", SUM, p.argument(3, m)),
    "softmax": lambda p, m: p.softmax(p.argument(m, m)),
}


def nest(name, size):
    p = Program()
    return p.text(NESTS[name](p, size))


@pytest.mark.parametrize("size", [13, "?"])
@pytest.mark.parametrize("name", NESTS)
def test_strict_vector_code_gives_the_very_same_bits(name, size):
    text = nest(name, size)
    module = transformed(text, *ROAD, chosen_target=CRAMPED, strict=True)
    assert not generics(module)
    assert_same(text, module)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
@pytest.mark.parametrize("name", NESTS)
def test_other_machines_get_right_code(name, arch):
    text = nest(name, "?")
    assert_same(text, transformed(text, *ROAD, chosen_target=named(arch)), 21, tolerance=1e-5)


@pytest.mark.parametrize("name", NESTS)
def test_native_code_is_right_for_any_dynamic_size(name):
    module = terrace.parse(text := nest(name, "?"))
    native, reference = (terrace.compile(module, target=each) for each in ("cpu", "reference"))
    for size in 0, 1, 5, 16, 67, 203:
        arguments = random_arguments(text, size)
        np.testing.assert_allclose(native(*arguments), reference(*arguments), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("rows", "block", "columns"), [(27, 12, 16), (13, 4, 24), (29, 8, 8)])
def test_no_strip_of_rows_runs_past_the_end_of_a_block(rows, block, columns):
    p, spec = Program(), "m% k, k n -> m n"
    operands = p.argument(block, 3), p.argument(3, columns)
    text = p.text(p.generic(spec, MULTIPLY_ADD, *operands, sizes={"m": rows}))
    text = text.replace("m%", f"m mod {block}")
    assert_same(text, transformed(text, *ROAD, chosen_target=named("avx2"), strict=True))


@pytest.mark.parametrize("shape", [(301, 1100, 203), (5, 3000, 700), (40, 700, 1500)])
def test_large_products_are_right_and_the_same_on_any_number_of_threads(shape):
    p, (m, k, n) = Program(), shape
    product = p.matmul(p.argument(m, k), p.argument(k, n))
    text = p.text(p.generic("m n, n -> m n", ADD, product, p.argument(n)))
    x, y, bias = random_arguments(text)
    one, three = (terrace.compile(terrace.parse(text), threads=t)(x, y, bias) for t in (1, 3))
    np.testing.assert_array_equal(one, three)
    np.testing.assert_allclose(one, x.astype(float) @ y + bias, atol=2e-3)


def test_the_number_of_cores_does_not_change_the_blocks_of_a_sum():
    p = Program()
    text = p.text(p.matmul(p.argument(500, 3000), p.argument(3000, 500)))
    blocks = set()
    for cores in 1, 2, 64:
        remarks = []
        transformed(
            text, *ROAD[:4], chosen_target=replace(named("avx2"), cores=cores), remarks=remarks
        )
        blocks |= {remark.data["block"] for remark in remarks if remark.kind == "tiling"}
    assert len(blocks) == 1
    assert None not in blocks


@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
def test_a_matmul_fills_most_of_the_registers_with_accumulators(arch):
    p, target = Program(), named(arch)
    text = p.text(p.matmul(p.argument(960, 200), p.argument(200, 960)))
    module = transformed(text, *ROAD, chosen_target=target)
    registers = (
        max(op.acc.type.size for op in module.find(vector.Contract)) * 4 // target.vector_bytes
    )
    assert target.vector_registers * 0.6 <= registers < target.vector_registers
    assert len(module.find(scf.Forall)) == 1


@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("pixels", [49, 196, "?"])
def test_a_dynamic_batch_is_no_side_of_a_register_tile(arch, pixels):
    p = Program()
    images, filters = p.argument("?", 512, pixels), p.argument(512, 512)
    text = p.text(p.generic("b c x, f c -> b f x", MULTIPLY_ADD, images, filters))
    (op,) = (op for op in generics(terrace.parse(text)) if "reduction" in op.iterators)
    tile, batch = product_tile(op, named(arch), False), op.maps[0].positions[0]
    assert batch not in (tile.lanes, tile.rows)


@pytest.mark.parametrize(
    ("name", "rows", "lanes"), [("depthwise", 5, 16), ("strided depthwise", 5, 8)]
)
def test_short_rows_under_a_window_are_stacked_and_masked(name, rows, lanes):
    module = transformed(nest(name, 2), *ROAD, chosen_target=named("avx512"))
    assert (rows, lanes) in {op.value.type.shape for op in module.find(vector.TransferWrite)}
    assert not module.find(vector.FromElements)


@pytest.mark.parametrize(("rows", "columns"), [(7, 512), (64, 1024), (56, 128)])
def test_panels_divide_the_columns_where_that_costs_little(rows, columns):
    p = Program()
    text = p.text(p.matmul(p.argument(rows, 64), p.constant(64, columns)))
    (op,) = (op for op in generics(terrace.parse(text)) if "reduction" in op.iterators)
    tile = product_tile(op, named("avx512"), False)
    assert (rows, columns)[tile.lanes] % tile.width == 0


def test_a_long_sum_keeps_its_accuracy():
    p = Program()
    program = terrace.compile(terrace.parse(p.text(p.generic("n -> ", SUM, p.argument(1 << 24)))))
    assert program(np.full(1 << 24, 0.1, np.float32)) == pytest.approx(0.1 * (1 << 24), rel=2e-5)


@pytest.mark.parametrize("depth", [0, 5, 2**18 + 3])
def test_a_product_of_dynamic_depth_keeps_its_accuracy(depth):
    p = Program()
    text = p.text(p.matmul(p.argument(2, "?"), p.argument("?", 16)))
    tenths, ones = np.full((2, depth), 0.1, np.float32), np.ones((depth, 16), np.float32)
    product = terrace.compile(terrace.parse(text))(tenths, ones)
    np.testing.assert_allclose(product, np.full((2, 16), 0.1 * depth), rtol=5e-5)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 5, 20), (5, 0, 20), (5, 20, 0)])
def test_nests_without_trips_need_not_be_simplified_first(m, k, n):
    p = Program()
    text = p.text(p.generic("m n -> m n", EXP, p.matmul(p.argument(m, k), p.argument(k, n))))
    assert_same(text, transformed(text, "lay-out", "tile", "vectorize"))


def test_a_body_with_no_vector_form_is_left_with_a_reason_and_still_runs():
    p = Program()
    body = """%up = arith.cmpf ogt, %a, %b : f32
        %r = scf.if %up -> f32 {
          %e = math.exp %a : f32
          scf.yield %e : f32
        } else { scf.yield %b : f32 }"""
    text, remarks = p.text(p.generic("n, n -> n", body, p.argument(40), p.argument(40))), []
    assert len(generics(transformed(text, *ROAD, remarks=remarks))) == 1
    assert any("holds scf.if" in remark.message for remark in remarks)
    x, y = random_arguments(text)
    got = terrace.compile(terrace.parse(text))(x, y)
    np.testing.assert_allclose(got, np.where(x > y, np.exp(x), y), rtol=1e-6)


def test_a_gather_of_rows_reads_vectors_and_checks_its_index():
    p = Program()
    table, ids = p.argument(10, 48), p.argument(6, element="i64")
    body = f"""%row = arith.index_cast %a : i64 to index
        %column = linalg.index 1 : index
        %r = tensor.extract {table}[%row, %column] : tensor<10x48xf32>"""
    text = p.text(p.generic("m -> m n", body, ids, sizes={"n": 48}))
    assert count(transformed(text, *ROAD), "vector.from_elements") == 0
    program, rows = terrace.compile(terrace.parse(text)), random_arguments(text)[0]
    picks = np.int64([9, 0, 3, 3, 1, 8])
    np.testing.assert_array_equal(program(rows, picks), rows[picks])
    with pytest.raises(terrace.Error, match=re.compile(r"<string>:\d+:\d+")):
        program(rows, picks + 1)


@pytest.mark.parametrize(
    "attribute",
    [
        "terrace.registers = array<i64: 9, 0, 9, 2>",
        "terrace.group = 1, terrace.axes = array<i64: 2>",
    ],
)
def test_recorded_decisions_that_are_wrong_are_ignored(attribute):
    text = nest("matmul", 13).replace('"reduction"]}', f'"reduction"], {attribute}}}')
    assert_same(text, transformed(text, "tile", "vectorize", chosen_target=CRAMPED, strict=True))


@pytest.mark.parametrize("tile", ["0, 8, 1, 4", "1, 8, 0, 3"])
def test_either_loop_of_a_transpose_can_be_the_lanes(tile):
    p = Program()
    body = """%m = linalg.index 0 : index
        %i = arith.index_cast %m : index to i32
        %f = arith.sitofp %i : i32 to f32
        %r = arith.addf %a, %f : f32"""
    text = p.text(p.generic("n m -> m n", body, p.argument("?", "?")))
    text = text.replace('"]}', f'"], terrace.registers = array<i64: {tile}>}}')
    module = transformed(text, "vectorize")
    assert count(module, "vector.transpose")
    assert_same(text, module)


@pytest.mark.parametrize("sizes", [(20000, 10), ("?", "?")])
def test_ops_of_other_sizes_are_no_group_though_their_numbers_say_so(sizes):
    p = Program()
    text = p.text(*(p.generic("n -> n", EXP, p.argument(size)) for size in sizes))
    text = text.replace('"]}', '"], terrace.group = 0, terrace.axes = array<i64: 0>}')
    assert count(transformed(text, "tile"), "scf.forall") == 2


@pytest.mark.parametrize("columns", [1024, 1021])  # Rows that are aligned, and rows that are not.
def test_a_result_too_large_for_the_caches_is_written_past_them(columns):
    def text(rows):
        p = Program()
        return p.text(
            p.generic("m n, n -> m n", ADD, p.argument(rows, columns), p.argument(columns))
        )

    assert "terrace.stream" not in str(transformed(text(300), *ROAD))
    assert "terrace.stream" in str(transformed(text(3000), *ROAD))
    x, bias = random_arguments(text(3000))
    np.testing.assert_array_equal(terrace.compile(terrace.parse(text(3000)))(x, bias), x + bias)


@pytest.mark.parametrize(
    ("rounding", "rows", "stored"),
    [(bfloat16, 1, "bf16"), (np.float16, 3, "f16"), (np.float32, 1, "f32"), (bfloat16, 40, "f32")],
)
def test_weights_that_are_read_once_are_stored_narrow_if_that_is_exact(rounding, rows, stored):
    weights = np.random.default_rng(0).standard_normal((300, 250)).astype(rounding).astype("f4")
    p = Program()
    constant = p.op(f'arith.constant dense<"0x{weights.tobytes().hex()}"> : TYPE', 300, 250)
    text = p.text(p.matmul(p.argument(rows, 300), constant))
    module = transformed(text, *ROAD[:3], chosen_target=named("avx2"))
    (packed,) = (
        op.result.type for op in module.find(arith.Constant) if "tensor" in str(op.result.type)
    )
    assert str(packed.element) == stored
    (x,) = random_arguments(text)
    np.testing.assert_allclose(terrace.compile(terrace.parse(text))(x), x @ weights, atol=2e-4)


def test_weights_that_lack_the_last_reduction_loop_are_packed():
    p = Program()
    x, weights = p.argument(2, 301, 1024), p.constant(301, 250)
    text = p.text(p.generic("m k q, k n -> m n", MULTIPLY_ADD, x, weights))
    module = transformed(text, *ROAD[:3], chosen_target=named("avx2"))
    (packed,) = (op.result.type for op in module.find(arith.Constant) if "tensor" in str(op))
    assert packed.rank == 3 and packed.shape[1] == 301


@pytest.mark.parametrize("rows", [1, 7, 14, 16, 56, 128])
@pytest.mark.parametrize("height", [1, 4, 6])
def test_strips_cover_the_rows_and_none_is_needlessly_short(rows, height):
    strips = [size for count, size in even_strips(rows, height) for _ in range(count)]
    assert sum(strips) == rows and len(strips) == -(-rows // height)
    assert rows < height * height or min(strips) >= height - 1


def test_a_large_transpose_streams_whole_lines():
    p = Program()
    text = p.text(p.transpose(p.argument(1616, 1701), 1, 0))
    assert "terrace.stream" in str(transformed(text, *ROAD))
    (x,) = random_arguments(text)
    np.testing.assert_array_equal(terrace.compile(terrace.parse(text))(x), x.T)


@pytest.mark.parametrize("rows", [36, 39])
def test_rows_that_come_from_memory_are_reduced_several_at_a_time(rows):
    p = Program()
    text = p.text(
        p.generic("b m k, k -> b m", MULTIPLY_ADD, p.argument(2, rows, 45), p.argument(45))
    )
    module = transformed(text, *ROAD, chosen_target=CRAMPED)
    assert max(len(loop.results) for loop in module.find(scf.For)) == 8  # Two for each of four.
    assert_same(text, module, tolerance=1e-6)


def test_weights_that_are_read_once_lie_in_several_streams():
    p = Program()
    text = p.text(p.matmul(p.argument(1, 68), p.constant(68, 130)))
    module = transformed(text, *ROAD[:3], chosen_target=CRAMPED)
    assert "floordiv 4" in str(module)
    assert_same(text, module)
    assert_same(text, transformed(text, *ROAD, chosen_target=CRAMPED), tolerance=1e-6)


def test_a_column_that_every_row_reads_is_made_dense_once():
    p, remarks = Program(), []
    table = p.argument(130, 3)
    column = p.op(
        f"tensor.extract_slice {table}[0, 1] [130, 1] [1, 1] : {p.type(table)} to TYPE", 130
    )
    text = p.text(p.generic("m k, k -> m", MULTIPLY_ADD, p.argument(140, 130), column))
    assert_same(text, transformed(text, *ROAD, remarks=remarks), tolerance=1e-6)
    assert sum("lie apart" in remark.message for remark in remarks) == 1


def test_an_assertion_must_hold_in_every_lane():
    body = """%same = arith.cmpf oeq, %a, %a : f32
        cf.assert %same, "a NaN"
        %r = arith.negf %a : f32"""
    p, x = Program(), np.ones(64, np.float32)
    program = terrace.compile(terrace.parse(p.text(p.generic("n -> n", body, p.argument(64)))))
    assert (program(x) == -1).all()
    x[21] = np.nan
    with pytest.raises(terrace.ExecutionError, match="a NaN"):
        program(x)


def test_one_weight_that_needs_all_its_bits_keeps_them():
    weights = np.ones((300, 2500), np.float32)  # More than any L2 cache keeps.
    weights[-1, -1] += 2**-20
    p = Program()
    constant = p.op(f'arith.constant dense<"0x{weights.tobytes().hex()}"> : TYPE', 300, 2500)
    program = terrace.compile(terrace.parse(p.text(p.matmul(p.argument(1, 300), constant))))
    np.testing.assert_array_equal(program(np.eye(300, dtype=np.float32)[-1:]), weights[-1:])
