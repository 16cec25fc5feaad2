import numpy as np
import pytest
from filechecked import same_results, transformed
from launching import main, names

from terrace.dialects import arith, gpu, memref
from terrace.errors import InvalidIRError
from terrace.ir.syntax import parse_text
from terrace.ir.verifier import verify
from terrace.transforms.sink import sink, sink_into_launch

OUT = "memref<?xindex>"
ARGUMENTS = f"%out: {OUT}, %other: {OUT}, %n: index, %a: index, %b: index"


def program(host, *used, after=""):
    stores = "\n".join(f"memref.store {v}, %out[%c{i}] : {OUT}" for i, v in enumerate(used))
    return main(ARGUMENTS, f"{host}\n LAUNCH {{ {stores}\n gpu.terminator }}\n {after}")


def captured(text):
    module = transformed(text, sink)
    same_results(text, module, np.arange(4), np.arange(5), 10, 20, 30)
    return sorted(names(module.find(gpu.Launch)[0].captures()))


@pytest.mark.parametrize(
    ("host", "used", "expected"),
    [
        ("", ["%c8"], []),
        (f"%v = memref.dim %out, %c0 : {OUT}", ["%v"], []),
        (f"%v = memref.dim %other, %c0 : {OUT}", ["%v"], ["v"]),
        ("%v = arith.addi %n, %c1 : index", ["%v", "%n"], ["n"]),
        ("%v = arith.addi %n, %c1 : index", ["%v"], ["v"]),
        ("%v = arith.addi %a, %b : index", ["%v"], ["v"]),
        ("%v = arith.addi %a, %b : index", ["%v", "%a"], ["a", "v"]),
        ("%v = affine.min affine_map<(d) -> (d, 4)>(%n)", ["%n", "%v"], ["n"]),
        ("%v = arith.divui %a, %n : index", ["%v", "%n", "%a"], ["a", "n"]),
        (f"%v = memref.load %out[%c1] : {OUT}", ["%v"], ["v"]),
        (
            "%p = arith.cmpi slt, %a, %b : index\n %v = arith.select %p, %a, %c2 : index",
            ["%v", "%a", "%b"],
            ["a", "b"],
        ),
        (
            "%p = arith.cmpi slt, %a, %b : index\n %v = arith.select %p, %a, %c2 : index",
            ["%v", "%a"],
            ["a", "v"],
        ),
        (
            "%s = arith.addi %a, %b : index\n %v = arith.muli %s, %c2 : index",
            ["%v", "%s"],
            ["s"],
        ),
    ],
)
def test_a_value_sinks_only_if_that_captures_nothing_new(host, used, expected):
    assert captured(program(host, *used)) == sorted(["out", *expected])


def test_weights_views_and_float_arithmetic_stay_but_vector_constants_sink():
    text = main(
        "%x: memref<4xf32>, %f: f32",
        """%w = memref.get_global @w : memref<4xf32>
           %t = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
           %v = arith.constant dense<0.0> : vector<4xf32>
           %view = memref.cast %x : memref<4xf32> to memref<?xf32>
           %g = arith.addf %f, %f : f32
           LAUNCH {
             memref.copy %w, %x : memref<4xf32> to memref<4xf32>
             %e = tensor.extract %t[%tx] : tensor<2xf32>
             %u = arith.addf %v, %v : vector<4xf32>
             %h = arith.addf %f, %g : f32
             memref.store %h, %view[%tx] : memref<?xf32>
             gpu.terminator
           }""",
        'memref.global "private" constant @w : memref<4xf32> = dense<1.0>',
    )
    [launch] = transformed(text, sink).find(gpu.Launch)
    assert sorted(names(launch.captures())) == ["f", "g", "t", "view", "w", "x"]


def test_uses_outside_stay_and_dead_originals_go():
    host = "%v = arith.addi %n, %c1 : index\n %w = arith.muli %n, %c8 : index"
    text = program(host, "%v", "%w", "%n", after=f"memref.store %v, %other[%c0] : {OUT}")
    module = transformed(text, sink)
    assert [op.parent.name for op in module.find(arith.AddI)] == ["func.func", "gpu.launch"]
    assert [op.parent.name for op in module.find(arith.MulI)] == ["gpu.launch"]
    assert module.find(gpu.Launch)[0].grid_x.producer.parent.name == "func.func"


def test_a_long_chain_sinks_once_and_in_order():
    chain = [f"%v{i + 1} = arith.addi %v{i}, %v{i} : index" for i in range(2000)]
    host = "\n".join(["%v0 = arith.addi %n, %c1 : index", *chain])
    module = parse_text(program(host, "%v2000", "%v7", "%n"))
    [launch] = module.find(gpu.Launch)
    sink_into_launch(launch)
    verify(module)
    assert len(launch.find(arith.AddI)) == 2001


def test_an_operand_of_a_value_that_stays_is_not_cloned():
    module = parse_text(program("%v = arith.addi %c8, %a : index", "%v"))
    assert names(op.result for op in sink_into_launch(module.find(gpu.Launch)[0]).sunk) == ["c0"]


def test_the_predicate_decides_what_is_worth_it():
    [launch] = parse_text(program("", "%c8")).find(gpu.Launch)
    sinking = sink_into_launch(launch, lambda op: False)
    assert not sinking.sunk and "not worth" in sinking.kept[launch.captures()[0]]


STORE = "memref.store %c8, %t[%c0] : memref<1xindex>"


@pytest.mark.parametrize(
    ("between", "inside", "looped", "sinks"),
    [
        ("", "", "", True),
        (f"memref.store %c8, %other[%c0] : {OUT}", "", "", True),
        (STORE, "", "", False),
        ("", STORE, "", False),
        ("", "", STORE, False),
        ("call @unknown() : () -> ()", "", "", False),
    ],
)
def test_no_load_sinks_across_a_store(between, inside, looped, sinks):
    text = main(
        ARGUMENTS,
        f"""%t = memref.alloc() : memref<1xindex>
            %v = memref.load %t[%c0] : memref<1xindex>
            {between}
            scf.for %i = %c0 to %c2 step %c1 {{
              LAUNCH {{
                %size = memref.dim %t, %c0 : memref<1xindex>
                {inside}
                memref.store %v, %out[%c0] : {OUT}
                gpu.terminator
              }}
              {looped}
            }}""",
        "func.func private @unknown()",
    )
    [launch] = parse_text(text).find(gpu.Launch)
    sinking = sink_into_launch(launch, lambda op: True)
    assert bool(launch.find(memref.Load)) == sinks
    assert not launch.find(memref.Alloc)
    assert sinks or any("may change the memory" in why for why in sinking.kept.values())


def test_an_op_with_effects_never_sinks():
    text = program("%v = call @f() : () -> index", "%v") + "\nfunc.func private @f() -> index"
    [launch] = parse_text(text).find(gpu.Launch)
    assert "effects" in sink_into_launch(launch, lambda op: True).kept[launch.captures()[0]]


def test_a_cycle_is_an_error():
    module = parse_text(
        program("%u = arith.addi %n, %n : index\n%v = arith.addi %u, %n : index", "%v")
    )
    first, second = module.find(arith.AddI)
    first.lhs = second.result
    with pytest.raises(InvalidIRError, match="depends on its own result"):
        sink_into_launch(module.find(gpu.Launch)[0])


def test_each_value_that_stays_has_a_remark():
    remarks = []
    text = program("%v = arith.addi %a, %b : index", "%v")
    transformed(text, sink, remarks=remarks)
    assert {remark.kind for remark in remarks} == {"capture"}
    assert {remark.data["value"]: remark.data["reason"] for remark in remarks} == {
        "%v": "the launch would capture %a instead",
        "%out": "it is an argument of @main",
    }
