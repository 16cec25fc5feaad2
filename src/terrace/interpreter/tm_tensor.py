"""Rules for torch-mlir's own ops."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import tm_tensor
from terrace.interpreter import floats
from terrace.interpreter.lanes import lane_indices, runs_on_lanes
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import (
    Grid,
    checked_indices,
    concatenate,
    require_equal,
    take,
    where,
)
from terrace.interpreter.whole import deliver, softmax
from terrace.ir import Region
from terrace.ir.types import dtype_of


def _writable(output: Any) -> Buffer | Grid:
    return output if isinstance(output, Buffer) else Grid(output)


def _results(*outputs: Buffer | Grid) -> list[Any]:
    return [output.value() for output in outputs if isinstance(output, Grid)]


@rule(tm_tensor.Scan)
def scan(op: tm_tensor.Scan) -> Run:
    """As torch-mlir lowers it: the accumulator is written from the second element on."""
    dim = op.dimension

    def run(frame: Frame, source: Any, output: Any, initial: Any) -> list[Any]:
        shape = source.shape
        require_equal("its input and its output", shape, output.shape)
        others = shape[:dim] + shape[dim + 1 :]
        require_equal("the other dimensions and the accumulator", others, initial.shape)
        result, accumulator = _writable(output), _writable(initial)
        all_rows = [(slice(None),) * len(others)]
        for row in all_rows if runs_on_lanes(op.region) else np.ndindex(*others):
            keys = [(*row[:dim], index, *row[dim:]) for index in range(shape[dim])]
            for index, key in enumerate(keys):
                if index == 0:
                    result[key] = take(source, key) if op.inclusive else accumulator[row]
                else:
                    next_in = take(source, key if op.inclusive else keys[index - 1])
                    total = frame.run(op.region, (result[keys[index - 1]], next_in))[0]
                    result[key] = accumulator[row] = total
        return _results(result, accumulator)

    return run


@rule(tm_tensor.Scatter)
def scatter(op: tm_tensor.Scatter) -> Run:
    """Updates apply in order. A row of updates fills the output's last dimensions."""

    def run(frame: Frame, updates: Any, indices: Any, output: Any) -> list[Any]:
        require_equal("its updates and its indices", updates.shape[:1], indices.shape[:1])
        result, inner = _writable(output), updates.shape[1:]
        elements = [lane_indices(inner)] if runs_on_lanes(op.region) else list(np.ndindex(*inner))
        for row, starts in enumerate(np.array(take(indices, ...), np.int64)):
            for element in elements:
                key: list[Any] = [0] * (len(output.shape) - len(inner)) + list(element)
                for dim, start in zip(op.dimension_map, starts, strict=True):
                    key[dim] = key[dim] + start
                at = checked_indices(key, output.shape)
                result[at] = frame.run(op.region, (take(updates, (row, *element)), result[at]))[0]
        return _results(result)

    return run


def _order(frame: Frame, region: Region, rows: Sequence[Any], ties: Sequence[Any]) -> list[int]:
    """Positions in the order of a comparison, strict or not. `ties` orders what it leaves open."""

    def holds(first: int, second: int) -> bool:
        return bool(frame.run(region, [take(row, i) for row in rows for i in (first, second)])[0])

    def compare(first: int, second: int) -> int:
        order = holds(second, first) - holds(first, second)
        if plain := tm_tensor.comparison(region):
            x, y = (bool(np.isnan(take(rows[plain.operand], i))) for i in (first, second))
            if x or y:
                order = y - x if plain.descends else x - y
        return order or int(ties[first]) - int(ties[second])

    return sorted(range(len(ties)), key=functools.cmp_to_key(compare))


def _rows(shape: Sequence[int], dim: int) -> list[tuple[Any, ...]]:
    others = np.ndindex(*shape[:dim], *shape[dim + 1 :])
    return [(*row[:dim], slice(None), *row[dim:]) for row in others]


@rule(tm_tensor.Sort)
def sort(op: tm_tensor.Sort) -> Run:
    def run(frame: Frame, *outputs: Any) -> list[Any]:
        shape, results = outputs[0].shape, [_writable(output) for output in outputs]
        for output in outputs:
            require_equal("its outputs", shape, output.shape)
        for key in _rows(shape, op.dimension):
            rows = [result[key] for result in results]
            order = _order(frame, op.region, rows, range(shape[op.dimension]))
            for result, row in zip(results, rows, strict=True):
                result[key] = take(row, order)
        return _results(*results)

    return run


@rule(tm_tensor.TopK)
def top_k(op: tm_tensor.TopK) -> Run:
    """What the outputs hold at first competes too. Of equal values the lower index wins."""
    dim = op.dimension

    def run(frame: Frame, source: Any, *others: Any) -> list[Any]:
        *given, values, indices = others
        require_equal("its outputs", values.shape, indices.shape)
        require_equal("its inputs", source.shape, (source, *given)[-1].shape)
        shape = (*source.shape[:dim], values.shape[dim], *source.shape[dim + 1 :])
        require_equal("its input and its outputs", shape, values.shape)
        best, places = _writable(values), _writable(indices)
        for key in _rows(shape, dim):
            numbers = take(given[0], key) if given else lane_indices([source.shape[dim]])[0]
            row = concatenate(0, best[key], take(source, key))
            labels = np.asarray(concatenate(0, places[key], numbers))
            order = _order(frame, op.region, [row], list(labels))[: shape[dim]]
            best[key], places[key] = take(row, order), labels[order]
        return _results(best, places)

    return run


def _product(x: Any, y: Any) -> Any:
    """Batched matrix products, summed in order from 0."""
    require_equal("the operands of a product", (*x.shape[:-2], x.shape[-1]), y.shape[:-1])
    total = np.zeros((*x.shape[:-1], y.shape[-1]), x.dtype)
    for k in range(x.shape[-1]):
        total = total + x[..., k : k + 1] * y[..., k : k + 1, :]
    return total


@rule(tm_tensor.Attention)
def attention(op: tm_tensor.Attention) -> Run:
    """`softmax(q @ k.T / sqrt(depth) + mask) @ v`. A mask of booleans is 0 or minus infinity."""

    def run(_: Frame, *operands: Any) -> list[Any]:
        inputs = [np.asarray(take(x, ...)) for x in operands[:-1]]
        wide = np.float64 if inputs[0].dtype == np.float64 else np.float32
        query, key, value = (x.astype(wide) for x in inputs[:3])
        scores = _product(query, key.swapaxes(-1, -2)) / np.sqrt(wide(query.shape[-1]))
        hidden = np.False_
        for mask in inputs[3:]:
            require_equal("its scores and its mask", scores.shape, mask.shape)
            added = where(mask, 0, -np.inf) if mask.dtype.kind == "b" else mask
            scores = scores + added.astype(scores.dtype)
            hidden = np.all(added == -np.inf, -1, keepdims=True)
        means = np.where(hidden, wide(0), _product(softmax(scores, scores.ndim - 1), value))
        return deliver(floats.rounded(means, dtype_of(op.outputs[0].type.element)), operands[-1])

    return run
