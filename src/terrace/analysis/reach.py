"""The functions and globals that some code uses, directly or through the functions it calls."""

from collections.abc import Iterable

from terrace.dialects import arith, func
from terrace.ir import Operation
from terrace.ir.symbols import SymbolTable, references


class Reach:
    """Answers for the symbols of one table. A symbol's own uses are read once, when first met."""

    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self._uses: dict[Operation, list[Operation]] = {}

    def direct(self, root: Operation) -> list[Operation]:
        """The symbols that the ops inside `root` name, in order of first use."""
        names = (
            path[0]
            for op in root.walk()[1:]
            if op.attributes or (op.properties and not isinstance(op, arith.Constant))
            for path in references(op)
        )
        return [op for name in dict.fromkeys(names) if (op := self.symbols.lookup(name))]

    def closure(self, roots: Iterable[Operation]) -> list[Operation]:
        """The symbols that the ops inside `roots` lead to, nearest first."""
        found = list(dict.fromkeys(symbol for root in roots for symbol in self.direct(root)))
        seen = set(found)
        for symbol in found:
            if symbol not in self._uses:
                self._uses[symbol] = self.direct(symbol) if isinstance(symbol, func.Func) else []
            found += (used for used in self._uses[symbol] if used not in seen)
            seen.update(self._uses[symbol])
        return found

    def functions(self, roots: Iterable[Operation]) -> list[func.Func]:
        return [symbol for symbol in self.closure(roots) if isinstance(symbol, func.Func)]
