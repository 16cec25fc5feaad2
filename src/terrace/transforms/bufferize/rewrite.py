"""Rewrites one function as its plan says. Flows are done here; each model does the rest."""

from terrace.dialects import func, memref, scf
from terrace.ir import Block, Operation, Region, Use
from terrace.ir.attributes import DictionaryAttr
from terrace.ir.rewrite import is_dead
from terrace.ir.types import FunctionType
from terrace.transforms.bufferize.builder import BufferBuilder
from terrace.transforms.bufferize.layouts import Signature
from terrace.transforms.bufferize.model import tensors, touches_tensors

_ABOUT_TENSORS = ("bufferization.buffer_layout", "bufferization.access")


def rewrite_body(b: BufferBuilder) -> None:
    for region in b.plan.body.owner.regions:
        _region(region, b)
    # Among them are the allocations of destinations that all took other buffers.
    for op in reversed(b.added):
        if op.block and is_dead(op) and not isinstance(op, memref.Copy):
            op.erase()


def rewrite_signature(signature: Signature) -> None:
    function, old = signature.function, signature.function.function_type
    inputs = (signature.inputs.get(index, type) for index, type in enumerate(old.inputs))
    kept = [index for index in range(len(old.results)) if index not in signature.dropped]
    results = (signature.results.get(index, old.results[index]) for index in kept)
    function.function_type = FunctionType(tuple(inputs), tuple(results))
    if function.res_attrs:
        function.res_attrs = tuple(function.res_attrs[index] for index in kept) or None
    if function.arg_attrs:
        lists = [
            DictionaryAttr(tuple(item for item in each.items if item[0] not in _ABOUT_TENSORS))
            for each in function.arg_attrs
        ]
        function.arg_attrs = tuple(lists) if any(each.items for each in lists) else None


def _region(region: Region, b: BufferBuilder) -> None:
    body = b.plan.body
    for block, *_ in body.blocks[region]:
        _arguments(block, b)
        for op in list(block):
            if op in body.models:
                _op(op, b)
            elif op in body.position:
                for inner in op.regions:
                    _region(inner, b)


def _arguments(block: Block, b: BufferBuilder) -> None:
    owner, incoming = block.parent, b.plan.body.incoming
    given = tensors(block.arguments)
    converted = isinstance(owner, func.Func) and owner.sym_name in b.layouts.signatures
    if converted or all(each in incoming or b.is_bound(each) for each in given):
        block.arguments = b.retyped(block.arguments)
        return
    b.stand_at(block, block.first)
    for argument in given:
        b.view_tensor(argument)


def _op(op: Operation, b: BufferBuilder) -> None:
    body = b.plan.body
    touches = touches_tensors(op)
    _stand_before(op, b)
    if isinstance(op, scf.InParallel):  # One insert may overwrite the source of the next.
        for insert in op.regions[0].entry:
            b.prepare(insert)
    elif not isinstance(op.parent, scf.InParallel):
        b.prepare(op)
    _pass_on(op, b)
    for access in body.accesses[op]:
        if access.inside:
            b.bind(access.inside, b.buffer(access.use))
    for region in op.regions:
        _region(region, b)
    if not touches:
        return
    _stand_before(op, b)
    if not body.models[op].repeats and op.regions:
        _forward_results(op, b)
    if left_out := [use for use in op.slots if _is_left_out(use, b)]:
        b.convert(op, without=left_out)
    else:
        body.models[op].rewrite(op, b)
    if not b.is_kept(op):
        op.erase()


def _stand_before(op: Operation, b: BufferBuilder) -> None:
    b.location = op.location
    while op.parent and (model := b.plan.body.models.get(op.parent)) and model.sealed:
        op = op.parent
    assert op.block
    b.stand_at(op.block, op)


def _is_left_out(use: Use, b: BufferBuilder) -> bool:
    """Whether this is a carried tensor that stays in one buffer, which the loop need not carry."""
    body, targets = b.plan.body, b.plan.body.targets.get(use)
    if not targets or not all(target in b.plan.stationary for target in targets):
        return False
    loop = b.plan.stationary[targets[0]].op
    return body.models[loop].drops_carried


def _pass_on(op: Operation, b: BufferBuilder) -> None:
    """Give each operand that flows somewhere the type of its targets."""
    body, plan = b.plan.body, b.plan
    for use in op.slots:
        if _is_left_out(use, b):
            for target in body.targets[use]:
                if plan.stationary[target] is use:
                    b.bind(target, b.buffer(use))
        elif use in body.targets:
            use.set(b.cast(b.buffer(use), b.layouts.types[body.targets[use][0]]))
    for result in op.values:
        if result in plan.stationary and body.models[op].drops_carried and not b.is_bound(result):
            b.bind(result, b.buffer(plan.stationary[result]))


def _forward_results(op: Operation, b: BufferBuilder) -> None:
    """A result that every region gives the same outer buffer for is that buffer."""
    terminators = [
        block.terminator
        for region in op.regions
        for block in region.blocks
        if not block.terminator.successors
    ]
    dropped: list[int] = []
    for result in tensors(op.values):
        given = {terminator.slots[result.index].value for terminator in terminators}
        if len(given) == 1 and not op.defines(buffer := given.pop()):
            b.bind(result, buffer)
            dropped.append(result.index)
    for terminator in terminators if dropped else ():
        b.convert(terminator, without=[terminator.slots[index] for index in dropped])
