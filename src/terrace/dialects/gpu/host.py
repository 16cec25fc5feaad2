"""What the host asks of a device: its memory, copies and waits."""

from terrace.dialects import checks
from terrace.dialects.gpu.launches import dialect
from terrace.dialects.gpu.syntax import check_tokens
from terrace.ir import Effects, Op, codecs
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalResult,
    Prop,
    Result,
    element_of,
    of_type,
    optional,
    prop,
)
from terrace.ir.types import (
    I32,
    IndexType,
    IntegerType,
    MemRefType,
    OpaqueType,
    Type,
    UnrankedMemRefType,
)

ASYNC = "{async(async_dependencies, async_token)} "


class Asynchronous(Op):
    """Waits for its dependencies. If it gives a token, the host does not wait for it."""

    async_dependencies: Operands[OpaqueType]

    def verify(self) -> None:
        check_tokens(self)


@dialect.op("wait")
class Wait(Asynchronous):
    syntax = ASYNC + "{attrs}"
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("alloc", effects=Effects.ALLOCATE | Effects.OUTPUT)
class Alloc(Asynchronous):
    syntax = (
        ASYNC + "{keyword(hostShared, host_shared)} ({dynamic_sizes}){?[{symbol_operands}]?}"
        " {attrs} : {memref.type}"
    )
    result_names = "memref", "asyncToken"
    dynamic_sizes: Operands[IndexType]
    symbol_operands: Operands[IndexType]
    memref: Result[MemRefType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)
    hostShared: Prop[bool] = prop(codecs.FLAG, default=False)

    def suggested_names(self) -> tuple[str, ...]:
        return self.result_names[: len(self.values)]

    def verify(self) -> None:
        super().verify()
        checks.dynamic_sizes(self, self.memref.type, self.dynamic_sizes)


@dialect.op("dealloc", effects=Effects.FREE)
class Dealloc(Asynchronous):
    syntax = ASYNC + "{memref} {attrs} : {memref.type}"
    memref: Operand[MemRefType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)


@dialect.op("memcpy", effects=Effects.READ | Effects.WRITE)
class Memcpy(Asynchronous):
    syntax = ASYNC + "{target}, {source} : {target.type}, {source.type} {attrs}"
    target: Operand[MemRefType]
    source: Operand[MemRefType]
    async_token: OptionalResult[OpaqueType] = optional(default=None)

    def verify(self) -> None:
        super().verify()
        checks.same_elements(self, self.source.type, self.target.type)
        checks.compatible_shapes(self, self.source.type, self.target.type)


@dialect.op("memset", effects=Effects.WRITE)
class Memset(Asynchronous):
    syntax = ASYNC + "{target}, {value} : {target.type}, {value.type} {attrs}"
    target: Operand[MemRefType]
    value: Operand[Type] = element_of("target")
    async_token: OptionalResult[OpaqueType] = optional(default=None)


class Registration(Op):
    """Lets the device reach a buffer of the host's, or no longer."""

    syntax = "{memref} {attrs} : {memref.type}"
    effects = Effects.OUTPUT
    memref: Operand[UnrankedMemRefType]


HostRegister = dialect.row(Registration, "host_register")
HostUnregister = dialect.row(Registration, "host_unregister")


@dialect.op("set_default_device", effects=Effects.OUTPUT)
class SetDefaultDevice(Op):
    syntax = "{attrs} {device}"
    device: Operand[IntegerType] = of_type(I32)
