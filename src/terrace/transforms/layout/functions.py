"""Moving each group into a destination-passing function, of which equal groups share one."""

from collections.abc import Hashable, Iterator, Sequence

from terrace.analysis import nests
from terrace.analysis.parts import is_part_of_tensor
from terrace.dialects import arith, func, linalg, tensor
from terrace.ir import AnyValue, Block, Builder, Effects, Operation, Region
from terrace.ir.attributes import IntegerAttr
from terrace.ir.graphs import postorder
from terrace.ir.symbols import SymbolTable
from terrace.ir.types import FunctionType, ShapedType
from terrace.transforms.bufferize.calls import REUSES
from terrace.transforms.schedule.groups import Group


class GroupFunctions:
    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.calls: dict[func.Func, list[func.Call]] = {}
        self._known: dict[Hashable, func.Func] = {}

    def outline(self, group: Group) -> None:
        """Replace a group by a call, which stands where its last member stood."""
        group.record(0)
        b = Builder.before(group.last)
        b.location = max(
            group.members, key=lambda op: nests.nominal_count(nests.loop_sizes(op))
        ).location
        escaping = group.escaping()
        fresh = [_fresh_destination(group, result, b) for result in escaping]
        results = [_written_back(group, result) for result in escaping]
        ops = _with_views([*group.members, *(r.producer for r in results if r.producer)], fresh)

        body, mapping = Block(), dict[AnyValue, AnyValue]()
        defined = {value for op in ops for value in op.values}
        used = (value for op in ops for value in (*op.operands, *op.captures()))
        arguments = sorted(
            dict.fromkeys(v for v in used if v not in defined), key=fresh.__contains__
        )
        for value in arguments:
            mapping[value] = body.add_argument(value.type)
            mapping[value].name = value.name
        inner = b.inside(body)
        inner.copy(ops, mapping)
        inner.add(func.Return([mapping[result] for result in results]))
        type = FunctionType(tuple(v.type for v in arguments), tuple(r.type for r in results))
        function = func.Func(_name(group), type, Region(body), sym_visibility="private")
        function.location = b.location
        for dest, source in _reusable(body, sum(value in fresh for value in arguments)):
            function.set_argument_attribute(dest, REUSES, IntegerAttr(source))

        key = fingerprint(function)
        if key not in self._known:
            self._known[key] = self.symbols.insert(function)
        call = b.add(func.Call(self._known[key].sym_name, arguments, type.results))
        self.calls.setdefault(self._known[key], []).append(call)
        for old, new in zip(results, call.results, strict=True):
            old.replace_uses(new)
            new.name = old.name
        for op in [*(r.producer for r in results), *group.members]:
            if op and op.block:
                op.erase()


def _name(group: Group) -> str:
    if any(map(nests.is_contraction, group.members)):
        return "contract"
    return "reduce" if any(linalg.REDUCTION in op.iterators for op in group.members) else "map"


def _fresh_destination(group: Group, result: AnyValue, b: Builder) -> AnyValue | None:
    """If a result starts out empty, give it an empty tensor of its own, for the caller to pass."""
    op, index = group.first_destination(result)
    if not isinstance(start := op.outputs[index].owner, tensor.Empty):
        return None
    dest = b.add(start.clone()).result
    op.uses(linalg.Generic.outputs)[index].set(dest)
    return dest


def _written_back(group: Group, result: AnyValue) -> AnyValue:
    """The whole tensor, if `result` is computed in a slice of it and then only put back."""
    op, index = group.first_destination(result)
    window, users = op.outputs[index].owner, result.users
    if isinstance(window, tensor.ExtractSlice) and isinstance(back := users[0], tensor.InsertSlice):
        same = back.dest is window.source and back.slice == window.slice and back.source is result
        if same and len(users) == 1 and back.block is op.block:
            return back.result
    return result


def _with_views(ops: list[Operation], fresh: list[AnyValue | None]) -> list[Operation]:
    """`ops` in order, each after the constants, slices and scratch tensors that it uses.

    With its slices inside, a function takes whole tensors, and so knows all their strides.
    """

    def moves_in(value: AnyValue) -> bool:
        match value.producer:
            case tensor.Empty():
                return value not in fresh
            case arith.Constant():
                return not isinstance(value.type, ShapedType)
            case _:
                return is_part_of_tensor(value)

    def needs(op: Operation) -> list[Operation]:
        return [v.producer for v in (*op.operands, *op.captures()) if v.producer and moves_in(v)]

    return postorder(ops, needs, set())


def _reusable(body: Block, destinations: int) -> Iterator[tuple[int, int]]:
    """A destination may overwrite an input that only its own op reads, element for element."""
    for dest in body.arguments[len(body.arguments) - destinations :]:
        op = dest.users[0]
        if isinstance(op, linalg.Generic) and len(op.outputs) == 1 and nests.is_elementwise(op):
            for value, read in nests.inputs(op):
                alike = value.type is dest.type and read is op.maps[-1]
                if alike and value.owner is body and len(value.uses) == 1:
                    yield dest.index, value.index
                    break


def fingerprint(function: func.Func, anywhere: Sequence[tensor.ExtractSlice] = ()) -> Hashable:
    """Equal for functions that do the same, wherever the slices in `anywhere` start.

    Faults name their line, so there it counts too.
    """
    starts: dict[Operation, Hashable] = {
        op: ("static_offsets", op.static_offsets) for op in anywhere
    }
    ops = function.walk()
    blocks = [block for op in ops for region in op.regions for block in region.blocks]
    values = [
        *(v for block in blocks for v in block.arguments),
        *(v for o in ops for v in o.values),
    ]
    numbers = {each: number for number, each in enumerate((*blocks, *values))}
    parts: list[Hashable] = [function.function_type, function.arg_attrs]
    parts += ((len(block.arguments), len([*block])) for block in blocks)
    parts += (value.type for value in values)
    for op in ops[1:]:
        parts += (
            op.name,
            op.segments,
            tuple([numbers[each] for each in (*op.operands, *op.successors)]),
            (len(op.values), *[len(region.blocks) for region in op.regions]),
            frozenset(op.properties.items()) - {starts.get(op)},
            frozenset(op.attributes.items()),
            op.location if Effects.FAULT in op.own_effects() else None,
        )
    return tuple(parts)
