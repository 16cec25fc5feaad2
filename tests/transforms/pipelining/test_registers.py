"""`--pipeline-loops` on loops whose loads wait in registers."""

import numpy as np
import pytest
from filechecked import same_results, transformed

import terrace
from terrace import explain, interpreter
from terrace.ir.pipeline import Step
from terrace.transforms.pipelining import Options, pipeline_loops

BUFFER, ROW = "memref<?x2xf32>", "vector<2xf32>"
DOT = """%next = vector.contract {indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>,
    affine_map<(k) -> ()>], iterator_types = ["reduction"]} %v, %v, %sum
    : vector<2xf32>, vector<2xf32> into f32"""


def read(name, buffer="%x", row="%at"):
    return f"{name} = vector.load {buffer}[{row}, %c0] : {BUFFER}, {ROW}"


def program(*body, on_loop="", on_module=""):
    return f"""
    module attributes {{{on_module}}} {{
    func.func @main(%x: {BUFFER}, %y: {BUFFER}, %rows: memref<?xindex>, %n: index) -> f32 {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %zero = arith.constant 0.0 : f32
      %ones = arith.constant dense<1.0> : {ROW}
      %own = memref.alloca(%n) : {BUFFER}
      %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero, %at = %c0) -> (f32, index) {{
        {chr(10).join(body)}
        %on = arith.addi %at, %c1 : index
        scf.yield %next, %on : f32, index
      }} {{{on_loop}}}
      return %r#0 : f32
    }}}}"""


def pipelined(text, stages=3):
    remarks = []
    return transformed(text, Step(pipeline_loops, Options(stages)), remarks=remarks), remarks


def arguments(trips):
    x = np.arange(2 * trips, dtype=np.float32).reshape(trips, 2)
    return x, -x, np.arange(trips)[::-1].copy(), trips


GATHER = "%row = memref.load %rows[%at] : memref<?xindex>"
CHECK = '%ok = arith.cmpi ult, %row, %n : index\n cf.assert %ok, "no such row"'
BRANCH = f"""%odd = arith.index_cast %i : index to i1
    %v = scf.if %odd -> {ROW} {{ {read("%w")}
    scf.yield %w : {ROW} }} else {{ scf.yield %ones : {ROW} }}"""


def store(buffer):
    return f"vector.store %ones, {buffer}[%i, %c0] : {BUFFER}, {ROW}"


MOVED = {
    "plain": ([read("%v")], ["%v = vector.load", "%on = arith.addi"]),
    "through arithmetic": ([read("%w"), f"%v = arith.negf %w : {ROW}"], ["%w = vector.load"]),
    "gather": ([GATHER, read("%v", row="%row")], ["%row = memref.load", "%v = vector.load"]),
    "checked": ([GATHER, CHECK, read("%v", row="%row")], ["cf.assert", "%v = vector.load"]),
    "conditional": ([BRANCH], ["%v = scf.if"]),
    "beside a store": ([read("%v"), store("%own")], ["%v = vector.load"]),
}


@pytest.mark.parametrize("name", MOVED)
@pytest.mark.parametrize("stages", [2, 4])
def test_loads_run_ahead(name, stages):
    body, early = MOVED[name]
    text = program(*body, DOT)
    module, [remark] = pipelined(text, stages)
    rows = {row["op"]: row["stage"] for row in remark.data["schedule"]}
    assert [rows[op] for op in early] == [0] * len(early)
    assert rows["%next = vector.contract"] == stages - 1
    for trips in 0, 1, 3, 6:
        same_results(text, module, *arguments(trips))


def test_a_check_still_precedes_its_load():
    module, _ = pipelined(program(*MOVED["checked"][0], DOT))
    x, y, rows, trips = arguments(5)
    rows[3] = 99
    with pytest.raises(terrace.Error, match="no such row"):
        interpreter.run(module, "main", [x, y, rows, trips])


STOPPED = {
    "memref.atomic_rmw stops a load": [
        read("%v"),
        f"%old = memref.atomic_rmw addf %zero, %own[%i, %c0] : (f32, {BUFFER}) -> f32",
    ],
    "vector.store stops a load, as it may change": [read("%v"), store("%y")],
    "cf.assert may stop the program": [GATHER, CHECK, read("%v", row="%row"), store("%own")],
    "vector.contract stops a load, as it is a contraction": [
        "%whole = arith.fptosi %sum : f32 to i1\n %row = arith.index_castui %whole : i1 to index",
        read("%v", row="%row"),
    ],
}


@pytest.mark.parametrize("reason", STOPPED)
def test_explain_says_what_stopped_a_loop(reason):
    module, remarks = pipelined(program(*STOPPED[reason], DOT))
    assert str(module).count("vector.load") == 1
    assert reason in " ".join(explain.render(explain.report(remarks, "main")).split())


@pytest.mark.parametrize(
    ("option", "on_loop", "on_module", "stages"),
    [(2, 3, 4, [2]), (0, 3, 4, [3]), (0, 0, 4, [4]), (0, 0, 0, []), (1, 3, 0, [1])],
)
def test_where_the_stage_count_comes_from(option, on_loop, on_module, stages):
    loop, module = (f"terrace.num_stages = {n}" if n else "" for n in (on_loop, on_module))
    _, remarks = pipelined(program(read("%v"), DOT, on_loop=loop, on_module=module), option)
    assert [remark.data["stages"] for remark in remarks] == stages


@pytest.mark.parametrize(("option", "stated"), [(-1, "2"), (10**6, "2"), (0, "0"), (0, '"two"')])
def test_bad_stage_counts(option, stated):
    with pytest.raises(terrace.Error, match="stages") as caught:
        pipelined(program(read("%v"), DOT, on_loop=f"terrace.num_stages = {stated}"), option)
    assert "1 to 64" in caught.value.fix


def last_odd(type):
    return f"""
    func.func @main(%x: memref<?x{type}>, %n: index, %first: {type}) -> {type} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%kept = %first) -> {type} {{
        %v = memref.load %x[%i] : memref<?x{type}>
        %odd = arith.index_cast %i : index to i1
        %next = arith.select %odd, %v, %kept : {type}
        scf.yield %next : {type}
      }}
      return %r : {type}
    }}"""


@pytest.mark.parametrize("type", ["si32", "vector<2xui8>", "f8E8M0FNU", "vector<4xf8E4M3FN>"])
def test_types_without_a_constant_zero_run_ahead(type):
    assert pipelined(last_odd(type))[1][0].data["stages"] == 3


def test_unsigned_numbers_keep_their_values():
    module, _ = pipelined(text := last_odd("ui8"))
    for trips, wanted in (0, 7), (1, 7), (5, 203):
        x = np.arange(200, 200 + trips, dtype=np.uint8)
        assert same_results(text, module, x, trips, np.uint8(7)) == [wanted]


@pytest.mark.parametrize("type", ["complex<f32>", "ui4", "memref<4xf32, 1>"])
def test_a_loop_is_untouched_if_nothing_can_stand_in_for_its_load(type):
    module, [remark] = pipelined(last_odd(type))
    assert "cannot be skipped" in remark.notes[0].message
    assert "scf.if" not in str(module)


def test_buffers_that_are_distinct_on_one_trip_may_swap_places():
    text = """
    func.func @main(%x: memref<f32>, %y: memref<f32>, %n: index) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %i = %c0 to %n step %c1 iter_args(%p = %x, %q = %y) -> (memref<f32>, memref<f32>) {
        %from, %to = memref.distinct_objects %p, %q : memref<f32>, memref<f32>
        %v = memref.load %from[] : memref<f32>
        %twice = arith.addf %v, %v : f32
        memref.store %twice, %to[] : memref<f32>
        scf.yield %q, %p : memref<f32>, memref<f32>
      }
      return
    }"""
    same_results(text, pipelined(text)[0], np.float32(1), np.float32(1), 5)
