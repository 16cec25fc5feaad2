"""Launches for the loops that a user wrote, and for those that no better mapping took."""

from terrace.analysis.reach import Reach
from terrace.dialects import arith, func, gpu, memref, scf
from terrace.dialects.mixed import Index
from terrace.errors import Note, Remark
from terrace.ir import Builder, Effects, Operation
from terrace.ir.affine import Dim
from terrace.ir.pipeline import Context
from terrace.ir.types import I1, MemRefType, Type, VectorType, element_type
from terrace.transforms import launches
from terrace.transforms.gpu import build, device, lanes
from terrace.transforms.gpu.marks import ALIGNED
from terrace.transforms.indices import add, apply, multiply, trip_count

_THREADS = 128
_KIND = "serial"
_ACCESS = Effects.READ | Effects.WRITE


def launch_trips(loop: Operation) -> None:
    """Give each trip of a parallel loop a thread. Any other op is left alone."""
    if (bounds := launches.parallel_bounds(loop)) is None:
        return
    host = Builder.before(loop)
    counts = [trip_count(host, each) for each in bounds]
    if (total := multiply(host, *counts)) == 0:
        loop.erase()
        return
    kernel = build.Kernel(host, build.pieces(host, total, _THREADS), _THREADS)
    number = apply(kernel.b, Dim(0) * _THREADS + Dim(1), [kernel.block, kernel.thread])

    def body(b: Builder) -> None:
        trips = zip(build.unravel(b, number, counts), bounds, strict=True)
        indices: list[Index] = [add(b, multiply(b, n, step), low) for n, (low, _, step) in trips]
        launches.move_body(loop, b, [arith.as_value(b, each) for each in indices])

    build.guarded(kernel.b, build.below(kernel.b, number, total, _THREADS), body)


def launch_serial_loops(module: Operation, reach: Reach, context: Context) -> None:
    """One slow thread still beats the host, which would have to fetch the data first."""
    left: list[tuple[Operation, Note]] = []
    for op in device.host_ops(module, reach):
        if not isinstance(op, scf.For | scf.While) or op.enclosing(gpu.Launch):
            continue
        if not op.all_effects() & _ACCESS:
            continue
        if obstacle := _obstacle(op, reach):
            left.append((op, obstacle))
        else:
            reason = "its trips are not known to be independent"
            context.remarks.append(_remark(op, "in one thread of the GPU", reason))
            _in_one_thread(op)
    # Parallel loops have been remarked on, and the loops of one structured op share its place.
    told = {each.location for each in context.remarks if each.kind == _KIND}
    for op, obstacle in left:
        if op.location not in told and _accesses_on_host(op):
            told.add(op.location)
            context.remarks.append(_remark(op, "on the host", obstacle.message, obstacle))


def _obstacle(loop: Operation, reach: Reach) -> Note | None:
    if found := device.obstacle(loop, reach):
        return found
    if calls := loop.find(func.Call):
        return Note(calls[0].location, "it calls a function, which may start kernels itself")
    for result in loop.values:
        if not _is_storable(result.type):
            return Note(loop.location, f"a kernel cannot give back its {result.type}")
    return None


def _accesses_on_host(loop: Operation) -> bool:
    """A loop that only calls functions and starts kernels is where it should be."""
    own = (op for op in loop.walk() if op.name.startswith(("memref.", "vector.")))
    return any(op.own_effects() & _ACCESS and not op.enclosing(gpu.Launch) for op in own)


def _remark(loop: Operation, where: str, reason: str, *notes: Note) -> Remark:
    message = f"this loop runs {where}, because {reason}"
    return Remark(_KIND, loop.location, message, notes, data={"reason": reason})


def _is_storable(type: Type) -> bool:
    if isinstance(type, VectorType):
        return type.rank > 0 and type.element is not I1
    return not isinstance(type, MemRefType)


def _in_one_thread(op: Operation) -> None:
    """Its results come back through memory."""
    host, after = Builder.before(op), Builder.after(op)
    used = [result for result in op.values if result.uses]
    shapes = [result.type.shape if isinstance(result.type, VectorType) else () for result in used]
    types = (MemRefType(shape, element_type(v.type)) for shape, v in zip(shapes, used, strict=True))
    buffers = [host.add(memref.Alloc((), type)).result for type in types]
    b = build.Kernel(host, 1, 1).b
    b.add(op.detach())
    for result, buffer, shape in zip(used, buffers, shapes, strict=True):
        if shape:
            fetched = lanes.read(after, buffer, [0] * len(shape), shape)
            result.replace_uses(fetched.result)
            for transfer in fetched, lanes.write(b, result, buffer, [0] * len(shape)):
                del transfer.attributes[ALIGNED]
        else:
            result.replace_uses(after.add(memref.Load(buffer, ())).result)
            b.add(memref.Store(result, buffer, ()))
