"""How buffers are allocated and copied, and how constants are stored. Clients may override it."""

from collections.abc import Sequence

from terrace.dialects import memref
from terrace.ir import AnyValue, Builder
from terrace.ir.attributes import Attribute, DenseElements, Elements
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import MemRefType, RankedTensorType


class Memory:
    """Subclass this and pass it to `bufferize`. Each method adds its ops with `b`."""

    def __init__(self, alignment: int = 64) -> None:
        self.alignment = alignment or None
        self._globals: dict[SymbolTable, dict[tuple[MemRefType, Attribute | None], str]] = {}

    def allocate(self, b: Builder, type: MemRefType, sizes: Sequence[AnyValue]) -> AnyValue:
        """A buffer that overlaps no other. `sizes` are those that its type leaves dynamic."""
        return b.add(memref.Alloc(sizes, type, alignment=self.alignment)).result

    def copy(self, b: Builder, source: AnyValue, target: AnyValue) -> None:
        """The two have one shape, any layouts, and no element in common."""
        b.add(memref.Copy(source, target))

    def constant(
        self, b: Builder, value: Elements, type: MemRefType, symbols: SymbolTable
    ) -> AnyValue:
        """A buffer that holds `value`. Nothing will write it."""
        if symbols not in self._globals:
            self._globals[symbols] = {
                (op.type, op.initial_value): name
                for name, op in symbols.symbols.items()
                if isinstance(op, memref.Global) and op.constant and op.alignment == self.alignment
            }
        plain = RankedTensorType(type.shape, type.element)
        if isinstance(value, DenseElements) and value.type is not plain:
            value = DenseElements(plain, value.data)
        known = self._globals[symbols]
        if (type, value) not in known:
            name = f"__constant_{'x'.join(map(str, type.shape))}x{type.element}"
            made = memref.Global(
                name, type, value, constant=True, sym_visibility="private", alignment=self.alignment
            )
            made.location = b.location
            known[type, value] = symbols.insert(made, symbols.block.first).sym_name
        return b.add(memref.GetGlobal(known[type, value], type)).result
