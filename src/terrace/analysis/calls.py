"""Which function calls which, and an order that visits callees first."""

from collections.abc import Iterable

from terrace.dialects import func
from terrace.ir import Operation, Trait
from terrace.ir.graphs import components, postorder
from terrace.ir.symbols import SymbolTable, references


class CallGraph:
    """The functions with a body in a module and in the modules inside it, and their calls."""

    def __init__(self, module: Operation) -> None:
        self.calls: dict[func.FunctionLike, list[func.Call]] = {}
        """The calls in each function."""
        self.callers: dict[func.FunctionLike, list[func.Call]] = {}
        """The calls of each function."""
        self.callee: dict[func.Call, func.FunctionLike] = {}
        """Calls of external functions are left out."""
        self.named: set[Operation] = set()
        """The symbols that something other than a call refers to."""
        self._tables: dict[Operation, SymbolTable] = {}
        pending = [module]
        for owner in pending:
            for op in owner.regions[0].entry:
                if Trait.SYMBOL_TABLE in op.traits:
                    pending.append(op)
                elif isinstance(op, func.FunctionLike) and not op.is_external:
                    self.calls[op], self.callers[op] = [], []
        for function in self.calls:
            self._scan(function)
        self.groups = components([*self.calls][::-1], self.callees)[::-1]
        """Functions that call each other, each group after those that it calls."""
        self.recursive = {
            function
            for group in self.groups
            for function in group
            if len(group) > 1 or function in self.callees(function)
        }

    def lookup(self, function: func.FunctionLike, *path: str) -> Operation | None:
        """The symbol that a name in `function` stands for."""
        owner = function.parent
        assert owner
        if owner not in self._tables:
            self._tables[owner] = SymbolTable(owner)
        return self._tables[owner].lookup(*path)

    def callees(self, function: func.FunctionLike) -> list[func.FunctionLike]:
        return list(dict.fromkeys(self.callee[call] for call in self.calls[function]))

    def reachable(self, roots: Iterable[func.FunctionLike]) -> set[func.FunctionLike]:
        """These functions, and all that they may call."""
        return set(postorder(roots, self.callees, set()))

    def _scan(self, function: func.FunctionLike) -> None:
        for op in function.walk()[1:]:
            if isinstance(op, func.Call):
                callee = self.lookup(function, op.callee)
                if isinstance(callee, func.FunctionLike) and not callee.is_external:
                    self.callee[op] = callee
                    self.calls[function].append(op)
                    self.callers[callee].append(op)
            elif op.attributes or op.name.startswith(("func.", "gpu.")):
                found = (self.lookup(function, path[0]) for path in references(op))
                self.named.update(symbol for symbol in found if symbol)
