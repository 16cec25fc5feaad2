"""The remark that each copy leaves: what forced it, and what would remove it."""

from terrace.analysis.provenance import element_bytes
from terrace.dialects import func
from terrace.errors import Note, Remark
from terrace.ir import Use
from terrace.ir.types import ShapedType
from terrace.transforms.bufferize.plan import Conflict, Rule

_FIXES = {
    Rule.LATER_READ: "move the read before the write, or let it read the written tensor",
    Rule.SAME_OP_READ: "give the op a destination that does not overlap what it reads",
    Rule.DOUBLE_WRITE: "give each destination a tensor of its own",
    Rule.READ_ONLY: "write into a tensor.empty; or, if it is an argument, donate it",
    Rule.CAPTURED: "carry the tensor through the loop as an iter_arg or a shared_out",
    Rule.CARRIED: "yield a tensor that the loop has made or carries, and yield it only once",
    Rule.ESCAPED: "write the tensor before bufferization.to_buffer is applied to it",
    Rule.OWNERSHIP: "return a whole computed tensor, once; or donate the argument that is returned",
    Rule.LAYOUT: "apply the op to a whole tensor, or to a slice that is known to be contiguous",
    Rule.CROWDED: "read each slice nearer to where it is made",
    Rule.REQUESTED: "turn copy-before-write off",
}


def forced_copy(use: Use, conflict: Conflict) -> Remark:
    """An operand was copied before its op."""
    rule, value, read = conflict
    defined = value or use.value
    notes = [Note(defined.location, f"{defined} is defined here")]
    passed = rule in (Rule.OWNERSHIP, Rule.LAYOUT, Rule.CARRIED) or read is use
    action = "takes" if passed else "writes"
    notes.append(Note(use.op.location, f"'{use.op.name}' {action} {use.value} here"))
    if read:
        notes.append(Note(read.op.location, f"'{read.op.name}' reads {read.value} here"))
    message = f"{use.value} is copied because {rule.value}"
    return _remark(use, message, tuple(notes), _FIXES[rule], rule.name.lower().replace("_", "-"))


def own_copy(use: Use, fix: str) -> Remark:
    """Moving an operand's elements is what the op is for."""
    notes = (Note(use.value.location, f"{use.value} is defined here"),)
    return _remark(use, f"'{use.op.name}' copies {use.value} into place", notes, fix, "move")


def _remark(use: Use, message: str, notes: tuple[Note, ...], fix: str, reason: str) -> Remark:
    function, type = use.op.enclosing(func.Func), use.value.type
    size = None
    if isinstance(type, ShapedType) and type.is_static and (each := element_bytes(type.element)):
        size = type.size * each
    data = {
        "type": str(type),
        "bytes": size,
        "function": function.sym_name if function else None,
        "reason": reason,
    }
    return Remark("copy", use.op.location, message, notes, fix, data)
