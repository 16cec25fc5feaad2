"""Scatters as torch-mlir spells them, with a row of indices for each element."""

import numpy as np
import pytest
from filechecked import same_results, transformed

import terrace
from terrace.dialects import linalg, scf, tensor

# Subtraction from a double tells each order of updates from the others.
UPDATE = """{
  ^bb0(%new: i32, %old: i32):
    %twice = arith.addi %old, %old : i32
    %less = arith.subi %twice, %new : i32
    tm_tensor.yield %less : i32
  }"""


def flattened(rows, columns, second="%n"):
    """out[index[m, n], n] from x[m, n], by one flat loop that takes its index apart."""
    count = rows * columns
    x, at = f"tensor<{rows}x{columns}xi32>", f"tensor<{rows}x{columns}xi64>"
    column, both, flat = (f"tensor<{count}x{each}>" for each in ("1xi64", "2xi64", "i32"))
    return f"""
    func.func @main(%out: {x}, %index: {at}, %x: {x}) -> {x} {{
      %width = arith.constant {columns} : index
      %e = tensor.empty() : {column}
      %f = tensor.empty() : {flat}
      %r:3 = linalg.generic {{indexing_maps = [affine_map<(i) -> (i, 0)>, affine_map<(i) -> (i, 0)>,
          affine_map<(i) -> (i)>], iterator_types = ["parallel"]}}
          outs(%e, %e, %f : {column}, {column}, {flat}) {{
      ^bb0(%a: i64, %b: i64, %c: i32):
        %i = linalg.index 0 : index
        %n = arith.remsi %i, %width : index
        %m = arith.divsi %i, %width : index
        %row = tensor.extract %index[%m, %n] : {at}
        %update = tensor.extract %x[%m, %n] : {x}
        %place = arith.index_cast {second} : index to i64
        linalg.yield %row, %place, %update : i64, i64, i32
      }} -> ({column}, {column}, {flat})
      %g = tensor.empty() : {both}
      %h = tensor.insert_slice %r#0 into %g[0, 0] [{count}, 1] [1, 1] : {column} into {both}
      %at = tensor.insert_slice %r#1 into %h[0, 1] [{count}, 1] [1, 1] : {column} into {both}
      %y = tm_tensor.scatter {{dimension_map = array<i64: 0, 1>}} unique_indices(false)
          ins(%r#2, %at : {flat}, {both}) outs(%out : {x}) {UPDATE} -> {x}
      return %y : {x}
    }}"""


def broadcast(rows, columns, element="i64"):
    """out[index[m], n] from x[m, n], by broadcasts that are flattened and put side by side."""
    size, count = ("%m", "%count") if rows == "?" else (rows, rows * columns)
    n = "?" if rows == "?" else count
    x, out, index = (
        f"tensor<{rows}x{columns}xi32>",
        f"tensor<5x{columns}xi32>",
        f"tensor<{rows}xi64>",
    )
    grid, flat, column = (f"tensor<{s}xi64>" for s in (f"{rows}x{columns}", n, f"{n}x1"))
    return f"""
    func.func @main(%out: {out}, %index: {index}, %x: {x}) -> {out} {{
      %zero = arith.constant 0 : index
      %m = tensor.dim %x, %zero : {x}
      %count = affine.apply affine_map<()[m] -> (m * {columns})>()[%m]
      %e = tensor.empty({size if rows == "?" else ""}) : {grid}
      %a = linalg.broadcast ins(%index : {index}) outs(%e : {grid}) dimensions = [1]
      %b = linalg.generic {{indexing_maps = [affine_map<(m, n) -> (m, n)>],
          iterator_types = ["parallel", "parallel"]}} outs(%e : {grid}) {{
      ^bb0(%old: i64):
        %0 = linalg.index 1 : index
        %1 = arith.index_cast %0 : index to {element}
        %2 = arith.index_cast %1 : {element} to index
        %3 = arith.index_cast %2 : index to i64
        linalg.yield %3 : i64
      }} -> {grid}
      %c = tensor.collapse_shape %a [[0, 1]] : {grid} into {flat}
      %d = tensor.collapse_shape %b [[0, 1]] : {grid} into {flat}
      %f = tensor.expand_shape %c [[0, 1]] output_shape [{count}, 1] : {flat} into {column}
      %g = tensor.expand_shape %d [[0, 1]] output_shape [{count}, 1] : {flat} into {column}
      %at = tensor.concat dim(1) %f, %g : ({column}, {column}) -> tensor<{n}x2xi64>
      %u = tensor.collapse_shape %x [[0, 1]] : {x} into tensor<{n}xi32>
      %y = tm_tensor.scatter {{dimension_map = array<i64: 0, 1>}} unique_indices(true)
          ins(%u, %at : tensor<{n}xi32>, tensor<{n}x2xi64>) outs(%out : {out}) {UPDATE} -> {out}
      return %y : {out}
    }}"""


def numbers(rng, *shape):
    return rng.integers(-99, 99, shape, np.int32)


def in_order(out, index, x):
    out = out.copy()
    for rows, updates in zip(index.reshape(len(x), -1), x, strict=True):
        at = rows, np.arange(x.shape[1])
        out[at] = 2 * out[at] - updates
    return out


def test_columns_that_never_meet_are_shared_between_tasks(rng):
    text, arguments = flattened(150, 300), (numbers(rng, 150, 300), rng.integers(0, 9, (150, 300)))
    arguments += (numbers(rng, 150, 300),)
    [tasks] = transformed(text, "convert-tm-tensor").find(scf.Forall)
    assert tasks.staticUpperBound[0] > 1
    program = terrace.compile(terrace.parse(text))
    np.testing.assert_array_equal(program(*arguments), in_order(*arguments))
    with pytest.raises(terrace.Error, match="out of bounds"):
        program(arguments[0], arguments[1] - 1, arguments[2])


@pytest.mark.parametrize("rows", [40, "?"])
def test_whole_rows_are_updated_as_slices(rng, rows):
    text, arguments = broadcast(rows, 999), (numbers(rng, 5, 999), rng.integers(0, 5, 40))
    arguments += (numbers(rng, 40, 999),)
    [tasks] = transformed(text, "convert-tm-tensor").find(scf.Forall)
    assert tasks.find(linalg.Generic)
    assert not tasks.find(tensor.Insert)
    program = terrace.compile(terrace.parse(text))
    np.testing.assert_array_equal(program(*arguments), in_order(*arguments))
    with pytest.raises(terrace.Error, match="out of bounds"):
        program(arguments[0], arguments[1] + 1, arguments[2])
    if rows == "?":
        untouched = program(arguments[0], arguments[1][:0], arguments[2][:0])
        np.testing.assert_array_equal(untouched, arguments[0])


def test_one_row_needs_no_loop(rng):
    text = broadcast(1, 6)
    module = transformed(text, "convert-tm-tensor")
    assert not module.find(scf.For)
    same_results(text, module, numbers(rng, 5, 6), np.array([3]), numbers(rng, 1, 6))


def test_an_outer_loop_may_own_an_inner_dimension(rng):
    text, shape = flattened(4, 5, second="%m"), (4, 5)
    arguments = numbers(rng, *shape), rng.integers(0, 2, shape), numbers(rng, *shape)
    same_results(text, transformed(text, "convert-tm-tensor"), *arguments)


def test_a_count_that_wraps_is_not_taken_for_a_loop():
    assert not transformed(broadcast(2, 300, "i8"), "convert-tm-tensor").find(scf.Forall)
    assert transformed(broadcast(2, 100, "i8"), "convert-tm-tensor").find(scf.Forall)
