"""Rewrites on tensors that come before the analysis. Each keeps the program's meaning."""

from terrace.dialects import arith, func, scf, tensor
from terrace.ir import Builder, Operation, Trait, Use
from terrace.ir.unreachable import erase_unreachable
from terrace.transforms.bufferize import empties
from terrace.transforms.bufferize.control import inserts_into
from terrace.transforms.bufferize.extents import Box, Extents, contains
from terrace.transforms.bufferize.model import MODELS, touches_tensors
from terrace.transforms.bufferize.modules import is_selected
from terrace.transforms.bufferize.options import Options


def prepare(module: Operation, options: Options) -> None:
    erase_unreachable(module)
    decompose(module, options)
    isolate_threads(module)
    if not options.dialect_filter and not options.copy_before_write:
        empties.unshare_empties(module)
        empties.place_producers(module)


def decompose(module: Operation, options: Options) -> None:
    """Pads, concatenations and the like become writes to destinations."""
    pending = module.walk()[::-1]
    while pending:
        op = pending.pop()
        previous = op.previous
        wanted = op.block and touches_tensors(op) and is_selected(op, options)
        model = MODELS.find(op) if wanted else None
        if model and (values := model.decompose(op, Builder.before(op))) is not None:
            made = op.previous
            while made and made is not previous:  # What it became may decompose further.
                pending += reversed(made.walk())
                made = made.previous
            op.replace(values)


def isolate_threads(module: Operation) -> None:
    """A thread of an `scf.forall` sees a shared output as it was before the loop.

    In place, that holds only for the elements that the thread itself inserts. So any other access
    goes to the loop's operand instead, and the analysis then keeps that intact.
    """
    extents, loops = Extents(), list[scf.Forall]()
    for op in module.walk():
        extents.define(op)
        if isinstance(op, scf.Forall):
            loops.append(op)
    for loop in loops:
        for shared, init in zip(loop.body.entry.arguments[loop.rank :], loop.outputs, strict=True):
            extents.set_shape(shared, extents.shape(init))
            own = [extents.box(op.slice) for op in inserts_into(shared)]
            if own and _has_one_thread(loop):
                continue
            for use in list(shared.uses):
                box = _touched(use, extents)
                if box is not None and not any(contains(mine, box) for mine in own):
                    use.set(init)


def _has_one_thread(loop: scf.Forall) -> bool:
    bounds = ([arith.constant_int(bound) for bound in each] for each in loop.bounds)
    return all(x is not None and y is not None and step and y - x <= step for x, y, step in bounds)


def _touched(use: Use, extents: Extents) -> Box | None:
    """The elements that a use may go on to touch. None for a use that cannot race."""
    op, whole = use.op, extents.whole(use.value)
    if isinstance(op, tensor.Dim | tensor.Rank):
        return None
    if (model := MODELS.find(op)) is None:  # What an unknown op does is its own affair.
        return whole if Trait.TERMINATOR in op.traits or isinstance(op, func.Call) else None
    access = next((each for each in model.accesses(op) if each.use is use), None)
    if access and access.shared:
        return None
    return extents.box(access.part) if access and access.part and not access.same_buffer else whole
