"""Checks that the ops of several dialects share. Each raises the op's own error."""

from collections.abc import Iterable, Sequence

from terrace.errors import Note
from terrace.ir import AnyValue, Block, Op, Operation, Region, Value
from terrace.ir.attributes import Attribute, OpaqueAttr
from terrace.ir.types import (
    DYNAMIC,
    I1,
    IndexType,
    IntegerType,
    MemRefType,
    RankedTensorType,
    ShapedType,
    Type,
    element_type,
    may_equal,
    with_element,
)

VISIBILITIES = "public", "private", "nested"


def listed(types: Iterable[Type]) -> str:
    return f"({', '.join(map(str, types))})"


def types_of(values: Iterable[AnyValue]) -> list[Type]:
    return [value.type for value in values]


def same_types(op: Operation, what: str, given: Iterable[AnyValue], wanted: Sequence[Type]) -> None:
    """`what` names the values, as in "needs its results to be (f32)"."""
    if (types := types_of(given)) != list(wanted):
        raise op.error(
            f"needs {what} to be {listed(wanted)}, not {listed(types)}",
            fix="give as many values as are needed, each of its type",
        )


def body(
    op: Operation,
    region: Region,
    arguments: Sequence[Type],
    terminator: type[Op],
    yielded: Sequence[Type] | None = None,
) -> Operation:
    """`region` is one block with these arguments, whose last op, returned, yields these types."""
    if len(region.blocks) != 1:
        fix = "wrap branches in scf.execute_region" if region.blocks else "give it a body"
        raise op.error(f"needs a region of one block, not {len(region.blocks)}", fix=fix)
    same_types(op, "its block's arguments", region.entry.arguments, arguments)
    last = region.entry.last
    if not isinstance(last, terminator):
        raise op.error(f"needs its block to end with {terminator.name}")
    if yielded is not None:
        same_types(last, f"what it gives to {op.name}", last.operands, yielded)
    return last


def count(op: Operation, what: str, given: int, wanted: int, each: str = "dimension") -> None:
    if given != wanted:
        raise op.error(f"has {given} {what}, but needs {wanted}", fix=f"give one for each {each}")


def indices(op: Operation, container: Value[ShapedType], given: Sequence[object]) -> None:
    if len(given) != (rank := container.type.rank):
        raise op.error(
            f"indexes {container}, of rank {rank}, with {len(given)} indices",
            note=Note(container.location, f"{container} is defined here as {container.type}"),
            fix="give one index for each dimension",
        )


def dynamic_sizes(op: Operation, type: ShapedType, sizes: Sequence[AnyValue]) -> None:
    count(op, "dynamic sizes", len(sizes), type.shape.count(DYNAMIC), f"'?' of {type}")


def is_type(op: Operation, what: str, given: Type, wanted: Type) -> None:
    if given is not wanted:
        raise op.error(f"needs {what} to be {wanted}, not {given}")


def same_elements(op: Operation, first: Type, *others: Type) -> None:
    for other in others:
        if element_type(other) is not element_type(first):
            fix = "convert the elements first, with an op of the arith dialect"
            raise op.error(f"needs {first} and {other} to have the same element type", fix=fix)


def compatible_shapes(op: Operation, first: Type, second: Type) -> None:
    if (
        isinstance(first, ShapedType)
        and isinstance(second, ShapedType)
        and not may_equal(first.shape, second.shape)
    ):
        raise op.error(f"needs {first} and {second} to have the same shape, but for any '?'")


def shape_text(shape: Iterable[int]) -> str:
    return "[" + ", ".join("?" if size == DYNAMIC else str(size) for size in shape) + "]"


def has_shape(op: Operation, what: str, type: ShapedType, wanted: Sequence[int]) -> None:
    if not may_equal(type.shape, wanted):
        raise op.error(f"needs {what} to have the shape {shape_text(wanted)}, but it is {type}")


def dimensions(op: Operation, what: str, dims: Sequence[int], rank: int) -> None:
    """`dims` are distinct dimensions of something of this rank."""
    if len(set(dims)) != len(dims) or not all(0 <= dim < rank for dim in dims):
        message = f"has {what} {list(dims)}, which does not fit rank {rank}"
        raise op.error(message, fix=f"name each dimension at most once, from 0 to {rank - 1}")


def permutation(op: Operation, what: str, dims: Sequence[int], rank: int) -> None:
    count(op, f"entries in its {what}", len(dims), rank)
    dimensions(op, what, dims, rank)


def condition(op: Operation, value: AnyValue) -> None:
    is_type(op, "its condition", value.type, I1)


def alignment(op: Operation, bytes: int | None) -> None:
    if bytes is not None and (bytes <= 0 or bytes & (bytes - 1)):
        raise op.error(f"has the alignment {bytes}", fix="give a power of 2")


def same_shapes(op: Operation, first: Type, second: Type) -> None:
    """Both are scalars, or containers of one kind and shape, whatever their elements."""
    if with_element(first, element_type(second)) is not second:
        fix = "give all the same shape; cast or broadcast first"
        raise op.error(f"needs {first} and {second} to differ only in their elements", fix=fix)


def integers(op: Operation, what: str, type: Type) -> None:
    if not isinstance(element_type(type), IntegerType | IndexType):
        raise op.error(f"needs integers as its {what}, not {type}")


def signless_integers(op: Operation, what: str, type: Type) -> None:
    integers(op, what, type)
    if isinstance(element := element_type(type), IntegerType) and element.signedness:
        raise op.error(
            f"needs signless integers as its {what}, not {type}", fix=f"use i{element.width}"
        )


def tensors_or_memrefs(op: Operation, what: str, values: Iterable[AnyValue]) -> None:
    for value in values:
        if not isinstance(value.type, RankedTensorType | MemRefType):
            raise op.error(f"needs tensors or memrefs as its {what}, not {value.type}")


def visibility(op: Operation, given: str | None) -> None:
    if given is not None and given not in VISIBILITIES:
        raise op.error(f"needs a visibility that is one of {', '.join(VISIBILITIES)}")


def prefixed(op: Operation, names: Iterable[str], where: str = "") -> None:
    """Each of these attributes' names starts with that of a dialect."""
    for name in names:
        if "." not in name:
            fix = "start its name with a dialect's and a dot"
            raise op.error(f"cannot have the attribute '{name}'{where}", fix=fix)


def constant(op: Operation, value: Attribute | None) -> None:
    """A string may have a type, but is no constant of it."""
    if isinstance(value, OpaqueAttr) and value.text.startswith('"'):
        raise op.error("cannot have a string as its value", fix="write a number or dense<...>")


def mixed(op: Operation, what: str, static: Sequence[int], values: Sequence[AnyValue]) -> None:
    count(op, f"values among its {what}", len(values), static.count(DYNAMIC), "dynamic entry")


def branch(op: Operation, target: Block, values: Sequence[AnyValue]) -> None:
    same_types(op, "what it passes to a block", values, types_of(target.arguments))


def branches(op: Operation, terminator: type[Op]) -> None:
    """Both regions of a conditional yield its results; with none, the second may be empty."""
    if op.values and not op.regions[1].blocks:
        raise op.error("has results, but no 'else'", fix="add an else region that yields them too")
    for region in op.regions if op.regions[1].blocks else op.regions[:1]:
        body(op, region, [], terminator, types_of(op.values))


def has_dimensions(op: Operation, type: Type) -> None:
    if isinstance(type, ShapedType) and not type.rank:
        raise op.error(f"needs something with dimensions, not {type}")


def reshape_by_operand(op: Operation, source: Type, shape: ShapedType, result: Type) -> None:
    """For a reshape whose new sizes are the elements of an operand of type `shape`."""
    same_elements(op, source, result)
    signless_integers(op, "shape", shape)
    if shape.rank != 1 or (isinstance(result, ShapedType) and shape.size != result.rank):
        raise op.error(
            f"cannot take the sizes of {result} from {shape}", fix="give one for each dimension"
        )
