"""What the code of the host, or of one kernel module, needs from outside.

Code holds no address, name, message or source line. It fails with the number of a fault site, and
reads everything else from a table that the linker fills. So kernels that differ only in such things
have the same text, and are compiled once.
"""

import math

from terrace.dialects import arith, bufferization, cf, func, gpu, memref, vector
from terrace.ir import Operation
from terrace.ir.graphs import components
from terrace.ir.symbols import SymbolTable

_ALLOCATING = memref.Allocation, memref.Realloc, gpu.Alloc, bufferization.Clone
_MAY_FAIL = func.FunctionLike, cf.Assert, gpu.LaunchFunc, *_ALLOCATING


class Unit:
    """The functions of `owner` that `roots` reach, with their fault sites and table slots."""

    def __init__(self, owner: Operation, roots: list[func.FunctionLike]) -> None:
        self.symbols, self.roots = SymbolTable(owner), roots
        self.functions = {root: index for index, root in enumerate(roots)}
        self.callees: dict[func.FunctionLike, list[func.FunctionLike]] = {}
        self.sites: dict[Operation, int] = {}
        """The ops that can fail, numbered from 1."""
        self.slots: dict[Operation, int] = {}
        """Globals for their addresses, constants for their bits, and ops that call Python."""
        self.launches: list[gpu.LaunchFunc] = []
        self._calls_values = False
        pending = list(roots)
        for function in pending:
            self.callees[function] = []
            for op in function.walk():
                if callee := self._note(op, isinstance(owner, gpu.Module)):
                    self.callees[function].append(callee)
                    if callee not in self.functions:
                        self.functions[callee] = len(self.functions)
                        pending.append(callee)

    @staticmethod
    def of_kernels(module: gpu.Module) -> "Unit":
        return Unit(module, [op for op in module.body.entry if isinstance(op, gpu.Func)])

    def may_recurse(self) -> bool:
        return (
            self._calls_values
            or any(function in called for function, called in self.callees.items())
            or len(components([*self.callees], self.callees.__getitem__)) < len(self.callees)
        )

    def _note(self, op: Operation, in_kernel: bool) -> func.FunctionLike | None:
        """Number one op. If it names a function with a body, return that."""
        calls_python = isinstance(op, vector.Print | gpu.Printf)
        self._calls_values |= isinstance(op, func.CallIndirect)
        if isinstance(op, func.Call | func.Constant):
            name = op.callee if isinstance(op, func.Call) else op.value
            callee = self.symbols.get(func.FunctionLike, name)
            if not callee.is_external:
                return callee
            calls_python = True
        if calls_python or isinstance(op, _MAY_FAIL):
            self.sites[op] = len(self.sites) + 1
        if calls_python or (in_kernel and isinstance(op, arith.Constant) and _is_tunable(op)):
            self.slots[op] = len(self.slots)
        elif isinstance(op, memref.GetGlobal):
            self.slots.setdefault(self.symbols.get(memref.Global, op.name_), len(self.slots))
        elif isinstance(op, gpu.LaunchFunc):
            self.launches.append(op)
        return None


def _is_tunable(op: arith.Constant) -> bool:
    """Whether this is a float that LLVM would gain nothing from knowing."""
    number = arith.constant_number(op.result)
    if not isinstance(number, float) or not math.isfinite(number) or abs(number) in (0, 1):
        return False
    divides = any(user.name == arith.DivF.name for user in op.result.users)
    return not (divides and abs(math.frexp(number)[0]) == 0.5)  # That becomes a product.
