"""Building launches, and the guarded code inside them."""

from collections.abc import Callable, Sequence

from terrace.analysis.provenance import element_bytes
from terrace.dialects import arith, gpu, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.affine import Dim
from terrace.ir.attributes import OpaqueAttr
from terrace.ir.types import INDEX, MemRefType, Type, VectorType
from terrace.transforms import indices
from terrace.transforms.gpu.marks import MATMUL_MAPS
from terrace.transforms.indices import apply, folded

WARP = 32
WORKGROUP = OpaqueAttr("#gpu.address_space<workgroup>")


class Kernel:
    """A launch in the making, with a grid and blocks of one dimension. `b` adds to its body."""

    def __init__(self, host: Builder, blocks: Index, threads: int, cluster: int = 1) -> None:
        one, body = arith.constant(host, 1), Block([INDEX] * (12 if cluster == 1 else 18))
        grid, size = arith.as_value(host, blocks), arith.constant(host, threads)
        x, y = (None, None) if cluster == 1 else (arith.constant(host, cluster), one)
        launch = gpu.Launch((), grid, one, one, size, one, one, x, y, y, body=Region(body))
        self.op = host.add(launch)
        self.b = Builder.before(host.inside(body).add(gpu.Terminator()))
        self.block, self.thread = block_id(launch), thread_id(launch)

    def shared(self, shape: Sequence[int], element: Type) -> AnyValue:
        return add_shared(self.op, MemRefType(tuple(shape), element, None, WORKGROUP))


def block_id(launch: gpu.Launch) -> AnyValue:
    """Along x, as the next three are."""
    return launch.body.entry.arguments[0]


def thread_id(launch: gpu.Launch) -> AnyValue:
    return launch.body.entry.arguments[3]


def grid_size(launch: gpu.Launch) -> AnyValue:
    return launch.body.entry.arguments[6]


def block_size(launch: gpu.Launch) -> AnyValue:
    return launch.body.entry.arguments[9]


def start_of(launch: gpu.Launch) -> Builder:
    entry = launch.body.entry
    return Builder(entry, entry.first, launch.location)


def add_shared(launch: gpu.Launch, type: MemRefType) -> AnyValue:
    entry = launch.body.entry
    position = len(entry.arguments) - len(launch.private_buffers)
    launch.workgroup_attributions += 1
    return entry.add_argument(type, position)


def bytes_of(buffer: AnyValue) -> int:
    type = buffer.typed(MemRefType).type
    element, count = type.element, type.size
    if isinstance(element, VectorType):
        element, count = element.element, count * element.size
    return count * (element_bytes(element) or 8)


def shared_bytes(launch: gpu.Launch) -> int:
    dynamic = arith.constant_int(launch.dynamic_shared_memory_size or 0)
    return sum(map(bytes_of, launch.workgroup_buffers)) + (dynamic or 0)


def threads_of(launch: gpu.Launch) -> int | None:
    """Of a block, if it has one dimension and a constant size."""
    x, y, z = map(arith.constant_int, (launch.block_x, launch.block_y, launch.block_z))
    return x if y == z == 1 else None


def contract(b: Builder, x: AnyValue, y: AnyValue, total: AnyValue) -> vector.Contract:
    iterators = "parallel", "parallel", "reduction"
    return b.add(vector.Contract(x, y, total, MATMUL_MAPS, iterators))


def slice_of(
    b: Builder, value: AnyValue, offsets: tuple[int, ...], shape: tuple[int, ...]
) -> AnyValue:
    type = value.typed(VectorType).type
    if type.shape == shape:
        return value
    part = vector.ExtractStridedSlice(value, offsets, shape, (1, 1), type.with_shape(shape))
    return b.add(part).result


def pieces(b: Builder, total: Index, size: int) -> Index:
    """How many pieces of `size` cover `total`."""
    return apply(b, (Dim(0) + size - 1) // size, [total])


def below(b: Builder, index: Index, total: Index, size: int) -> AnyValue | None:
    """Whether `index` is less than `total`, or None if pieces of `size` never reach past that."""
    known = arith.constant_int(total)
    if size == 1 or (known is not None and known % size == 0):
        return None
    return b.add(arith.CmpI("slt", arith.as_value(b, index), arith.as_value(b, total))).result


def is_zero(b: Builder, index: Index) -> AnyValue:
    return b.add(arith.CmpI("eq", arith.as_value(b, index), arith.constant(b, 0))).result


def both(b: Builder, x: AnyValue | None, y: AnyValue | None) -> AnyValue | None:
    return b.add(arith.AndI(x, y)).result if x and y else x or y


def unravel(b: Builder, number: Index, sizes: Sequence[Index]) -> list[Index]:
    """The indices of the element that comes `number`-th in row-major order."""
    inner: list[Index] = []
    for size in map(folded, reversed(sizes[1:])):
        if isinstance(size, int):
            rest, number = (apply(b, e, [number]) for e in (Dim(0) % size, Dim(0) // size))
        else:
            number, rest = indices.unravel(b, number, [0, size])
        inner.append(rest)
    return [number, *reversed(inner)] if sizes else []


def branch(b: Builder, condition: AnyValue) -> Builder:
    """A builder for what runs only if `condition` holds."""
    block = Block()
    b.add(scf.If(condition, (), Region(block), Region()))
    return Builder.before(b.inside(block).add(scf.Yield()))


def guarded(
    b: Builder,
    condition: AnyValue | None,
    body: Callable[[Builder], Sequence[AnyValue] | None],
    otherwise: Sequence[AnyValue | None] = (),
) -> Sequence[AnyValue]:
    """What `body` gives if `condition` holds or is None. Else `otherwise`, padded with zeros."""
    if condition is None:
        return body(b) or ()
    yes, no = Block(), Block()
    results = body(b.inside(yes)) or ()
    b.inside(yes).add(scf.Yield(results))
    fallback = [*otherwise, *(None for _ in results)]
    others = [v or arith.constant(b, 0, r.type) for r, v in zip(results, fallback, strict=False)]
    b.inside(no).add(scf.Yield(others))
    types = [result.type for result in results]
    return b.add(scf.If(condition, types, Region(yes), Region(no) if results else Region())).results
