"""The IR that a program was compiled from, kept as text with its weights beside it as bytes.

Each large constant is a `dense_resource`. Each op ends in `loc("N")`, where N numbers its place in
the user's file, so that errors still point there after the text has been compiled again.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrace.backends.saved.blocks import Block, as_block, location_at, place_of
from terrace.backends.saved.weights import Weight, shared
from terrace.dialects.builtin import Module
from terrace.errors import Location, Source, excerpts
from terrace.ir import Operation
from terrace.ir.attributes import Attribute, Blob, DenseElements, Elements, ResourceElements
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.verifier import verify

_HOLDERS = {"arith.constant": "value", "memref.global": "initial_value"}
_LONGEST_LIST = 16
_DENSE = "terrace.dense."
"""Starts the name of a resource that was `dense<...>`."""


class KeptSource(NamedTuple):
    file: str
    """The name of the user's file."""
    text: Block
    places: Block
    """A JSON list, of what `place_of` returns."""
    weights: dict[str, Weight]

    @staticmethod
    def of(module: Module) -> "KeptSource":
        """Its weights are the module's own memory."""
        printer = _Printer(module)
        body = printer.op(module)
        text = (printer.alias_definitions() + body).encode(errors="surrogatepass")
        file = module.location.source.name if module.location.source else "<module>"
        lines = excerpts(printer.numbers)
        places = json.dumps([place_of(lines[each], file) for each in printer.numbers]).encode()
        blobs = printer.blobs.items()
        weights = {name: Weight(blob.data) for name, blob in blobs if blob.data is not None}
        return KeptSource(file, as_block(text), as_block(places), weights)

    def sharing(self, constants: Sequence[NDArray[Any]]) -> "KeptSource":
        """The same, no longer in the module's memory: see `weights`."""
        return self._replace(weights=shared(self.weights, constants))

    def module(self) -> Module:
        """The verified module again."""
        text = self.text.tobytes().decode(errors="surrogatepass")
        parser = Parser(Source(f"<the IR of {self.file}>", text), {}, allow_unregistered=False)
        parser.blobs.update({name: Blob(name, w.restored()) for name, w in self.weights.items()})
        module = parser.file()
        assert isinstance(module, Module)
        places = [location_at(each, self.file) for each in json.loads(self.places.tobytes())]
        ops, dense = module.walk(), dict[ResourceElements, DenseElements]()
        numbered = {op: places[int(n.strip('"'))] for op in ops if (n := op.location.written)}
        for op in ops:
            printed: Operation | None = op  # Custom syntax implies some ops, and never prints them.
            while printed and printed not in numbered:
                printed = printed.parent
            op.location = numbered[printed] if printed else Location()
            if isinstance(held := _held(op), ResourceElements) and held.blob.name.startswith(
                _DENSE
            ):
                made = dense.setdefault(held, DenseElements(held.type, held.array()))
                op.properties[_HOLDERS[op.name]] = made
        verify(module)
        return module


def _held(op: Operation) -> object:
    return op.properties.get(_HOLDERS.get(op.name, ""))


class _Printer(Printer):
    def __init__(self, module: Module) -> None:
        super().__init__(module, generic=False, debuginfo=False, aliases=True)
        self.numbers: dict[Location, int] = {}
        self._constant: object = None
        self._resources: dict[DenseElements, ResourceElements] = {}

    def op(self, op: Operation, with_results: bool = True) -> str:
        self._constant = _held(op)
        text = super().op(op, with_results)
        if not with_results:
            return text
        return f'{text} loc("{self.numbers.setdefault(op.location, len(self.numbers))}")'

    def untyped(self, attribute: Attribute) -> str:
        if isinstance(attribute, DenseElements) and attribute is self._constant:
            attribute = self._resource(attribute)
        return super().untyped(attribute)

    def _resource(self, dense: DenseElements) -> Elements:
        if dense.data.size > _LONGEST_LIST and dense not in self._resources:
            data = as_block(np.ascontiguousarray(dense.data))
            blob = Blob(f"{_DENSE}{len(self._resources)}", data)
            self._resources[dense] = ResourceElements(dense.type, blob)
        return self._resources.get(dense, dense)
