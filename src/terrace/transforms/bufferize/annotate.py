"""Writes a plan onto the IR, in the attributes that upstream's `test-analysis-only` uses."""

from collections.abc import Iterable
from itertools import count

from terrace.dialects import func
from terrace.ir import AnyValue, Operation
from terrace.ir.attributes import UNIT, ArrayAttr, Attribute, IntegerAttr, StringAttr
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import TensorType
from terrace.transforms.bufferize.model import is_tensor, tensors
from terrace.transforms.bufferize.options import Options
from terrace.transforms.bufferize.plan import FunctionPlan, Plan, Summary


def annotate(module: Operation, plan: Plan, options: Options) -> None:
    numbers = count()
    names = Printer(module, False, False, False).names if options.dump_alias_sets else None
    for owner, each in plan.functions.items():
        for op in each.body.ops:
            words = [
                str(each.in_place(u)).lower() if is_tensor(u.value) else "none" for u in op.slots
            ]
            if any(word != "none" for word in words):
                op.attributes["__inplace_operands_attr__"] = _list(map(StringAttr, words))
        for use, relocation in each.relocations.items():
            _, value, read = relocation.conflict
            if options.print_conflicts and value and read:
                name, definer = f"C_{next(numbers)}", value.producer or value.owner.parent
                kind = "result" if value.producer else "bbArg"
                assert definer
                definer.attributes[f"{name}[DEF: {kind} {value.index}]"] = UNIT
                use.op.attributes[f"{name}[CONFL-WRITE: {use.index}]"] = UNIT
                read.op.attributes[f"{name}[READ: {read.index}]"] = UNIT
        for op in owner.walk() if names else ():
            _alias_sets(op, each, names or {})
        if isinstance(owner, func.Func) and owner.sym_name in plan.summaries:
            _summary(owner, plan.summaries[owner.sym_name])


def _list(items: Iterable[Attribute]) -> ArrayAttr:
    return ArrayAttr(tuple(items))


def _alias_sets(op: Operation, plan: FunctionPlan, names: dict[AnyValue, str]) -> None:
    def sets(values: Iterable[AnyValue]) -> ArrayAttr:
        found = (plan.alias_set(value) for value in tensors(values) if value in plan.places)
        return _list(_list(StringAttr(names[value]) for value in each) for each in found)

    if (results := sets(op.values)).items:
        op.attributes["__opresult_alias_set_attr__"] = results
    regions = [[sets(block.arguments) for block in region.blocks] for region in op.regions]
    if any(block.items for blocks in regions for block in blocks):
        op.attributes["__bbarg_alias_set_attr__"] = _list(map(_list, regions))


def _summary(function: func.Func, summary: Summary) -> None:
    for index, type in enumerate(function.function_type.inputs):
        if isinstance(type, TensorType):
            does = ["read"] * (index in summary.reads) + ["write"] * (index in summary.writes)
            access = StringAttr("-".join(does) or "none")
            function.set_argument_attribute(index, "bufferization.access", access)
    same = [-1 if result.same is None else result.same for result in summary.results]
    for op in function.find(func.Return) if any(index >= 0 for index in same) else ():
        op.attributes["__equivalent_func_args__"] = _list(map(IntegerAttr, same))
