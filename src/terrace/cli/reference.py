"""Prints the reference of ops and passes, in Markdown, from their declarations."""

import inspect
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

from terrace.cli import opt_passes
from terrace.ir import Effects, Op
from terrace.ir.fields import REQUIRED, Field
from terrace.ir.pipeline import Pass
from terrace.ir.syntax.formats import outline
from terrace.ir.syntax.names import SHIPPED_DIALECTS, dialect_ops
from terrace.ir.types import Type
from terrace.ir.verifier import describe

COMMAND = "python -m terrace.cli.reference > docs/reference.md"
_HEADER = f"""# Passes and ops

This page is generated from the declarations. To bring it up to date, run

```sh
{COMMAND}
```

The ops mean what they mean in MLIR 22. All of them can be read, verified and printed; one that
cannot be compiled or run is refused with an error. [extending.md](extending.md) explains the
notation of their syntax.
"""
_ARITIES = {"one": "", "optional": "optional", "many": "any number"}


def _default(value: Any) -> str:
    shown = value.value if isinstance(value, Enum) else value
    return "" if shown in (None, (), "") else f"`{str(shown).lower()}`"


def _pass_entry(pass_: Pass[Any]) -> Iterator[str]:
    yield f"### `--{pass_.name}`\n\n{opt_passes.summary(pass_)}\n"
    if options := opt_passes.options_of(pass_):
        yield "| Option | Value | Default |\n| --- | --- | --- |"
        for name, (hint, default) in options.items():
            yield f"| `{name}` | {opt_passes.describe_type(hint)} | {_default(default)} |"
        yield ""


def _field(field: Field) -> str:
    if field.codec:
        kind = ("" if field.default is REQUIRED else "optional, ") + field.codec.expected
    else:
        allowed = "" if field.constraint is Type else describe(field.constraint)
        kind = ", ".join(filter(None, [_ARITIES[field.arity], allowed]))
    return f"`{field.name}`" + (kind and f" ({kind})")


def _flags(flags: Any) -> str:
    return ", ".join(each.name.lower().replace("_", " ") for each in flags)


def _op_details(kind: type[Op]) -> str:
    """All but the op's name, so that the ops of a family can share one entry."""
    own = (base for base in kind.__mro__ if base.__module__.startswith("terrace.dialects"))
    doc = next(filter(None, (base.__doc__ for base in own)), kind.__doc__) or ""
    schema = kind.schema
    parts: dict[str, Sequence[str]] = {
        "Operands": [_field(field) for field in schema.operands],
        "Properties": [_field(field) for field in schema.properties],
        "Results": [_field(field) for field in schema.results],
        "Effects": ["any" if kind.effects is Effects.ANY else _flags(kind.effects) or "none"],
    }
    if kind.own_effects is not Op.own_effects:
        parts["Effects"] = [f"{parts['Effects'][0]} on tensors; it reads or writes memrefs"]
    lines = [f"- Syntax: `{outline(kind).replace(kind.name, 'NAME', 1)}`"]
    lines += (f"- {title}: {', '.join(items)}" for title, items in parts.items() if items)
    return "\n\n".join(filter(None, [inspect.cleandoc(doc), "\n".join(lines)]))


def _dialect_entries(dialect: str) -> Iterator[str]:
    families: dict[str, list[str]] = {}
    for name, kind in sorted(dialect_ops(dialect).items()):
        families.setdefault(_op_details(kind), []).append(f"`{name}`")
    yield f"## The {dialect} dialect\n"
    for details, names in families.items():
        yield f"**{', '.join(names)}**\n\n{details}\n"


def page() -> str:
    lines = [_HEADER, "## Passes\n"]
    for pass_ in opt_passes.all_passes().values():
        if pass_.run.__module__.startswith("terrace."):
            lines += _pass_entry(pass_)
    for dialect in SHIPPED_DIALECTS:
        lines += _dialect_entries(dialect)
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
