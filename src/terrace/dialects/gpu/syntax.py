"""Directives for the gpu dialect: async tokens, launch sizes and memory attributions."""

from collections.abc import Callable
from typing import Any, TypeVar

from terrace.ir import AnyValue, Op
from terrace.ir.attributes import UNIT, DictionaryAttr
from terrace.ir.syntax.draft import Argument, Draft
from terrace.ir.syntax.formats import Element, directive, values_of
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import INDEX, OpaqueType

TOKEN = OpaqueType("!gpu.async.token")
_AXES = "xyz"
T = TypeVar("T")


@directive("async")
class Async(Element):
    """`async(dependencies, token)`: `async [%a, %b]`, where either part may be missing."""

    def parse(self, p: Parser, draft: Draft) -> None:
        dependencies, token = self.fields
        if p.accept("async"):
            draft.results[token.name] = [TOKEN]
        if p.token == "[":
            at, values = p.start, p.listed("[", p.operand)
            p.check_types(values, [TOKEN] * len(values), at)
            draft.operands[dependencies.name] = values

    def text(self, p: Printer, op: Op) -> str:
        dependencies, token = (values_of(field, op) for field in self.fields)
        words = ["async"] if token else []
        return " ".join([*words, f"[{p.values(dependencies)}]"] if dependencies else words)


def _parse_triple(p: Parser, item: Callable[[], T]) -> list[T]:
    at = p.start
    if len(items := p.listed("(", item)) != len(_AXES):
        raise p.error(f"expected 3 entries, found {len(items)}", at, "give x, y and z")
    return items


def _sizes(op: Op, level: str) -> list[AnyValue]:
    return [value for axis in _AXES for value in values_of(op.schema.fields[f"{level}_{axis}"], op)]


_LEVELS = ("clusters", "cluster"), ("blocks", "grid"), ("threads", "block")


@directive("launch_ranges")
class LaunchRanges(Element):
    """`blocks(%x, %y, %z) in (%gx = %a, %gy = %b, %gz = %c) threads(...) in (...)`."""

    names_arguments = True

    def parse(self, p: Parser, draft: Draft) -> None:
        def size() -> tuple[tuple[str, int], AnyValue]:
            name = p.new_name()
            p.expect("=")
            return name, p.operand()

        ids, sizes = dict[str, list[tuple[str, int]]](), dict[str, list[tuple[str, int]]]()
        for word, level in _LEVELS if p.token == "clusters" else _LEVELS[1:]:
            p.expect(word)
            ids[level] = _parse_triple(p, p.new_name)
            p.expect("in")
            for axis, (name, value) in zip(_AXES, _parse_triple(p, size), strict=True):
                sizes.setdefault(level, []).append(name)
                draft.operands[f"{level}_{axis}"] = [value]
        names = ids["grid"] + ids["block"] + sizes["grid"] + sizes["block"]
        names += ids.get("cluster", []) + sizes.get("cluster", [])
        draft.arguments = [Argument(name, at, INDEX) for name, at in names]

    def text(self, p: Printer, op: Op) -> str:
        arguments, texts = op.regions[0].entry.arguments, list[str]()
        # Each level has the places of its ids, and of its sizes, among the body's arguments.
        for (word, level), ids, sizes in zip(_LEVELS, (12, 0, 3), (15, 6, 9), strict=True):
            if values := _sizes(op, level):
                pairs = zip(arguments[sizes:], values, strict=False)
                given = ", ".join(f"{p.names[new]} = {p.names[old]}" for new, old in pairs)
                texts.append(f"{word}({p.values(arguments[ids : ids + 3])}) in ({given})")
        return " ".join(texts)


@directive("launch_sizes")
class LaunchSizes(Element):
    """`blocks in (%a, %b, %c) threads in (%d, %e, %f)`, then their type unless it is `index`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at, sizes = p.start, list[AnyValue]()
        for word, level in _LEVELS if p.token == "clusters" else _LEVELS[1:]:
            p.expect(word)
            p.expect("in")
            for axis, value in zip(_AXES, _parse_triple(p, p.operand), strict=True):
                draft.operands[f"{level}_{axis}"] = [value]
                sizes.append(value)
        p.check_types(sizes, [p.type() if p.accept(":") else INDEX] * len(sizes), at)

    def text(self, p: Printer, op: Op) -> str:
        levels = ((word, _sizes(op, level)) for word, level in _LEVELS)
        text = " ".join(f"{word} in ({p.values(sizes)})" for word, sizes in levels if sizes)
        return text if (type := _sizes(op, "grid")[0].type) is INDEX else f"{text} : {p.type(type)}"


@directive("typed_list")
class TypedList(Element):
    """`(%a : f32, %b : i32)`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        def item() -> AnyValue:
            value = p.operand()
            p.expect(":")
            at = p.start
            p.check_types([value], [p.type()], at)
            return value

        draft.operands[self.fields[0].name] = p.listed("(", item)

    def text(self, p: Printer, op: Op) -> str:
        values = values_of(self.fields[0], op)
        return f"({', '.join(f'{p.names[value]} : {p.type(value.type)}' for value in values)})"


@directive("attributions")
class Attributions(Element):
    """`attributions(count, attributes...)`: `workgroup(%a : memref<...>) private(...)`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        def item() -> tuple[Argument, DictionaryAttr]:
            argument = p.typed_argument()
            entries = p.dictionary() if self.fields[1:] and p.token == "{" else {}
            p.location()
            return argument, DictionaryAttr(tuple(sorted(entries.items())))

        for position, word in enumerate(("workgroup", "private")):
            items = p.listed("(", item) if p.accept(word) else []
            draft.arguments = [*(draft.arguments or ()), *(argument for argument, _ in items)]
            if word == "workgroup":
                draft.properties[self.fields[0].name] = len(items)
            if any(entries.items for _, entries in items):
                lists = tuple(entries for _, entries in items)
                draft.properties[self.fields[1 + position].name] = lists

    def text(self, p: Printer, op: Any) -> str:
        texts: list[str] = []
        for word, values in ("workgroup", op.workgroup_buffers), ("private", op.private_buffers):
            items = [f"{p.names[value]} : {p.type(value.type)}" for value in values]
            for i, entries in enumerate(
                op.properties.get(f"{word}_attrib_attrs", ())[: len(items)]
            ):
                items[i] += f" {p.attribute(entries)}" if entries.items else ""
            if items:
                texts.append(f"{word}({', '.join(items)})")
        return " ".join(texts)


@directive("bracketed")
class Bracketed(Element):
    """A property that is a list of attributes."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at = p.start
        draft.set_property(self.fields[0], p.attribute(), at)

    def text(self, p: Printer, op: Op) -> str:
        return p.attribute(op.properties[self.fields[0].name])

    def starts(self, p: Parser) -> bool:
        return p.token == "["


@directive("kernel")
class Kernel(Element):
    """The word `kernel`, for the attribute `gpu.kernel`."""

    hides = ("gpu.kernel",)

    def parse(self, p: Parser, draft: Draft) -> None:
        if p.accept("kernel"):
            draft.attributes["gpu.kernel"] = UNIT

    def text(self, p: Printer, op: Op) -> str:
        return "kernel" if "gpu.kernel" in op.attributes else ""


def check_tokens(op: Op) -> None:
    """The syntax leaves their type out, so the generic form must not give another."""
    for name in "async_dependencies", "async_token":
        for value in values_of(op.schema.fields[name], op):
            if value.type is not TOKEN:
                raise op.error(f"needs its {name} to be {TOKEN}, not {value.type}")
