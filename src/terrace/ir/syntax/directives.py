"""Pieces of syntax that several dialects share."""

from collections.abc import Sequence
from typing import Any

from terrace.ir import attributes as a
from terrace.ir.core import AnyValue
from terrace.ir.fields import Op
from terrace.ir.syntax.draft import Argument, Draft
from terrace.ir.syntax.formats import Element, directive, values_of
from terrace.ir.syntax.literals import name_text
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import DYNAMIC, INDEX, FunctionType, OpaqueType, Type


@directive("symbol")
class _SymbolName(Element):
    """`@name`, for a property that holds a string."""

    def parse(self, p: Parser, draft: Draft) -> None:
        draft.properties[self.fields[0].name] = p.symbol()

    def text(self, p: Printer, op: Op) -> str:
        return f"@{name_text(op.properties[self.fields[0].name])}"

    def starts(self, p: Parser) -> bool:
        return p.token[:1] == "@"


@directive("angled")
class _Angled(Element):
    """`<add>` or `<nnan,ninf>`: keywords of a dialect's attribute, without its name."""

    def parse(self, p: Parser, draft: Draft) -> None:
        field, at = self.fields[0], p.start
        if p.token == "<":
            attribute = field.codec.encode(",".join(p.listed("<", p.keyword)))
        else:
            attribute = p.attribute()
        draft.set_property(field, attribute, at)

    def text(self, p: Printer, op: Op) -> str:
        return f"<{op.properties.get(self.fields[0].name, self.fields[0].default)}>"


@directive("keyword")
class _Keyword(Element):
    """`keyword(field, word)`: a word that, if it is there, makes a property true."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.accept(self.fields[1]):
            draft.properties[self.fields[0].name] = True

    def text(self, p: Printer, op: Op) -> str:
        return self.fields[1] if op.properties.get(self.fields[0].name) else ""


def parse_mixed(p: Parser, opener: str) -> tuple[list[AnyValue], tuple[int, ...]]:
    """A list of values and integers: the values, and the integers with DYNAMIC for each value."""
    values: list[AnyValue] = []

    def item() -> int:
        if p.token[:1] == "%":
            values.append(p.operand())
            return DYNAMIC
        if not p.at_number:
            raise p.expected("a value or an integer")
        return p.integer()

    return values, tuple(p.listed(opener, item))


def mixed_text(p: Printer, values: Sequence[AnyValue], static: Sequence[int]) -> str:
    names = (p.names[value] for value in values)
    return ", ".join([next(names, "?") if each == DYNAMIC else str(each) for each in static])


@directive("mixed")
class _Mixed(Element):
    """`mixed(values, static)`: `[%a, 4]`; or `(%a, 4)` with a third argument, `round`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        values, static, *is_round = self.fields
        parsed = parse_mixed(p, "(" if is_round else "[")
        draft.operands[values.name], draft.properties[static.name] = parsed

    def text(self, p: Printer, op: Op) -> str:
        values, static, *is_round = self.fields
        items = mixed_text(p, values_of(values, op), op.properties[static.name])
        return f"({items})" if is_round else f"[{items}]"


@directive("functional")
class _Functional(Element):
    """`functional(operands..., results)`: their types as `(a, b) -> c`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        *inputs, results = self.fields
        at, signature = p.start, p.function_type()
        operands = [value for field in inputs for value in draft.operands.get(field.name, ())]
        p.check_types(operands, signature.inputs, at)
        draft.set_types(results, signature.results, at)

    def text(self, p: Printer, op: Op) -> str:
        *inputs, results = self.fields
        operands = (value for field in inputs for value in values_of(field, op))
        types = [value.type for value in values_of(results, op)]
        return f"({p.types_of(operands)}) -> {p.result_types(types)}"


@directive("arrow")
class _Arrow(Element):
    """`-> a` or `-> (a, b)`, if there are results. A second argument, `round`, asks for `(a)`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        draft.set_types(self.fields[0], p.result_types() if p.accept("->") else [], at)

    def text(self, p: Printer, op: Op) -> str:
        if not (types := [value.type for value in values_of(self.fields[0], op)]):
            return ""
        return f"-> ({p.types(types)})" if self.fields[1:] else f"-> {p.result_types(types)}"


@directive("assignments")
class _Assignments(Element):
    """`(%argument = %operand, ...)`: operands, and the first region's last arguments."""

    names_arguments = True

    def parse(self, p: Parser, draft: Draft) -> None:
        arguments = draft.arguments = draft.arguments or []

        def assignment() -> AnyValue:
            name, at = p.new_name()
            p.expect("=")
            arguments.append(Argument(name, at, value := p.operand()))
            return value

        draft.operands[self.fields[0].name] = p.listed("(", assignment)

    def text(self, p: Printer, op: Op) -> str:
        values, arguments = values_of(self.fields[0], op), op.regions[0].entry.arguments
        pairs = zip(arguments[len(arguments) - len(values) :], values, strict=False)
        return f"({', '.join(f'{p.names[new]} = {p.names[old]}' for new, old in pairs)})"

    def starts(self, p: Parser) -> bool:
        return p.token == "("


@directive("carried")
class _Carried(Element):
    """`carried(inits, results)`: `-> (a, b)`, the types of both."""

    def parse(self, p: Parser, draft: Draft) -> None:
        p.expect("->")
        at, types = p.start, p.result_types()
        for field in self.fields:
            draft.set_types(field, types, at)

    def text(self, p: Printer, op: Op) -> str:
        return f"-> ({p.types_of(values_of(self.fields[0], op))})"


@directive("induction")
class _Induction(Element):
    """`%i`, the first region's first argument, an index; or `(%i, %j)` with `induction(all)`.

    `all` means as many as the op's `rank`.
    """

    names_arguments = True

    def parse(self, p: Parser, draft: Draft) -> None:
        names = p.listed("(", p.new_name) if self.fields else [p.new_name()]
        p.location()
        draft.arguments = [Argument(name, at, INDEX) for name, at in names]

    def text(self, p: Printer, op: Any) -> str:
        arguments = op.regions[0].entry.arguments
        return f"({p.values(arguments[: op.rank])})" if self.fields else p.values(arguments[:1])


@directive("signature")
class _Signature(Element):
    """`signature(type, argument attributes, result attributes)`: `(%a: f32 {x}) -> f32`."""

    names_arguments = True

    def parse(self, p: Parser, draft: Draft) -> None:
        arguments: list[Argument] = []

        def attributed(type: Type) -> tuple[Type, a.DictionaryAttr]:
            entries = p.dictionary() if p.token == "{" else {}
            p.location()
            return type, a.DictionaryAttr(tuple(sorted(entries.items())))

        def argument() -> tuple[Type, a.DictionaryAttr]:
            if p.token[:1] != "%":
                return attributed(p.type())
            name, at = p.new_name()
            p.expect(":")
            arguments.append(Argument(name, at, type := p.type()))
            return attributed(type)

        at, inputs, results = p.start, p.listed("(", argument), []
        if 0 < len(arguments) < len(inputs):
            raise p.error("only some of these arguments have names", at, "name all, or none")
        if p.accept("->"):
            is_list = p.token == "("
            results = (
                p.listed("(", lambda: attributed(p.type()))
                if is_list
                else [(p.type(), a.DictionaryAttr())]
            )
        type, *lists = self.fields
        draft.arguments = arguments
        draft.properties[type.name] = FunctionType(
            tuple(each for each, _ in inputs), tuple(each for each, _ in results)
        )
        for field, side in zip(lists, (inputs, results), strict=True):
            if any(entries.items for _, entries in side):
                draft.properties[field.name] = tuple(entries for _, entries in side)

    def text(self, p: Printer, op: Op) -> str:
        type, input_lists, result_lists = (op.properties.get(field.name) for field in self.fields)
        assert isinstance(type, FunctionType)

        def listed(texts: list[str], lists: Sequence[a.DictionaryAttr] | None) -> str:
            for i, entries in enumerate(lists or ()):
                texts[i] += f" {p.attribute(entries)}" if entries.items else ""
            return f"({', '.join(texts)})"

        inputs = list(map(p.type, type.inputs))
        if blocks := op.regions[0].blocks:
            pairs = zip(blocks[0].arguments, inputs, strict=False)
            inputs = [f"{p.names[value]}: {text}" for value, text in pairs]
        text = listed(inputs, input_lists)
        if result_lists and any(entries.items for entries in result_lists):
            return f"{text} -> {listed(list(map(p.type, type.results)), result_lists)}"
        return f"{text} -> {p.result_types(type.results)}" if type.results else text


@directive("more_attrs")
class _MoreAttributes(Element):
    """A second place where a dictionary is read. It is written where `{attrs}` stands."""

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.token == "{":
            at = p.start
            draft.add_attributes(p.dictionary(), at)

    def text(self, p: Printer, op: Op) -> str:
        return ""


@directive("traits")
class _Traits(Element):
    """A dictionary, or an alias of one, of the given properties. Iterator types are strings."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        if not isinstance(given := p.attribute(), a.DictionaryAttr):
            raise draft.error("needs a dictionary with its indexing_maps and iterator_types", at=at)
        if (self, id(given)) not in p.memo:
            entries, alone = dict(given.items), Draft(p, draft.kind, draft.at)
            if isinstance(iterators := entries.get("iterator_types"), a.ArrayAttr):
                words = [each.value for each in iterators.items if isinstance(each, a.StringAttr)]
                if len(words) == len(iterators.items):
                    entries["iterator_types"] = self.fields[1].codec.encode(words)
            alone.add_attributes(entries, at)
            p.memo[self, id(given)] = given, alone  # Holding `given` keeps its id unique.
        _, alone = p.memo[self, id(given)]
        draft.properties |= alone.properties
        draft.attributes |= alone.attributes

    def text(self, p: Printer, op: Op) -> str:
        values = tuple([op.properties.get(field.name, field.default) for field in self.fields])
        if (self, values) not in p.memo:
            pairs = zip(self.fields, values, strict=True)
            entries = {f.name: f.codec.encode(value) for f, value in pairs if value is not None}
            entries["iterator_types"] = a.ArrayAttr(tuple(map(a.StringAttr, values[1])))
            p.memo[self, values] = p.dictionary(entries)
        return p.memo[self, values]


@directive("ins_outs")
class _InsOuts(Element):
    """`ins(%a : f32) outs(%b : f32)`, each only if it has operands."""

    def parse(self, p: Parser, draft: Draft) -> None:
        for word, field in zip(("ins", "outs"), self.fields, strict=True):
            draft.operands[field.name] = []
            if p.accept(word):
                p.expect("(")
                values = draft.operands[field.name] = p.operands()
                if values or p.token != ")":
                    p.expect(":")
                    at = p.start
                    draft.set_types(field, p.separated(p.type), at)
                p.expect(")")

    def text(self, p: Printer, op: Op) -> str:
        groups = zip(("ins", "outs"), (values_of(field, op) for field in self.fields), strict=True)
        return " ".join([f"{word}({p.values(vs)} : {p.types_of(vs)})" for word, vs in groups if vs])


@directive("short")
class _ShortType(Element):
    """`short(field, !name)`: a field's type, which may leave out this name before its `<`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        field, name = self.fields
        at = p.start
        draft.set_types(
            field, [OpaqueType(name + p.dialect_body()) if p.token == "<" else p.type()], at
        )

    def text(self, p: Printer, op: Op) -> str:
        return p.types_of(values_of(self.fields[0], op))


@directive("no_attrs")
class _NoAttributes(Element):
    """For `{attrs}` where upstream reads none: an op with some is written in generic form."""

    def parse(self, p: Parser, draft: Draft) -> None:
        pass

    def text(self, p: Printer, op: Op) -> str:
        return ""

    def fits(self, op: Op) -> bool:
        return not op.attributes
