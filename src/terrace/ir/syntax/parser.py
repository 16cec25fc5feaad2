"""Reads ops, blocks and regions. An op's custom form is read by its compiled `syntax`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from terrace import limits
from terrace.errors import Location, Note, ParseError, Source
from terrace.ir import attributes as a
from terrace.ir.core import AnyValue, Block, Operation, Region, Trait, Value
from terrace.ir.fields import Op
from terrace.ir.syntax import names, resources
from terrace.ir.syntax.attribute_parser import AttributeParser
from terrace.ir.syntax.draft import SEGMENTS, Argument, Draft
from terrace.ir.syntax.formats import format_of
from terrace.ir.syntax.literals import LiteralError, is_native
from terrace.ir.types import OpaqueType, Type, dtype_of

_UNTYPED = OpaqueType("<not yet defined>")
_ONE_RESULT = re.compile(r"%\d+ =|%[A-Za-z_]\w* =", re.ASCII)


class Parser(AttributeParser):
    def __init__(
        self, source: Source, payloads: Mapping[str, resources.Payload], allow_unregistered: bool
    ) -> None:
        super().__init__(source)
        self.payloads, self.allow_unregistered = payloads, allow_unregistered
        self.memo: dict[object, Any] = {}
        """For directives, whose text often repeats."""
        self._kinds: dict[str, type[Op]] = {}
        self._values: dict[str, Sequence[AnyValue]] = {}
        self._awaited: dict[str, dict[int, tuple[AnyValue, int]]] = {}
        """Stand-ins for values that were used before their definition, with the first use."""
        self._replaced: dict[AnyValue, AnyValue] = {}
        self._defined: list[str] = []
        """The names that go out of scope with the current region."""
        self._blocks: dict[str, tuple[Block, int]] = {}
        self._located: list[Operation] = []
        self._owners: list[type[Op]] = []

    def file(self) -> Operation:
        """All ops of the text, in a new module unless they are just one module."""
        block = Block()
        while self.token:
            if self.token == "{-#":
                self._metadata()
            elif self.token[0] in "#!":
                self._alias_definition()
            else:
                block.insert(self.operation())
        self._check_awaited()
        self._check_resources()
        self._resolve_locations()
        module = names.dialect_ops("builtin")["builtin.module"]
        if block.first is block.last and isinstance(block.first, module):
            return block.first.detach()
        made = module.create(regions=[Region(block)])
        made.location = Location(self.source, 0)
        return made

    def _alias_definition(self) -> None:
        at, name = self.start, self.advance()
        if name in self.aliases:
            raise self.error(f"the alias {name} is defined twice", at, "rename one")
        if "." in name:
            raise self.error("a name with a dot belongs to a dialect", at, "rename the alias")
        self.expect("=")
        self.define_alias(name)

    def _metadata(self) -> None:
        def entry(section: str, group: str) -> None:
            name = self.name("a resource's name")
            self.expect(":")
            at, value = self.start, self.name("a string")
            if section == "external_resources":  # Notes for other tools, such as a reproducer's.
                return
            if group != "builtin" or value not in self.payloads:
                raise self.error("expected a hexadecimal resource of the builtin dialect", at)
            try:
                resources.decode(self.payloads[value], self.blobs.setdefault(name, a.Blob(name)))
            except LiteralError as error:
                raise self.error(error.message, at, error.fix) from None

        def group(section: str) -> None:
            name = self.name("a dialect's name")
            self.expect(":")
            self.listed("{", lambda: entry(section, name))

        def section() -> None:
            if self.token not in ("dialect_resources", "external_resources"):
                raise self.expected("'dialect_resources'")
            name = self.advance()
            self.expect(":")
            self.listed("{", lambda: group(name))

        self.advance()
        if self.token != "#-}":
            self.separated(section)
        self.expect("#-}")

    def _check_resources(self) -> None:
        for use, at in self.resource_uses:
            if use.blob.data is not None and is_native(use.type.element):
                held = use.blob.data.size
                needed = use.type.size * dtype_of(use.type.element).itemsize
                if held != needed:
                    raise self.error(
                        f"the resource {use.blob.name} holds {held} bytes, "
                        f"but {use.type} takes {needed}",
                        at,
                        "correct the type, or export the model again",
                    )

    def _resolve_locations(self) -> None:
        """Spell out aliases in locations, which the end of the file may define."""
        for op in self._located:
            written = self.spelled_location(op.location.written or "", op.location.offset)
            op.location = op.location._replace(written=written)

    def operand(self) -> AnyValue:
        token = self.token
        if found := self._values.get(token):
            self.advance()
            return found[0]
        if token[:1] != "%" or len(token) == 1:
            raise self.expected("a value, such as %0")
        name, _, number = token.partition("#")
        if token != name and not number.isdigit():
            raise self.expected("a value, such as %0 or %0#1")
        index = int(number[:20] or 0)
        if found := self._values.get(name):
            value = self._result(name, found, index, self.start)
        else:
            stand_in = Value(_UNTYPED, Block(), 0)
            stand_in.name = token[1:]
            value, _ = self._awaited.setdefault(name, {}).setdefault(index, (stand_in, self.start))
        self.advance()
        return value

    def _result(self, name: str, values: Sequence[AnyValue], index: int, at: int) -> AnyValue:
        if index >= len(values):
            fix = f"use {name}#0 to {name}#{len(values) - 1}"
            raise self.error(f"{name} has no result number {index}", at, fix)
        return values[index]

    def operands(self) -> list[AnyValue]:
        """Any number of values. A comma that no value follows is left alone."""
        if self.token[:1] != "%":
            return []
        values = [self.operand()]
        while self.token == "," and (
            self.text.startswith(" %", self.end) or self.peek()[:1] == "%"
        ):
            self.advance()
            values.append(self.operand())
        return values

    def check_types(self, values: Sequence[AnyValue], types: Sequence[Type], at: int) -> None:
        if len(values) != len(types):
            message = f"there are {len(values)} values, but {len(types)} types"
            raise self.error(message, at, "write one type for each value")
        for position, value in enumerate(values):
            if value.type is not types[position]:
                if value.type is not _UNTYPED:
                    raise self._mismatch(value, types[position], at)
                value.retype(types[position])

    def _mismatch(self, value: AnyValue, used_as: Type, at: int) -> ParseError:
        place = value.location
        return self.error(
            f"{value} is used as {used_as}, but its type is {value.type}",
            at,
            "write the type that the value has, or convert the value first",
            Note(place, f"{value} is defined here") if place.source else None,
        )

    def _define(self, name: str, values: Sequence[AnyValue], at: int) -> None:
        if name in self._values:
            earlier = self._values[name][0].location
            note = Note(earlier, "it is first defined here") if earlier.source else None
            raise self.error(f"{name} is defined twice", at, "rename one", note)
        self._values[name] = values
        self._defined.append(name)
        if len(values) == 1:
            values[0].name = name[1:]
        else:
            for index, value in enumerate(values):
                value.name = f"{name[1:]}#{index}"
        if name in self._awaited:
            for index, (stand_in, used_at) in self._awaited.pop(name).items():
                value = self._result(name, values, index, used_at)
                if stand_in.type not in (_UNTYPED, value.type):
                    raise self._mismatch(value, stand_in.type, used_at)
                stand_in.replace_uses(value)
                self._replaced[stand_in] = value

    def _check_awaited(self) -> None:
        for name, uses in self._awaited.items():
            fix = "define it first; a value is seen only inside the region that defines it"
            raise self.error(f"{name} is not defined", min(at for _, at in uses.values()), fix)

    def new_name(self) -> tuple[str, int]:
        """The name of a value that is being defined, and its place."""
        if self.token[:1] != "%" or len(self.token) == 1 or "#" in self.token:
            raise self.expected("a name for a value, such as %0")
        at = self.start
        return self.advance(), at

    def typed_argument(self) -> Argument:
        name, at = self.new_name()
        self.expect(":")
        return Argument(name, at, self.type())

    def successor(self) -> Block:
        if self.token[:1] != "^" or len(self.token) == 1 or not self._owners:
            raise self.expected("a block of this region, such as ^bb1")
        at = self.start
        return self._blocks.setdefault(self.advance(), (Block(), at))[0]

    def region(self, owner: type[Op], arguments: Sequence[Argument] | None = None) -> Region:
        """`arguments` are those of the entry block, if the op's header has named them."""
        # A module round everything is not counted, since printing adds one.
        is_wrapped = bool(self._owners) and self._owners[0].name == "builtin.module"
        if len(self._owners) - is_wrapped >= limits.REGION_DEPTH:
            fix = "move the inner part into a function"
            raise self.error(f"regions are nested more than {limits.REGION_DEPTH} deep", fix=fix)
        self.expect("{")
        outer = self._values, self._awaited, self._defined, self._blocks
        self._defined, self._blocks = [], {}
        if is_isolated := Trait.ISOLATED in owner.traits:
            self._values, self._awaited = {}, {}
        self._owners.append(owner)
        region = Region()
        if arguments and self.token[:1] == "^":
            raise self.error(
                "the op has already named this block's arguments", fix="drop the label"
            )
        if arguments or self.token[:1] not in "}^":
            self._block(region.append(Block()), arguments or ())
        while self.token[:1] == "^":
            self._labelled_block(region)
        self.expect("}")
        for label, (block, at) in self._blocks.items():
            if block.region is None:
                raise self.error(f"this region has no block {label}", at, f"add the label {label}:")
        if is_isolated:
            self._check_awaited()
        for name in self._defined:
            del self._values[name]
        self._values, self._awaited, self._defined, self._blocks = outer
        self._owners.pop()
        return region

    def _labelled_block(self, region: Region) -> None:
        def argument() -> Argument:
            made = self.typed_argument()
            self.location()
            return made

        at, label, block = self.start, self.token, self.successor()
        if block.region:
            raise self.error(f"{label} is defined twice", at, "rename one")
        arguments = self.listed("(", argument) if self.token == "(" else []
        self.expect(":")
        self._block(region.append(block), arguments)

    def _block(self, block: Block, arguments: Sequence[Argument]) -> None:
        for name, at, type in arguments:
            known = type if isinstance(type, Type) else type.type
            self._define(name, [block.add_argument(known)], at)
        while self.token[:1] not in "}^":
            block.insert(self.operation())

    def _result_group(self) -> tuple[str, int, int]:
        name, at = self.new_name()
        if (count := self.integer() if self.accept(":") else 1) < 1:
            raise self.error(f"{name} must name at least one result", at)
        return name, at, count

    def operation(self) -> Operation:
        groups, named = (), 0
        if plain := _ONE_RESULT.match(self.text, self.start):
            groups, named = [(self.token, self.start, 1)], 1
            self.seek(plain.end())
        elif self.token[:1] == "%":
            groups = self.separated(self._result_group)
            named = sum(count for _, _, count in groups)
            self.expect("=")
        at = self.start
        if (kind := self._kinds.get(self.token)) or not self.at_string:
            draft = Draft(self, kind := kind or self._custom_kind(), at)
            self.advance()
            for element in format_of(kind).elements:
                element.parse(self, draft)
            kind.infer(draft)
            op = draft.build()
        else:
            op = self._generic()
        op.location = Location(self.source, at, self.location() if self.token == "loc" else None)
        if op.location.written:
            self._located.append(op)
        if op.regions and self._replaced:  # They may have defined an operand that was awaited.
            for use in op.slots:
                use.set(self._replaced.get(use.value, use.value))
        if groups and named != len(op.values):
            message = f"'{op.name}' op has {len(op.values)} results, but {named} are named"
            raise self.error(message, groups[0][1], "name each result, or none")
        first = 0
        for name, name_at, count in groups:
            self._define(name, op.values[first : first + count], name_at)
            first += count
        return op

    def _custom_kind(self) -> type[Op]:
        if not self.at_keyword:
            raise self.expected("an op")
        name = self.token
        if "." not in name:
            # Inside a function or a module, ops of its own dialect need no prefix.
            owner = self._owners[-1].name.partition(".")[0] if self._owners else "builtin"
            kind = names.find_op(f"builtin.{name}")
            if owner == "func" and name != "func":
                kind = kind or names.find_op(f"func.{name}")
            if kind and not (kind.name == "func.constant" and self.peek()[:1] not in "@{"):
                return kind
        elif kind := names.find_op(name):
            if kind.syntax is None:
                raise self.error(f"'{name}' has no custom syntax", fix="write it in generic form")
            return self._kinds.setdefault(name, kind)
        message, fix = names.unknown_op(name, is_generic=False)
        raise self.error(message, fix=fix)

    def _generic(self) -> Op:
        at, name = self.start, self.string()
        if (kind := names.find_op(name)) is None:
            is_ours = "." in name and names.is_complete(name.partition(".")[0])
            if is_ours or not name or not self.allow_unregistered:
                message, fix = names.unknown_op(name, is_generic=True)
                raise self.error(message, at, fix)
            kind = names.unregistered(name)
        draft = Draft(self, kind, at)
        operands = self.listed("(", self.operand)
        successors = self.listed("[", self.successor) if self.token == "[" else []
        if self.accept("<"):
            self._generic_properties(draft)
            self.expect(">")
        regions = self.listed("(", lambda: self.region(kind)) if self.token == "(" else []
        if self.token == "{":
            draft.add_attributes(self.dictionary(), at)
        self.expect(":")
        type_at, signature = self.start, self.function_type()
        self.check_types(operands, signature.inputs, type_at)
        properties = draft.complete_properties()
        if (segments := kind.split_operands(operands, properties)) is None:
            sizes = draft.attributes.pop(SEGMENTS, None)
            if not isinstance(sizes, a.DenseArrayAttr):
                fields = ", ".join(field.name for field in kind.schema.operands)
                fix = f"add {SEGMENTS} = array<i32: ...>, which counts the {fields}"
                raise draft.error(f"needs the attribute '{SEGMENTS}'", fix)
            segments = sizes.values
        op = kind.create(operands, segments, signature.results, properties, regions, successors)
        op.attributes = draft.attributes
        return op

    def _generic_properties(self, draft: Draft) -> None:
        at, entries = self.start, self.dictionary()
        if Trait.UNREGISTERED in draft.kind.traits:
            draft.properties = entries
            return
        draft.add_attributes(entries, at)
        for name in draft.attributes:
            if name != SEGMENTS:
                known = (field.name for field in draft.kind.schema.properties)
                fix = names.suggestion(name, known) or "move it to the op's other attributes"
                raise draft.error(f"has no property '{name}'", fix, at)
