"""Every op survives both of its forms, with any attributes, and means the same to upstream."""

import re

import pytest
from op_examples import EXAMPLES, NAMED_ROWS
from upstream_opt import mlir_opt, needs_mlir_opt

from terrace.dialects import linalg
from terrace.ir.attributes import IntegerAttr
from terrace.ir.syntax import op_text, parse_text
from terrace.ir.syntax.names import SHIPPED_DIALECTS, dialect_ops

UPSTREAM = [name for name in EXAMPLES if name != "tm_tensor"]


def annotated(name):
    module = parse_text(EXAMPLES[name], name)
    for number, op in enumerate(module.walk()):
        parent = op.parent
        if not (isinstance(parent, linalg.Named | linalg.Transpose | linalg.Broadcast)):
            op.attributes["terrace.number"] = IntegerAttr(number)
    return module


def test_the_examples_hold_every_op():
    used = {op.name for text in EXAMPLES.values() for op in parse_text(text).walk()}
    assert {name for dialect in SHIPPED_DIALECTS for name in dialect_ops(dialect)} == used


@pytest.mark.parametrize("name", EXAMPLES)
def test_both_forms_read_back_the_same(name):
    plain = parse_text(EXAMPLES[name], name)
    assert not re.search(r'"\w+\.[\w.]+"\(', str(plain)), "an op is in generic form"
    for module in plain, annotated(name):
        generic, custom = op_text(module, generic=True), op_text(module)
        assert op_text(parse_text(custom), generic=True) == generic
        assert op_text(parse_text(generic)) == custom


@needs_mlir_opt
@pytest.mark.parametrize("name", UPSTREAM)
def test_upstream_reads_what_we_print_and_we_what_it_prints(name):
    module, marked = parse_text(EXAMPLES[name]), annotated(name)
    texts = [EXAMPLES[name], op_text(module), op_text(module, generic=True)]
    wanted, *ours, custom, generic = mlir_opt(
        [*texts, op_text(marked), op_text(marked, generic=True)], "--mlir-print-op-generic"
    )
    assert wanted and ours == [wanted, wanted]
    assert custom and custom == generic
    again = [op_text(parse_text(text)) for text in (wanted, *mlir_opt([wanted]))]
    assert mlir_opt(again, "--mlir-print-op-generic") == [wanted, wanted]


@needs_mlir_opt
def test_named_ops_have_upstreams_maps_and_loops():
    generalized = mlir_opt(NAMED_ROWS.values(), "--linalg-generalize-named-ops")
    for (name, text), theirs in zip(NAMED_ROWS.items(), generalized, strict=True):
        ours, wanted = (parse_text(each).find(linalg.Structured)[0] for each in (text, theirs))
        linear = [[[e.linear for e in map.results] for map in op.maps] for op in (ours, wanted)]
        assert (name, linear[0], ours.iterators) == (name, linear[1], wanted.iterators)


def test_a_named_op_whose_body_was_changed_is_printed_in_generic_form():
    module = parse_text(NAMED_ROWS["linalg.sub"])
    difference = module.find(linalg.Named)[0].body.entry.first
    difference.set_operands(difference.operands[::-1], difference.segments)
    assert '"linalg.sub"' in str(module)
    assert op_text(parse_text(str(module)), generic=True) == op_text(module, generic=True)
