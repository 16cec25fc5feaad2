"""Launches for the loops that a user wrote, and for those that no better mapping took."""

from terrace.analysis.reach import Reach
from terrace.dialects import arith, func, gpu, memref, scf
from terrace.dialects.mixed import Index
from terrace.errors import Remark
from terrace.ir import Builder, Effects, Operation
from terrace.ir.affine import Dim
from terrace.ir.pipeline import Context
from terrace.ir.types import I1, MemRefType, Type, VectorType, element_type
from terrace.transforms import launches
from terrace.transforms.gpu import build, device, lanes
from terrace.transforms.gpu.marks import ALIGNED
from terrace.transforms.indices import add, apply, multiply, trip_count

_THREADS = 128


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
    for op in device.host_ops(module, reach):
        if not isinstance(op, scf.For | scf.While) or op.enclosing(gpu.Launch):
            continue
        touches = op.all_effects() & (Effects.READ | Effects.WRITE)
        returnable = all(_is_storable(result.type) for result in op.values)
        if touches and returnable and not op.find(func.Call) and not device.obstacle(op, reach):
            reason = "its trips are not known to be independent"
            message = f"this loop runs in one thread of the GPU, because {reason}"
            context.remarks.append(Remark("serial", op.location, message, data={"reason": reason}))
            _in_one_thread(op)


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
