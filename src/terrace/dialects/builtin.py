"""The module, and the cast that stands between two type systems."""

from terrace.dialects import checks
from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.fields import Body, Operands, Prop, Results, prop
from terrace.ir.types import IntegerType, Type

dialect = Dialect("builtin")


@dialect.op("module", traits=Trait.ISOLATED | Trait.SYMBOL_TABLE | Trait.NO_TERMINATOR)
class Module(Op):
    """A whole program: functions and globals. `str(module)` is its text."""

    syntax = "{?{symbol(sym_name)}?} {attributes} {body}"

    body: Body
    sym_name: Prop[str | None] = prop(codecs.STRING, default=None)
    sym_visibility: Prop[str | None] = prop(codecs.STRING, default=None)

    def verify(self) -> None:
        checks.prefixed(self, self.attributes)


@dialect.op("unrealized_conversion_cast", effects=Effects.PURE)
class UnrealizedCast(Op):
    """It has a meaning only between equally wide integers, whose bits it keeps."""

    syntax = "{?{inputs} : {inputs.type}?} to {outputs.type} {attrs}"
    inputs: Operands[Type]
    outputs: Results[Type]

    @property
    def keeps_bits(self) -> bool:
        match [value.type for value in self.inputs], [value.type for value in self.outputs]:
            case [IntegerType() as old], [IntegerType() as new]:
                return old.width == new.width and old.width in (8, 16, 32, 64)
            case _:
                return False
