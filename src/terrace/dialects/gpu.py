"""Launches, and the kernels and modules that outlining makes of them."""

from terrace.dialects import func
from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    always,
    by_keyword,
    optional,
    prop,
)
from terrace.ir.types import INDEX, IndexType, Type

dialect = Dialect("gpu")

DIMENSION = codecs.spelled("#gpu<dim {}>", "x y z")


class Launching(Op):
    """A grid of blocks of threads. On the CPU a block is a task."""

    async_dependencies: Operands[Type]
    grid_x: Operand[Type]
    grid_y: Operand[Type]
    grid_z: Operand[Type]
    block_x: Operand[Type]
    block_y: Operand[Type]
    block_z: Operand[Type]
    cluster_x: OptionalOperand[Type] = optional(default=None)
    cluster_y: OptionalOperand[Type] = optional(default=None)
    cluster_z: OptionalOperand[Type] = optional(default=None)
    dynamic_shared_memory_size: OptionalOperand[Type] = optional(default=None)
    async_token: OptionalResult[Type] = optional(default=None)


@dialect.op("launch", effects=Effects.OUTPUT)
class Launch(Launching):
    """The body takes block ids, thread ids, the grid's size and a block's size, three of each;
    then cluster ids and sizes, if there are clusters; then workgroup and private buffers.
    """

    body: Body = by_keyword()
    workgroup_attributions: Prop[int] = prop(codecs.INT64, default=0)


@dialect.op("terminator", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Terminator(Op):
    pass


@dialect.op("launch_func")
class LaunchFunc(Launching):
    kernel: Prop[tuple[str, ...]] = prop(codecs.SYMBOL_PATH, kw_only=True)
    kernel_operands: Operands[Type] = optional(default=())
    async_object: OptionalOperand[Type] = optional(default=None)


@dialect.op("module", traits=Trait.ISOLATED | Trait.SYMBOL_TABLE | Trait.NO_TERMINATOR)
class Module(Op):
    sym_name: Prop[str] = prop(codecs.STRING)
    body: Body


@dialect.op("func", traits=Trait.ISOLATED)
class Func(func.FunctionLike):
    """The body takes the arguments, then workgroup and private buffers.

    A kernel has the unit attribute `gpu.kernel`.
    """

    workgroup_attributions: Prop[int] = prop(codecs.INT64, default=0)
    known_block_size: Prop[tuple[int, ...] | None] = prop(codecs.INT32S, default=None)
    known_grid_size: Prop[tuple[int, ...] | None] = prop(codecs.INT32S, default=None)


@dialect.op("return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Return(Op):
    returned: Operands[Type] = optional(default=())


class Coordinate(Op):
    effects = Effects.PURE
    dimension: Prop[str] = prop(DIMENSION)
    result: Result[IndexType] = always(INDEX)


BlockId = dialect.row(Coordinate, "block_id")
ThreadId = dialect.row(Coordinate, "thread_id")
GridDim = dialect.row(Coordinate, "grid_dim")
BlockDim = dialect.row(Coordinate, "block_dim")


@dialect.op("barrier", effects=Effects.OUTPUT | Effects.READ | Effects.WRITE)
class Barrier(Op):
    pass
