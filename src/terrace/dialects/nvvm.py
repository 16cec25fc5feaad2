"""The few of NVIDIA's instructions that kernels for sm_90 need, and for which `nvgpu` has no op."""

from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.fields import Operands, OptionalOperand, Prop, Result, always, of_type, prop
from terrace.ir.types import I1, I32, IntegerType

dialect = Dialect("nvvm")

_ORDERED = Effects.OUTPUT | Effects.READ | Effects.WRITE
_PROXIES = "alias async async.global async.shared"


class Signal(Op):
    """Orders this thread's work with that of other threads, or of the copy engine."""

    syntax = "{attrs}"
    effects = _ORDERED


FenceBarrierInit = dialect.row(Signal, "fence.mbarrier.init")
BulkCommit = dialect.row(Signal, "cp.async.bulk.commit.group")


class ClusterBarrier(Signal):
    """One half of a barrier for all threads of a cluster."""

    aligned: Prop[bool] = prop(codecs.FLAG, default=False)


ClusterArrive = dialect.row(ClusterBarrier, "cluster.arrive")
ClusterWait = dialect.row(ClusterBarrier, "cluster.wait")


@dialect.op("fence.proxy")
class FenceProxy(Signal):
    """Makes this thread's ordinary stores visible to the copy engine and the tensor cores."""

    kind: Prop[str] = prop(codecs.spelled("#nvvm.proxy_kind<{}>", _PROXIES))
    space: Prop[str | None] = prop(
        codecs.spelled("#nvvm.shared_space<{}>", "cta cluster"), default=None
    )

    def verify(self) -> None:
        if (self.kind == "async.shared") != bool(self.space):
            raise self.error("needs a space if its kind is async.shared, and only then")


@dialect.op("barrier")
class Barrier(Signal):
    """Waits until `threads` threads, or else all of the block, have reached barrier `number`."""

    syntax = "{?id = {number}?} {?number_of_threads = {threads}?} {no_attrs()}"
    number: OptionalOperand[IntegerType] = of_type(I32)
    threads: OptionalOperand[IntegerType] = of_type(I32)
    votes: Operands[IntegerType] = of_type(I32)

    def verify(self) -> None:
        if self.threads and not self.number:
            raise self.error("counts threads, but has no id", fix="give it an id from 0 to 15")
        if self.votes:
            raise self.error("cannot reduce a predicate", fix="use shared memory")


@dialect.op("cp.async.bulk.wait_group")
class BulkWait(Signal):
    """Waits until all but `group` of this thread's groups of stores are done, or have `read`."""

    syntax = "{group} {attrs}"
    group: Prop[int] = prop(codecs.INT32)
    read: Prop[bool] = prop(codecs.FLAG, default=False)


@dialect.op("wgmma.wait.group.sync.aligned")
class WgmmaWait(Signal):
    """A warp waits until at most `group` of its asynchronous contractions are under way."""

    syntax = "{attrs} {group}"
    group: Prop[int] = prop(codecs.INT64)


@dialect.op("elect.sync", effects=Effects.OUTPUT)
class Elect(Op):
    """True in one thread of the warp, and in the same one each time."""

    syntax = "{attrs} -> {result.type}"
    result: Result[IntegerType] = always(I1)


@dialect.op("setmaxregister", effects=Effects.OUTPUT)
class SetMaxRegister(Op):
    """A warp group gives up registers, or takes more, until each thread has `regCount`."""

    syntax = "{action} {regCount} {attrs}"
    action: Prop[str] = prop(codecs.spelled("#nvvm<action {}>", "decrease increase"))
    regCount: Prop[int] = prop(codecs.INT32)

    def verify(self) -> None:
        if self.regCount % 8 or not 24 <= self.regCount <= 256:
            fix = "ask for a multiple of 8 from 24 to 256"
            raise self.error(f"asks for {self.regCount} registers", fix=fix)
