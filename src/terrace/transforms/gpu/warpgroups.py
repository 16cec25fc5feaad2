"""Building blocks of kernels for sm_90, in which groups of four warps work on whole tiles.

Every thread does all of its group's work, as far as the IR says. Later passes and the emitter hand
the copies to the copy engine (TMA), and share out the rest.
"""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, nvvm, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Const, Dim, Expr
from terrace.ir.attributes import UNIT
from terrace.ir.types import DYNAMIC, I1, I32, MemRefType, VectorType, element_type
from terrace.transforms.gpu import build, lanes, marks
from terrace.transforms.gpu.members import Place
from terrace.transforms.indices import apply, multiply

GROUP = 4 * build.WARP
CONSUMERS_BARRIER, _FIRST_GROUP_BARRIER = 1, 2
_HIGHEST_RANK, _ALIGNMENT, _LONGEST_STRIDE, _LONGEST_SIDE = 5, 16, 2**40, 2**31 - 512


class Groups(build.Kernel):
    """A launch of `groups` warp groups a block, and of one cluster for each of `tiles`."""

    def __init__(
        self, host: Builder, tiles: Index, groups: int, persistent: bool, cluster: int = 1
    ) -> None:
        self._blocks = multiply(host, tiles, cluster)
        super().__init__(host, self._blocks, groups * GROUP, cluster)
        self._persistent, self._cluster = persistent, cluster
        self.group = apply(self.b, Dim(0) // GROUP, [self.thread])
        self.rank = apply(self.b, Dim(0) % cluster, [self.block])
        """The block's number in its cluster."""

    def each_tile(self, body: Callable[[Builder, Index], None]) -> None:
        """`body` gets the number of each tile that this block's cluster takes."""

        def trip(b: Builder, number: AnyValue, _: Sequence[AnyValue] = ()) -> Sequence[AnyValue]:
            body(b, apply(b, Dim(0) // self._cluster, [number]))
            return ()

        if not self._persistent:
            trip(self.b, self.block)
            return
        scf.loop(self.b, self.block, self._blocks, build.grid_size(self.op), (), trip)
        self.op.find(scf.For)[0].attributes[marks.PERSISTENT] = UNIT


def group_barrier(b: Builder, thread: AnyValue) -> None:
    """Wait for the other threads of this warp group."""
    number = arith.as_value(b, apply(b, Dim(0) // GROUP + _FIRST_GROUP_BARRIER, [thread]))
    b.add(
        nvvm.Barrier(b.add(arith.IndexCast(number, I32)).result, arith.constant(b, GROUP, I32), ())
    )


def dim_of(place: Place, loop: int) -> int | None:
    """The one dimension that `loop` runs along, all of it, if there is such a one."""
    dims = [dim for dim, each in enumerate(place.subscripts) if loop in each.dims]
    return dims[0] if len(dims) == 1 and place.subscripts[dims[0]] is Dim(loop) else None


def obstacle(place: Place, rows_loop: int, last_loop: int) -> str | None:
    """Why TMA cannot move tiles along these two loops, if the allocation itself is aligned."""
    type, layout = place.value.typed(MemRefType).type, place.known_layout
    steps = [stride for size, stride in zip(type.shape, layout.strides, strict=True) if size != 1]
    if dim_of(place, rows_loop) is None or dim_of(place, last_loop) is None:
        return "is gathered, and not read in boxes"
    if type.rank > _HIGHEST_RANK:
        return f"has more than {_HIGHEST_RANK} dimensions"
    if place.element is I1 or layout.strides[-1] != 1 or dim_of(place, last_loop) != type.rank - 1:
        return "is not contiguous along the rows of its tiles"
    if layout.offset == DYNAMIC or layout.offset * place.bytes % _ALIGNMENT:
        return f"may not start at a multiple of {_ALIGNMENT} bytes"
    for stride in layout.strides[:-1]:
        if stride == DYNAMIC or (stride * place.bytes % _ALIGNMENT and place.is_open):
            return f"has rows that may not be a multiple of {_ALIGNMENT} bytes apart"
        if stride in steps and (stride * place.bytes % _ALIGNMENT or stride <= 0):
            apart = stride * place.bytes
            return f"has rows {apart} bytes apart, which is no positive multiple of {_ALIGNMENT}"
    if max(type.shape) > _LONGEST_SIDE or max(layout.strides) * place.bytes >= _LONGEST_STRIDE:
        return "is too large for a tensor map"
    return None


def _transfer_map(base: AnyValue, dims: Sequence[int | None]) -> AffineMap:
    results: list[Expr] = [Const(0) if dim is None else Dim(dim) for dim in dims]
    return AffineMap.of(base.typed(MemRefType).type.rank, results)


def read_ragged(
    b: Builder,
    source: AnyValue,
    indices: Sequence[Index],
    dims: Sequence[int | None],
    shape: Sequence[int],
) -> vector.TransferRead:
    """A vector that runs along `dims`, or repeats where one is None. Past the edges it is zero."""
    element, at = element_type(source.type), [arith.as_value(b, each) for each in indices]
    zero, in_bounds = arith.constant(b, 0, element), tuple(dim is None for dim in dims)
    map, type = _transfer_map(source, dims), VectorType(tuple(shape), element)
    return b.add(vector.TransferRead(source, at, zero, None, map, in_bounds, type))


def write_ragged(
    b: Builder,
    value: AnyValue,
    dest: AnyValue,
    indices: Sequence[Index],
    dims: Sequence[int | None],
) -> vector.TransferWrite:
    at, map = [arith.as_value(b, each) for each in indices], _transfer_map(dest, dims)
    return b.add(vector.TransferWrite(value, dest, at, None, map, (False, False), None))


def copy_tile(
    b: Builder, source: AnyValue, indices: Sequence[Index], dim: int, tile: AnyValue
) -> vector.TransferRead:
    """Fill `tile` with rows that follow each other along `dim`. `obstacle` must allow it."""
    shape = tile.typed(MemRefType).type.shape
    read = read_ragged(b, source, indices, (dim, len(indices) - 1), shape)
    read.attributes[marks.TILE] = UNIT
    lanes.write(b, read.result, tile, [0, 0])
    return read


def write_tile(
    b: Builder, value: AnyValue, dest: AnyValue, indices: Sequence[Index], dim: int
) -> None:
    """The reverse of `copy_tile`, from a warp group's registers."""
    write_ragged(b, value, dest, indices, (dim, len(indices) - 1)).attributes[marks.TILE] = UNIT


def read_tile(
    b: Builder, tile: AnyValue, at: Sequence[Index], shape: Sequence[int], turned: bool = False
) -> AnyValue:
    """An operand of `product`. If `turned`, its columns are the tile's rows."""
    return lanes.read(b, tile, at, shape, turned=turned).result


def product(b: Builder, x: AnyValue, y: AnyValue, total: AnyValue) -> AnyValue:
    op = build.contract(b, x, y, total)
    op.attributes[marks.WGMMA] = UNIT
    return op.result
