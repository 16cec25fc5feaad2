"""Give a loop's tiles several buffers, which its trips take in turn."""

from collections.abc import Container

from terrace.dialects import arith, scf, vector
from terrace.ir import AnyValue, Builder, Operation, Value
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.types import I32, INDEX, MemRefType
from terrace.transforms.pipelining.tiles import Load, Store, TileLoop


def rotate(found: TileLoop, count: int, early: Container[Operation]) -> None:
    """The stores that will run `early` get a counter of their own, so that none is handed on."""
    filling, using = _add_slot(found.loop, count), _add_slot(found.loop, count)
    for tile in found.tiles:
        type = tile.typed(MemRefType).type
        tile.retype(type.with_shape((count, *type.shape)))
        for user in tile.users:
            assert isinstance(user, Load | Store)
            add_leading_index(user, filling if user in early else using)


def _add_slot(loop: scf.For, count: int) -> AnyValue:
    """Carry the number of the trip modulo `count`. That is cheaper than a division."""
    body, slot = loop.body.entry, carry(loop, arith.constant(Builder.before(loop), 0, I32), "slot")
    hand_on(slot, following_slot(Builder.before(body.terminator), slot, count)[0])
    return Builder(body, body.first, loop.location).add(arith.IndexCast(slot, INDEX)).result


def following_slot(b: Builder, slot: AnyValue, count: int) -> tuple[AnyValue, AnyValue]:
    """The next of `count` slots, and whether that is the first again."""
    zero, one, end = (arith.constant(b, number, I32) for number in (0, 1, count))
    following = b.add(arith.AddI(slot, one)).result
    wraps = b.add(arith.CmpI("sge", following, end)).result
    return b.add(arith.Select(wraps, zero, following)).result, wraps


def carry(loop: scf.For, first: AnyValue, name: str) -> AnyValue:
    """Give the loop one more argument and result. It stays as it is, until `hand_on`."""
    body = loop.body.entry
    argument = body.add_argument(first.type)
    argument.name = name
    body.terminator.set_operands([*body.terminator.operands, argument], [argument.index])
    loop.set_operands([*loop.operands, first], [1, 1, 1, argument.index])
    loop.values = (*loop.values, Value(first.type, loop, len(loop.values)))
    return argument


def hand_on(argument: AnyValue, following: AnyValue) -> None:
    """Say what a loop's argument is on the next trip."""
    assert argument.block
    argument.block.terminator.slots[argument.index - 1].set(following)


def add_leading_index(access: Load | Store, index: AnyValue) -> None:
    field = 2 if isinstance(access, Store) else 1  # Only single operands precede the indices.
    operands, segments, rank = access.operands, list(access.segments), len(access.indices)
    operands.insert(field, index)
    segments[field] += 1
    access.set_operands(operands, segments)
    if isinstance(access, vector.TransferRead | vector.TransferWrite):
        shifted = [Dim(dim + 1) for dim in range(rank)]
        results = [result.substitute(shifted) for result in access.permutation_map.results]
        access.properties["permutation_map"] = AffineMap.of(rank + 1, results)
