"""Whole programs: names, blocks, locations, files, resources and damaged input."""

import random
import tracemalloc

import numpy as np
import pytest
from op_examples import EXAMPLES

from terrace.dialects import arith, func, scf
from terrace.errors import CompilerBugError, Error, InputError, ParseError
from terrace.ir.syntax import op_text, parse_bytes, parse_file, parse_text

WEIGHTS = """// {-# in a comment
%w = arith.constant {{note = "{{-# \\"0x"}} dense_resource<w> : tensor<{count}xf32>
{{-#
  dialect_resources: {{ builtin: {{ // "0x in a comment
    w: "0x04000000{digits}"
  }} }}
#-}}
%after = arith.constant dense<"0x0100"> : tensor<2xi8>
""".replace("// {-#", "// {{-#")


def weights(values, count=None):
    return WEIGHTS.format(count=count or len(values), digits=values.tobytes().hex())


def refusal(text, **options):
    with pytest.raises(Error) as caught:
        parse_text(text, "in.mlir", **options)
    return caught.value


def test_an_error_shows_its_line_and_the_other_place():
    text = "func.func @f(%x: f32) {\n  %y = arith.negf %x : f32\n  %z = arith.negf %y : f16\n}"
    assert str(refusal(text)).splitlines() == [
        "in.mlir:3:24: error: %y is used as f16, but its type is f32",
        "    %z = arith.negf %y : f16",
        "                         ^",
        "in.mlir:2:8: note: %y is defined here",
        "    %y = arith.negf %x : f32",
        "         ^",
        "fix: write the type that the value has, or convert the value first",
    ]


@pytest.mark.parametrize(
    ("text", "cause", "fix"),
    [
        ("%0 = linalg.init_tensor [2] : tensor<2xf32>", "retired", "write tensor.empty"),
        ("func @f() {}", "retired", "write func.func"),
        ("func.func @f() { %0 = constant 1 : i32 }", "retired", "write arith.constant"),
        ("%0 = addf %a, %a : f32", "there is no op 'addf'", "write arith.addf"),
        ("%0 = arith.adf %a, %a : f32", "has no op 'arith.adf'", "did you mean arith.addf?"),
        ("%0 = aritth.addf %a, %a : f32", "dialect 'aritth'", "did you mean arith.addf?"),
        ('"my.op"() : () -> ()', "dialect 'my'", "--allow-unregistered-dialect"),
        ("%0 = torch.aten.relu %a", "dialect 'torch'", "lower the program to linalg"),
        ("%0 = arith.negf %a : f32", "%a is not defined", "define it first"),
        ("%a = index.sizeof %a = index.sizeof", "%a is defined twice", "rename"),
        ("%a = index.sizeof %b = index.add %a#1, %a", "no result number 1", "%a#0"),
        ("%a, %b = index.sizeof", "1 results, but 2 are named", "name each"),
        ("func.func @f() { cf.br ^x }", "no block ^x", "add the label"),
        ("func.func @f() { cf.br ^x ^x: return ^x: return }", "^x is defined twice", "rename"),
        ("func.func @f(%a: f32, f32)", "only some", "name all"),
        ("%0 = tensor.empty : tensor<f32>", "expected '(' in tensor.empty", "({dynamic_sizes})"),
        ("func.func @f() {", "the text ends here", "cut short"),
        ('%0 = "arith.constant"() : () -> f32', "needs the attribute 'value'", "add value"),
        ('"builtin.module"() <{sym_nam = "a"}> ({}) : () -> ()', "no property", "sym_name"),
        ('%0 = "memref.alloc"() : () -> memref<f32>', "operandSegmentSizes", "dynamic_sizes"),
        ("#a = 1 #a = 2", "#a is defined twice", "rename"),
        ("#a.b = 1", "belongs to a dialect", "rename"),
        ("%b = arith.negf %a : f32 %a = index.sizeof", "%a is used as f32", "write the type"),
        ("func.func @f(%a: f32) { ^b: return }", "already named", "drop the label"),
        (
            "#a0 = 1 " + "".join(f"#a{n + 1} = [#a{n}, #a{n}] " for n in range(30)),
            "aliases make this text over",
            "less often",
        ),
        ("module {" * 102, "nested more than 100", "function"),
        ("module {} loc(#nowhere)", "location #nowhere is not defined", "loc("),
    ],
)
def test_an_error_names_its_cause_and_a_fix(text, cause, fix):
    error = refusal(text)
    assert cause in error.message
    assert fix in error.fix


def test_the_deepest_nesting_allowed_prints_too():
    opening = "scf.if %c {} else {" * 98
    module = parse_text(f"func.func @f(%c: i1) {{ {opening} {'}' * 98} return }}")
    assert len(parse_text(str(module)).find(scf.If)) == 98


def test_unknown_ops_survive_when_they_are_allowed():
    text = """module {
  %0:2 = "my.loop"(%0#1) <{n = 3 : i64}> ({
  ^bb0(%arg0: !my.type<a>):
    "my.jump"()[^bb1] {sym = #my.attr<"x">} : () -> ()
  ^bb1:
    "my.end"(%arg0) : (!my.type<a>) -> ()
  }, {
  }) : (f32) -> (i1, f32)
}"""
    assert str(parse_text(text, allow_unregistered=True)) == text
    assert "has no op" in refusal('"arith.new"() : () -> ()', allow_unregistered=True).message


def test_values_keep_their_names_for_messages_but_print_as_upstream_names_them():
    module = parse_text("%one = arith.constant 1 : index %again = arith.constant 1 : index")
    assert [op.result.name for op in module.find(arith.Constant)] == ["one", "again"]
    assert "%c1 = arith.constant 1 : index\n  %c1_0 = " in str(module)


def test_an_inner_op_prints_alone():
    module = parse_text("func.func @f(%x: f32) -> f32 { return %x : f32 }")
    assert str(module.find(func.Return)[0]) == "func.return %x.outer : f32"


def test_locations_are_kept_or_made():
    text = '#a = loc("a.py":1:2)\n%0 = index.sizeof loc(#b)\n%1 = index.sizeof\n#b = loc("f"(#a))'
    printed = op_text(parse_text(text, 'we"ird.mlir'), debuginfo=True)
    assert 'sizeof loc("f"("a.py":1:2))' in printed
    assert 'sizeof loc("we\\22ird.mlir":3:6)' in printed
    assert op_text(parse_text(printed), debuginfo=True) == printed


@pytest.mark.parametrize(
    "text", [EXAMPLES["gpu"], weights(np.ones(3, np.float32))], ids=["gpu", "weights"]
)
def test_line_ends_and_a_byte_order_mark_change_nothing(text, tmp_path):
    windows = "\ufeff" + text.replace("\n", "\r\n")
    (tmp_path / "in.mlir").write_bytes(windows.encode())
    assert (
        str(parse_file(tmp_path / "in.mlir")) == str(parse_text(windows)) == str(parse_text(text))
    )


def test_weights_load_aligned_with_little_more_memory_than_they_take(tmp_path):
    values = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    (tmp_path / "in.mlir").write_text(weights(values))
    tracemalloc.start()
    module = parse_file(tmp_path / "in.mlir")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * values.nbytes
    for each in module, parse_text(str(module)):
        loaded, after = (op.value.array() for op in each.find(arith.Constant))
        assert np.array_equal(loaded, values) and loaded.ctypes.data % 64 == 0
        assert after.tolist() == [1, 0]


def test_damaged_weights_are_refused():
    text = weights(values := np.ones(4, np.float32))
    assert "holds 16 bytes, but tensor<5xf32> takes 20" in refusal(weights(values, 5)).message
    assert "hexadecimal digits" in refusal(text.replace("803f", "80zf", 1)).message
    assert "hexadecimal digits" in refusal(text.replace("803f", "803", 1)).message
    assert "not a power of 2" in refusal(text.replace("0x04", "0x03")).message
    assert "does not end" in refusal(text[: text.index("803f")]).message


def test_what_is_not_text_is_refused(tmp_path):
    with pytest.raises(ParseError, match=r"bytecode(.|\n)*mlir-opt"):
        parse_bytes(b"ML\xefR\x0d", "in.mlirbc")
    with pytest.raises(ParseError, match=r"in\.npz:2:2: error: this is not UTF-8"):
        parse_bytes(b"PK\n\x03\xff", "in.npz")
    for path in tmp_path, tmp_path / "missing.mlir":
        with pytest.raises(InputError, match="cannot read"):
            parse_file(path)
    (tmp_path / "empty.mlir").touch()
    assert str(parse_file(tmp_path / "empty.mlir")) == "module {\n}"


@pytest.mark.parametrize("name", [name for name in EXAMPLES if "rows" not in name])
def test_damaged_text_is_refused_or_else_prints_and_reads_back(name):
    choose = random.Random(name)
    for text in [EXAMPLES[name], op_text(parse_text(EXAMPLES[name]), generic=True)] * 15:
        at = choose.randrange(len(text))
        damaged = text[:at] + choose.choice(["", "0", "?", "%n"]) + text[at + choose.randrange(6) :]
        try:
            printed = str(parse_text(damaged))
        except Error as error:
            assert not isinstance(error, CompilerBugError), damaged
            continue
        parse_text(printed)
