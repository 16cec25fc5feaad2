"""Rules for sm_90's barriers in shared memory, its named and cluster barriers, and its fences."""

from terrace.backends.cuda.emit import index, values
from terrace.backends.cuda.emit.code import Reg
from terrace.backends.cuda.emit.emitter import Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Buffer
from terrace.dialects import nvgpu, nvvm
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Operation
from terrace.ir.types import I1, I64
from terrace.transforms.gpu.marks import REMOTE

_BYTES = 8
_PLAIN = {
    nvvm.FenceBarrierInit.name: "fence.mbarrier_init.release.cluster",
    nvvm.BulkCommit.name: "cp.async.bulk.commit_group",
    nvvm.ClusterArrive.name: "barrier.cluster.arrive",
    nvvm.ClusterWait.name: "barrier.cluster.wait",
}


def _named(e: Emitter, address: Index) -> str:
    return Buffer(I64, ".shared", address, Index(), (), ()).operand(e.code, address)


def barrier_at(e: Emitter, barriers: AnyValue, number: AnyValue) -> str:
    return _named(e, e.index(barriers) + e.index(number) * _BYTES)


def predicate_of(e: Emitter, predicate: AnyValue | None) -> Reg | None:
    return e.one(predicate) if predicate else None


@rule(nvgpu.MBarrierCreate)
def create(e: Emitter, op: nvgpu.Creation) -> None:
    e.bind(op.result, e.shared(_BYTES * nvgpu.barrier_count(op.result.type), _BYTES))


@rule(nvgpu.MBarrierInit, nvgpu.MBarrierExpectTx)
def announce(e: Emitter, op: nvgpu.BarrierCount) -> None:
    at, count = barrier_at(e, op.barriers, op.index), index.held(e.code, e.index(op.count), 32)
    operands = (at, count) if op.name == nvgpu.MBarrierInit.name else ("_", at, count)
    opcode = f"{op.name.removeprefix('nvgpu.')}.shared::cta.b64"
    e.code.do(opcode, *operands, when=predicate_of(e, op.predicate))


@rule(nvgpu.MBarrierArrive)
def arrive(e: Emitter, op: nvgpu.BarrierQuery) -> None:
    code = e.code
    if op.result.uses:
        raise UnsupportedError("an arrival's token cannot be used", fix="wait for a parity")
    if REMOTE not in op.attributes:
        code.do("mbarrier.arrive.shared::cta.b64", "_", barrier_at(e, op.barriers, op.index))
        return
    thread = Index.of(code.early(32, "mov.u32", "%tid.x"), (0, 1023))
    block = index.held(code, index.divide(code, thread, Index(e.cluster))[1], 32)
    own = index.held(code, e.index(op.barriers), 32)
    theirs = Index.of(code.early(32, "mapa.shared::cluster.u32", own, block))
    at = _named(e, theirs + e.index(op.index) * _BYTES)
    code.do("mbarrier.arrive.shared::cluster.b64", "_", at)


@rule(nvgpu.MBarrierTryWaitParity)
def wait(e: Emitter, op: nvgpu.MBarrierTryWaitParity) -> None:
    code, at = e.code, barrier_at(e, op.barriers, op.index)
    parity, done = values.to_bits(code, e.one(op.parity), I1), code.fresh(1)
    code.place(retry := code.label())
    code.do("mbarrier.try_wait.parity.shared::cta.b64", done, at, parity)
    code.do(f"@!{done} bra", retry)


@rule(nvvm.FenceBarrierInit, nvvm.BulkCommit, nvvm.ClusterArrive, nvvm.ClusterWait)
def signal(e: Emitter, op: Operation) -> None:
    e.code.do(_PLAIN[op.name] + ".aligned" * ("aligned" in op.properties))


@rule(nvvm.FenceProxy)
def fence(e: Emitter, op: nvvm.FenceProxy) -> None:
    e.code.do(f"fence.proxy.{op.kind}" + (f"::{op.space}" if op.space else ""))


@rule(nvvm.Barrier)
def named_barrier(e: Emitter, op: nvvm.Barrier) -> None:
    e.code.do("bar.sync", *([e.one(each) for each in op.operands] or [0]))


@rule(nvvm.BulkWait)
def bulk_wait(e: Emitter, op: nvvm.BulkWait) -> None:
    e.code.do("cp.async.bulk.wait_group" + ".read" * op.read, op.group)


@rule(nvvm.Elect)
def elect(e: Emitter, op: nvvm.Elect) -> None:
    e.code.do("elect.sync", f"_|{(chosen := e.code.fresh(1))}", -1)
    e.bind(op.result, chosen)


@rule(nvvm.SetMaxRegister)
def set_registers(e: Emitter, op: nvvm.SetMaxRegister) -> None:
    e.code.do(f"setmaxnreg.{op.action[:3]}.sync.aligned.u32", op.regCount)
    e.code.keep_inside()  # ptxas has few registers for what lives across this, and spills the rest.
