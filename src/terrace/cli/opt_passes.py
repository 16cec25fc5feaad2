"""Finds passes by name, and reads their options and pipelines as mlir-opt spells them."""

import dataclasses
import importlib
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from terrace.cli.process import UsageError
from terrace.ir import Block, Operation, Region, Trait
from terrace.ir.pipeline import PASSES, Context, NoOptions, Pass, Pipeline, Step
from terrace.ir.symbols import symbol_name
from terrace.ir.syntax.names import dialect_ops, find_op, suggestion

_PACKAGE = Path(__file__).parents[1]
_DEFINITION = re.compile(r'define_pass\(\s*"([\w-]+)"')
_OPTION = re.compile(r"""([^\s=]+)(?:=("[^"]*"|'[^']*'|\{.*?\}|\S*))?""")
_ITEM = re.compile(r"\s*([\w.-]+)\s*(?:\{((?:[^{}]|\{[^{}]*\})*)\}\s*|(\()\s*)?")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def _defining_modules() -> Iterator[tuple[str, list[str]]]:
    """Each module of terrace that defines passes, with their names.

    Reading the sources takes a few milliseconds; importing them all would take most of a second.
    """
    for folder in "transforms", "backends":
        for path in sorted((_PACKAGE / folder).rglob("*.py")):
            if "define_pass(" in (text := path.read_text(encoding="utf-8")):
                parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
                yield ".".join(parts).removesuffix(".__init__"), _DEFINITION.findall(text)


def all_passes() -> dict[str, Pass[Any]]:
    for module, _ in _defining_modules():
        importlib.import_module(module)
    return dict(sorted(PASSES.items()))


def find_pass(name: str) -> Pass[Any] | None:
    if name not in PASSES:
        for module, names in _defining_modules():
            if name in names:
                importlib.import_module(module)
    return PASSES.get(name) or all_passes().get(name)


def _choices(type: Any) -> dict[str, Any]:
    if get_origin(type) is Literal:
        return {str(choice): choice for choice in get_args(type)}
    if get_origin(type) is None and issubclass(type, Enum):
        return {str(member.value): member for member in type}
    return {}


def _without_none(hint: Any) -> Any:
    members = get_args(hint)
    return (
        next(each for each in members if each is not type(None)) if type(None) in members else hint
    )


def _value(hint: Any, text: str) -> Any:
    """Raises KeyError or ValueError if `text` is no value of the type."""
    hint = _without_none(hint)
    if get_origin(hint) is tuple:
        return tuple(_value(get_args(hint)[0], item.strip()) for item in text.split(",") if item)
    if choices := _TRUTH if hint is bool else _choices(hint):
        return choices[text]
    return hint(text)


def describe_type(hint: Any) -> str:
    hint = _without_none(hint)
    if get_origin(hint) is tuple:
        return f"a list with commas, each {describe_type(get_args(hint)[0])}"
    if choices := _choices(hint):
        return " or ".join(choices)
    return {bool: "true or false", int: "an integer", float: "a number"}.get(hint, "text")


def options_of(pass_: Pass[Any]) -> dict[str, tuple[Any, Any]]:
    """Each option's type and default, by its spelling on the command line."""
    hints, defaults = get_type_hints(pass_.options), pass_.options()
    return {
        field.name.replace("_", "-"): (hints[field.name], getattr(defaults, field.name))
        for field in dataclasses.fields(pass_.options)
    }


def step(name: str, options: str = "") -> Step:
    """A pass with options such as `num-stages=3 peel`."""
    if (pass_ := find_pass(name)) is None:
        fix = suggestion(name, all_passes()) or "see terrace-opt --list-passes"
        raise UsageError(f"there is no pass '{name}'", fix=fix)
    known, values = options_of(pass_), dict[str, Any]()
    for match in _OPTION.finditer(options):
        if (option := match[1]) not in known:
            fix = suggestion(option, known) or f"its options are: {', '.join(known) or 'none'}"
            raise UsageError(f"the pass {name} has no option '{option}'", fix=fix)
        hint, text = known[option][0], "true" if match[2] is None else match[2].strip("\"'{}")
        try:
            values[option.replace("-", "_")] = _value(hint, text)
        except (KeyError, ValueError):
            message = f"the option {option} of {name} cannot be '{match[2] or ''}'"
            raise UsageError(message, fix=f"give {describe_type(hint)}") from None
    return Step(pass_, pass_.options(**values))


def _run_on(op: Operation, inner: Step, context: Context) -> None:
    """Run a pass on one op. Passes take modules, so a function gets a module to itself."""
    if Trait.SYMBOL_TABLE in op.traits:
        inner.pass_(op, inner.options, context)
        return
    home, following, name, alone = op.block, op.next, symbol_name(op), Block()
    assert home
    alone.insert(op.detach())
    module = dialect_ops("builtin")["builtin.module"].create(regions=[Region(alone)])
    inner.pass_(module, inner.options, context)
    if name not in map(symbol_name, alone):
        fix = "run it on builtin.module"
        raise UsageError(f"the pass {inner.name} needs to see all users of @{name}", fix=fix)
    for each in alone:
        home.insert(each.detach(), following)


def _nested(anchor: str, inner: Step) -> Step:
    """`inner`, run on each op of this name that stands directly in the module."""

    def run(module: Operation, _: NoOptions, context: Context) -> None:
        for op in [op for region in module.regions for block in region.blocks for op in block]:
            if op.name == anchor or (anchor == "any" and Trait.ISOLATED in op.traits):
                _run_on(op, inner, context)

    return Step(Pass(f"{anchor}({inner.text})", run, NoOptions, inner.pass_.reassociates))


def parse_pipeline(text: str) -> Pipeline:
    """Read `builtin.module(cse, gpu.module(canonicalize{option=1}))`."""
    anchors, steps, at = list[str](), list[Step](), 0

    def malformed(problem: str) -> UsageError:
        fix = "write it as 'builtin.module(pass, func.func(pass{option=value}))'"
        return UsageError(f"--pass-pipeline {problem} at character {at + 1}", fix=fix)

    while not at or anchors:
        if (item := _ITEM.match(text, at)) is None:
            raise malformed("needs the name of a pass or an op")
        name, options, opens = item.groups()
        if not anchors and not (opens and name in ("builtin.module", "any")):
            raise malformed("must start with 'builtin.module('")
        if opens:
            if name != "any" and not ((kind := find_op(name)) and Trait.ISOLATED in kind.traits):
                raise malformed(f"cannot run passes on '{name}', which is no function or module,")
            anchors.append(name)
        else:
            steps.append(step(name, options or ""))
            for anchor in reversed(anchors[1:]):
                steps[-1] = _nested(anchor, steps[-1])
        at = item.end()
        if opens and not text.startswith(")", at):
            continue
        while anchors and text.startswith(")", at):
            anchors.pop()
            at = len(text) - len(text[at + 1 :].lstrip())
        if anchors and not text.startswith(",", at):
            raise malformed("needs ',' or ')'")
        at += bool(anchors)
    if text[at:]:
        raise malformed("goes on after its last ')'")
    return Pipeline(*steps)


def summary(pass_: Pass[Any]) -> str:
    """The first paragraph of the docstring of a pass's function, or else of its module."""
    doc = pass_.run.__doc__ or pass_.run.__globals__.get("__doc__") or ""
    return " ".join(doc.partition("\n\n")[0].split())


def listing() -> str:
    lines: list[str] = []
    for name, pass_ in all_passes().items():
        lines += f"--{name}", f"    {summary(pass_)}"
        lines += (f"    {o}: {describe_type(hint)}" for o, (hint, _) in options_of(pass_).items())
    return "\n".join(lines)
