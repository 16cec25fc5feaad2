"""Functions, calls and returns."""

from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.attributes import Attribute, DictionaryAttr
from terrace.ir.fields import Body, Operands, Prop, Results, optional, prop
from terrace.ir.types import FunctionType, Type

dialect = Dialect("func")

ATTRIBUTE_LISTS = codecs.array_of(codecs.DICTIONARY)


class FunctionLike(Op):
    """A named function. One with no blocks is external."""

    sym_name: Prop[str] = prop(codecs.STRING)
    function_type: Prop[FunctionType] = prop(codecs.TYPE)
    body: Body
    arg_attrs: Prop[tuple[DictionaryAttr, ...] | None] = prop(ATTRIBUTE_LISTS, default=None)
    res_attrs: Prop[tuple[DictionaryAttr, ...] | None] = prop(ATTRIBUTE_LISTS, default=None)

    @property
    def is_external(self) -> bool:
        return not self.body.blocks

    def argument_attribute(self, index: int, name: str) -> Attribute | None:
        return self.arg_attrs[index].get(name) if self.arg_attrs else None

    def set_argument_attribute(self, index: int, name: str, value: Attribute) -> None:
        lists = list(self.arg_attrs or [DictionaryAttr()] * len(self.function_type.inputs))
        lists[index] = DictionaryAttr(
            tuple(sorted({**dict(lists[index].items), name: value}.items()))
        )
        self.arg_attrs = tuple(lists)


@dialect.op("func", traits=Trait.ISOLATED)
class Func(FunctionLike):
    sym_visibility: Prop[str | None] = prop(codecs.STRING, default=None)

    @property
    def is_public(self) -> bool:
        return self.sym_visibility in (None, "public")


@dialect.op("return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Return(Op):
    returned: Operands[Type] = optional(default=())


@dialect.op("call")
class Call(Op):
    callee: Prop[str] = prop(codecs.SYMBOL)
    arguments: Operands[Type]
    results: Results[Type]
