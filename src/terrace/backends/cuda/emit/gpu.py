"""Rules for a thread's coordinates, and for what threads do together."""

from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.arith import convert
from terrace.backends.cuda.emit.code import Code, Reg
from terrace.backends.cuda.emit.emitter import RULES, Emitter, rule
from terrace.backends.cuda.emit.index import NARROW, Index
from terrace.backends.cuda.emit.memref import constant_bytes
from terrace.backends.cuda.emit.values import Buffer, Scalar
from terrace.dialects import gpu
from terrace.ir import Operation
from terrace.ir.types import F64, I1, I8, I32, I64, FloatType, Type, element_type

MOST_THREADS = 1024
_MODES = {"xor": "bfly", "down": "down", "up": "up", "idx": "idx"}
_VPRINTF = ".extern .func (.param .b32 count) vprintf(.param .b64 text, .param .b64 arguments);"


def lane_digit(e: Emitter, unit: int, count: int) -> Index:
    """(lane / unit) mod count."""
    lane = Index.of(e.code.early(32, "mov.u32", "%laneid"), (0, 31))
    lane = index.divide(e.code, lane, Index(unit))[0] if unit > 1 else lane
    return index.divide(e.code, lane, Index(count))[1]


def uniform_warp(code: Code, threads: int) -> Index:
    """The warp's number. After a shuffle `ptxas` knows that a uniform register can hold it."""
    own, warp = code.early(32, "shr.u32", code.early(32, "mov.u32", "%tid.x"), 5), code.fresh(32)
    code.do("shfl.sync.idx.b32", warp, own, 0, 31, -1)
    return Index.of(warp, (0, threads // 32 - 1))


def _coordinate(e: Emitter, name: str, axis: str) -> Index:
    """`name` is that of an op: `thread_id`, `block_dim`, `block_id` or `grid_dim`."""
    in_block = name in ("thread_id", "block_dim")
    known = e.kernel.known_block_size if in_block else e.kernel.known_grid_size
    largest = MOST_THREADS if in_block else NARROW[1]
    size = known["xyz".index(axis)] if known else largest
    special = f"%{'n' * name.endswith('dim')}{'tid' if in_block else 'ctaid'}.{axis}"
    if name.endswith("dim"):
        fixed = known and (in_block or not e.persistent)
        return Index(size) if fixed else Index.of(e.code.early(32, "mov.u32", special), (1, size))
    if e.warp and special == "%tid.x":  # What is left of it after a division is then uniform.
        group, warp = index.divide(e.code, e.warp, Index(4))
        return group * 128 + warp * 32 + lane_digit(e, 1, 32)
    return Index.of(e.code.early(32, "mov.u32", special), (0, size - 1)) if size > 1 else Index()


@rule(gpu.GridDim, gpu.BlockDim, gpu.BlockId, gpu.ThreadId)
def coordinate(e: Emitter, op: gpu.Coordinate) -> None:
    e.bind(op.result, _coordinate(e, op.name.removeprefix("gpu."), op.dimension))


def global_id(e: Emitter, op: gpu.Coordinate) -> None:
    block, size, thread = (
        _coordinate(e, n, op.dimension) for n in ("block_id", "block_dim", "thread_id")
    )
    e.bind(op.result, index.multiply(e.code, block, size) + thread)


def warp_coordinate(e: Emitter, op: Operation) -> None:
    code, sizes = e.code, [_coordinate(e, "block_dim", axis) for axis in "zyx"]
    ids = [_coordinate(e, "thread_id", axis) for axis in "zyx"]
    warp, own = index.divide(code, index.dot(code, ids, values.row_major(code, sizes)), Index(32))
    warps = index.divide(code, index.product(code, sizes) + 31, Index(32))[0]
    found = {
        "lane_id": own,
        "subgroup_id": warp,
        "subgroup_size": Index(32),
        "num_subgroups": warps,
    }
    e.bind(op.values[0], found[op.name.removeprefix("gpu.")])


RULES["gpu.global_id"] = global_id
for _name in "lane_id", "subgroup_id", "subgroup_size", "num_subgroups":
    RULES[f"gpu.{_name}"] = warp_coordinate


@rule(gpu.Barrier)
def barrier(e: Emitter, op: gpu.Barrier) -> None:
    e.code.do("bar.sync", 0)


@rule(gpu.DynamicSharedMemory)
def dynamic_shared_memory(e: Emitter, op: gpu.DynamicSharedMemory) -> None:
    """It follows the kernel's own buffers, whose size is filled in once they are all known."""
    code = e.code
    own = Index.of(code.early(32, "mov.u32", "$SHARED_BYTES"), (0, 2**24))
    size = Index.of(code.early(32, "mov.u32", "%dynamic_smem_size"), (0, 2**24)) - own
    start = Index.of(code.early(32, "mov.u32", "shared"), (0, 2**24)) + own
    e.bind(op.result, Buffer(I8, ".shared", Index(), Index(), (size,), (Index(1),), 0, start))


@rule(gpu.Printf)
def printf(e: Emitter, op: gpu.Printf) -> None:
    """The arguments are promoted as C promotes them, and laid out as the fields of a struct."""
    code, end, arguments = e.code, 0, e.local(8 * len(op.arguments))
    for value in op.arguments:
        type = I64 if values.bits_of(value.type) == 64 else I32
        type = F64 if isinstance(value.type, FloatType) else type
        promoted = convert(
            code, e.elements(value)[0], value.type, type, signed=value.type is not I1
        )
        start = -(-end // values.size_of(type)) * values.size_of(type)
        Buffer(type, ".local", arguments, Index(), (), ()).store(
            code, arguments + start, [promoted]
        )
        end = start + values.size_of(type)
    text = index.held(
        code, constant_bytes(e, op.format.encode(errors="surrogateescape") + b"\0"), 64
    )
    pointers = (
        code.value(64, "cvta.global.u64", text),
        code.value(64, "cvta.local.u64", index.held(code, arguments, 64)),
    )
    if _VPRINTF not in e.definitions:
        e.definitions.append(_VPRINTF)
    with code.braces():
        for name, pointer in zip(("text", "arguments"), pointers, strict=True):
            code.do(".param .b64", name)
            code.do("st.param.b64", f"[{name}]", pointer)
        code.do(".param .b32", "count")
        code.do("call (count), vprintf, (text, arguments)")


def exchange(code: Code, mode: str, x: Scalar, type: Type, *how: Reg) -> tuple[Scalar, Reg]:
    """Another lane's `x`, 32 bits at a time, and whether that lane takes part."""
    whole = values.to_bits(code, x, type)
    halves = [whole, code.value(64, "shr.u64", whole, 32)] if whole.bits == 64 else [whole]
    found, valid = [code.fresh(32) for _ in halves], code.fresh(1)
    for target, half in zip(found, halves, strict=True):
        code.do(f"shfl.sync.{mode}.b32", f"{target}|{valid}", index.resized(code, half, 32), *how)
    if len(found) == 2:
        return values.scalar(code.value(64, "mov.b64", f"{{{found[0]}, {found[1]}}}"), type), valid
    moved = index.resized(code, found[0], whole.bits)
    return values.from_bits(code, moved, type) if type is I1 else moved, valid


@rule(gpu.Shuffle)
def shuffle(e: Emitter, op: gpu.Shuffle) -> None:
    """The first `width` lanes take part."""
    code, width, type = e.code, e.one(op.width), element_type(op.value.type)
    absent = code.early(32, "sub.s32", code.constant(32, 32), width)
    members = code.early(32, "shr.u32", code.constant(32, -1), absent)
    limit = code.constant(32, 0) if op.mode == "up" else code.early(32, "sub.s32", width, 1)
    how = e.one(op.offset), limit, members
    found = [exchange(code, _MODES[op.mode], x, type, *how) for x in e.elements(op.value)]
    e.bind(op.result, [value for value, _ in found])
    e.bind(op.valid, found[0][1])
