from terrace.analysis.calls import CallGraph
from terrace.ir.syntax import parse_text


def graph(edges):
    def function(name):
        calls = "".join(f"func.call @{callee}() : () -> ()\n" for callee in edges[name])
        return f"func.func @{name}() {{\n{calls}return\n}}\n"

    return CallGraph(parse_text("func.func private @out()\n" + "".join(map(function, edges))))


def test_groups_come_after_their_callees():
    calls = graph({"a": ["b", "d"], "b": ["c"], "c": ["b", "d"], "d": ["out"], "e": ["e", "a"]})
    groups = ["".join(sorted(f.sym_name for f in group)) for group in calls.groups]
    assert groups == ["d", "bc", "a", "e"]
    assert {function.sym_name for function in calls.recursive} == {"b", "c", "e"}


def test_a_long_chain_of_calls_needs_no_recursion():
    calls = graph({f"f{i}": [f"f{i + 1}" if i < 1499 else "out"] for i in range(1500)})
    assert [group[0].sym_name for group in calls.groups] == [f"f{i}" for i in range(1499, -1, -1)]
