import pytest

from terrace.analysis.aliases import ModuleAliases
from terrace.analysis.calls import CallGraph
from terrace.dialects import memref
from terrace.ir.syntax import parse_text

M = "memref<4xf32>"


@pytest.mark.parametrize(
    ("body", "escapes"),
    [
        ("", [False, False]),
        (f"memref.dealloc %y : {M}", [False, True]),
        (f"func.call @free(%x) : ({M}) -> ()", [True, False]),
    ],
)
def test_an_indirect_call_may_free_what_a_function_of_its_type_frees(body, escapes):
    module = parse_text(f"""
    func.func @main() {{
      %a = memref.alloc() : {M}
      %b = memref.alloc() : {M}
      %f = func.constant @callee : ({M}, {M}) -> ()
      func.call_indirect %f(%a, %b) : ({M}, {M}) -> ()
      return
    }}
    func.func private @callee(%x: {M}, %y: {M}) {{ {body} return }}
    func.func private @free(%x: {M}) {{ memref.dealloc %x : {M} return }}
    func.func private @never_a_value(%x: {M}, %y: {M}) {{ memref.dealloc %x : {M} return }}""")
    main = module.body.entry.first
    aliases = ModuleAliases(CallGraph(module)).of[main]
    assert [op.result in aliases.escaped for op in main.find(memref.Alloc)] == escapes
