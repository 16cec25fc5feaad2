"""Let a contraction widen its own operands, so that the tensor cores can take them as they are.

PyTorch spells a linear layer of f16 this way. Left alone, the weights would be folded into f32. No
result changes. It happens only if both operands were widened from one type of 16 bits:

    %x32 = extf %x;  %w32 = extf %w           =>    linalg.generic ins(%x, %w) {
    linalg.matmul ins(%x32, %w32)                     extf; extf; mulf; addf }
"""

from terrace.analysis import nests
from terrace.dialects import arith, linalg
from terrace.ir import AnyValue, Builder, Operation
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.types import BF16, F16, F32, RankedTensorType, element_type


@define_pass("absorb-widenings")
def absorb_widenings(module: Operation, options: NoOptions, context: Context) -> None:
    """Make contractions of f32 read the f16 or bf16 tensors that their operands came from."""
    for op in module.find(linalg.Structured):
        sources = [source for each in op.inputs if (source := _narrow(each))]
        types = {element_type(each.type) for each in sources}
        if len(sources) == len(op.inputs) == 2 and types in ({F16}, {BF16}) and _contracts(op):
            _absorb(op, sources)


def _contracts(op: linalg.Structured) -> bool:
    names = [inner.name for inner in op.body.entry]
    plain = names == [arith.MulF.name, arith.AddF.name, linalg.Yield.name]
    return plain and linalg.REDUCTION in op.iterators and bool(op.values)


def _narrow(value: AnyValue) -> AnyValue | None:
    """The tensor that `value` is, widened element by element to f32."""
    op = cast = value.producer
    if isinstance(op, linalg.Generic) and len(op.inputs) == len(op.outputs) == 1:
        body = op.body.entry
        cast = body.terminator.operands[0].producer
        in_place = all(each.is_identity for each in op.maps)
        in_place &= nests.is_elementwise(op)
        if (
            not in_place
            or [*body][:-1] != [cast]
            or not cast
            or cast.operands != body.arguments[:1]
        ):
            return None
    if not op or not cast or cast.name != arith.ExtF.name or element_type(value.type) is not F32:
        return None
    source, wide = op.operands[0], value.type
    if not isinstance(source.type, RankedTensorType) or not isinstance(wide, RankedTensorType):
        return None
    return source if source.type.shape == wide.shape else None


def _absorb(op: linalg.Structured, sources: list[AnyValue]) -> None:
    maps, iterators, body = tuple(op.maps), tuple(op.iterators), op.body.take()
    b = Builder(body.entry, body.entry.first, op.location)
    for argument, source in zip(body.entry.arguments, sources, strict=False):
        uses = list(argument.uses)
        argument.retype(element_type(source.type))
        wide = b.add(arith.ExtF(argument, F32)).result
        for use in uses:
            use.set(wide)
    types = [value.type for value in op.values]
    new = linalg.Generic(sources, op.outputs, body, types, maps, iterators)
    op.replace(Builder.before(op).add(new).values)
