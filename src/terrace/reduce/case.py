"""A program together with the inputs on which it fails."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from terrace.comparison import Array
from terrace.dialects import arith, func
from terrace.dialects.builtin import Module
from terrace.ir import AnyValue
from terrace.ir.attributes import Elements
from terrace.ir.types import FunctionType, ShapedType


class Size(NamedTuple):
    """Cases are ordered by this, so a search that only takes smaller ones must end."""

    ops: int
    arguments_and_results: int
    stored_numbers: int
    dimensions: int


@dataclass
class Case:
    """Without an `entry`, the module is never called, and no function's type changes."""

    module: Module
    entry: func.Func | None
    values: dict[AnyValue, Array] = field(default_factory=dict[AnyValue, Array])
    """The entry's arguments, and perhaps what some of its ops gave when it last ran."""
    donated: list[AnyValue] = field(default_factory=list[AnyValue])

    @staticmethod
    def of(
        module: Module, entry: func.Func, arguments: Sequence[Array], donate: Sequence[int] = ()
    ) -> "Case":
        parameters = entry.body.entry.arguments
        values = dict(zip(parameters, arguments, strict=True))
        return Case(module, entry, values, [parameters[index] for index in donate])

    @property
    def parameters(self) -> list[AnyValue]:
        return self.entry.body.entry.arguments if self.entry else []

    @property
    def arguments(self) -> list[Array]:
        return [self.values[parameter] for parameter in self.parameters]

    @property
    def donate(self) -> tuple[int, ...]:
        return tuple(value.index for value in self.parameters if value in self.donated)

    @property
    def exit(self) -> func.Return | None:
        """The entry's return, if it has only one."""
        exits = self.entry.find(func.Return) if self.entry else []
        return exits[0] if len(exits) == 1 else None

    @property
    def size(self) -> Size:
        ops, type = self.module.walk(), self.entry and self.entry.function_type
        weights = [op.value for op in ops if isinstance(op, arith.Constant)]
        types = [value.type for op in ops for value in op.values]
        shapes = [type.shape for type in types if isinstance(type, ShapedType)]
        shapes += [array.shape for array in self.arguments]
        return Size(
            len(ops),
            len(type.inputs) + len(type.results) if type else 0,
            sum(w.type.size for w in weights if isinstance(w, Elements) and w.splat is None),
            sum(max(size, 0) for shape in shapes for size in shape),
        )

    def digest(self) -> bytes:
        """The same for two cases that would fail or pass alike."""
        digest = hashlib.sha256(f"{self.module} {self.donate}".encode(errors="surrogatepass"))
        for array in self.arguments:
            digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.digest()

    def copy(self) -> "Case":
        twins: dict[AnyValue, AnyValue] = {}
        module = self.module.clone(twins)
        functions = dict(zip(self.module.find(func.Func), module.find(func.Func), strict=True))
        return Case(
            module,
            self.entry and functions[self.entry],
            {twins[value]: array for value, array in self.values.items() if value in twins},
            [twins[value] for value in self.donated if value in twins],
        )

    def update_type(self) -> None:
        """Make the entry's type fit its arguments and its return, after those have changed."""
        assert self.entry
        results = self.entry.find(func.Return)[:1]
        self.entry.function_type = FunctionType(
            tuple(value.type for value in self.parameters),
            tuple(value.type for op in results for value in op.operands),
        )
        self.entry.arg_attrs = self.entry.res_attrs = None
