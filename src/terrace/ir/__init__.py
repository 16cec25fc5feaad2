"""The IR core: types, attributes, ops, their text, and the machinery that rewrites them."""

from terrace.ir.builder import Builder
from terrace.ir.core import AnyValue, Block, Effects, Operation, Region, Trait, Use, Value
from terrace.ir.dialect import Dialect
from terrace.ir.fields import Op

__all__ = [
    "AnyValue",
    "Block",
    "Builder",
    "Dialect",
    "Effects",
    "Op",
    "Operation",
    "Region",
    "Trait",
    "Use",
    "Value",
]
