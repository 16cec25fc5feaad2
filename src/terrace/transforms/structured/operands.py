"""Changing what a generic op reads, in place."""

from collections.abc import Sequence

from terrace.analysis.nests import Access, accesses, bounds_all_loops, inputs, outputs
from terrace.dialects import arith, linalg
from terrace.ir import AnyValue, Builder, Use
from terrace.ir.affine import Dim, Expr
from terrace.ir.types import element_type
from terrace.transforms.structured import build


def _set_accesses(op: linalg.Generic, ins: Sequence[Access], outs: Sequence[Access]) -> None:
    op.set_operands([access.value for access in (*ins, *outs)], (len(ins), len(outs)))
    op.indexing_maps = tuple(access.map for access in (*ins, *outs))


def set_access(op: linalg.Generic, position: int, access: Access) -> None:
    op.slots[position].set(access.value)
    op.indexing_maps = (*op.maps[:position], access.map, *op.maps[position + 1 :])
    op.body.entry.arguments[position].retype(element_type(access.value.type))


def widen_element(op: linalg.Generic, position: int) -> None:
    """Have the body extend an input's elements to their present type, ahead of a narrower input."""
    block = op.body.entry
    element = block.arguments[position]
    readers = list(element.uses)
    wide = Builder(block, block.first).add(arith.ExtF(element, element.type)).result
    for use in readers:
        use.set(wide)


def add_input(op: linalg.Generic, access: Access) -> AnyValue:
    """The body's name for the element that `access` reads, which becomes an input if need be."""
    ins = inputs(op)
    if access in ins:
        return op.body.entry.arguments[ins.index(access)]
    _set_accesses(op, [*ins, access], outputs(op))
    return op.body.entry.add_argument(element_type(access.value.type), len(ins))


def can_remove(op: linalg.Generic, position: int) -> bool:
    """Whether the other operands still give every loop its trip count."""
    return bounds_all_loops(op.maps[:position] + op.maps[position + 1 :], len(op.iterators))


def remove_input(op: linalg.Generic, position: int) -> None:
    ins = inputs(op)
    del ins[position]
    _set_accesses(op, ins, outputs(op))
    op.body.entry.erase_argument(position)


def _producer_indices(use: Use) -> tuple[linalg.Generic, list[Expr]]:
    """The elementwise op that makes an operand, and its loops' indices in the user's terms."""
    producer, consumer = use.value.owner, use.op
    assert isinstance(producer, linalg.Generic) and isinstance(consumer, linalg.Generic)
    written = outputs(producer)[use.value.index].map.positions or ()
    read = consumer.maps[use.index].results
    return producer, [read[written.index(loop)] for loop in range(len(written))]


def _producer_inputs(use: Use, loops: int) -> list[Access]:
    producer, indices = _producer_indices(use)
    return [Access(value, each.substitute(indices, loops)) for value, each in inputs(producer)]


def can_inline(op: linalg.Generic, use: Use) -> bool:
    """Whether `op` keeps its trip counts without this input, which an elementwise op makes."""
    others = [access for i, access in enumerate(accesses(op)) if i != use.index]
    count = len(op.iterators)
    added = _producer_inputs(use, count)
    producer, indices = _producer_indices(use)
    for old, new in zip(inputs(producer), added, strict=True):
        for before, after in zip(old.map.results, new.map.results, strict=True):
            # `x[i + j]` read at j = 0 would become `x[i]`, and so claim all of x for the loop i.
            was_whole = isinstance(before, Dim) and indices[before.position] is after
            if isinstance(after, Dim) and not was_whole:
                return False
    return bounds_all_loops((access.map for access in others + added), count)


def inline_producer(op: linalg.Generic, use: Use) -> None:
    """Compute an input's elements in the body, in place of reading them."""
    producer, indices = _producer_indices(use)
    position, result, block = use.index, use.value.index, op.body.entry
    elements = [add_input(op, access) for access in _producer_inputs(use, len(op.iterators))]
    body = producer.body.clone({})
    build.replace_indices(body, indices)
    for argument, element in zip(body.entry.arguments, elements, strict=False):
        argument.replace_uses(element)
    block.arguments[position].replace_uses(body.entry.terminator.operands[result])
    body.entry.terminator.erase()
    b = Builder(block, block.first)
    for inner in body.entry:
        b.add(inner.detach())
    remove_input(op, position)
