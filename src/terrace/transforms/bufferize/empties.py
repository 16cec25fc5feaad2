"""Lets a producer write straight into the slice that its result ends in.

    %e = tensor.empty()                          %e = tensor.extract_slice %t[4] [8] [1]
    %x = linalg.fill outs(%e)             ==>    %x = linalg.fill outs(%e)
    tensor.insert_slice %x into %t[4] [8] [1]    tensor.insert_slice %x into %t[4] [8] [1]

Any tensor may stand in for one whose elements are undefined, so this keeps the meaning whatever
the ops between do. The new slice is marked as undefined: if the analysis finds that it cannot be
written in place after all, it gets a buffer of its own, and nothing has been lost.
"""

from functools import cmp_to_key

from terrace.analysis import shapes
from terrace.analysis.calls import CallGraph
from terrace.dialects import arith, bufferization, cf, func, linalg, scf, tensor
from terrace.dialects.mixed import Slice, Sliced, dynamic_part
from terrace.ir import AnyValue, Block, Builder, Effects, Operation, Use
from terrace.ir.attributes import UNIT
from terrace.ir.types import MemRefType, RankedTensorType
from terrace.transforms import indices
from terrace.transforms.bufferize import reshapes, views
from terrace.transforms.bufferize.model import MODELS, WRITE, is_tensor, tensor_uses
from terrace.transforms.bufferize.tensor import UNDEFINED

_RESHAPES = tensor.ExpandShape, tensor.CollapseShape
_VIEWS = *_RESHAPES, tensor.ExtractSlice, tensor.Cast
_LONGEST_VIEW = 4
"""How many ops, an empty tensor and views of it, are repeated for one user."""
_MOST_HOISTED = 64
"""How many ops may move up so that a slice can be taken before its producer."""
_DEEPEST = 8
"""Slices nest no deeper, as a write must be compared with every tensor round it."""

Sink = tensor.Inserting | bufferization.MaterializeInDestination


def unshare_empties(module: Operation) -> None:
    """Give each user of a `tensor.empty` its own, just before it.

    It has no elements to share, and a buffer that is born late is alive for less long. Views are
    repeated with it, so that scratch sliced from a static size is still allocated at that size.
    """
    for op in module.find(tensor.Empty):
        pending: list[tuple[AnyValue, list[Operation]]] = [(op.result, [op])]
        for value, chain in pending:
            uses = [use for use in value.uses if not isinstance(use.op, tensor.Dim)]
            paired = _paired(uses)
            for use in (use for use in uses if use not in paired):
                if isinstance(use.op, _VIEWS) and use.index == 0 and len(chain) < _LONGEST_VIEW:
                    pending.append((use.op.values[0], [*chain, use.op]))
                else:
                    mapping: dict[AnyValue, AnyValue] = {}
                    Builder.before(_unsealed(use.op)).copy(chain, mapping)
                    use.set(mapping[value])
        for _, chain in reversed(pending):
            if not chain[-1].values[0].uses:
                chain[-1].erase()


def _paired(uses: list[Use]) -> set[Use]:
    """Slices that are taken out to be put back must stay in one buffer."""
    inserts = {use for use in uses if isinstance(use.op, tensor.InsertSlice) and use.index == 1}
    extracts = {use for use in uses if isinstance(use.op, tensor.ExtractSlice)}
    return inserts | extracts if inserts and extracts else set()


def _unsealed(op: Operation) -> Operation:
    """The op itself, or the one round it before which other ops may stand."""
    while op.parent and (model := MODELS.find(op.parent)) and model.sealed:
        op = op.parent
    return op


def place_producers(module: Operation) -> None:
    """Requires that empties are unshared."""
    placer = _Placer(module)
    for op in module.walk():
        if op.block is None:
            continue
        if isinstance(op, Sink):
            placer.place(op)
        elif placer.may_stop(op):
            for each in op, *op.ancestors():
                placer.fences[each.block] = each


class _Placer:
    def __init__(self, module: Operation) -> None:
        self.fences: dict[Block | None, Operation] = {}
        """The latest op of each block that may be what keeps a later slice in bounds."""
        self._graph = graph = CallGraph(module)
        self._stopping: set[Operation] = set()
        """The functions that may fail an assertion."""
        self._depths: dict[Operation, int] = {}
        """For each sink, how deeply the slices that its source is computed in are nested."""
        self._passed: dict[tuple[Operation, int], int] = {}
        """For a function and a result's position, the argument that the result is computed in."""
        for group in graph.groups:
            if any(self.may_stop(op) for function in group for op in function.walk()):
                self._stopping.update(group)
            for function in group:
                self._summarize(function)

    def may_stop(self, op: Operation) -> bool:
        if isinstance(op, func.Call):
            return op not in self._graph.callee or self._graph.callee[op] in self._stopping
        return isinstance(op, cf.Assert)

    def _summarize(self, function: func.FunctionLike) -> None:
        """Note which results are arguments that have been written."""
        entry = function.body.entry
        for index, value in enumerate(entry.terminator.operands):
            if isinstance(entry.terminator, func.Return) and is_tensor(value):
                first = self._first(value, entry)
                if first.owner is entry:
                    self._passed[function, index] = first.index

    def _first(self, value: AnyValue, block: Block) -> AnyValue:
        while value.block is block and (use := self._destination(value)):
            value = use.value
        return value

    def _destination(self, value: AnyValue) -> Use | None:
        """The operand that a result is likely to be computed in, and certainly has the sizes of."""
        match op := value.producer:
            case None:
                return None
            case func.Call():
                callee = self._graph.callee.get(op)
                index = self._passed.get((callee, value.index)) if callee else None
                return None if index is None else op.slots[index]
            case scf.For():
                body, type = op.body.entry, value.type
                is_static = isinstance(type, RankedTensorType) and type.is_static
                yielded, carried = body.terminator.operands[value.index], body.arguments[1:]
                same = is_static or self._first(yielded, body) is carried[value.index]
                return op.uses(scf.For.inits)[value.index] if same else None
            case _:
                model = MODELS.find(op)
                accesses = model.accesses(op) if model else ()
                written = (a for a in accesses if WRITE in a.mode and a.same_buffer is value)
                return next((a.use for a in written if a.use.value.type is value.type), None)

    def place(self, sink: Sink) -> None:
        end, dest = _unsealed(sink), sink.dest
        if (empty := self._start(sink, end)) is None or sink.source is dest:
            return
        wanted: list[AnyValue] = [dest]
        if isinstance(sink, Sliced):
            wanted += (value for each in sink.slice for value in dynamic_part(each))
        elif dest.type is not sink.source.type and (is_tensor(dest) or not sink.restrict):
            return
        if not _can_reshape(sink, empty.result.type):
            return
        if not self._is_safe_early(sink, empty) or not self._hoist(wanted, empty):
            return
        b = Builder.before(empty)
        if is_tensor(dest):  # The sink's operands are read again, as hoisting may replace sizes.
            whole = Slice.dense([0] * len(empty.sizes), empty.sizes)
            part = sink.slice if isinstance(sink, Sliced) else whole
            type = sink.source.typed(RankedTensorType).type
            made = b.add(tensor.ExtractSlice(dest, *part.fields(), type))
            made.attributes[UNDEFINED] = UNIT
            empty.replace([reshapes.reshaped(b, made.result, empty.result.type)])
        elif not isinstance(sink, Sliced) and _is_left_alone(dest, empty, sink):
            view = bufferization.ToTensor(dest, empty.result.type, restrict=True, writable=True)
            empty.replace(b.add(view).values)
            sink.restrict = False

    def _start(self, sink: Sink, end: Operation) -> tensor.Empty | None:
        """The empty tensor that the source is computed in, if nothing else keeps that buffer."""
        use: Use | None = sink.slots[0]
        is_written, depth = False, 0
        while use and use.value.block is end.block:
            if not all(each is use or _is_brief(each, end) for each in use.value.uses):
                return None
            if isinstance(op := use.value.producer, tensor.Empty):
                self._depths[sink] = depth + 1 if depth < _DEEPEST else 0
                return op if is_written and depth < _DEEPEST else None
            depth = max(depth, self._depths.get(op, 0) if op else 0)
            if isinstance(op, _RESHAPES) and op.src.type.is_static and op.result.type.is_static:
                use = op.slots[0]
            else:
                use, is_written = self._destination(use.value), True
        return None

    def _is_safe_early(self, op: Operation, anchor: Operation) -> bool:
        """Whether a slice may be taken before `anchor` without passing the check of its bounds."""
        fence = self.fences.get(anchor.block)
        if fence is None or fence.is_before(anchor):
            return True
        whole = op.slots[0 if isinstance(op, tensor.ExtractSlice) else 1].value.type
        is_static = isinstance(whole, RankedTensorType) and whole.is_static
        if not isinstance(op, Sliced):
            return is_static and op.slots[0].value.type is whole
        return is_static and not any(map(dynamic_part, op.slice))  # The verifier has checked it.

    def _hoist(self, wanted: list[AnyValue], anchor: Operation) -> bool:
        """Move what computes these values to before `anchor`, if all of it can go there."""
        moved: dict[Operation, None] = {}
        for value in wanted:
            op = value.producer
            if op is None or op.block is not anchor.block or op in moved or op.is_before(anchor):
                continue
            if isinstance(op, tensor.Dim) and (earlier := _traced(op)):
                wanted.append(earlier)
            elif op is anchor or len(moved) == _MOST_HOISTED or not self._is_movable(op, anchor):
                return False
            else:
                moved[op] = None
                wanted += *op.operands, *op.captures()
        for op in sorted(moved, key=cmp_to_key(lambda x, y: -1 if x.is_before(y) else 1)):
            op.move_before(anchor)
        return True

    def _is_movable(self, op: Operation, anchor: Operation) -> bool:
        if isinstance(op, tensor.ExtractSlice):
            return self._is_safe_early(op, anchor)
        if isinstance(op, tensor.InsertSlice):
            return _is_last_user(op.slots[1]) and self._is_safe_early(op, anchor)
        if op.all_effects() is not Effects.PURE:
            return isinstance(op, bufferization.AllocTensor) and op.copy is None
        uses = tensor_uses(op)
        if isinstance(op, linalg.Structured):
            return len(uses) == 1 and _is_last_user(uses[0]) and not _reads_tensors(op)
        return not op.regions and (not uses or isinstance(op, (tensor.Dim, *_VIEWS)))


def _can_reshape(sink: Sink, wanted: RankedTensorType) -> bool:
    """Whether the sink's slice, in a row-major buffer, can be viewed under this type."""
    if sink.source.type is wanted:
        return True
    if not isinstance(sink, Sliced):
        return False
    whole, shape = sink.dest.type, sink.source.type.shape
    part = views.subview(MemRefType(whole.shape, whole.element), sink.slice, shape)
    common, groups, _ = reshapes.common_shape(shape, wanted.shape)
    return wanted.size > 0 and views.collapsed(part, groups, common) is not None


def _reads_tensors(op: Operation) -> bool:
    return any(map(is_tensor, op.captures()))


def _is_placed(op: Operation) -> bool:
    return isinstance(op, tensor.ExtractSlice) and UNDEFINED in op.attributes


def _is_last_user(use: Use) -> bool:
    """Whether writing this operand earlier can disturb no reader."""
    others = (each.op for each in use.value.uses if each is not use)
    return all(isinstance(op, tensor.Dim) or _is_placed(op) for op in others)


def _is_brief(use: Use, end: Operation) -> bool:
    """Whether a use is over by `end`, and leaves no view behind."""
    if isinstance(use.op, tensor.Dim) or _is_placed(use.op):
        return True
    assert end.block
    user = use.op.ancestor_in(end.block)
    is_input = isinstance(use.op, linalg.Structured) and use.index < len(use.op.inputs)
    only_reads = is_input or not any(map(is_tensor, use.op.values))
    return user is not None and user.is_before(end) and only_reads


def _is_left_alone(buffer: AnyValue, start: Operation, end: Operation) -> bool:
    """Whether no op from `start` to `end` could see or change a buffer that is written early."""
    op = start.next
    while op and op is not end:
        if op.all_effects() not in Effects.PARTIAL | Effects.ALLOCATE:
            return False
        op = op.next
    return isinstance(buffer.type, MemRefType)


def _traced(op: tensor.Dim) -> AnyValue | None:
    """Replace a size by the same size of something that is defined earlier, if there is one."""
    extent = shapes.measured(op)
    if extent is None or (size := shapes.trace(extent)) == extent:
        return None
    b = Builder.before(op)
    op.result.replace_uses(earlier := arith.as_value(b, indices.materialize(b, size)))
    return earlier
