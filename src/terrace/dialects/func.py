"""Functions, calls and returns."""

from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.attributes import Attribute, DictionaryAttr
from terrace.ir.fields import Body, Operands, Prop, Results, optional, prop
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import FunctionType, Type

dialect = Dialect("func")

ATTRIBUTE_LISTS = codecs.array_of(codecs.DICTIONARY)


VISIBILITIES = "public", "private", "nested"
SIGNATURE = "{symbol(sym_name)}{signature(function_type, arg_attrs, res_attrs)}"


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


@directive("visibility")
class Visibility(Element):
    def parse(self, p: Parser, draft: Draft) -> None:
        if p.token in VISIBILITIES:
            draft.properties[self.fields[0].name] = p.advance()

    def text(self, p: Printer, op: Op) -> str:
        return op.properties.get(self.fields[0].name, "")


@dialect.op("func", traits=Trait.ISOLATED)
class Func(FunctionLike):
    syntax = "{visibility(sym_visibility)} " + SIGNATURE + " {attributes} {?{body}?}"
    sym_visibility: Prop[str | None] = prop(codecs.STRING, default=None)

    @property
    def is_public(self) -> bool:
        return self.sym_visibility in (None, "public")


@dialect.op("return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Return(Op):
    syntax = "{attrs} {?{returned} : {returned.type}?}"
    parents = ("func.func",)
    returned: Operands[Type] = optional(default=())


@dialect.op("call")
class Call(Op):
    syntax = "{callee}({arguments}) {attrs} : {functional(arguments, results)}"
    callee: Prop[str] = prop(codecs.SYMBOL)
    arguments: Operands[Type]
    results: Results[Type]
