"""The plan for a whole module: functions in call order, each seen by its callers as a summary."""

from collections.abc import Container, Sequence
from typing import Any

from terrace.dialects import builtin, func, tensor
from terrace.errors import UnsupportedError
from terrace.ir import Operation, Trait, Use
from terrace.ir.graphs import components
from terrace.transforms.bufferize import calls
from terrace.transforms.bufferize.analysis import Analysis
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.layouts import Layouts, is_internal
from terrace.transforms.bufferize.model import MODELS, Model, touches_tensors
from terrace.transforms.bufferize.options import Options
from terrace.transforms.bufferize.plan import Plan


def functions_of(module: Operation) -> dict[str, func.Func]:
    return {op.sym_name: op for op in module.regions[0].entry if isinstance(op, func.Func)}


def is_selected(op: Operation, options: Options) -> bool:
    """The inserts of an `scf.forall` go with their loop, and a branch never stays on tensors."""
    if isinstance(op, tensor.ParallelInsertSlice):
        op = op.parent or op
    if not options.dialect_filter or op.successors:
        return True
    return op.name.partition(".")[0] in options.dialect_filter


def analyze(module: builtin.Module, options: Options, entry: str | None) -> tuple[Plan, Layouts]:
    """Changes no IR.

    Layouts follow from the plan, yet a layout can force a copy (a collapse of a strided slice),
    which changes what aliases what. So the analysis is repeated until it has foreseen them all.
    """
    functions, misfits = functions_of(module), set[Use]()
    while True:
        plan = _Round(module, functions, options, entry, misfits).plan
        layouts = Layouts(plan, functions, options, entry)
        if layouts.misfits <= misfits:
            return plan, layouts
        misfits |= layouts.misfits


class _Round:
    def __init__(
        self,
        module: builtin.Module,
        functions: dict[str, func.Func],
        options: Options,
        entry: str | None,
        misfits: Container[Use],
    ) -> None:
        self.plan, self._options, self._entry, self._misfits = Plan(), options, entry, misfits
        internal = {name for name, each in functions.items() if is_internal(each, options, entry)}
        self._call = calls.CallModel(functions, self.plan.summaries, internal)
        self._crosses = options.bufferize_function_boundaries
        callees = {
            function: [
                functions[c.callee] for c in function.find(func.Call) if c.callee in functions
            ]
            for function in functions.values()
        }
        for group in reversed(components(list(callees), callees.__getitem__)):
            if not self._crosses:
                for function in group:
                    self._analyze(function)
            elif len(group) > 1 or group[0] in callees[group[0]]:
                self._recursive(group)
            else:
                (function,) = group
                self.plan.summaries[function.sym_name] = (
                    calls.declared_summary(function)
                    if function.is_external
                    else self._analyze(function).summary()
                )
        self._analyze(module)

    def _analyze(self, owner: Operation) -> Analysis:
        is_entry = isinstance(owner, func.Func) and owner.sym_name == self._entry
        owns = is_entry and self._options.whole_program and self._crosses
        analysis = Analysis(Body(owner, self._model), self._options, owns, self._misfits)
        self.plan.functions[owner] = analysis.plan
        return analysis

    def _recursive(self, group: Sequence[func.Func]) -> None:
        """Assume the best, and add what the bodies are seen to do, until they do nothing more."""
        summaries = self.plan.summaries
        summaries.update((each.sym_name, calls.hopeful_summary(each)) for each in group)
        changed = True
        while changed:
            changed = False
            for function in group:
                assumed = summaries[function.sym_name]
                summaries[function.sym_name] = assumed.join(self._analyze(function).summary())
                changed |= summaries[function.sym_name] != assumed

    def _model(self, op: Operation) -> Model[Any] | None:
        touches = touches_tensors(op)
        if not touches and not op.regions:
            return None
        if isinstance(op, func.Call | func.Return):
            crosses = self._crosses and (
                isinstance(op, func.Call) or isinstance(op.parent, func.Func)
            )
            if not crosses:
                return calls.OPAQUE
            return self._call if isinstance(op, func.Call) else _RETURN
        model, selected = MODELS.find(op), is_selected(op, self._options)
        if (model and selected) or not touches:
            return model
        ends_region = Trait.TERMINATOR in op.traits and op.parent and MODELS.find(op.parent)
        if op.successors or not (ends_region or self._options.allow_unknown_ops or not selected):
            raise op.error(
                "was not bufferized: it has no bufferization model",
                fix="register a model for it, or pass allow-unknown-ops to leave it on tensors",
                kind=UnsupportedError,
            )
        return calls.OPAQUE


_RETURN = calls.ReturnModel()
