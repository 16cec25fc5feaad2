"""A huge constant of one value is made when the program runs, and never stored."""

from terrace import limits
from terrace.analysis import nests
from terrace.dialects import arith
from terrace.ir import AnyValue, Builder
from terrace.ir.attributes import Elements
from terrace.ir.rewrite import Rules
from terrace.ir.types import RankedTensorType
from terrace.transforms.structured import build

SPLATS = Rules()


@SPLATS.rule(arith.Constant)
def fill_splat(op: arith.Constant, b: Builder) -> AnyValue | None:
    """For those that folding has left, such as a call's argument."""
    type = op.result.type
    if not isinstance(type, RankedTensorType) or type.size <= limits.STORED_SPLAT or type.encoding:
        return None
    splat = op.value.splat if isinstance(op.value, Elements) else None
    if not splat or not nests.is_number(type.element):
        return None
    scalar = b.add(arith.Constant.of(splat)).result
    return build.fill(b, scalar, build.empty(b, type.shape, type.element))
