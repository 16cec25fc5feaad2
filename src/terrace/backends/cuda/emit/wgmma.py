"""Contractions by a warp group. Each is one group of `wgmma` instructions.

An operand that is read from a tile is not loaded: a descriptor tells the tensor cores where it is.
The left operand may also be in registers, shared out as a sum is.
"""

from terrace.backends.cuda.emit import index
from terrace.backends.cuda.emit.code import Reg, braced
from terrace.backends.cuda.emit.emitter import Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.shares import ROWS, pairs, points, refusal, shared_rule
from terrace.dialects import arith, nvvm, scf, vector
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.attributes import Elements
from terrace.ir.types import BF16, F16, F32, VectorType
from terrace.transforms.gpu.marks import ASYNC, MATMUL_MAPS, PANEL, WGMMA

_DEPTH, _WIDEST = 16, 256
_UNIT = 16
"""A descriptor counts in so many bytes."""
_UPPER_HALF = 1 << 30 | 8 * PANEL // _UNIT
"""Of a descriptor: a swizzle of 128 bytes, and the distance between groups of 8 rows."""


def is_operand(e: Emitter, op: vector.TransferRead) -> bool:
    """Whether only contractions use this, and each may as well read the tile when it runs."""
    rank = len(op.indices)
    whole = all(op.in_bounds) and not op.mask and op.base in e.kernel.workgroup_buffers
    plain = sorted(op.permutation_map.positions or ()) == [rank - 2, rank - 1]
    factors = all(WGMMA in use.op.attributes and use.index < 2 for use in op.result.uses)
    return whole and plain and factors and all(_follows(user, op) for user in op.result.users)


def _follows(user: Operation, read: Operation) -> bool:
    between = user.previous
    while between and between is not read:
        if Effects.WRITE in between.all_effects() and not isinstance(between, nvvm.WgmmaWait):
            return False
        between = between.previous
    return between is read


class _Tile:
    """An operand in shared memory. `side` is 0 for the left one."""

    def __init__(self, e: Emitter, op: vector.TransferRead, side: int) -> None:
        self.e, self.op, self.buffer = e, op, e.buffer(op.base)
        turned = op.permutation_map.positions == (len(op.indices) - 1, len(op.indices) - 2)
        self.terms_last = turned == bool(side)

    def descriptor(self, own: int, term: int) -> Reg:
        """Of the piece that starts at a row of the left operand, or a column of the right one."""
        e, code, buffer = self.e, self.e.code, self.buffer
        assert buffer.tile
        *outer, row, column = e.indices(self.op.indices)
        down, along = (own, term) if self.terms_last else (term, own)
        panel, byte = index.divide(code, (column + along) * 2, Index(PANEL))
        at = buffer.at(code, [*outer, Index(), Index()]) + byte
        at += (panel * buffer.tile[0] + row + down) * PANEL
        within = at.split(8 * PANEL)[1].known
        if within not in (range(0, PANEL, 2 * _DEPTH) if self.terms_last else [0]):
            raise refusal("an operand that may start in the midst of a swizzle's pattern")
        # In a cluster, the upper bits of an address say which block's memory it is in.
        shared = code.early(32, "and.b32", code.early(32, "mov.u32", "shared"), 2**18 - 1)
        start = Index.of(code.early(32, "shr.u32", shared, 4), (0, 2**14))
        start += (at + buffer.origin.constant).split(_UNIT)[0]
        next_panel = 1 if self.terms_last else buffer.tile[0] * PANEL // _UNIT
        halves = index.held(code, start + (next_panel << 16), 32), code.constant(32, _UPPER_HALF)
        return code.value(64, "mov.b64", braced(halves))


def _tile(e: Emitter, value: AnyValue, side: int) -> _Tile | None:
    read = value.producer
    if isinstance(read, vector.TransferRead) and is_operand(e, read):
        return _Tile(e, read, side)
    return None


def _is_zero(value: AnyValue) -> bool:
    constant = arith.constant_value(value)
    return isinstance(constant, Elements) and getattr(constant.splat, "bits", None) == 0


def _is_carried(value: AnyValue, op: Operation) -> bool:
    """Whether the loop round `op` carries it, for one use only."""
    return isinstance(op.parent, scf.For) and value.owner is op.block and len(value.uses) == 1


def _sums(e: Emitter, op: vector.Contract) -> list[Reg]:
    """Registers that start as the accumulator, and that nothing else needs."""
    acc, held = op.acc, e.registers(op.acc)
    if _is_zero(acc):
        return [e.code.fresh(32) for _ in held]
    scaled = acc.producer if len(acc.uses) == 1 else None
    if isinstance(scaled, arith.MulF) and _is_carried(scaled.lhs, op):
        # Back in the loop's own registers, or ptxas moves all the sums twice in each trip.
        for carried, value in zip(sums := e.registers(scaled.lhs), held, strict=True):
            e.code.assign(carried, value)
        return sums
    maker = acc.producer or op.parent
    is_own = isinstance(maker, scf.For | vector.Contract) and acc.block is op.block
    return held if is_own and len(acc.uses) == 1 else [e.code.copy(each) for each in held]


@shared_rule(vector.Contract)
def contract(e: Emitter, op: vector.Contract) -> None:
    code, element, acc = e.code, op.lhs.type.element, op.acc.type
    lhs, rhs = _tile(e, op.lhs, 0), _tile(e, op.rhs, 1)
    if (
        not rhs
        or (op.indexing_maps, op.kind) != (MATMUL_MAPS, "add")
        or not (element is op.rhs.type.element in (F16, BF16))
        or not (isinstance(acc, VectorType) and acc.element is F32)
        or 1 in acc.shape
        or acc.shape[1] > _WIDEST
        or op.lhs.type.shape[1] % _DEPTH
    ):
        raise refusal("this contraction")
    (rows, terms), columns = op.lhs.type.shape, acc.shape[1]
    sums, words = _sums(e, op), [] if lhs else pairs(e, op.lhs)
    share = len(points((ROWS, columns)))
    turns = [int(not each.terms_last) for each in (lhs, rhs) if each]
    steps: list[tuple[str, Reg | str, Reg, Reg]] = []
    for term in range(0, terms, _DEPTH):
        for strip in range(rows // ROWS):
            first = 4 * (strip * terms + term) // _DEPTH
            x = lhs.descriptor(strip * ROWS, term) if lhs else braced(words[first : first + 4])
            adds = code.constant(1, term > 0 or not _is_zero(op.acc))
            steps.append((braced(sums[strip * share :][:share]), x, rhs.descriptor(0, term), adds))
    opcode = f"wgmma.mma_async.sync.aligned.m{ROWS}n{columns}k{_DEPTH}.f32.{element}.{element}"
    code.do("wgmma.fence.sync.aligned")
    for operands in steps:
        code.do(opcode, *operands, 1, 1, *turns)
    code.do("wgmma.commit_group.sync.aligned")
    if ASYNC not in op.attributes:
        code.do("wgmma.wait_group.sync.aligned", 0)
    e.bind(op.result, sums)


@rule(nvvm.WgmmaWait)
def wait(e: Emitter, op: nvvm.WgmmaWait) -> None:
    e.code.do("wgmma.wait_group.sync.aligned", op.group)
