"""Keeps, for each thread, the values and the private memory that live across a barrier.

A number gets an array with a cell for each thread. A constant or a view is computed again. That
is sound because a definition dominates its uses: when a view is used, its operands still have the
values that it was made from.
"""

from collections.abc import Sequence

from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, gpu, memref
from terrace.dialects.mixed import Index, dynamic_part, static_part
from terrace.errors import Error, UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Effects, Operation
from terrace.ir.attributes import Attribute
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import I8, ComplexType, MemRefType, Type, VectorType
from terrace.system import ALIGNMENT
from terrace.transforms.indices import multiply
from terrace.transforms.scratch import frees_if_local
from terrace.transforms.sink import describe


class Storage:
    """Arrays that last as long as a block runs. `b` adds to the block's prologue."""

    def __init__(self, kernel: gpu.Func, b: Builder, threads: Index) -> None:
        self.kernel, self.b, self.threads = kernel, b, threads
        self.allocated: list[AnyValue] = []
        """Those that the block must free."""

    def array(self, element: Type, each: int = 1, space: Attribute | None = None) -> AnyValue:
        """An array with `each` elements for every thread."""
        size = [multiply(self.b, self.threads, each)]
        type = MemRefType(static_part(size), element, None, space)
        if type.is_static and space is None:
            kernel = self.kernel
            kernel.workgroup_attributions += 1
            end = len(kernel.function_type.inputs) + kernel.workgroup_attributions
            if "workgroup_attrib_attrs" in kernel.properties:
                del kernel.properties["workgroup_attrib_attrs"]  # Scratch is aligned anyway.
            return kernel.body.entry.add_argument(type, end - 1)
        allocation = memref.Alloc(dynamic_part(size), type, alignment=ALIGNMENT)
        self.allocated.append(self.b.add(allocation).result)
        return allocation.result

    def private(self, b: Builder, buffer: AnyValue, thread: AnyValue) -> AnyValue:
        """A thread's own stand-in for `buffer`, of the same type."""
        type = buffer.typed(MemRefType).type
        width = element_bytes(type.element)
        if not width or not type.is_static or type.layout is not None:
            raise _cannot_keep(buffer, "give it a static shape, scalar elements and no layout")
        size = -(-type.size * width // ALIGNMENT) * ALIGNMENT
        shift = arith.as_value(b, multiply(b, thread, size))
        return b.add(memref.View(self.array(I8, size, type.space), shift, (), type)).result


def carry_values(
    blocks: Sequence[Block],
    resumed: Sequence[Block],
    thread: AnyValue,
    storage: Storage,
    symbols: SymbolTable,
) -> None:
    """Rewrite `blocks` so that none of their values is live on entry to one of `resumed`."""
    own, users = set(blocks), _using_blocks(blocks)
    crossing = _crossing(blocks, set(resumed), users)
    carried: dict[AnyValue, AnyValue | None] = {}  # To its array, or to None if it is recomputed.
    pending = list(crossing)
    for value in pending:
        if value in carried or value.block not in own:
            continue
        op = value.producer
        if isinstance(op, memref.Allocation):
            if (frees := frees_if_local(op, symbols)) is None:
                raise _cannot_keep(value, "do not pass it from one trip of a loop to the next")
            for free in frees:
                free.erase()
            op.replace([private := storage.private(Builder.before(op), value, thread)])
            pending.append(private)
        elif _is_storable(value.type) and not isinstance(op, arith.Constant | gpu.Coordinate):
            carried[value] = storage.array(value.type)
        elif op and op.all_effects() in Effects.PARTIAL:
            carried[value] = None
            pending += [*op.operands, *op.captures()]
        else:
            raise _cannot_keep(value, "carry an index, and pick the buffer with arith.select")

    original = {block: [i for op in block for i in op.walk()] for block in blocks}
    recipes = {v.producer: v.producer.clone() for v in carried if v.producer and not carried[v]}
    for block in blocks:
        b = Builder(block, block.first, block.terminator.location)
        fetched: dict[AnyValue, AnyValue] = {}
        for use in (use for op in original[block] for use in op.slots):
            if use.value in carried and use.value.block is not block:
                use.set(_fetch(b, use.value, carried, recipes, fetched, thread))
    for recipe in recipes.values():
        recipe.erase()
    for value, array in carried.items():
        if array and (home := value.block):
            op = value.producer
            b = Builder.after(op) if op else Builder(home, home.first, value.location)
            b.add(memref.Store(value, array, [thread]))


def _fetch(
    b: Builder,
    wanted: AnyValue,
    carried: dict[AnyValue, AnyValue | None],
    recipes: dict[Operation, Operation],
    fetched: dict[AnyValue, AnyValue],
    thread: AnyValue,
) -> AnyValue:
    """Load or compute a carried value, unless this block already has."""
    pending = [wanted]
    while pending:
        if (value := pending[-1]) in fetched:
            pending.pop()
        elif array := carried[value]:
            fetched[value] = b.add(memref.Load(array, [thread])).result
        else:
            assert value.producer
            recipe = recipes[value.producer]
            inputs = [*recipe.operands, *recipe.captures()]
            if missing := [v for v in inputs if v in carried and v not in fetched]:
                pending += missing
            else:
                copy = b.add(recipe.clone(dict(fetched)))
                fetched.update(zip(value.producer.values, copy.values, strict=True))
    return fetched[wanted]


def _using_blocks(blocks: Sequence[Block]) -> dict[AnyValue, dict[Block, None]]:
    """For each value of these blocks, the others of them that use it."""
    own = set(blocks)
    users: dict[AnyValue, dict[Block, None]] = {}
    for block in blocks:
        for value in (use.value for op in block for inner in op.walk() for use in inner.slots):
            if value.block in own and value.block is not block:
                users.setdefault(value, {})[block] = None
    return users


def _crossing(
    blocks: Sequence[Block], resumed: set[Block], users: dict[AnyValue, dict[Block, None]]
) -> list[AnyValue]:
    """The values for which some path from the definition to a use passes a barrier."""
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.terminator.successors:
            predecessors[successor].append(block)
    found: list[AnyValue] = []
    for value, using in users.items():
        live, seen = list(using), {value.block, *using}
        for block in live:
            live += (earlier for earlier in predecessors[block] if earlier not in seen)
            seen.update(predecessors[block])
        if not resumed.isdisjoint(live):
            found.append(value)
    return found


def _is_storable(type: Type) -> bool:
    return isinstance(type, VectorType | ComplexType) or element_bytes(type) is not None


def _cannot_keep(value: AnyValue, fix: str) -> Error:
    return UnsupportedError(
        f"{describe(value)} of type {value.type} lives across a barrier, "
        "but on a CPU it cannot be kept for each thread",
        value.location,
        fix,
    )
