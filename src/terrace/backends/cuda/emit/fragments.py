"""Contractions on the tensor cores.

In the IR, every thread of a warp holds the whole operands and result of a contraction marked
`terrace.mma`. Here each holds only its fragment: the 32nd part that `mma.sync` expects of it. That
is done if the operands come straight from shared memory and the result goes only to memory, through
loops and branches at most. Any other contraction is computed by each thread, as the IR says.

A fragment lists the 16-row pieces of its vector in row-major order, four registers to a piece.
"""

from collections.abc import Iterator, Sequence

from terrace.backends.cuda.emit.code import Reg, braced
from terrace.backends.cuda.emit.emitter import Emitter
from terrace.backends.cuda.emit.gpu import lane_digit
from terrace.backends.cuda.emit.index import Index
from terrace.dialects import arith, gpu, memref, scf, vector
from terrace.ir import AnyValue, Block, Operation
from terrace.ir.attributes import Elements
from terrace.ir.types import BF16, F16, F32, VectorType
from terrace.transforms.gpu.marks import ALIGNED, MATMUL_MAPS, MMA

LHS, RHS, ACC = "lhs", "rhs", "acc"


def find_fragments(kernel: gpu.Func) -> dict[AnyValue, str]:
    """The vectors to share out, with their roles: those of all marked contractions, or none."""
    pending = [
        pair
        for op in kernel.find(vector.Contract)
        if MMA in op.attributes
        for pair in zip(op.operands, (LHS, RHS, ACC), strict=True)
    ]
    pending += [(op.result, ACC) for op in kernel.find(vector.Contract) if MMA in op.attributes]
    roles: dict[AnyValue, str] = {}
    for value, role in pending:
        splat = isinstance(constant := arith.constant_value(value), Elements) and constant.splat
        if (splat and role == ACC) or roles.get(value) == role:
            continue
        linked = list(_linked(value, role, kernel))
        if value in roles or None in linked:
            return {}
        roles[value] = role
        pending += ((each, role) for each in linked if each)
    return roles


def _carriers(op: Operation, position: int) -> list[AnyValue]:
    """The values that stand for one result of a loop or a branch."""
    found = [op.values[position], *(r.entry.terminator.operands[position] for r in op.regions)]
    if isinstance(op, scf.For):
        found += op.inits[position], op.body.entry.arguments[position + 1]
    return found


def _linked(value: AnyValue, role: str, kernel: gpu.Func) -> Iterator[AnyValue | None]:
    """What must be shared out as `value` is. None is something that cannot be."""
    match owner := value.owner:
        case scf.For() | scf.If():
            yield from _carriers(owner, value.index)
        case Block() if isinstance(owner.parent, scf.For):
            yield from _carriers(owner.parent, value.index - 1)
        case vector.TransferRead() if role != ACC and _is_plain(owner):
            base: AnyValue = owner.base
            while isinstance(base.owner, memref.SubView):
                base = base.owner.source
            if base not in kernel.workgroup_buffers:
                yield None
        case _:
            if not (_is_product(owner) and role == ACC):
                yield None
    for use in value.uses:
        match op := use.op:
            case scf.For():
                yield op.results[use.index - 3]
            case scf.Yield() if isinstance(op.parent, scf.For | scf.If):
                yield op.parent.values[use.index]
            case vector.TransferWrite() if role == ACC and _is_plain(op) and not _is_turned(op):
                pass
            case _:
                if not _is_product(op):
                    yield None


def _is_product(op: object) -> bool:
    if not isinstance(op, vector.Contract) or MMA not in op.attributes:
        return False
    lhs, rhs, acc = op.lhs.type, op.rhs.type, op.acc.type
    return (
        (op.indexing_maps, op.kind) == (MATMUL_MAPS, "add")
        and isinstance(acc, VectorType)
        and acc.element is F32
        and lhs.element is rhs.element in (F16, BF16, F32)
        and all(size % 16 == 0 for size in acc.shape)
        and lhs.shape[1] % _depth(lhs) == 0
    )


def _depth(type: VectorType) -> int:
    """How many terms of the sum one instruction takes."""
    return 8 if type.element is F32 else 16


def _is_plain(op: vector.TransferRead | vector.TransferWrite) -> bool:
    rank = len(op.indices)
    whole = ALIGNED in op.attributes and all(op.in_bounds) and not op.mask
    return whole and sorted(op.permutation_map.positions or ()) == [rank - 2, rank - 1]


def _is_turned(op: vector.TransferRead | vector.TransferWrite) -> bool:
    """Whether the vector's columns are memory's rows."""
    return op.permutation_map.positions == (len(op.indices) - 1, len(op.indices) - 2)


def _address(
    e: Emitter, op: vector.TransferRead | vector.TransferWrite, row: Index, column: Index
) -> Index:
    *outer, y, x = e.indices(op.indices)
    row, column = (column, row) if _is_turned(op) else (row, column)
    return e.buffer(op.base).at(e.code, [*outer, y + row, x + column])


def read(e: Emitter, op: vector.TransferRead) -> list[Reg]:
    code, buffer, type, found = e.code, e.buffer(op.base), op.result.type, list[Reg]()
    is_lhs, depth = e.fragments[op.result] == LHS, _depth(type)
    height, width = (16, depth) if is_lhs else (depth, 16)
    for top in range(0, type.shape[0], height):
        for left in range(0, type.shape[1], width):
            # Register i holds part of the piece's quarter in row i mod 2 and column i / 2.
            if type.element is F32:
                row, column = lane_digit(e, 4, 8), lane_digit(e, 1, 4)
                row, column = (row, column) if is_lhs else (column, row)
                for i in range(4):
                    down, along = top + i % 2 * height // 2, left + i // 2 * width // 2
                    at = buffer.operand(code, _address(e, op, row + down, column + along))
                    code.do("ld.shared.b32", loaded := code.fresh(32), at)
                    found.append(code.value(32, "cvt.rna.tf32.f32", loaded))
                continue
            row, column, line = (
                lane_digit(e, 8, 2) * 8 + top,
                lane_digit(e, 16, 2) * 8 + left,
                lane_digit(e, 1, 8),
            )
            row, column = (row, column + line) if _is_turned(op) else (row + line, column)
            at = buffer.operand(code, _address(e, op, row, column))
            found += (registers := [code.fresh(32) for _ in range(4)])
            transposed = ".trans" * (_is_turned(op) == is_lhs)
            code.do(f"ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16", braced(registers), at)
    return found


def multiply(e: Emitter, op: vector.Contract) -> list[Reg]:
    code, (rows, terms), columns = e.code, op.lhs.type.shape, op.rhs.type.shape[1]
    xs, ys, totals = e.registers(op.lhs), e.registers(op.rhs), e.registers(op.acc)
    totals, depth = totals[: rows * columns // 32], _depth(op.lhs.type)
    kind = "tf32" if op.lhs.type.element is F32 else str(op.lhs.type.element)
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"

    def piece(registers: Sequence[Reg], number: int, size: int) -> str:
        return braced(registers[number * size : (number + 1) * size])

    for k in range(terms // depth):
        for m in range(rows // 16):
            for n in range(columns // 8):
                at, sums = m * columns // 8 + n, [code.fresh(32) for _ in range(4)]
                x, y = piece(xs, m * terms // depth + k, 4), piece(ys, k * columns // 8 + n, 2)
                code.do(opcode, braced(sums), x, y, piece(totals, at, 4))
                totals[4 * at : 4 * at + 4] = sums
    return totals


def write(e: Emitter, op: vector.TransferWrite) -> None:
    (rows, columns), rest = op.value.type.shape, iter(e.registers(op.value))
    row, column = lane_digit(e, 4, 8), lane_digit(e, 1, 4) * 2
    for top in range(0, rows, 16):
        for left in range(0, columns, 8):
            for down in 0, 8:
                at = _address(e, op, row + top + down, column + left)
                e.buffer(op.base).store(e.code, at, [next(rest), next(rest)])
