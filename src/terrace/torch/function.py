"""The function that a graph's nodes are lowered into, one after another."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.fx import Node

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.dialects import arith, bufferization, cf, func, linalg, memref, tensor
from terrace.dialects.builtin import Module
from terrace.dialects.mixed import Index, static_part
from terrace.errors import Location
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.attributes import DenseElements
from terrace.ir.types import (
    F64,
    I64,
    INDEX,
    FunctionType,
    IntegerType,
    MemRefType,
    RankedTensorType,
    Type,
    dtype_of,
)
from terrace.torch import nodes, scalars
from terrace.torch.nodes import ELEMENTS, Expr
from terrace.transforms.canonicalize.tensor import cast
from terrace.transforms.decompose.building import Values
from terrace.transforms.structured import build

_VIEWS = tensor.Cast | tensor.ExtractSlice | tensor.CollapseShape | tensor.ExpandShape

Order = Sequence[int]
"""A tensor's dimensions as they lie in memory, outermost first."""


class Function:
    """`@main`, which grows by arguments and ops until `finish` makes a module of it."""

    def __init__(self, location: Location) -> None:
        self.b = Builder(Block(), location=location)
        self.values: dict[Node, Values] = {}
        self.expressions = scalars.Expressions(self.b, self._symbol_argument)
        self.symbol_arguments: list[Expr] = []
        """The symbols that no tensor's size gives. Each is an argument, after all the others."""
        self._location, self._globals = location, list[memref.Global]()
        self._homes: dict[Node, tuple[AnyValue, Order]] = {}

    def add_argument(self, node: Node, order: Order, mutated: bool) -> AnyValue:
        """Take a tensor, with its dimensions in `order`, and give it as it was passed."""
        type = nodes.tensor_type(node)
        type = type.with_shape(type.shape[dim] for dim in order)
        given = self.b.block.add_argument(MemRefType(type.shape, type.element) if mutated else type)
        given.name = node.name
        if mutated:
            given = self._adopt(node, given, type, order)
        sizes = nodes.shape(node)
        for position, dim in enumerate(order):
            if not isinstance(sizes[dim], int) and sizes[dim] not in self.expressions.known:
                self.expressions.known[sizes[dim]] = self.dim(given, position)
        self.values[node] = [self.permuted(given, [order.index(d) for d in range(type.rank)])]
        return given

    def add_weight(self, node: Node, data: NDArray[Any], mutated: bool = False) -> None:
        """Bind memory as a constant, or as the first contents of the program's own state."""
        type = nodes.tensor_type(node)
        elements = DenseElements(type, data.view(dtype_of(type.element)))
        if not mutated:
            self.values[node] = [self.b.add(arith.Constant.of(elements)).result]
            return
        buffer = MemRefType(type.shape, type.element)
        self._globals.append(memref.Global(node.name, buffer, elements, sym_visibility="private"))
        self._globals[-1].location = self.b.location
        state = self.b.add(memref.GetGlobal(node.name, buffer)).result
        self.values[node] = [self._adopt(node, state, type, range(type.rank))]

    def _adopt(self, node: Node, buffer: AnyValue, type: Type, order: Order) -> AnyValue:
        op = self.b.add(bufferization.ToTensor(buffer, type, restrict=True, writable=True))
        self._homes[node] = op.result, order
        return op.result

    def _symbol_argument(self, symbol: Expr) -> AnyValue:
        self.symbol_arguments.append(symbol)
        return self.b.block.add_argument(INDEX if symbol.is_integer else F64)

    def store(self, sources: Mapping[Node, Node]) -> None:
        """Leave each source in the memory of its mutated argument or weight. This comes last."""
        writes: list[tuple[AnyValue, AnyValue]] = []
        for mutated, source in sources.items():
            home, order = self._homes[mutated]
            new = self.broadcast(self.operand(source, nodes.dtype(mutated)), self.sizes(mutated))
            writes.append((self._lasting(self.cast(self.permuted(new, order), home.type)), home))
        for new, home in writes:
            self.b.add(bufferization.MaterializeInDestination(new, home, home.type))

    def _lasting(self, value: AnyValue) -> AnyValue:
        """The value, or a copy if it only views the old elements of a mutated tensor."""
        root = value
        while isinstance(op := root.owner, _VIEWS) or (
            isinstance(op, linalg.Generic) and op.inputs and nests.only_moves(op)
        ):
            root = op.operands[0]
        if not isinstance(root.owner, bufferization.ToTensor):
            return value
        return self.b.add(bufferization.AllocTensor([], value.type, copy=value)).result

    def result(self, node: Node, order: Order) -> AnyValue:
        found = self._lasting(self.permuted(self.tensor(node), order))
        if nodes.dtype(node) is not torch.uint8:
            return found
        unsigned = _type(found).with_element(IntegerType(8, "u"))
        return self.b.add(tensor.Bitcast(found, unsigned)).result

    def finish(self, results: Values) -> Module:
        block, top = self.b.block, Builder(Block(), location=self._location)
        self.b.add(func.Return(results))
        type = FunctionType(tuple(a.type for a in block.arguments), tuple(r.type for r in results))
        for op in (*self._globals, func.Func("main", type, Region(block))):
            top.add(op)
        return Module(Region(top.block))

    def require(self, condition: AnyValue, message: str) -> None:
        self.b.add(cf.Assert(condition, message))

    def tensor(self, node: Node) -> AnyValue:
        return self.values[node][0]

    def dim(self, value: AnyValue, dim: int) -> AnyValue:
        return self.b.add(tensor.Dim(value, arith.constant(self.b, dim))).result

    def index(self, number: Any) -> Index:
        return self.expressions.index(nodes.expr(number))

    def sizes(self, of: Node | torch.Tensor) -> list[Index]:
        return [self.expressions.index(size) for size in nodes.shape(of)]

    def scalar(self, number: Any, dtype: torch.dtype) -> AnyValue:
        return self.expressions.typed(nodes.expr(number), dtype)

    def operand(self, given: Any, dtype: torch.dtype) -> AnyValue:
        """A tensor, or a number as a tensor of rank 0, with elements of `dtype`."""
        if nodes.is_tensor(given):
            return self.converted(self.tensor(given), nodes.dtype(given), dtype)
        return self.filled([], self.scalar(given, dtype))

    def converted(self, value: AnyValue, old: torch.dtype, new: torch.dtype) -> AnyValue:
        if ELEMENTS[old] is ELEMENTS[new]:
            return value
        return self.generate(
            build.declared_sizes(self.b, value),
            ELEMENTS[new],
            [build.whole(value)],
            lambda b, xs: scalars.convert(b, xs[0], old, new),
        )

    def cast(self, value: AnyValue, type: Type) -> AnyValue:
        return cast(self.b, value, type)

    def filled(self, sizes: Sequence[Index], scalar: AnyValue) -> AnyValue:
        return build.fill(self.b, scalar, build.empty(self.b, sizes, scalar.type))

    def generate(
        self,
        sizes: Sequence[Index],
        element: Type,
        inputs: Sequence[Access],
        body: Callable[[Builder, Values], AnyValue],
    ) -> AnyValue:
        """A tensor of which `body` computes each element, from those of the inputs."""
        out = build.whole(build.empty(self.b, sizes, element))
        parallel = [linalg.PARALLEL] * len(sizes)
        op = build.generic(self.b, inputs, [out], parallel, lambda b, xs: [body(b, xs[:-1])])
        return op.results[0]

    def positions(self, sizes: Sequence[Index], dim: int) -> AnyValue:
        """A tensor that holds each element's own index along one dimension."""

        def position(b: Builder, _: Values) -> AnyValue:
            return b.add(arith.IndexCast(b.add(linalg.LoopIndex(dim)).result, I64)).result

        return self.generate(sizes, I64, [], position)

    def broadcast(self, value: AnyValue, sizes: Sequence[Index]) -> AnyValue:
        if _type(value).shape == static_part(sizes):
            return value
        read = spread(value, len(sizes), range(len(sizes)))
        return self.generate(sizes, _type(value).element, [read], lambda _, xs: xs[0])

    def permuted(self, value: AnyValue, order: Order) -> AnyValue:
        order = list(order)
        if order == sorted(order):
            return value
        sizes = build.declared_sizes(self.b, value)
        read = Access(value, AffineMap.selecting(len(order), map(order.index, sorted(order))))
        permuted = [sizes[dim] for dim in order]
        return self.generate(permuted, _type(value).element, [read], lambda _, xs: xs[0])


def spread(value: AnyValue, loops: int, over: Iterable[int]) -> Access:
    """Read a tensor along the last of the loops `over`, repeating its dimensions of size 1."""
    pairs = zip(reversed(_type(value).shape), reversed(list(over)), strict=False)
    results = [0 if size == 1 else Dim(loop) for size, loop in pairs]
    return Access(
        value, AffineMap.of(loops, [0] * (_type(value).rank - len(results)) + results[::-1])
    )


def _type(value: AnyValue) -> RankedTensorType:
    return value.typed(RankedTensorType).type
