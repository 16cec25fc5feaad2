"""Structured ops, run from their maps and bodies alone.

The meaning is a loop nest in the order of the op's dimensions. Loops whose trips touch different
output elements run at once, as lanes; the rest run one trip at a time, in order. So every element
sees the same operations in the same order as in the plain nest.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from terrace.dialects import linalg
from terrace.interpreter.lanes import runs_on_lanes
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.maps import as_function, map_function
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import (
    Grid,
    Shape,
    Trap,
    broadcast,
    checked_indices,
    move,
    take,
    transpose,
)
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.types import ShapedType


class Nest:
    """The loops of one run of an op: `ordered` ones outside, `lanes` inside."""

    def __init__(self, sizes: Sequence[int], lanes: Sequence[int]) -> None:
        self.sizes, self.lanes = sizes, lanes
        self.ordered = [dim for dim in range(len(sizes)) if dim not in lanes]
        self.lane_shape = tuple(sizes[dim] for dim in lanes)
        self.point: Shape = ()
        """The current trip of the ordered loops."""

    def __getitem__(self, dim: int) -> Any:
        """The index of one loop on the current trip."""
        if dim not in self.lanes:
            return np.int64(self.point[self.ordered.index(dim)])
        shape = [self.sizes[dim] if lane == dim else 1 for lane in self.lanes]
        return np.arange(self.sizes[dim], dtype=np.int64).reshape(shape)

    def key(self, map: AffineMap, shape: Shape) -> tuple[Any, ...]:
        """The elements that a map picks on the current trip."""
        indices = [self[dim] if dim in map.used_dims else 0 for dim in range(map.dims)]
        return checked_indices(map_function(map)(indices), shape)

    def spread(self, value: Any, map: AffineMap) -> Any:
        """A view of a value by trip and then by lane, through a map that has no division."""
        first = tuple(slice(result.linear.constant, None) for result in map.results)
        dims, used, rank = [*self.ordered, *self.lanes], map.used_dims, len(map.results)
        shape = [self.sizes[d] if d in used or d in self.ordered else 1 for d in dims]
        factors = [[result.linear.terms.get(Dim(d), 0) for result in map.results] for d in dims]

        def view(array: Any) -> Any:
            steps = [
                sum(f * s for f, s in zip(row, array.strides, strict=False)) for row in factors
            ]
            start = np.asarray(array)[(*first, ...)]
            words = start.view(f"V{start.itemsize}")  # Strided views lose types such as bf16.
            shape_, strides = (*shape, *start.shape[rank:]), (*steps, *start.strides[rank:])
            return as_strided(words, shape_, strides, writeable=False).view(start.dtype)

        return move(view, value)


def _is_linear(map: AffineMap) -> bool:
    return all(isinstance(atom, Dim) for result in map.results for atom in result.linear.terms)


def _loop_sizes(maps: Sequence[AffineMap], shapes: Sequence[Shape]) -> list[int]:
    found: dict[int, tuple[int, int]] = {}
    for operand, (map, shape) in enumerate(zip(maps, shapes, strict=True)):
        for result, size in zip(map.results, shape, strict=False):
            if isinstance(result, Dim):
                known, by = found.setdefault(result.position, (size, operand))
                if known != size:
                    raise Trap(
                        f"has sizes that disagree: loop d{result.position} has {known} trips"
                        f" by operand {by}, and {size} by operand {operand}"
                    )
    return [found[dim][0] for dim in sorted(found)]


def _check_bounds(map: AffineMap, shape: Shape, sizes: Sequence[int]) -> None:
    """Check all that a map picks, also from an operand that the body never reads."""
    extremes: list[Any] = []
    for result in map.results:
        terms, constant = result.linear
        reaches = [f * (sizes[a.position] - 1) for a, f in terms.items() if isinstance(a, Dim)]
        if len(reaches) == len(terms):
            low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
            extremes.append(constant + (low if constant + low < 0 else high))
        else:
            counts = [size if dim in result.dims else 1 for dim, size in enumerate(sizes)]
            extremes.append(as_function(result, map.dims)(np.ix_(*(np.arange(n) for n in counts))))
    checked_indices(extremes, shape)


def _is_one_to_one(map: AffineMap, shape: Shape, nest: Nest) -> bool:
    """Whether different lanes pick different elements, whatever the ordered loops do."""
    if map.used_dims != frozenset(nest.lanes):
        return False
    touched = np.zeros(shape[: len(map.results)], np.bool_)
    touched[nest.key(map, shape)] = True
    return np.count_nonzero(touched) == math.prod(nest.lane_shape)


class _Runner:
    """Runs one op. Its `plain` loops index each output directly, so their trips never collide."""

    def __init__(self, op: linalg.Structured) -> None:
        self.op, self.maps, self.first_output = op, op.maps, len(op.inputs)
        self.has_lanes = runs_on_lanes(op.body)
        self.captures = op.captures()
        self.is_shaped = [isinstance(value.type, ShapedType) for value in op.operands]
        arguments = (op.block_argument(operand) for operand in range(len(op.slots)))
        self.is_read = [bool(argument and argument.uses) for argument in arguments]
        self.output_maps = self.maps[self.first_output :]
        self.parallel = [d for d, kind in enumerate(op.iterators) if kind == linalg.PARALLEL]
        self.plain = [
            dim
            for dim in range(len(op.iterators))
            if self.output_maps and all(Dim(dim) in map.results for map in self.output_maps)
        ]

    def __call__(self, frame: Frame, *operands: Any) -> list[Any]:
        sizes = _loop_sizes(self.maps, [operand.shape for operand in operands])
        outputs = operands[self.first_output :]
        if 0 not in sizes:
            for map, operand in zip(self.maps, operands, strict=True):
                if map.positions is None:
                    _check_bounds(map, operand.shape, sizes)
            if self._has_hazard(frame, operands):
                nest, live = Nest(sizes, ()), True
            else:
                nest, live = self._nest(sizes, outputs), not self.has_lanes
            frame.values[self.op] = nest
            outputs = self._run(frame, nest, operands, live)
            del frame.values[self.op]
        return [output for output in outputs if not isinstance(output, Buffer)]

    def _has_hazard(self, frame: Frame, operands: Sequence[Any]) -> bool:
        """Whether one trip may touch memory that another writes, other than through its output."""
        accesses = [*zip(operands, self.maps, strict=True)]
        accesses += [(frame.values[value], None) for value in self.captures]
        for position in range(self.first_output, len(operands)):
            output, map = accesses[position]
            if not isinstance(output, Buffer):
                continue
            if output.overlaps_itself():
                return True
            for index, (other, other_map) in enumerate(accesses):
                if index != position and isinstance(other, Buffer) and output.overlaps(other):
                    same = other.data.__array_interface__ == output.data.__array_interface__
                    if not (same and map and other_map is map and map.is_permutation):
                        return True
        return False

    def _nest(self, sizes: Sequence[int], outputs: Sequence[Any]) -> Nest:
        if not self.has_lanes:
            return Nest(sizes, ())
        widest = Nest(sizes, sorted({*self.plain, *self.parallel}))
        pairs = zip(self.output_maps, outputs, strict=True)
        if widest.lanes == self.plain or all(_is_one_to_one(m, x.shape, widest) for m, x in pairs):
            return widest
        return Nest(sizes, self.plain)

    def _run(self, frame: Frame, nest: Nest, operands: Sequence[Any], live: bool) -> list[Any]:
        """With `live`, buffers are read and written on each trip, as the body may touch them."""
        accesses = [
            _Access(
                nest,
                map if self.is_shaped[i] else None,
                operand,
                read=self.is_read[i],
                written=i >= self.first_output,
                live=live,
            )
            for i, (map, operand) in enumerate(zip(self.maps, operands, strict=True))
        ]
        outputs, body = accesses[self.first_output :], self.op.body
        for point in np.ndindex(*(nest.sizes[dim] for dim in nest.ordered)):
            nest.point = point
            yielded = frame.run(body, [access.read() for access in accesses])
            for output, value in zip(outputs, yielded, strict=True):
                output.write(value)
        for value in (*body.entry.arguments, *(v for op in body.entry for v in op.values)):
            frame.values.pop(value, None)  # Each may be as large as an operand.
        return [output.finish() for output in outputs]


class _Access:
    """One operand during one run, in the cheapest of three ways that is right.

    It is *held* as one value for all lanes, *spread* as a view with an entry for each trip, or
    indexed anew on each trip. A scalar has no map.
    """

    def __init__(
        self,
        nest: Nest,
        map: AffineMap | None,
        whole: Any,
        *,
        read: bool,
        written: bool,
        live: bool,
    ) -> None:
        self.nest, self.whole = nest, whole
        self.held: Any = whole
        self.spread: Any = None
        self.is_indexed = False
        if map is None:
            return
        self.map, self.is_read = map, read
        self.shape: Shape = whole.shape
        is_buffer = isinstance(whole, Buffer)
        varies = not map.used_dims.isdisjoint(nest.ordered)
        if (is_buffer and live) or (varies and (written or not _is_linear(map))):
            self.is_indexed = True
            if written and not is_buffer:
                self.whole = Grid(whole)
        elif read and not _is_linear(map):
            self.held = take(whole, nest.key(map, whole.shape))
        elif read:
            spread = nest.spread(whole[...] if is_buffer else whole, map)
            if varies:
                self.spread = spread
            else:
                self.held = take(spread, (0,) * len(nest.ordered))

    def read(self) -> Any:
        if self.spread is not None:
            return take(self.spread, self.nest.point)
        if self.is_indexed and self.is_read:
            return take(self.whole, self.nest.key(self.map, self.shape))
        return self.held

    def write(self, value: Any) -> None:
        if self.is_indexed:
            self.whole[self.nest.key(self.map, self.shape)] = value
        else:
            self.held = value

    def finish(self) -> Any:
        """The output after the last trip."""
        nest, whole = self.nest, self.whole
        if self.is_indexed:
            return whole.value() if isinstance(whole, Grid) else whole
        positions = self.map.positions
        if positions is not None and len(positions) == len(nest.lanes) > 0:
            order = [nest.lanes.index(dim) for dim in positions]
            key, value = ..., transpose(broadcast(self.held, nest.lane_shape), order)
            if not isinstance(whole, Buffer):
                return value
        else:
            key, value = nest.key(self.map, self.shape), self.held
        target = whole if isinstance(whole, Buffer) else Grid(whole)
        target[key] = value
        return target.value() if isinstance(target, Grid) else target


@rule(linalg.Structured)
def structured(op: linalg.Structured) -> Run:
    return _Runner(op)


@rule(linalg.LoopIndex)
def loop_index(op: linalg.LoopIndex) -> Run:
    owner, dim = op.enclosing(linalg.Structured), op.dim
    assert owner

    def run(frame: Frame) -> Any:
        return frame.values[owner][dim]

    return run
