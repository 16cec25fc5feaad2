"""Sorting, and selecting the first few elements, with one task for each row.

A sort orders only what it compares, with each element's position, and then fetches the results that
are used. If only their first elements are used, as in torch-mlir's `topk`, it keeps no others.
"""

from collections.abc import Callable, Mapping, Sequence

from terrace.analysis.nests import is_number
from terrace.analysis.shapes import Extent
from terrace.dialects import arith, scf, tensor, tm_tensor
from terrace.dialects.mixed import Index
from terrace.dialects.tm_tensor import Comparison
from terrace.ir import AnyValue, Builder, Region, Value
from terrace.ir.pipeline import Context
from terrace.ir.types import (
    DYNAMIC,
    I32,
    I64,
    INDEX,
    FloatType,
    IntegerType,
    RankedTensorType,
    Type,
)
from terrace.transforms.decompose.building import Values, binary
from terrace.transforms.import_torch import orders
from terrace.transforms.import_torch.building import (
    Cut,
    compare,
    either,
    in_tasks,
    load,
    require_equal,
    select,
    store,
)
from terrace.transforms.import_torch.orders import Precedes, Reader, Run
from terrace.transforms.import_torch.origins import Element, loops_of, origin_of, over_dimension
from terrace.transforms.indices import add, minimum, sizes_of, subtract, typed_sizes
from terrace.transforms.structured import build
from terrace.transforms.structured.tiles import Span

_MOST_INSERTED = 64
"""To keep more items in order by insertion costs more than to sort the whole row."""

Along = Callable[[Index], list[Index]]
"""From a position in a task's row to the indices in a whole tensor."""
Method = Callable[[Builder, Along], Reader]


def lower_sort(op: tm_tensor.Sort, b: Builder, context: Context) -> Values:
    dim, sizes = op.dimension, sizes_of(b, op.outputs[0])
    for output in op.outputs[1:]:
        for d in range(len(sizes)):
            require_equal(b, op, Extent(op.outputs[0], d), Extent(output, d))
    length, kept = sizes[dim], _used_length(op, b, sizes[dim])
    used = [result.index for result in op.results if result.uses]
    if not used or 0 in sizes:
        return op.outputs

    pairs = op.region.entry.arguments
    compared = [i for i in range(len(op.outputs)) if pairs[2 * i].uses or pairs[2 * i + 1].uses]
    keys = [op.outputs[i] for i in compared]
    counter = I32 if isinstance(length, int) and length < 1 << 31 else I64
    types = [*(key.type.element for key in keys), counter]
    precedes = _precedes(op.region, compared)

    def run(at: Along, start: Index, count: Index) -> Run:
        def item(b: Builder, i: AnyValue) -> Values:
            position = add(b, start, i)
            return [*load(b, keys, *at(position)), _as_integer(b, position, counter)]

        return Run(count, item)

    def few(b: Builder, at: Along) -> Reader:
        rest = run(at, kept, subtract(b, length, kept))
        return orders.by_insertion(b, run(at, 0, kept), rest, types, precedes)

    def many(b: Builder, at: Along) -> Reader:
        whole, plain = run(at, 0, length), tm_tensor.comparison(op.region)
        if not plain or not (key_type := _key_type(types[0])):
            return orders.by_merging(b, [whole], types, precedes)

        def item(b: Builder, i: AnyValue) -> Values:
            number, position = whole.read(b, i)
            return [_key(b, number, plain, key_type), position]

        return orders.by_digits(b, Run(length, item), [key_type, counter])

    counts = [_counts_along(op.outputs[i], dim) for i in used]

    def fetch(b: Builder, at: Along, item: Values) -> Values:
        position = arith.as_index(b, item[-1])
        return [
            _as_integer(b, position, x.type.element)
            if counts_up
            else load(b, [x], *at(position))[0]
            for x, counts_up in zip((op.outputs[i] for i in used), counts, strict=True)
        ]

    sizes[dim] = kept
    dests: list[AnyValue] = []
    for type in (op.outputs[i].type for i in used):
        shape = list(type.shape)
        if kept is not length:
            shape[dim] = kept if isinstance(kept, int) else DYNAMIC
        dests.append(build.empty(b, typed_sizes(b, sizes, shape), type.element))
    results = list[AnyValue](op.outputs)
    for i, result in zip(used, _fill_rows(b, dests, dim, few, many, fetch), strict=True):
        results[i] = result
    return results


def lower_top_k(op: tm_tensor.TopK, b: Builder, context: Context) -> Values:
    """What the outputs hold at first competes too. Of equal values the lower index wins."""
    source, dim, types = op.inputs[0], op.dimension, [x.type.element for x in op.outputs]
    for d in range(source.type.rank):
        require_equal(b, op, Extent(source, d), Extent(op.inputs[-1], d))
        require_equal(b, op, Extent(op.outputs[0], d), Extent(op.outputs[1], d))
        if d != dim:
            require_equal(b, op, Extent(source, d), Extent(op.outputs[0], d))
    if 0 in op.outputs[0].type.shape:
        return op.outputs
    length, kept = (sizes_of(b, x)[dim] for x in (source, op.outputs[0]))
    wins = _precedes(op.region, [0])

    def precedes(b: Builder, x: Values, y: Values) -> AnyValue:
        ties = compare(b, wins(b, y, x), "ult", compare(b, x[1], "slt", y[1]))
        return binary(b, arith.OrI, wins(b, x, y), ties)

    def runs(at: Along) -> tuple[Run, Run]:
        def offered(b: Builder, i: AnyValue) -> Values:
            item = load(b, op.inputs, *at(i))
            return item if len(item) == 2 else [*item, _as_integer(b, i, types[1])]

        def held(b: Builder, i: AnyValue) -> Values:
            return load(b, op.outputs, *at(i))

        return Run(kept, held), Run(length, offered)

    return _fill_rows(
        b,
        [build.empty_like(b, output) for output in op.outputs],
        dim,
        lambda b, at: orders.by_insertion(b, *runs(at), types, precedes),
        lambda b, at: orders.by_merging(b, runs(at), types, precedes),
        lambda b, at, item: item,
    )


def _fill_rows(
    b: Builder,
    dests: Values,
    dim: int,
    few: Method,
    many: Method,
    fetch: Callable[[Builder, Along, Values], Values],
) -> Values:
    """Order each row's items by the method that suits its length; `fetch` makes results of one."""
    sizes = sizes_of(b, dests[0])
    length, cuts = sizes[dim], {d: Cut(size, 1) for d, size in enumerate(sizes) if d != dim}

    def filled(b: Builder, method: Method) -> Values:
        def task(b: Builder, spans: Mapping[int, Span], rows: Values) -> Values:
            def at(i: Index) -> list[Index]:
                return [spans[d].start if d in spans else i for d in range(len(sizes))]

            def write(b: Builder, i: AnyValue, rows: Values) -> Values:
                here = (i if d == dim else 0 for d in range(len(sizes)))
                return store(b, fetch(b, at, ordered(b, i)), rows, *here)

            ordered = method(b, at)
            return scf.loop(b, 0, length, 1, rows, write)

        return in_tasks(b, dests, cuts, task)

    if isinstance(length, int):
        return filled(b, few if length <= _MOST_INSERTED else many)
    is_short = compare(b, length, "sle", _MOST_INSERTED)
    return either(b, is_short, lambda b: filled(b, few), lambda b: filled(b, many))


def _used_length(op: tm_tensor.Sort, b: Builder, length: Index) -> Index:
    """How much of each row is used. What only asks for a size is given the unsorted tensor."""
    end = 0
    for result, output in zip(op.results, op.outputs, strict=True):
        for use in list(result.uses):
            if isinstance(use.op, tensor.Dim):
                use.set(output)
    for user in (user for result in op.results for user in result.users):
        if not isinstance(user, tensor.ExtractSlice):
            return length
        offset, size, stride = (each[op.dimension] for each in user.slice)
        offset, size = _at_most(offset), _at_most(size)
        if offset is None or size is None or stride != 1:
            return length
        end = max(end, max(offset, 0) + max(size, 1))
    return minimum(b, length, end)


def _at_most(index: Index) -> int | None:
    """A bound on a constant, or on a minimum with one, as torch-mlir clamps a slice to a size."""
    while isinstance(index, Value) and index.type in (INDEX, I64):
        if isinstance(op := index.owner, arith.MinSI):
            return arith.constant_int(op.rhs)
        if not isinstance(op, arith.IndexCast):
            break
        index = op.operand
    return arith.constant_int(index)


def _counts_along(value: AnyValue, dim: int) -> bool:
    """Whether each element is its own index along `dim`, so that none need be stored."""
    places = [over_dimension(value, d) for d in range(value.typed(RankedTensorType).type.rank)]
    origin = origin_of(value, places)
    return not isinstance(origin, Element | int) and loops_of(origin) == loops_of(places[dim])


def _as_integer(b: Builder, index: Index, type: Type) -> AnyValue:
    value = arith.as_value(b, index)
    return value if type is INDEX else b.add(arith.IndexCast(value, type)).result


def _precedes(region: Region, compared: Sequence[int]) -> Precedes:
    """A strict order from a region, strict or not. Items start with the operands in `compared`."""
    block, plain = region.entry, tm_tensor.comparison(region)

    def holds(b: Builder, xs: Values, ys: Values) -> AnyValue:
        arguments: list[AnyValue] = list(block.arguments)  # Unused ones may stand for themselves.
        for operand, x, y in zip(compared, xs, ys, strict=False):
            arguments[2 * operand : 2 * operand + 2] = x, y
        return b.inline(block, arguments)[0]

    def precedes(b: Builder, xs: Values, ys: Values) -> AnyValue:
        if not plain:
            return compare(b, holds(b, ys, xs), "ult", holds(b, xs, ys))
        low, high = (ys[0], xs[0]) if plain.descends else (xs[0], ys[0])
        if not isinstance(low.type, FloatType):
            return compare(b, low, "slt" if plain.is_signed else "ult", high)
        tests = arith.CmpF("ult", low, high), arith.CmpF("ord", low, low)
        return binary(b, arith.AndI, *(b.add(test).result for test in tests))

    return precedes


def _key_type(type: Type) -> IntegerType | None:
    if type is INDEX:
        return I64
    return (
        IntegerType(max(type.width, 8))
        if is_number(type) and isinstance(type, FloatType | IntegerType)
        else None
    )


def _key(b: Builder, number: AnyValue, order: Comparison, integer: IntegerType) -> AnyValue:
    """An unsigned integer that ascends as the number's place in the order does."""
    top = 1 << (integer.width - 1)

    def bitwise(kind: type[arith.Binary], x: AnyValue, bits: int) -> AnyValue:
        return binary(b, kind, x, arith.constant(b, bits, integer))

    if isinstance(number.type, FloatType):
        # The magnitude, negated if the sign is set, so that both zeros are equal.
        bits, zero = b.add(arith.Bitcast(number, integer)).result, arith.constant(b, 0, integer)
        size = bitwise(arith.AndI, bits, top - 1)
        key = select(b, compare(b, bits, "slt", zero), [binary(b, arith.SubI, zero, size)], [size])
        is_nan = b.add(arith.CmpF("uno", number, number)).result
        [key] = select(b, is_nan, [arith.constant(b, top - 1, integer)], key)
    elif number.type is INDEX:
        key = _as_integer(b, number, integer)
    elif number.type is not integer:
        key = b.add((arith.ExtSI if order.is_signed else arith.ExtUI)(number, integer)).result
    else:
        key = number
    return bitwise(arith.XOrI, key, (-top if order.is_signed else 0) ^ -order.descends)
