"""What a structured op's maps and body say about its loop nest."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

from terrace.analysis import pairs
from terrace.dialects import arith, linalg
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.affine import AffineMap, Binary, Const, Dim, Expr
from terrace.ir.types import (
    DYNAMIC,
    I32,
    FloatType,
    IndexType,
    IntegerType,
    MemRefType,
    RankedTensorType,
    Type,
)

NOMINAL_SIZE = 512
"""What cost models take a dynamic size to be."""

COMBINERS: dict[type[Operation], str] = {
    arith.AddF: "add",
    arith.AddI: "add",
    arith.MulF: "mul",
    arith.MulI: "mul",
    arith.MaximumF: "maximumf",
    arith.MinimumF: "minimumf",
    arith.MaxNumF: "maxnumf",
    arith.MinNumF: "minnumf",
    arith.MaxSI: "maxsi",
    arith.MinSI: "minsi",
    arith.MaxUI: "maxui",
    arith.MinUI: "minui",
    arith.AndI: "and",
    arith.OrI: "or",
    arith.XOrI: "xor",
}
"""The ops that are associative and commutative, up to rounding, with their vector kinds."""

WIDENINGS = (arith.ExtF, arith.ExtSI, arith.ExtUI)

_MAY_FAULT = Effects.PARTIAL | Effects.FAULT


class Access(NamedTuple):
    """An operand, and the map from loop indices to its elements."""

    value: AnyValue
    map: AffineMap

    @property
    def shape(self) -> tuple[int, ...]:
        type = self.value.type
        return type.shape if isinstance(type, RankedTensorType | MemRefType) else ()


_access_of: Callable[[tuple[AnyValue, AffineMap]], Access] = partial(
    cast("Any", tuple).__new__, Access
)
"""Several times quicker than the constructor, which is written in Python."""


def accesses(op: linalg.Structured) -> list[Access]:
    return list(map(_access_of, zip(op.operands, op.maps, strict=False)))


def inputs(op: linalg.Structured) -> list[Access]:
    return accesses(op)[: op.segments[0]]


def outputs(op: linalg.Structured) -> list[Access]:
    return accesses(op)[op.segments[0] :]


def loops(op: linalg.Structured, kind: str) -> list[int]:
    return [loop for loop, iterator in enumerate(op.iterators) if iterator == kind]


def loop_sizes(op: linalg.Structured) -> tuple[int, ...]:
    """Each loop's trip count, or DYNAMIC."""
    return _loop_sizes(len(op.iterators), op.maps, tuple([use.value.type for use in op.slots]))


@lru_cache(4096)
def _loop_sizes(
    count: int, maps: tuple[AffineMap, ...], types: tuple[Type, ...]
) -> tuple[int, ...]:
    sizes = [DYNAMIC] * count
    for each, type in zip(maps, types, strict=True):
        shape = type.shape if isinstance(type, RankedTensorType | MemRefType) else ()
        for expr, size in zip(each.results, shape, strict=True):
            if isinstance(expr, Dim) and size != DYNAMIC:
                sizes[expr.position] = size
    return tuple(sizes)


def nominal(size: int) -> int:
    return NOMINAL_SIZE if size == DYNAMIC else size


def nominal_count(sizes: Iterable[int]) -> int:
    return math.prod(map(nominal, sizes))


def bounds_all_loops(maps: Iterable[AffineMap], count: int) -> bool:
    """Whether each of `count` loops takes its trip count from some dimension."""
    return len({e for each in maps for e in each.results if isinstance(e, Dim)}) == count


def blocking(expr: Expr) -> tuple[int, int] | None:
    """The loop and the block size, if `expr` is a loop's index floordiv or mod a constant."""
    match expr:
        case Binary("floordiv" | "mod", Dim(loop), Const(size)) if size > 0:
            return loop, size
        case _:
            return None


def blocked_loops(op: linalg.Structured) -> set[int]:
    """The loops that some operand is indexed by in blocks."""
    return {block[0] for each in op.maps for e in each.results if (block := blocking(e))}


def granules(op: linalg.Structured) -> dict[int, int]:
    """The loops that can be cut into tiles, each with what a tile's size must be a multiple of."""
    return _granules(len(op.iterators), op.maps).copy()


def cuttable_parallel_loops(op: linalg.Structured) -> tuple[int, ...]:
    return _cuttable_parallel_loops(op.iterators, op.maps)


@lru_cache(4096)
def _cuttable_parallel_loops(
    iterators: tuple[str, ...], maps: tuple[AffineMap, ...]
) -> tuple[int, ...]:
    return tuple(i for i in _granules(len(iterators), maps) if iterators[i] == linalg.PARALLEL)


@lru_cache(4096)
def _granules(count: int, maps: tuple[AffineMap, ...]) -> dict[int, int]:
    found = dict.fromkeys(range(count), 1)
    for expr in (expr for each in maps for expr in each.results):
        terms, constant = expr.linear
        if block := blocking(expr):
            if block[0] in found:
                found[block[0]] = math.lcm(found[block[0]], block[1])
        elif constant < 0 or not all(isinstance(a, Dim) and f > 0 for a, f in terms.items()):
            found = {loop: size for loop, size in found.items() if loop not in expr.dims}
    return found


def _holds_numbers(type: Type) -> bool:
    if isinstance(type, RankedTensorType):
        return type.encoding is None and is_number(type.element)
    return is_number(type)


def is_number(type: Type) -> bool:
    if isinstance(type, FloatType):
        return type.name in ("f16", "bf16", "f32", "f64")
    if isinstance(type, IntegerType):
        return not type.signedness and type.width in (1, 8, 16, 32, 64)
    return isinstance(type, IndexType)


def is_on_tensors(op: linalg.Structured) -> bool:
    """Whether this computes plain tensors of numbers, and can do nothing else but fault."""
    if not op.values or not _is_plain(op.maps, *[use.value.type for use in op.slots]):
        return False
    for inner in op.walk()[1:]:
        if inner.regions and isinstance(inner, linalg.Structured):
            return False
        if inner.own_effects() not in _MAY_FAULT:
            return False
    return True


@lru_cache(4096)
def _is_plain(maps: tuple[AffineMap, ...], *types: Type) -> bool:
    return all(map(_holds_numbers, types)) and not any(each.symbols for each in maps)


def is_regular(op: linalg.Generic) -> bool:
    """Whether this is on tensors, and each trip of its parallel loops has outputs of its own."""
    return owns_outputs(op) and is_on_tensors(op)


def owns_outputs(op: linalg.Generic) -> bool:
    """Whether each output's map is one-to-one on the parallel loops, and uses no other loop."""
    return _cover(op.maps[op.segments[0] :], op.iterators)


@lru_cache(4096)
def _cover(written: tuple[AffineMap, ...], iterators: tuple[str, ...]) -> bool:
    parallel = [loop for loop, kind in enumerate(iterators) if kind == linalg.PARALLEL]
    for each in written:
        covered = [e.position for e in each.results if isinstance(e, Dim)]
        blocks = [block for e in each.results if (block := blocking(e))]
        if len(set(each.results)) != len(covered) + len(blocks):
            return False
        covered += (loop for loop, size in set(blocks) if blocks.count((loop, size)) == 2)
        if sorted(covered) != parallel or sorted(each.used_dims) != parallel:
            return False
    return True


def is_elementwise(op: linalg.Generic) -> bool:
    """Whether each element of each result is computed afresh from the inputs alone."""
    count = op.segments[0]
    return (
        all(each.is_permutation for each in op.maps[count:])
        and not any(argument.uses for argument in op.body.entry.arguments[count:])
        and is_regular(op)
    )


def computation(op: linalg.Generic) -> list[Operation]:
    """The ops of the body, apart from constants and the terminator."""
    return [inner for inner in op.walk()[1:-1] if not isinstance(inner, arith.Constant)]


def only_moves(op: linalg.Generic) -> bool:
    """Whether this is a fill, a copy, a broadcast or a transpose."""
    return len(op.values) == 1 and not computation(op) and is_elementwise(op)


class Combiner(NamedTuple):
    """An output's update, `op(accumulator, term)`."""

    op: Operation
    term: AnyValue

    @property
    def kind(self) -> str:
        return COMBINERS[type(self.op)]

    @property
    def rounds(self) -> bool:
        """Whether another order can give another result."""
        return isinstance(self.op, (arith.AddF, arith.MulF))


def combiners(op: linalg.Generic) -> list[Combiner] | None:
    """One for each output, if each only folds terms that no accumulator takes part in."""
    block, found = op.body.entry, list[Combiner]()
    accumulators = block.arguments[len(op.inputs) :]
    for accumulator, yielded in zip(accumulators, block.terminator.operands, strict=True):
        update = yielded.producer
        if not update or type(update) not in COMBINERS or accumulator.users != [update]:
            return None
        if len(accumulator.uses) > 1 or len(yielded.uses) > 1:
            return None
        found.append(Combiner(update, next(v for v in update.operands if v is not accumulator)))
    return found


def is_contraction(op: linalg.Generic) -> bool:
    """Whether this sums products of two tensors' elements, each perhaps widened first."""
    return (sums_products(op) or sums_pairs(op)) and is_regular(op)


def sums_pairs(op: linalg.Generic) -> bool:
    """Whether this sums the dot products of two tensors' elements, which are pairs."""
    if op.segments != (2, 1) or op.outputs[0].type.element is not I32:
        return False
    if linalg.REDUCTION not in op.iterators:
        return False
    found = combiners(op)
    words = pairs.factors(found[0].term) if found and found[0].kind == "add" else None
    only = len(computation(op)) == pairs.STEPS + 1
    return only and words == tuple(op.body.entry.arguments[:2])


def sums_products(op: linalg.Generic) -> bool:
    """Whether the body only adds the product of its two inputs, each perhaps widened first."""
    if op.segments != (2, 1) or linalg.REDUCTION not in op.iterators:
        return False
    found = combiners(op)
    product = found[0].term.producer if found and found[0].kind == "add" else None
    if not isinstance(product, (arith.MulF, arith.MulI)):
        return False
    casts = [v.producer for v in product.operands if isinstance(v.producer, WIDENINGS)]
    factors = {
        v.producer.operand if isinstance(v.producer, WIDENINGS) else v for v in product.operands
    }
    return (
        factors == set(op.body.entry.arguments[:2])
        and len(computation(op)) == 2 + len(casts)
        and product.result.type is not IntegerType(1)
    )
