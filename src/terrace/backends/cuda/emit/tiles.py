"""Rules for moving a warp group's vectors from and to memory, and for copies of whole tiles."""

from collections.abc import Iterator

from terrace.backends.cuda.emit import index
from terrace.backends.cuda.emit.code import Reg, braced
from terrace.backends.cuda.emit.control import count
from terrace.backends.cuda.emit.emitter import Emitter
from terrace.backends.cuda.emit.gpu import lane_digit
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.shares import corner, pairs, points, refusal, shared_rule, warp_row
from terrace.backends.cuda.emit.values import Held, Scalar
from terrace.backends.cuda.emit.wgmma import is_operand
from terrace.dialects import vector
from terrace.ir.affine import Dim
from terrace.ir.types import BF16, F16, VectorType
from terrace.transforms.gpu.marks import ALIGNED, TILE

Transfer = vector.TransferRead | vector.TransferWrite


def _element(e: Emitter, op: Transfer, *steps: Index) -> tuple[Index, Reg | None]:
    """The address of the vector's element at `steps`, and whether that is inside the buffer."""
    code, buffer, at, inside = e.code, e.buffer(op.base), e.indices(op.indices), None
    for dim, step, known in zip(op.permutation_map.results, steps, op.in_bounds, strict=True):
        if isinstance(dim, Dim):
            at[dim.position] += step
            if not known:
                size = buffer.sizes[dim.position]
                inside = code.both(inside, index.compare(code, "slt", at[dim.position], size))
    return buffer.at(code, at), inside


def _is_by_rows(op: Transfer) -> bool:
    return op.permutation_map.results[1] == Dim(len(op.indices) - 1)


def _runs(e: Emitter, op: Transfer, type: VectorType) -> Iterator[tuple[Index, Reg | None, int]]:
    """The thread's accesses, each with its width. ALIGNED speaks of pairs here."""
    if op.mask or type.rank != 2:
        raise refusal("a masked transfer, or one of a reduction's result")
    row, column = corner(e, type.shape)
    width = 2 if ALIGNED in op.attributes and _is_by_rows(op) and type.shape[1] > 1 else 1
    for down, along in points(type.shape)[::width]:
        yield *_element(e, op, row + down, column + along), width


def _is_copy(op: vector.TransferRead) -> bool:
    writes = all(isinstance(user, vector.TransferWrite) for user in op.result.users)
    return TILE in op.attributes and writes and not op.mask and len(op.result.uses) == 1


@shared_rule(vector.TransferRead)
def read(e: Emitter, op: vector.TransferRead) -> None:
    if _is_copy(op) or is_operand(e, op):
        return  # Its user reads the memory.
    buffer, loaded, found = e.buffer(op.base), dict[Index, list[Scalar]](), list[Scalar]()
    for address, inside, width in _runs(e, op, op.result.type):
        if address not in loaded:  # A broadcast repeats them.
            loaded[address] = buffer.load(e.code, address, e.elements(op.padding) * width, inside)
        found += loaded[address]
    e.bind(op.result, found)


@shared_rule(vector.TransferWrite)
def write(e: Emitter, op: vector.TransferWrite) -> None:
    buffer, type, source = e.buffer(op.base), op.value.type, op.value.producer
    if isinstance(source, vector.TransferRead) and _is_copy(source):
        _copy(e, source, op)
    elif buffer.tile and type.element in (F16, BF16) and _is_in_squares(e, op):
        _store_squares(e, op)
    else:
        rest = iter(e.elements(op.value))
        for address, inside, width in _runs(e, op, type):
            buffer.store(e.code, address, [next(rest) for _ in range(width)], inside)


def _is_in_squares(e: Emitter, op: vector.TransferWrite) -> bool:
    shape, whole = op.value.type.shape, all(op.in_bounds) and not op.mask
    fits = len(shape) == 2 and not any(size % 16 for size in shape)
    return fits and whole and _is_by_rows(op) and e.index(op.indices[-1]).split(8)[1].known == 0


def _store_squares(e: Emitter, op: vector.TransferWrite) -> None:
    """A warp stores 16x16 elements at once. Each lane gives the address of 8 of them."""
    row, column = warp_row(e) + lane_digit(e, 1, 16), lane_digit(e, 16, 2) * 8
    words = pairs(e, op.value)
    for number, (top, left) in enumerate(points(op.value.type.shape)[::8]):
        at = e.buffer(op.base).operand(e.code, _element(e, op, row + top, column + left)[0])
        square = braced(words[4 * number : 4 * number + 4])
        e.code.do("stmatrix.sync.aligned.m8n8.x4.shared.b16", at, square)


def _copy(e: Emitter, source: vector.TransferRead, target: vector.TransferWrite) -> None:
    """A tile that the pipeliner did not hand to the copy engine. The threads take turns."""
    assert e.warp and e.kernel.known_block_size
    code, type = e.code, source.result.type

    def trip(number: Index, _: list[Held]) -> list[Held]:
        steps = index.divide(code, number, Index(type.shape[1]))
        address, inside = _element(e, source, *steps)
        element = e.buffer(source.base).load(code, address, e.elements(source.padding), inside)
        address, inside = _element(e, target, *steps)
        e.buffer(target.base).store(code, address, element, inside)
        return []

    thread = e.warp * 32 + lane_digit(e, 1, 32)
    count(e, [thread, Index(type.size), Index(e.kernel.known_block_size[0])], (), trip)
    code.do("fence.proxy.async.shared::cta")
