"""Functions, calls and returns."""

from terrace.dialects import checks
from terrace.ir import AnyValue, Dialect, Effects, Op, Operation, Trait, codecs
from terrace.ir.attributes import Attribute, DictionaryAttr, TypeAttr
from terrace.ir.fields import Body, Operand, Operands, Prop, Result, Results, optional, prop
from terrace.ir.symbols import SymbolTable
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.names import suggestion
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import FunctionType, Type

dialect = Dialect("func")

_FUNCTION_TYPE = codecs.Codec[FunctionType](
    "a function type",
    TypeAttr,
    lambda x: x.value if isinstance(x, TypeAttr) and isinstance(x.value, FunctionType) else None,
)
ATTRIBUTE_LISTS = codecs.array_of(codecs.DICTIONARY)
SIGNATURE = "{symbol(sym_name)}{signature(function_type, arg_attrs, res_attrs)}"


class FunctionLike(Op):
    """A named function. One with no blocks is external."""

    sym_name: Prop[str] = prop(codecs.STRING)
    function_type: Prop[FunctionType] = prop(_FUNCTION_TYPE)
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

    def add_parameter(self, type: Type) -> AnyValue:
        """Take one more argument, after the others. Calls are left as they are."""
        old = self.function_type
        self.function_type = FunctionType((*old.inputs, type), old.results)
        if self.arg_attrs:
            self.arg_attrs = (*self.arg_attrs, DictionaryAttr())
        return self.body.entry.add_argument(type, len(old.inputs))

    def verify(self) -> None:
        type = self.function_type
        for lists, types in (self.arg_attrs, type.inputs), (self.res_attrs, type.results):
            if lists is not None:
                checks.count(self, "attribute lists", len(lists), len(types), "argument or result")
                names = (name for each in lists for name, _ in each.items)
                checks.prefixed(self, names, " on an argument or a result")


def check_return(op: Op, function: Operation | None) -> None:
    if isinstance(function, FunctionLike):
        wanted = function.function_type.results
        checks.same_types(op, f"the results of @{function.sym_name}", op.operands, wanted)


def _function(op: Op, name: str, table: SymbolTable) -> "Func":
    if not isinstance(found := table.lookup(name), Func):
        functions = (f"@{n}" for n, each in table.symbols.items() if isinstance(each, Func))
        fix = suggestion(f"@{name}", functions) or f"declare it: func.func private @{name}(...)"
        raise op.error(f"refers to @{name}, which is not a function of this module", fix=fix)
    return found


@directive("visibility")
class Visibility(Element):
    def parse(self, p: Parser, draft: Draft) -> None:
        if p.token in checks.VISIBILITIES:
            draft.properties[self.fields[0].name] = p.advance()

    def text(self, p: Printer, op: Op) -> str:
        return op.properties.get(self.fields[0].name, "")


@dialect.op("func", traits=Trait.ISOLATED)
class Func(FunctionLike):
    syntax = "{visibility(sym_visibility)} " + SIGNATURE + " {attributes} {?{body}?}"
    sym_visibility: Prop[str | None] = prop(codecs.STRING, default=None)
    no_inline: Prop[bool] = prop(codecs.FLAG, default=False)

    @property
    def is_public(self) -> bool:
        return self.sym_visibility in (None, "public")

    def verify(self) -> None:
        super().verify()
        checks.visibility(self, self.sym_visibility)
        if not self.is_external:
            arguments = self.body.entry.arguments
            checks.same_types(self, "its block's arguments", arguments, self.function_type.inputs)
        elif self.is_public:
            raise self.error("is public, but has no body", fix="write func.func private")


@dialect.op("return", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Return(Op):
    syntax = "{attrs} {?{returned} : {returned.type}?}"
    parents = ("func.func",)
    returned: Operands[Type] = optional(default=())

    def verify(self) -> None:
        check_return(self, self.parent)


@dialect.op("call")
class Call(Op):
    syntax = "{callee}({arguments}) {attrs} : {functional(arguments, results)}"
    callee: Prop[str] = prop(codecs.SYMBOL)
    arguments: Operands[Type]
    results: Results[Type]
    arg_attrs: Prop[tuple[DictionaryAttr, ...] | None] = prop(ATTRIBUTE_LISTS, default=None)
    res_attrs: Prop[tuple[DictionaryAttr, ...] | None] = prop(ATTRIBUTE_LISTS, default=None)
    no_inline: Prop[bool] = prop(codecs.FLAG, default=False)

    def verify_symbols(self, table: SymbolTable) -> None:
        type = _function(self, self.callee, table).function_type
        checks.same_types(self, f"the arguments of @{self.callee}", self.arguments, type.inputs)
        checks.same_types(self, f"the results of @{self.callee}", self.results, type.results)


@dialect.op("constant", effects=Effects.PURE)
class Constant(Op):
    """A function as a value."""

    syntax = "{attrs} {value} : {result.type}"
    result_names = ("f",)
    value: Prop[str] = prop(codecs.SYMBOL)
    result: Result[FunctionType]

    def verify_symbols(self, table: SymbolTable) -> None:
        wanted = _function(self, self.value, table).function_type
        checks.is_type(self, "its result", self.result.type, wanted)


@dialect.op("call_indirect")
class CallIndirect(Op):
    syntax = "{callee}({arguments}) {attrs} : {callee.type}"
    callee: Operand[FunctionType]
    arguments: Operands[Type]
    results: Results[Type]

    @classmethod
    def infer(cls, draft: Draft) -> None:
        draft.results["results"] = draft.type_of("callee").results

    def verify(self) -> None:
        checks.same_types(self, "its arguments", self.arguments, self.callee.type.inputs)
        checks.same_types(self, "its results", self.results, self.callee.type.results)
