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
            _add_leading_index(user, filling if user in early else using)


def _add_slot(loop: scf.For, count: int) -> AnyValue:
    """Carry the number of the trip modulo `count`. That is cheaper than a division."""
    body, outside = loop.body.entry, Builder.before(loop)
    zero, one, end = (arith.constant(outside, number, I32) for number in (0, 1, count))
    slot, b = body.add_argument(I32), Builder.before(body.terminator)
    slot.name = "slot"
    following = b.add(arith.AddI(slot, one)).result
    is_inside = b.add(arith.CmpI("slt", following, end)).result
    wrapped = b.add(arith.Select(is_inside, following, zero)).result
    body.terminator.set_operands([*body.terminator.operands, wrapped], [slot.index])
    loop.set_operands([*loop.operands, zero], [1, 1, 1, slot.index])
    loop.values = (*loop.values, Value(I32, loop, len(loop.values)))
    return Builder(body, body.first, loop.location).add(arith.IndexCast(slot, INDEX)).result


def _add_leading_index(access: Load | Store, index: AnyValue) -> None:
    field = 2 if isinstance(access, Store) else 1  # Only single operands precede the indices.
    operands, segments, rank = access.operands, list(access.segments), len(access.indices)
    operands.insert(field, index)
    segments[field] += 1
    access.set_operands(operands, segments)
    if isinstance(access, vector.TransferRead | vector.TransferWrite):
        shifted = [Dim(dim + 1) for dim in range(rank)]
        results = [result.substitute(shifted) for result in access.permutation_map.results]
        access.properties["permutation_map"] = AffineMap.of(rank + 1, results)
