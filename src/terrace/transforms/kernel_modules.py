"""Filling a `gpu.module` with a kernel and with copies of the symbols that it uses.

A mutable global is not copied, or the host and each kernel would have one of their own. The
kernel takes it as an argument, and hands it down to the copied functions that lead to it.
"""

from collections.abc import Sequence

from terrace.analysis.reach import Reach
from terrace.dialects import func, gpu, memref
from terrace.errors import Note, UnsupportedError
from terrace.ir import Operation
from terrace.ir.attributes import ArrayAttr, Attribute, DictionaryAttr, SymbolRefAttr
from terrace.ir.symbols import SymbolTable, references, symbol_name


def mutable_globals(reach: Reach, root: Operation) -> list[memref.Global]:
    """Those that the code inside `root` can get at."""
    return [op for op in reach.closure([root]) if isinstance(op, memref.Global) and not op.constant]


class KernelModule:
    """A `gpu.module`, and what it has been given of the host's symbols."""

    def __init__(self, op: gpu.Module, host: Reach) -> None:
        self.op, self._host, self._symbols = op, host, SymbolTable(op)
        self._names: dict[str, str] = {}  # From a host symbol's name to that of its copy.

    def add(self, kernel: gpu.Func, shared: Sequence[memref.Global]) -> None:
        """Add a kernel whose last arguments stand for the globals `shared`. It may be renamed."""
        first_copy: Operation | None = None
        users: list[tuple[func.FunctionLike, Sequence[memref.Global]]] = [(kernel, shared)]
        for symbol in self._host.closure([kernel]):
            name = symbol_name(symbol) or ""
            if symbol in shared or name in self._names or isinstance(symbol, gpu.Module):
                continue
            if _same_declaration(symbol, self._symbols.lookup(name)):
                self._names[name] = name  # An external function is known by its name alone.
                continue
            copy = self._symbols.insert(symbol.clone())
            first_copy = first_copy or copy
            self._names[name] = symbol_name(copy) or name
            if isinstance(copy, func.Func) and not copy.is_external:
                needed = mutable_globals(self._host, symbol) if shared else []
                for each in needed:
                    copy.add_parameter(each.type)
                users.append((copy, needed))
        self._symbols.insert(kernel, first_copy)
        renamed = any(old != new for old, new in self._names.items())
        for function, needed in users:
            if needed:
                self._pass_globals(function, needed)
            for op in function.walk()[1:] if renamed else ():
                self._rename_references(op)

    def _pass_globals(self, function: func.FunctionLike, needed: Sequence[memref.Global]) -> None:
        end = len(function.function_type.inputs)
        arguments = function.body.entry.arguments[end - len(needed) : end]
        values = {g.sym_name: argument for g, argument in zip(needed, arguments, strict=True)}
        for op in function.walk()[1:]:
            if isinstance(op, memref.GetGlobal) and op.name_ in values:
                op.replace([values[op.name_]])
                continue
            for name, *_ in references(op):
                symbol = self._host.symbols.lookup(name)
                wanted = mutable_globals(self._host, symbol) if symbol else []
                if isinstance(op, func.Call) and name == op.callee:
                    op.arguments = [*op.arguments, *(values[g.sym_name] for g in wanted)]
                elif wanted or name in values:
                    lost = wanted[0] if wanted else symbol or op
                    raise op.error(
                        f"leads a kernel to the mutable global @{symbol_name(lost)} in a way "
                        "that cannot be turned into an argument",
                        note=Note(lost.location, "the global is defined here"),
                        fix="reach it by func.call and memref.get_global, or pass it in yourself",
                        kind=UnsupportedError,
                    )

    def _rename_references(self, op: Operation) -> None:
        if not any(self._names.get(name, name) != name for name, *_ in references(op)):
            return
        op.attributes = {name: self._renamed(value) for name, value in op.attributes.items()}
        for field in op.schema.properties:
            if field.codec and field.name in op.properties:
                encoded = field.codec.encode(op.properties[field.name])
                op.properties[field.name] = field.codec.decode(self._renamed(encoded))

    def _renamed(self, attribute: Attribute) -> Attribute:
        match attribute:
            case SymbolRefAttr(path=path):
                return SymbolRefAttr((self._names.get(path[0], path[0]), *path[1:]))
            case ArrayAttr(items=items):
                return ArrayAttr(tuple(map(self._renamed, items)))
            case DictionaryAttr(items=items):
                return DictionaryAttr(tuple((name, self._renamed(item)) for name, item in items))
            case _:
                return attribute


def _same_declaration(x: Operation, y: Operation | None) -> bool:
    if not (isinstance(x, func.Func) and isinstance(y, func.Func)):
        return False
    return x.is_external and y.is_external and x.function_type is y.function_type
