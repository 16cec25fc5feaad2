import pytest

from terrace.analysis.provenance import Provenance
from terrace.ir.syntax import parse_text

M = "memref<4xf32>"


@pytest.mark.parametrize(
    ("more", "apart"),
    [
        ("", True),
        (f"func.call @f(%a, %a) : ({M}, {M}) -> ()", False),
        (f"%f = func.constant @f : ({M}, {M}) -> ()", False),
    ],
)
def test_arguments_are_apart_only_if_they_are_in_all_calls(more, apart):
    module = parse_text(f"""
    func.func private @f(%x: {M}, %y: {M}) {{ return }}
    func.func @main(%a: {M}) {{
      %b = memref.alloc() : {M}
      func.call @f(%a, %b) : ({M}, {M}) -> ()
      {more}
      return
    }}
    module {{  // Its @f is another function.
      func.func @f() {{ func.call @f() : () -> () return }}
    }}""")
    assert Provenance(module).independent(*module.body.entry.first.body.entry.arguments) is apart


@pytest.mark.parametrize(
    ("type", "known"), [(M, 16), ("memref<4xf32, strided<[1], offset: 1>>", None)]
)
def test_an_assumed_alignment_is_that_of_the_first_element(type, known):
    module = parse_text(f"""
    func.func @main(%m: {type}) {{ %a = memref.assume_alignment %m, 16 : {type} return }}""")
    assumed = module.body.entry.first.body.entry.first.values[0]
    assert Provenance(module).alignment(assumed) == known
